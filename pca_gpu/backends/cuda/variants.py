"""The kernels' source text, and the element types that each is compiled for. Needs no CuPy."""

from dataclasses import dataclass
from importlib.resources import files

import numpy as np
from numpy.typing import DTypeLike

EXACT_IN_FLOAT32 = ("uint8", "int8", "uint16", "int16", "bfloat16", "float16", "float32")
STORED = (*EXACT_IN_FLOAT32, "uint32", "int32", "uint64", "int64", "float64")


@dataclass(frozen=True)
class KernelVariant:
    """One kernel, for one type of stored values, one type to compute in and, if it rounds, one number of digits."""

    name: str
    stored: str = "float64"
    real: str = "float64"
    digits: int = 0

    @property
    def source(self) -> str:
        # The header is pasted in, so that CuPy's cache of compiled kernels notices when it changes.
        folder = files("pca_gpu.kernels")
        header, kernel = ((folder / name).read_text("utf-8") for name in ("common.cuh", f"{self.name}.cu"))
        return kernel.replace('#include "common.cuh"', header)

    @property
    def options(self) -> tuple[str, ...]:
        return ("--std=c++17", f"-DStored={self.stored}", f"-DReal={self.real}", f"-DDIGITS={self.digits}")


def device_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype in which values stored as `dtype` go to the GPU."""
    return np.dtype(np.float64) if dtype.itemsize > 8 else dtype.newbyteorder("=")


def real_for(stored: np.dtype, wanted: DTypeLike) -> np.dtype:
    """The dtype to compute in: `wanted`, unless the values would be rounded before they are shifted."""
    return np.dtype(wanted if type_name(stored) in EXACT_IN_FLOAT32 else np.float64)


def type_name(dtype: np.dtype) -> str:
    """What the kernels call `dtype`."""
    return "uint8" if dtype.kind == "b" else device_dtype(dtype).name

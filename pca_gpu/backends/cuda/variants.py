"""The kernels' source text, and the element types that each is compiled for. Needs no CuPy."""

from dataclasses import dataclass
from importlib.resources import files

import numpy as np
from numpy.typing import DTypeLike

REALS = ("float32", "float64")
EXACT_IN_FLOAT32 = ("uint8", "int8", "uint16", "int16", "bfloat16", "float16", "float32")
STORED = (*EXACT_IN_FLOAT32, "uint32", "int32", "uint64", "int64", "float64")


@dataclass(frozen=True)
class Variant:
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


READINGS = (*((stored, "float32") for stored in EXACT_IN_FLOAT32), *((stored, "float64") for stored in STORED))
NARROWEST = tuple((stored, "float32" if stored in EXACT_IN_FLOAT32 else "float64") for stored in STORED)
VARIANTS = (
    *(Variant(name, *types) for name in ("narrow_gram", "narrow_project", "centre", "distances") for types in READINGS),
    *(Variant("choose_shift", *types) for types in READINGS),
    *(Variant("preprocess", *types) for types in READINGS if types[1] == "float64" or "float" in types[0]),
    *(Variant("round_digits", *types, 1) for types in NARROWEST[:2]),
    *(Variant("round_digits", *types, digits) for types in NARROWEST[2:] for digits in (2, 3, 4)),
    *(Variant("sparse_product", *types) for types in READINGS if types[0] != "bfloat16"),
    *(Variant("densify", f"uint{bits}") for bits in (8, 16, 32, 64)),
    *(Variant("add_bias", stored, real) for stored in REALS for real in REALS),
    *(Variant("add_slabs", real=real) for real in REALS),
    *(Variant("observed_sums", stored) for stored in ("bfloat16", "float16", *REALS)),
    Variant("add_digits"),
    Variant("mirror"),
)


def device_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype in which values stored as `dtype` go to the GPU."""
    return np.dtype(np.float64) if dtype.itemsize > 8 else dtype.newbyteorder("=")


def real_for(stored: np.dtype, wanted: DTypeLike) -> np.dtype:
    """The dtype to compute in: `wanted`, unless the values would be rounded before they are shifted."""
    return np.dtype(wanted if type_name(stored) in EXACT_IN_FLOAT32 else np.float64)


def type_name(dtype: np.dtype) -> str:
    """What the kernels call `dtype`."""
    return "uint8" if dtype.kind == "b" else device_dtype(dtype).name

"""Finding a GPU, and what it can do."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import cupy
from cupy.cuda import runtime

from pca_gpu.backends import nvidia
from pca_gpu.backends.base import NoGpuError
from pca_gpu.backends.cuda import memory


@dataclass(frozen=True)
class Card:
    """What the planner and the launches need to know of one GPU."""

    index: int
    name: str
    total_bytes: int
    n_processors: int
    capability: tuple[int, int]
    float64_slowdown: int  # beside float32

    def free_bytes(self) -> int:
        with _reachable(), cupy.cuda.Device(self.index):
            return memory.available_bytes()


def find_card(index: int | None) -> Card:
    """The card with this number, by default CuPy's current one."""
    with _reachable():
        return _describe(runtime.getDevice() if index is None else index)


@contextmanager
def _reachable() -> Iterator[None]:
    try:
        yield
    except runtime.CUDARuntimeError as error:
        raise NoGpuError(
            f"The GPU cannot be used ({error}). Another process may have filled or reserved it, or this one was forked "
            'after CUDA had started: use the "spawn" start method. Or pass device="cpu".'
        ) from error


@cache
def survey() -> tuple[int, str]:
    """The number of GPUs, and why none can be used, if so."""
    try:
        count = runtime.getDeviceCount()
    except runtime.CUDARuntimeError as error:
        if nvidia.driver_version() is None:
            return 0, nvidia.NO_DRIVER
        return 0, (
            f"CuPy found no usable GPU ({error}). Check that nvidia-smi lists one, that CUDA_VISIBLE_DEVICES does not "
            f"hide it, and that CuPy was built for the driver's CUDA {nvidia.driver_version()}. {nvidia.INSTALL_CUPY}."
        )
    try:
        from cuda.pathfinder import find_nvidia_header_directory
        from cupy_backends.cuda.libs import cublas, cusolver, nvrtc  # noqa: F401

        nvrtc.getVersion()
        if find_nvidia_header_directory("cudart") is None:
            return 0, f"CuPy cannot compile kernels without the CUDA runtime's headers. {nvidia.INSTALL_CUPY}."
    except (ImportError, OSError, RuntimeError) as error:
        cause = str(error).partition("\n")[0][:200]
        return 0, f"CuPy cannot load cuBLAS, cuSOLVER or NVRTC ({cause}). {nvidia.INSTALL_CUPY}."
    return count, "" if count else "CuPy found no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES."


@cache
def _describe(index: int) -> Card:
    from cupy_backends.cuda.libs import nvrtc

    properties = runtime.getDeviceProperties(index)
    name = properties["name"].decode()
    if 10 * properties["major"] + properties["minor"] < min(nvrtc.getSupportedArchs()):
        raise NoGpuError(
            f"The {name} is too old for the CUDA {nvrtc.getVersion()[0]} that CuPy uses. Uninstall CuPy and, in the "
            'pca_gpu checkout, run: pip install ".[cuda12]". Or pass device="cpu".'
        )
    slowdown = runtime.deviceGetAttribute(runtime.cudaDevAttrSingleToDoublePrecisionPerfRatio, index)
    capability = (properties["major"], properties["minor"])
    return Card(index, name, properties["totalGlobalMem"], properties["multiProcessorCount"], capability, slowdown)

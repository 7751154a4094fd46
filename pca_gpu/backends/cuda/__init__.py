"""The CUDA back end. Only the modules of this package import CuPy, and only once a GPU is asked for."""

import ctypes
import sys
from functools import cache

from pca_gpu.backends import NoGpuError
from pca_gpu.backends.base import Backend

INSTALL_CUPY = 'In the pca_gpu checkout, run: pip install ".[cuda13]" (or ".[cuda12]" if nvidia-smi shows CUDA 12)'
INSTALL_DRIVER = "On a machine with an NVIDIA GPU, install its driver; start a container with --gpus all"


def open_cuda(index: int | None, memory_limit: int | None) -> Backend:
    """The back end for one GPU, by default CuPy's current one."""
    _require_cupy()
    from pca_gpu.backends.cuda.card import find_card

    card = find_card(index)  # first, because it explains a missing cuBLAS, which the next import needs
    from pca_gpu.backends.cuda.backend import CudaBackend

    return CudaBackend(card, memory_limit)


def count_gpus() -> int:
    """How many GPUs can be used. Raises `NoGpuError` rather than return 0."""
    _require_cupy()
    from pca_gpu.backends.cuda.card import count_cards

    return count_cards()


@cache
def driver_version() -> str | None:
    """The newest CUDA that the NVIDIA driver supports, or None where there is no driver."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    return f"{version.value // 1000}.{version.value % 1000 // 10}"


def _require_cupy() -> None:
    if sys.modules.get("cupy") is not None:
        return
    if driver_version() is None:  # asked first, because importing CuPy takes most of a second
        raise NoGpuError(f'No NVIDIA driver was found. {INSTALL_DRIVER}. Or pass device="cpu".')
    try:
        import cupy  # noqa: F401
    except Exception as error:  # one built for another NumPy or CUDA may raise anything
        raise NoGpuError(f"There is an NVIDIA driver, but CuPy could not be imported. {INSTALL_CUPY}.") from error

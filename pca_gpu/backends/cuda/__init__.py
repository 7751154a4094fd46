"""The CUDA back end. Only the modules of this package import CuPy, and only once a GPU is asked for."""

import sys

from pca_gpu.backends import nvidia
from pca_gpu.backends.base import Backend, NoGpuError


def open_cuda(index: int | None, memory_limit: int | None) -> Backend:
    """The back end for one GPU, by default CuPy's current one."""
    count = count_gpus()  # first, because it explains a missing CuPy or cuBLAS, which the imports need
    if index is not None and not 0 <= index < count:
        names = ", ".join(f"'cuda:{other}'" for other in range(count))
        raise NoGpuError(f"There is no GPU 'cuda:{index}'. Choose from {names}, or check CUDA_VISIBLE_DEVICES.")
    from pca_gpu.backends.cuda.backend import CudaBackend
    from pca_gpu.backends.cuda.card import find_card

    return CudaBackend(find_card(index), memory_limit)


def count_gpus() -> int:
    """How many GPUs can be used. Raises `NoGpuError` rather than return 0."""
    _require_cupy()
    from pca_gpu.backends.cuda.card import survey

    count, fault = survey()
    if fault:
        raise NoGpuError(fault)
    return count


def _require_cupy() -> None:
    if sys.modules.get("cupy") is not None:
        return
    if nvidia.driver_version() is None:  # asked first, because importing CuPy takes most of a second
        raise NoGpuError(nvidia.NO_DRIVER)
    try:
        import cupy  # noqa: F401
    except Exception as error:  # one built for another NumPy or CUDA may raise anything
        raise NoGpuError(
            f"There is an NVIDIA driver, but CuPy could not be imported. {nvidia.INSTALL_CUPY}."
        ) from error

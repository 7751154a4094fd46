"""What can be learnt of NVIDIA's software without CuPy, and how to get what is missing."""

import ctypes
import sys
from functools import cache

INSTALL_CUPY = 'In the pca_gpu checkout, run: pip install ".[cuda13]" (or ".[cuda12]" if nvidia-smi shows CUDA 12)'
INSTALL_DRIVER = "On a machine with an NVIDIA GPU, install its driver; start a container with --gpus all"
NO_DRIVER = f'No NVIDIA driver was found. {INSTALL_DRIVER}. Or pass device="cpu".'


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

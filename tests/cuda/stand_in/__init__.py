"""A stand-in for CuPy, so that the real CUDA back end and the real kernels can be tested with no GPU.

It is stricter than a GPU: fresh and freed memory hold NaN, memory is capped, streams run as late as their events
allow, and pointers and kernel arguments are checked. It finds errors of logic. It says nothing about speed, nor about
the real cuBLAS and cuSOLVER.
"""

import sys
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType

from tests.cuda.stand_in import arrays, libraries, raw_kernel
from tests.cuda.stand_in import machine as hardware

BACKEND = "pca_gpu.backends.cuda"


def _pick(module, names):
    return {name: getattr(module, name) for name in names.split()}


OFFERED = {
    "cupy": {
        **arrays.FUNCTIONS,
        "ndarray": arrays.ndarray,
        "RawKernel": raw_kernel.RawKernel,
        "get_default_memory_pool": hardware.get_default_memory_pool,
    },
    "cupy.linalg": _pick(arrays, "eigh inv qr slogdet"),
    "cupy.cuda": _pick(hardware, "Device Event Stream get_current_stream get_elapsed_time MemoryPool")
    | _pick(hardware, "get_allocator set_allocator using_allocator")
    | _pick(arrays, "MemoryPointer")
    | _pick(libraries, "get_cublas_handle"),
    "cupy.cuda.memory": _pick(hardware, "OutOfMemoryError"),
    "cupy.cuda.runtime": libraries.RUNTIME_CONSTANTS
    | _pick(libraries, "CUDARuntimeError getDevice getDeviceCount getDeviceProperties deviceGetAttribute")
    | _pick(libraries, "driverGetVersion memGetInfo memcpyAsync memcpy2DAsync pointerGetAttributes"),
    "cupyx": _pick(hardware, "empty_pinned") | _pick(libraries, "errstate"),
    "cupyx.scipy": {},
    "cupyx.scipy.sparse": _pick(arrays, "spmatrix csr_matrix csc_matrix issparse"),
    "cupy_backends": {},
    "cupy_backends.cuda": {},
    "cupy_backends.cuda.libs": {},
    "cupy_backends.cuda.libs.cublas": libraries.CUBLAS_CONSTANTS | _pick(libraries, "CUBLASError gemmStridedBatchedEx"),
    "cupy_backends.cuda.libs.cusolver": _pick(libraries, "CUSOLVERError"),
    "cupy_backends.cuda.libs.nvrtc": _pick(libraries, "getVersion getSupportedArchs"),
    "cuda.pathfinder": _pick(libraries, "find_nvidia_header_directory"),
}


def _modules():
    modules = {}
    for name, members in OFFERED.items():
        modules[name] = ModuleType(name)
        vars(modules[name]).update(members)
        parent, _, child = name.rpartition(".")
        if parent in modules:
            setattr(modules[parent], child, modules[name])
    modules["cupy"].__version__ = "stand-in"
    return modules


def _swap(modules):
    """Put `modules` in place of CuPy and of the back end's modules, which are bound to it. Return what was there."""
    package = import_module(BACKEND)
    prefixes = ("cupy.", "cupyx.", "cupy_backends.", f"{BACKEND}.")
    bound = [name for name in sys.modules if name in OFFERED or name.startswith(prefixes)]
    removed = {name: sys.modules.pop(name) for name in bound}
    sys.modules.update(modules)
    for name in {*removed, *modules}:
        parent, _, child = name.rpartition(".")
        if parent == BACKEND:
            vars(package).pop(child, None)
            if name in modules:
                setattr(package, child, modules[name])
    return removed


@contextmanager
def installed(memory=2**31, n_gpus=1, float64_slowdown=32, n_processors=1):
    """Within this context ``import cupy`` gives the stand-in. It yields the machine, whose `counts` are its ledger.

    By default it plays a consumer card. A `float64_slowdown` of 2 makes it an H100. Either has one
    multiprocessor, so the plan gives small inputs the routes that large ones take on a whole card.
    """
    hardware.Machine.reset(memory, n_gpus, float64_slowdown, n_processors)
    outer = _swap(_modules())
    try:
        yield hardware.Machine
    finally:
        _swap(outer)

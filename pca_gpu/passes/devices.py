"""Which device runs a pass."""

from collections.abc import Callable

from pca_gpu.backends import NoGpuError, open_backend
from pca_gpu.backends.base import Backend
from pca_gpu.backends.costs import Workload
from pca_gpu.core.arrays import Packed
from pca_gpu.core.options import Options
from pca_gpu.sources.abilities import InMemory, Partitioned
from pca_gpu.sources.base import Source

GPU_WORTH_SECONDS = 0.02  # less work than this on the CPU, and CuPy is not even imported
LEAST_GPU_BYTES = 1 << 28  # with less free, another process has the GPU


def workload_of(source: Source, weighted: bool = False, read_once: bool = False) -> Workload:
    """A stream of unknown length is taken to be long."""
    n_rows = 100 * source.n_features + 10**6 if source.expected_rows is None else source.expected_rows
    matrix = source.matrix if source.device != "cpu" and isinstance(source, InMemory) else None
    return Workload(
        max(1, n_rows),
        source.n_features,
        source.dtype,
        matrix.itemsize if isinstance(matrix, Packed) else source.dtype.itemsize,
        source.density,
        "host" if source.device == "cpu" else "device",
        source.bytes_per_second,
        read_once,
        weighted,
    )


def quicker_backend(source: Source, options: Options, seconds: Callable[[Backend], float]) -> Backend:
    """The device that was asked for, the GPU that holds the data, or else the one on which `seconds` is less."""
    device, limit = options.device, options.memory_limit
    if isinstance(source, Partitioned):
        return open_backend("cpu", limit)  # it only merges and solves; each worker chooses its own
    if source.device != "cpu" and device in ("auto", "cuda"):
        device = source.device
    if device != "auto":
        return open_backend(device, limit)

    cpu = open_backend("cpu", limit)
    if seconds(cpu) < GPU_WORTH_SECONDS:
        return cpu
    try:
        best = min(cpu, open_backend("cuda", limit), key=seconds)
        return best if best.memory >= min(cpu.memory, LEAST_GPU_BYTES) else cpu
    except NoGpuError:
        return cpu

"""Which device runs a pass, and whether the job earns back the time that it takes to start.

The choice follows from the job and from `warm_up` alone, never from what happens to be loaded or cached, so that the
same call gives the same bits.
"""

from collections.abc import Callable

from pca_gpu._util.warm import is_warm
from pca_gpu.backends import NoGpuError, open_backend
from pca_gpu.backends.base import Backend
from pca_gpu.backends.costs import Workload
from pca_gpu.core.arrays import Packed
from pca_gpu.core.options import Options
from pca_gpu.sources.base import InMemory, Partitioned, Source

GPU_WORTH_SECONDS = 0.02  # less work than this on the CPU, and CuPy is not even imported
# On a new install: importing Numba and compiling a job's kernels; importing CuPy, making a context and compiling.
KERNELS_START_SECONDS = 1.5
GPU_START_SECONDS = 1.5
LEAST_GPU_BYTES = 1 << 28  # with less free, another process has the GPU
# A stream of unknown length is taken to be long and tall.
STREAM_ROWS = 10**6
STREAM_ROWS_PER_FEATURE = 100


def workload_of(source: Source, weighted: bool = False, read_once: bool = False) -> Workload:
    """What the cost model needs to know of a source."""
    n_rows = source.expected_rows
    if n_rows is None:
        n_rows = STREAM_ROWS + STREAM_ROWS_PER_FEATURE * source.n_features
    matrix = source.matrix if source.device != "cpu" and isinstance(source, InMemory) else None
    return Workload(
        n_rows=max(1, n_rows),
        n_features=source.n_features,
        dtype=source.dtype,
        cell_bytes=matrix.itemsize if isinstance(matrix, Packed) else source.dtype.itemsize,
        density=source.density,
        place="host" if source.device == "cpu" else "device",
        bytes_per_second=source.bytes_per_second,
        read_once=read_once,
        weighted=weighted,
    )


def quicker_backend(
    source: Source, options: Options, seconds: Callable[[Backend], float], n_batches: float = 1
) -> Backend:
    """The device that was asked for, the GPU that holds the data, or else the one on which `seconds` is less.

    The time to start a back end is shared by all the partitions of a job, and by the `n_batches` that it has had.
    """
    device = options.device
    limit = options.memory_limit
    if isinstance(source, Partitioned):
        device = "cpu"  # it only merges and solves; each worker chooses its own
    elif source.device != "cpu" and device in ("auto", "cuda"):
        device = source.device
    if device.startswith("cuda"):
        return open_backend(device, limit)

    start_share = 0 if is_warm() else 1 / (n_batches * source.n_partitions)
    cpu = open_backend("cpu", limit, compiled=is_warm())
    cpu_seconds = seconds(cpu)
    kernels_start = start_share * KERNELS_START_SECONDS
    if not cpu.compiled and source.expected_rows is not None and cpu_seconds > kernels_start:
        compiled = open_backend("cpu", limit, compiled=True)
        if seconds(compiled) + kernels_start < cpu_seconds:
            cpu = compiled
            cpu_seconds = seconds(compiled) + kernels_start

    gpu_start = start_share * GPU_START_SECONDS
    if device == "cpu" or cpu_seconds < GPU_WORTH_SECONDS + gpu_start:
        return cpu
    try:
        gpu = open_backend("cuda", limit)
        has_room = gpu.memory >= min(cpu.memory, LEAST_GPU_BYTES)
        return gpu if has_room and seconds(gpu) + gpu_start < cpu_seconds else cpu
    except NoGpuError:
        return cpu

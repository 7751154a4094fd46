"""Coarse prices, in seconds, of the few operations that a fit is made of. They only rank plans.

The CPU's rates are round figures from Zen 3 and Zen 5 cores. A GPU's are round figures from data sheets, for each
multiprocessor. An operation is a multiplication or an addition.
"""

from dataclasses import dataclass
from functools import cache
from math import inf, sqrt

import numpy as np

from pca_gpu.backends.cpu.plain import SMALL_CELLS
from pca_gpu.backends.cuda.sizes import is_narrow_gram
from pca_gpu.core.precision import Precision
from pca_gpu.planning.job import Job

NUMPY_READS = 4  # of each cell, where a kernel reads it once: shifting it and summing it are passes of their own
NUMPY_DENSE_SHARE = 0.75  # of the kernels' rate in dense products
NUMPY_SPARSE_SHARE = 0.33  # and in sparse ones
ROUNDING_OPERATIONS = 32  # for each cell; so int16 is chosen only where it gains enough to risk a second pass
DENSIFYING_BYTES = 24  # moved for each cell of a sparse panel that is made dense and centred
EIGH_OVERHEAD_ROWS = 700  # a small decomposition is as slow, for each n**2, as one of this many more rows
ITERATED_OPERATIONS = 30  # for each entry of a matrix and each eigenpair that an iteration finds
ITERATED_EXTRA_PAIRS = 20  # what an iteration spends before it finds any
READS_FOR_GAPS = 10  # take as long as finding the gaps of a pass, and copying its rows without them
PASS_SECONDS = 8e-4  # to start a pass, and merge its threads or wait for its kernels


@dataclass(frozen=True)
class Prices:
    """One device's rates, each for a second, and what they make an operation cost."""

    device: str
    memory_bytes: float  # read or written
    float32: float  # operations in matrix products
    float64: float
    integers: float  # the same in int16 on the CPU and int8 on a GPU; 0 where that gains nothing
    sparse: float  # multiply-adds on stored entries, each counted once for both of its products
    eigh_cubes: float  # n**3 of a direct eigendecomposition
    thin: float  # float64 operations on the thin matrices of an iteration
    link_bytes: float = inf  # from the host to a GPU
    compiled: bool = False  # whether a CPU may use Numba's kernels

    @property
    def is_gpu(self) -> bool:
        return self.device != "cpu"

    def uses_kernels(self, job: Job) -> bool:
        return self.compiled and job.n_cells > SMALL_CELLS

    def read(self, job: Job) -> float:
        """One pass with little arithmetic, such as for column sums."""
        link_bytes = inf if job.is_on_gpu else self.link_bytes
        return job.n_bytes / min(self.memory_bytes, job.bytes_per_second, link_bytes)

    def read_dense(self, job: Job) -> float:
        """One pass in which sparse rows are made dense."""
        return self.read(job) + (0 if job.density is None else DENSIFYING_BYTES * job.n_cells / self.memory_bytes)

    def products(self, n_operations: float, precision: Precision) -> float:
        return n_operations / (self.float32 if precision.real == np.float32 else self.float64)

    def gram(self, n_cells: float, size: int, precision: Precision) -> float:
        """The products for one triangle of a `size` x `size` Gram matrix, reading aside."""
        if precision == Precision.INT16:
            return n_cells * (size / self.integers + ROUNDING_OPERATIONS / self.float32)
        if precision.digits:  # the digits are written and read, and every pair of them is multiplied
            return n_cells * precision.digits * (2 / self.memory_bytes + size * precision.digits / self.integers)
        is_copied = self.is_gpu and not is_narrow_gram(size, precision.real, weighted=False)
        copying = 2 * precision.real.itemsize * n_cells / self.memory_bytes if is_copied else 0
        return copying + self.products(n_cells * size, precision)

    def thin_product(self, job: Job, n_vectors: int, precision: Precision) -> float:
        """The rows times a few vectors, reading aside."""
        if job.density is None:
            return self.products(2 * n_vectors * job.n_cells, precision)
        return n_vectors * job.n_stored / (4 * self.sparse)  # it sums in the cache, where a Gram matrix scatters

    def eigh(self, size: int, count: int | None = None) -> float:
        """All the eigenpairs of a matrix in memory, or the leading `count`."""
        direct = (size + EIGH_OVERHEAD_ROWS) * size**2 / self.eigh_cubes
        if not count:
            return direct
        return min(direct, ITERATED_OPERATIONS * (count + ITERATED_EXTRA_PAIRS) * size**2 / self.float64)

    def project(self, job: Job, n_results: int) -> float:
        """One pass that gives so many results for each row."""
        arithmetic = self.thin_product(job, n_results, Precision.FLOAT32)
        writing = 4 * job.n_rows * n_results / min(self.memory_bytes, inf if job.is_on_gpu else self.link_bytes)
        return max(self.read(job), arithmetic) + writing


@cache
def cpu_prices(threads: int, compiled: bool) -> Prices:
    # NumPy is asked about the processor, since a plan must not wait for Numba to load.
    has = np._core._multiarray_umath.__cpu_features__.get  # type: ignore[attr-defined]
    if has("AVX512F"):
        float32, int16_gain = 1.3e11 * threads, 1.8 if has("AVX512VNNI") else 0
    else:
        float32, int16_gain = 8e10 * threads, 1.4 if has("AVX2") else 0
    dense_share = 1 if compiled else NUMPY_DENSE_SHARE
    return Prices(
        device="cpu",
        memory_bytes=min(1e10 * threads, 8e10) / (1 if compiled else NUMPY_READS),
        float32=dense_share * float32,
        float64=dense_share * float32 / 2,
        integers=int16_gain * float32 if compiled else 0,
        sparse=1.8e9 * threads * (1 if compiled else NUMPY_SPARSE_SHARE),
        eigh_cubes=1e10 * sqrt(threads),
        thin=4e10,
        compiled=compiled,
    )


@cache
def gpu_prices(device: str, n_processors: int, capability: tuple[int, int], float64_slowdown: int) -> Prices:
    float32 = n_processors * (4e11 if capability >= (8, 0) else 1e11)
    float64 = float32 / float64_slowdown
    return Prices(
        device=device,
        memory_bytes=1e10 * n_processors,
        float32=float32,
        float64=float64,
        integers=10 * float32 if capability >= (7, 5) else 0,  # integer tensor cores came with Turing
        sparse=1e9 * n_processors,
        eigh_cubes=min(2e11, float64 / 4),
        thin=float64,
        link_bytes=2e10,
    )

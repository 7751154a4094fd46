"""Choosing NumPy, the compiled kernels or the GPU. The last two take time to start, so they start once they have paid.

A process adds up what each would have saved on its jobs so far. The times are planned ones, and no clock is read, so
the same program gives the same bits on every run.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass, field

from pca_gpu.backends import NoGpuError, open_backend
from pca_gpu.backends.base import Backend
from pca_gpu.backends.cpu import CpuBackend
from pca_gpu.core.options import Options
from pca_gpu.planning.job import job_for
from pca_gpu.planning.prices import Prices, cpu_prices, gpu_prices
from pca_gpu.sources.base import Partitioned, Source

WARM_VARIABLE = "PCA_GPU_WARM"  # in the environment, so that worker processes inherit it
LOOP_JOBS = 5  # a process that has had so many jobs is taken to be in a loop
BRIEF_CELLS = 1 << 17  # a job with no more goes to NumPy, unpriced
GPU_WORTH_SECONDS = 0.02  # a job that takes less on the CPU stays there
LEAST_GPU_BYTES = 1 << 28  # with less free, another process has the GPU
USUAL_GPU = gpu_prices("cuda", 80, (8, 0), 32)  # it stands for the real one until that is worth opening


@dataclass
class Start:
    """The cost of starting the kernels or the GPU, and the time that this process has lost by not doing so."""

    compiling_seconds: float  # on a new install
    loading_seconds: float  # in every later process, from the cache on disk
    lost_seconds: float = 0.0
    n_jobs: int = 0

    @property
    def has_paid(self) -> bool:
        """A loop need only earn the loading, since it is likely to go on, and later processes share the compiling."""
        return self.lost_seconds >= (self.loading_seconds if self.n_jobs >= LOOP_JOBS else self.compiling_seconds)

    def add(self, saving: float) -> None:
        if saving > 0:
            self.lost_seconds += saving
            self.n_jobs += 1


KERNELS = Start(compiling_seconds=1.5, loading_seconds=0.2)
GPU = Start(compiling_seconds=2.5, loading_seconds=1.2)


def has_started(start: Start) -> bool:
    """Whether jobs of any size may use it. ``PCA_GPU_WARM=0`` and ``=1`` pin the answer."""
    pinned = os.environ.get(WARM_VARIABLE)
    return pinned == "1" if pinned in ("0", "1") else start.has_paid


def prices_of(backend: Backend) -> Prices:
    if backend.name == "cpu":
        return cpu_prices(backend.threads, backend.compiled)  # type: ignore[attr-defined]
    card = backend.card  # type: ignore[attr-defined]
    return gpu_prices(backend.name, card.n_processors, card.capability, card.float64_slowdown)


@dataclass(frozen=True)
class DeviceChoice:
    """A function that gives the back end for one job's source, or for a partition of it.

    What has started is noted where the job begins, so a partition's result does not depend on the worker that gets it.
    """

    options: Options
    seconds: Callable[[Source, Prices, int], float]  # of the job, at these prices and within these bytes of memory
    is_real: bool = True  # False for a job that is only planned, and so loses no time
    may_lack_gpu: bool = False  # whether the CPU may stand in for a GPU that was asked for
    has_kernels: bool = field(default_factory=lambda: has_started(KERNELS))
    has_gpu: bool = field(default_factory=lambda: has_started(GPU))

    def __call__(self, source: Source) -> Backend:
        """The device that was asked for, the GPU that holds the data, or else the quicker."""
        device = self.options.device
        if isinstance(source, Partitioned):
            device = "cpu"  # it only merges and solves; each worker chooses its own
        elif source.device != "cpu" and device in ("auto", "cuda"):
            device = source.device
        elif source.given_gpu and device != "cpu":  # a scheduler's GPU is used whatever the task's size
            return self._gpu(source.given_gpu, may_lack=device == "auto") or self._cpu(source)
        if device.startswith("cuda") and (gpu := self._gpu(device, may_lack=False)):
            return gpu
        if self._is_brief(source):
            return CpuBackend(self.options.memory_limit, self.has_kernels, threads=1)
        cpu = self._cpu(source)
        return (device == "auto" and self._quicker_gpu(source, cpu)) or cpu

    def _is_brief(self, source: Source) -> bool:
        """Whether NumPy would be done before prices or threads could repay the asking. Gaps make any job longer."""
        is_tiny = source.n_rows is not None and source.n_rows * source.n_features <= BRIEF_CELLS
        return is_tiny and not self.options.gaps.allows_gaps

    def _gpu(self, device: str, may_lack: bool) -> Backend | None:
        """The GPU's back end, or None if it is missing and the CPU may stand in for it."""
        try:
            return open_backend(device, self.options.memory_limit)
        except NoGpuError:
            if may_lack or self.may_lack_gpu:
                return None
            raise

    def _cpu(self, source: Source) -> Backend:
        cpu = CpuBackend(self.options.memory_limit, compiled=self.has_kernels)
        if cpu.compiled:
            return cpu
        saving = self._seconds_on(cpu, source) - self.seconds(source, cpu_prices(cpu.threads, True), cpu.memory)
        if source.expected_rows is None:
            cpu.earns_kernels = self._earning(saving / job_for(source, self.options).n_rows, source)
        else:
            cpu.compiled = self._earns(KERNELS, saving, source)
        return cpu

    def _earning(self, saving_per_row: float, stream: Source) -> Callable[[int], bool]:
        """For a stream of unknown length: a function that counts a block's rows, and says if the kernels have paid."""
        counts_in_process = self.is_real and stream.n_partitions == 1
        saving = 0.0

        def earns(n_rows: int) -> bool:
            nonlocal saving
            saving += n_rows * saving_per_row
            if counts_in_process:
                KERNELS.add(n_rows * saving_per_row)
                return has_started(KERNELS)
            return saving * stream.n_partitions >= KERNELS.compiling_seconds

        return earns

    def _quicker_gpu(self, source: Source, cpu: Backend) -> Backend | None:
        cpu_seconds = self._seconds_on(cpu, source)
        if cpu_seconds < GPU_WORTH_SECONDS:
            return None
        if not (self.has_gpu or self._earns(GPU, cpu_seconds - self.seconds(source, USUAL_GPU, cpu.memory), source)):
            return None
        gpu = self._gpu("cuda", may_lack=True)
        if gpu is None or gpu.memory < min(cpu.memory, LEAST_GPU_BYTES):
            return None
        return gpu if self._seconds_on(gpu, source) < cpu_seconds else None

    def _earns(self, start: Start, saving: float, source: Source) -> bool:
        """Whether this job alone saves more than the start costs. Its saving also counts towards later jobs."""
        if self.is_real and source.n_partitions == 1 and source.expected_rows is not None:
            start.add(saving)
        return saving * source.n_partitions >= start.compiling_seconds

    def _seconds_on(self, backend: Backend, source: Source) -> float:
        return self.seconds(source, prices_of(backend), backend.memory)

"""Timing on a GPU, the card's limits, and data whose spectrum is known."""

import sys
from dataclasses import dataclass, field
from time import perf_counter

import cupy
import cupyx
import numpy as np

from benchmarks.gpu import peers
from benchmarks.gpu.profile import profile
from pca_gpu.backends import open_backend
from pca_gpu.core.arrays import to_host

OURS = "pca_gpu"
SECONDS_EACH = 0.3
TOLERANCE = 1e-5
RUN_CELLS = 1 << 26  # converted to float64 at a time


class SkippedError(Exception):
    """The machine lacks something that a job needs."""


@dataclass
class Result:
    job: str
    seconds: dict[str, float] = field(default_factory=dict)  # the first entrant is the one the others are set against
    errors: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    limit: float | None = None  # the seconds that the card's measured limit allows
    accurate: bool = True
    profile: list = field(default_factory=list)  # of pca_gpu: each kernel's name, launches and seconds


@dataclass(frozen=True)
class Limits:
    """What the card was measured to do in a second."""

    memory: float  # bytes read or written
    link: float  # bytes from pinned host memory
    float32: float  # operations in matrix products

    def __str__(self):
        return (
            f"memory {self.memory / 1e9:,.0f} GB/s, link {self.link / 1e9:.3g} GB/s, {self.float32 / 1e12:.3g} TFLOP/s"
        )


@dataclass(frozen=True)
class Dataset:
    """Rows on the card. None is repeated, since that would make their rounding errors add up as real data's do not."""

    rows: cupy.ndarray

    @property
    def shape(self):
        return self.rows.shape

    def __str__(self):
        return f"{self.shape[0]:,} x {self.shape[1]:,} {self.rows.dtype}"

    def on(self, place, order="C"):
        """A copy."""
        if place == "device":
            return self.rows.astype(self.rows.dtype, order)
        rows = np.asarray(self.rows.get(), order=order)
        if place == "host":
            return rows
        pinned = cupyx.empty_pinned(rows.shape, rows.dtype)
        pinned[...] = rows
        return pinned

    def variance_error(self):
        """A function that gives the worst relative error of some leading variances."""
        n_rows, n_columns = self.shape
        is_tall = n_rows >= n_columns
        lines = self.rows if is_tall else self.rows.T
        mean = peers.column_means(self.rows, np.float64)
        gram = cupy.zeros((min(self.shape),) * 2)
        step = max(1, RUN_CELLS // lines.shape[1])
        for first in range(0, len(lines), step):
            run = lines[first : first + step] - (mean if is_tall else mean[first : first + step, None])
            gram += run.T @ run
        exact = cupy.linalg.eigh(gram)[0].get()[::-1] / (n_rows - 1)
        return lambda variances: np.abs(to_host(variances) / exact[: len(variances)] - 1).max()


class Bench:
    def __init__(self, tiny, without_raft):
        self.tiny = tiny
        self.cuml = peers.find_cuml(may_use_raft=not (tiny or without_raft))
        self.backend = open_backend("cuda")
        self.gigabyte = 2**17 if tiny else min(2**30, self.backend.memory // 20)
        self.limits = self._measured_limits()
        self._rng = (np if tiny else cupy).random.default_rng(0)  # the stand-in has no generator

    def _measured_limits(self):
        side = self.size(4096)
        square = cupy.ones((side, side), np.float32)
        pinned = cupyx.empty_pinned(square.shape, square.dtype)
        upload = (square.data.ptr, pinned.ctypes.data, square.nbytes, cupy.cuda.runtime.memcpyHostToDevice)
        stream = cupy.cuda.get_current_stream().ptr
        long = cupy.zeros(self.gigabyte // 8)
        return Limits(
            memory=2 * long.nbytes / self.time(long.copy)[1],
            float32=2 * side**3 / self.time(lambda: square @ square)[1],
            link=square.nbytes / self.time(lambda: cupy.cuda.runtime.memcpyAsync(*upload, stream))[1],
        )

    def size(self, full):
        """A number of rows or columns, cut down for a rehearsal."""
        return min(full, 130 + full // 200) if self.tiny else full

    def dataset(self, n_columns, gigabytes=0, dtype="float32", n_rows=None):
        """Unit noise about a mean of 10, with 60 directions that stand out from it."""
        n_columns = self.size(n_columns)
        n_rows = self.size(n_rows) if n_rows else int(gigabytes * self.gigabyte / n_columns / np.dtype(dtype).itemsize)
        n_rows = max(n_rows, self.size(2 * n_columns)) if gigabytes else n_rows
        strengths = np.linspace(4, 2, 60) / np.sqrt(max(n_columns, 60)) * max(1, n_columns / n_rows) ** 0.5
        directions = self._normal(60, n_columns) * cupy.asarray(strengths[:, None], np.float32)
        rows = self._normal(n_rows, n_columns)
        step = max(1, RUN_CELLS // max(60, n_columns))
        for first in range(0, n_rows, step):
            run = rows[first : first + step]
            run += self._normal(len(run), 60) @ directions + 10
        return Dataset(rows.astype(dtype, copy=False))

    def _normal(self, *shape):
        """Drawn on the card, where a billion numbers take no time."""
        return cupy.asarray(self._rng.standard_normal(shape, np.float32))

    def require_torch(self):
        """A rehearsal makes do with host tensors."""
        if not peers.has_torch(on_gpu=not self.tiny):
            raise SkippedError("it needs PyTorch, built for CUDA")

    def free_memory(self):
        """CuPy and PyTorch each hold on to what they have used, and neither can take it from the other."""
        cupy.get_default_memory_pool().free_all_blocks()
        if torch := sys.modules.get("torch"):
            torch.cuda.empty_cache()

    def time(self, call):
        """What the call returns, and its best time. A rehearsal does without the call that warms up."""
        times = []
        if not self.tiny:
            call()
        while not times or (not self.tiny and len(times) < 30 and sum(times) < SECONDS_EACH):
            cupy.cuda.Device().synchronize()
            started = perf_counter()
            answer = call()
            cupy.cuda.Device().synchronize()
            times.append(perf_counter() - started)
        return answer, min(times)

    def compare(self, job, entrants, error=None, peers=None, limit=None):
        """Time our own `entrants`, which must be accurate, and then `peers`, which may even fail."""
        result = Result(job, limit=limit)
        for name, call in (entrants | (peers or {})).items():
            try:
                answer, result.seconds[name] = self.time(call)
            except Exception as failure:
                if name in entrants:
                    raise
                result.notes.append(f"{name} failed: {type(failure).__name__}")
                continue
            if error:
                result.errors[name] = float(error(answer))
                result.accurate &= name not in entrants or result.errors[name] <= TOLERANCE
        if OURS in entrants:
            result.profile = profile(entrants[OURS])
        return result

    def describe(self):
        cuml = f"`{self.cuml.__module__}`" if self.cuml else "left out"
        return f"# {self.backend.description}\n\nMeasured: {self.limits}. cuML is {cuml}."


def table(results):
    lines = ["| job | entrant | measured | error | against the first | notes |", "|" + " --- |" * 6]
    for result in results:
        first = next(iter(result.seconds.values()))
        notes = [f"{result.limit / first:.0%} of the limit"] if result.limit else []
        job, notes = result.job, "; ".join(notes + result.notes)
        for name, seconds in result.seconds.items():
            error = f"{result.errors[name]:.0e}" if name in result.errors else ""
            lines.append(f"| {job} | {name} | {1e3 * seconds:,.2f} ms | {error} | {seconds / first:.2f}x | {notes} |")
            job = notes = ""
    return "\n".join(lines)


def profiles(results):
    """A table for each job, of where pca_gpu's time went."""
    for result in results:
        lines = [f"| {name} | {count or ''} | {1e3 * seconds:,.2f} ms |" for name, count, seconds in result.profile]
        if lines:
            yield "\n".join([f"### {result.job}", "", "| kernel | launches | time |", "|" + " --- |" * 3, *lines])

"""Timing on a GPU, the card's limits, and data whose spectrum is known."""

from dataclasses import asdict, dataclass, field
from time import perf_counter

import cupy
import cupyx
import numpy as np
from cupy.cuda import runtime

from pca_gpu.backends import open_backend
from pca_gpu.core.arrays import to_host

OURS = "pca_gpu"
SECONDS_EACH = 0.3
TOLERANCE = 1e-5


@dataclass
class Result:
    job: str
    seconds: dict[str, float] = field(default_factory=dict)  # the first entrant is the one the others are set against
    errors: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    limit: float | None = None  # the seconds that the card's measured limit allows
    accurate: bool = True


@dataclass(frozen=True)
class Dataset:
    """Copies of one block of rows: quick to make at any size, and its variances follow from the block's."""

    block: cupy.ndarray
    n_copies: int

    @property
    def shape(self):
        return len(self.block) * self.n_copies, self.block.shape[1]

    def __str__(self):
        return f"{self.shape[0]:,} x {self.shape[1]:,} {self.block.dtype}"

    def on(self, place, order="C"):
        if place == "host":
            return np.asarray(np.tile(self.block.get(), (self.n_copies, 1)), order=order)
        return cupy.asarray(cupy.concatenate([self.block] * self.n_copies), order=order)

    def variance_error(self):
        """A function that gives the worst relative error of some leading variances."""
        centred = self.block.astype(np.float64)
        centred -= centred.mean(axis=0)
        gram = centred.T @ centred if len(centred) >= centred.shape[1] else centred @ centred.T
        exact = cupy.linalg.eigh(gram)[0].get()[::-1] * self.n_copies / (self.shape[0] - 1)
        return lambda variances: np.abs(to_host(variances) / exact[: len(variances)] - 1).max()


class Bench:
    def __init__(self, tiny):
        self.tiny, self.backend = tiny, open_backend("cuda")
        self.gigabyte = 2**17 if tiny else min(2**30, self.backend.memory // 24)
        self.limits = self._measure_limits()

    def size(self, full):
        """A number of rows or columns, cut down for a rehearsal."""
        return min(full, 130 + full // 1000) if self.tiny else full

    def dataset(self, n_columns, gigabytes=0, dtype="float32", n_rows=None):
        """Unit noise about a mean of 10, with 60 directions that stand out from it."""
        n_columns = self.size(n_columns)
        n_rows = self.size(n_rows) if n_rows else int(gigabytes * self.gigabyte / n_columns / np.dtype(dtype).itemsize)
        n_rows = max(n_rows, self.size(2 * n_columns)) if gigabytes else n_rows
        n_copies = max(1, n_rows // max(10_007, 2 * n_columns))
        block_rows, rng = n_rows // n_copies, np.random.default_rng(0)
        noise, scores, directions = (
            cupy.asarray(rng.standard_normal(shape, np.float32))
            for shape in [(block_rows, n_columns), (block_rows, 60), (60, n_columns)]
        )
        strengths = cupy.asarray(
            np.linspace(4, 2, 60) / np.sqrt(max(n_columns, 60)) * max(1, n_columns / n_rows) ** 0.5
        )
        return Dataset(((scores * strengths) @ directions + noise + 10).astype(dtype), n_copies)

    def time(self, call):
        """What a warm-up call returned, and the best time of the calls after it."""
        answer, times = call(), []
        while not times or (not self.tiny and len(times) < 30 and sum(times) < SECONDS_EACH):
            cupy.cuda.Device().synchronize()
            started = perf_counter()
            call()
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
        return result

    def describe(self):
        measured, planned = (
            ", ".join(f"{name} {rate:.3g}" for name, rate in rates.items() if rate)
            for rates in (self.limits, asdict(self.backend.rates))
        )
        return f"# {self.backend.description}\n\nMeasured, per second: {measured}\n\nAssumed by the plan: {planned}"

    def _measure_limits(self):
        n_bytes, size = self.gigabyte, self.size(4096)
        source, target = cupy.zeros(n_bytes // 8), cupy.empty(n_bytes // 8)
        pinned, stream = cupyx.empty_pinned(n_bytes // 4, np.uint8), cupy.cuda.get_current_stream()

        def copy_rate(to, start, kind):
            return len(pinned) / self.time(lambda: runtime.memcpyAsync(to, start, len(pinned), kind, stream.ptr))[1]

        matrix = np.random.default_rng(0).standard_normal((size, size))
        single, double = cupy.asarray(matrix, np.float32), cupy.asarray(matrix + matrix.T)
        return {
            "device_bytes": 2 * n_bytes / self.time(lambda: target.__setitem__(slice(None), source))[1],
            "upload_bytes": copy_rate(target.data.ptr, pinned.ctypes.data, runtime.memcpyHostToDevice),
            "download_bytes": copy_rate(pinned.ctypes.data, source.data.ptr, runtime.memcpyDeviceToHost),
            "float32": 2 * size**3 / self.time(lambda: single @ single)[1],
            "float64": 2 * size**3 / self.time(lambda: double @ double)[1],
            "eigh": size**3 / self.time(lambda: cupy.linalg.eigh(double))[1],
        }


def table(results):
    lines = ["| job | entrant | time | error | against the first | notes |", "|" + " --- |" * 6]
    for result in results:
        first = next(iter(result.seconds.values()))
        notes = [f"{result.limit / first:.0%} of the limit"] if result.limit else []
        job, notes = result.job, "; ".join(notes + result.notes)
        for name, seconds in result.seconds.items():
            error = f"{result.errors[name]:.0e}" if name in result.errors else ""
            lines.append(f"| {job} | {name} | {1e3 * seconds:,.2f} ms | {error} | {seconds / first:.2f}x | {notes} |")
            job = notes = ""
    return "\n".join(lines)

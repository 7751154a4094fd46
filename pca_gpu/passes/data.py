"""An input as a solver sees it: weighted, cleaned of missing values, and read in passes by a back end."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from pca_gpu._util.progress import tracked
from pca_gpu._util.threads import on_one_thread, thread_count
from pca_gpu.backends import open_backend
from pca_gpu.backends.base import Backend
from pca_gpu.backends.cpu.team import Team, shares
from pca_gpu.backends.shifts import NotFiniteError
from pca_gpu.core.arrays import Floats, to_host
from pca_gpu.core.blocks import Block
from pca_gpu.core.options import Options
from pca_gpu.passes.missing import Observed, filled, incomplete_rows, observed, only_rows
from pca_gpu.sources.abilities import Partitioned, Rereadable
from pca_gpu.sources.base import Source
from pca_gpu.sources.wrappers import Partition, first_row

Result = TypeVar("Result")
CLEANED_BLOCK_BYTES = 16 << 20


@dataclass
class Data:
    source: Source
    options: Options
    backend: Backend
    backend_for: Callable[[Source], Backend]  # how a partition on another machine finds its own
    weights: Floats | None = None
    fill: Floats | None = None  # what stands in for missing cells, once `find_fill` has run
    is_whole: bool = True  # False for one partition of a larger input
    passes: int = field(default=0, init=False)
    n_dropped: int = field(default=0, init=False)  # by the latest pass on this machine
    n_filled: int = field(default=0, init=False)
    worker_device: str | None = field(default=None, init=False)  # a GPU, if any partition used one
    _open: list[Any] = field(default_factory=list, init=False)

    def reduce(self, job: Callable[["Data"], Result], merge: Callable[[Result, Result], Result]) -> Result:
        """One pass: run `job` on each partition, and merge the results. Both must pickle."""
        if not isinstance(self.source, Partitioned):
            with self.reading():
                if not self._cleans:
                    return job(self)
                count = n_cleaners(self.source, self.backend, covariance_bytes(self.source.n_features, self.options))
                return self._in_threads(job, merge, count) if count > 1 else job(self)
        self.passes += 1
        if self.weights is not None:
            self.source = self.source.counted()
            self._check_weight_count(self.source.n_rows != len(self.weights))
        task: Any = self._task(partial(_with_device, job), self.backend_for)
        result, self.worker_device = self.source.reduce(task, partial(_merge_with_devices, merge))
        return result

    @property
    def device(self) -> str:
        """Where the passes ran."""
        return self.worker_device or self.backend.name

    def _task(self, job: Callable[["Data"], Result], backend_for: Callable[[Source], Backend]) -> Callable[..., Result]:
        options = replace(self.options, progress=False)
        return partial(on_one_thread, _run, job, options, backend_for, self.weights, self.fill)

    @property
    def _cleans(self) -> bool:
        return self.options.missing != "raise" or (self.weights is not None and not self.weights.all())

    def _in_threads(
        self, job: Callable[["Data"], Result], merge: Callable[[Result, Result], Result], count: int
    ) -> Result:
        """Each thread takes a share of a block as its partition, so that the cleaning is parallel too."""
        source, totals, end = self.source, list[Result](), 0
        task = self._task(job, lambda _: open_backend("cpu", self.backend.memory // count))
        with (team := Team()):
            for block in self.opened(source.blocks(block_rows(source, self.backend)), source.expected_rows, "rows"):
                parts = [Partition.of_block(source, share) for share in shares(block, count)]
                totals = [team.reduce(merge, totals + team.map(task, parts))] if parts else totals
                end = block.rows.stop
        self._check_weight_count(self.weights is not None and end < len(self.weights))
        return totals[0] if totals else task(Partition.of_block(source, Block(np.empty((0, source.n_features)))))

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Count a pass. If it meets a value that is not finite, say where that is."""
        self.passes += 1
        try:
            yield
        except NotFiniteError:
            for block in (
                self.source.blocks(block_rows(self.source, self.backend, CLEANED_BLOCK_BYTES))
                if isinstance(self.source, Rereadable)
                else ()
            ):
                incomplete_rows(block, self.source, allow_nan=self.options.missing != "raise")
            raise ValueError("The values are too large to add up in float64. Divide the data by a constant.") from None
        finally:
            while self._open:  # a traceback would keep a reader and its thread alive
                getattr(self._open.pop(), "close", object)()

    def blocks(self) -> Iterator[Block]:
        """The rows that count, with their weights. No block is empty. Only inside `reading`."""
        return (block for block, _ in self.blocks_with_gaps())

    def blocks_with_gaps(self) -> Iterator[tuple[Block, NDArray[np.bool_] | None]]:
        """`blocks`, each with which of its rows still have a missing cell."""
        for block, keep, gaps in self._screened_blocks():
            if keep.ndim and not keep.all():
                block, gaps = only_rows(block, keep), None if gaps is None else gaps[keep]
            if len(block):
                yield block, gaps

    def opened(self, blocks: Iterator[Block], total: int | None, unit: str) -> Iterator[Block]:
        """`blocks`, with a progress bar if one is wanted, to be closed when the pass ends."""
        self._open.append(blocks)
        if self.options.progress:
            self._open.append(tracked(blocks, total, f"Fitting, pass {self.passes}", unit))
        return self._open[-1]

    def kept_rows(self) -> NDArray[np.bool_] | None:
        """Which rows count, if some may not."""
        if self.options.missing != "drop":
            return None if self.weights is None else self.weights > 0
        with self.reading():
            return np.concatenate([np.broadcast_to(keep, len(block)) for block, keep, _ in self._screened_blocks()])

    def _screened_blocks(self) -> Iterator[tuple[Block, NDArray[np.bool_], NDArray[np.bool_] | None]]:
        source, missing = self.source, self.options.missing
        self.n_dropped, end = 0, 0
        cleans = self._cleans
        blocks = source.blocks(block_rows(self.source, self.backend, CLEANED_BLOCK_BYTES if cleans else np.inf))
        for block in self.opened(blocks, source.expected_rows, "rows"):
            end = first_row(source) + block.start + len(block)
            if self.backend.name == "cpu":
                block = block.on_host()
            keep: Any = np.True_
            if self.weights is not None:
                self._check_weight_count(end > len(self.weights))
                weights = self.weights[end - len(block) : end]
                block = replace(block, weights=weights)
                keep = weights > 0
            # Otherwise a bad value shows in the sums, at no cost, and `reading` goes back to find it.
            gaps = (
                incomplete_rows(block, source, missing != "raise")
                if cleans or not isinstance(source, Rereadable)
                else None
            )
            if gaps is not None and missing == "drop":
                self.n_dropped += int((gaps & keep).sum())
                keep = keep & ~gaps
            elif gaps is not None and self.fill is not None:
                block, gaps = replace(block, values=filled(block.values, self.fill)), None
            yield block, keep, gaps
        self._check_weight_count(self.weights is not None and self.is_whole and end < len(self.weights))

    def _check_weight_count(self, wrong: bool) -> None:
        if wrong:
            raise ValueError("sample_weight needs one weight for each row, but its length differs from the row count.")

    def find_fill(self) -> None:
        """Under missing="mean", take a pass to find the means, for solvers that cannot fill gaps afterwards."""
        if self.options.missing == "mean" and self.fill is None:
            found = self.reduce(_observe, Observed.merge)
            self.fill, self.n_filled = found.complete_mean(), found.n_missing


def block_rows(source: Source, backend: Backend, most_bytes: float = np.inf) -> int:
    """How many rows to hand to the back end at a time."""
    if source.device == backend.name != "cpu" and source.density is None and most_bytes == np.inf:
        return max(1, (2**31 - 1) // source.n_features)  # used in place
    return max(1, int(min(backend.block_bytes, most_bytes) // max(8, source.row_bytes)))


def covariance_bytes(n_features: int, options: Options) -> int:
    """The scatter matrix, its scaled copy and the solver's workspace; with gaps, the markers' products too."""
    return 8 * (16 if options.missing == "mean" else 6) * n_features**2


def n_cleaners(source: Source, backend: Backend, state_bytes: int = 0) -> int:
    """How many host threads can each hold cleaned copies of their own rows, and some state."""
    on_host = backend.name == source.device == "cpu"
    return max(1, min(thread_count(), backend.memory // (4 * CLEANED_BLOCK_BYTES + state_bytes))) if on_host else 1


def _observe(data: Data) -> Observed:
    found = Observed(np.zeros(data.source.n_features), np.zeros(data.source.n_features))
    for block in data.blocks():
        found = found.merge(observed(block))
    return found


def _run(
    job: Callable[[Data], Result],
    options: Options,
    backend_for: Callable[[Source], Backend],
    weights: Floats | None,
    fill: Floats | None,
    partition: Source,
) -> Result:
    data = Data(partition, options, backend_for(partition), backend_for, weights, fill, is_whole=False)
    with partition.owner.active(), data.backend.active(), data.reading():
        return job(data)


def _with_device(job: Callable[[Data], Result], data: Data) -> tuple[Result, str]:
    return job(data), data.device


def _merge_with_devices(
    merge: Callable[[Result, Result], Result], first: tuple[Result, str], second: tuple[Result, str]
) -> tuple[Result, str]:
    return merge(first[0], second[0]), second[1] if first[1] == "cpu" else first[1]


def checked_weights(sample_weight: Any, n_rows: int | None) -> Floats | None:
    """Frequency weights as a float64 host vector."""
    if sample_weight is None:
        return None
    weights = np.asarray(to_host(sample_weight.cpu() if hasattr(sample_weight, "cpu") else sample_weight), np.float64)
    if weights.ndim == 0 and n_rows is not None:
        weights = np.full(n_rows, weights)
    if weights.ndim != 1 or n_rows not in (None, len(weights)):
        raise ValueError(
            f"sample_weight has shape {weights.shape}, but needs one weight for each of the {n_rows or 'input'} rows."
        )
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise ValueError(
            "sample_weight has a negative or non-finite entry. Weights are frequencies: rescale them so that each "
            "says how many times its row counts."
        )
    return weights

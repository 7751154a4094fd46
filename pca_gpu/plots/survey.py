"""One read of any number of rows, which keeps what pictures and reports need in bounded memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pca_gpu.analysis.diagnostics import measured_blocks, monitor_for
from pca_gpu.analysis.diagnostics.monitor import Monitor
from pca_gpu.core.arrays import Array, Floats, to_dense, to_host
from pca_gpu.core.blocks import Block
from pca_gpu.estimator.core import Core
from pca_gpu.estimator.fitted import FittedView, view_of
from pca_gpu.passes.steps import through
from pca_gpu.plots.colours import Colouring
from pca_gpu.plots.fields import ScoreImages
from pca_gpu.plots.timeline import Columns, Timeline
from pca_gpu.sources.base import Source, carrying

SAMPLE_ROWS = 500_000  # enough for a smooth density
SAMPLE_MARGIN = 1.05  # by which the rate starts high, so that chance does not leave the sample short
THIN_AT = 1.5  # times the sample's size, or at this many parts, the rows held are cut back to it
MOST_PARTS = 1000
BLOCK_ROWS = 250_000  # which, with the bytes, bounds the memory for one block's scores and measures
BLOCK_BYTES = 32 << 20
N_EXTREMES = 2000  # drawn in the outlier map even if they are not in the sample
N_FARTHEST = 20  # for the remark on rows that dominate
N_OUTLIERS = 20  # listed in the report
N_ALARMED = 400  # random rows with an alarm, which show the features behind alarms to within a few percent
ALARMED_CELLS = 2_000_000  # which bounds their memory
MOVED_EXCESS = 1000  # the multiple of its limit at which a row ranks if a constant column moved in it


@dataclass(frozen=True)
class Outlier:
    row: int
    priority: float  # by which it was kept before others
    values: Array  # dense, of shape (1, n_features)
    ids: tuple[object, ...]
    measures: dict[str, Any]  # as in `PCA.diagnose`, and its `time` if there is a timeline


class Survey:
    """Totals over all rows, a random `sample` of them, and the `extremes`, which are furthest over a limit.

    Both hold the columns of `PCA.diagnose`, `row`, the two chosen scores `x` and `y`, and any label. A `timeline`
    is filled in the same read, and then a random few of the rows with an alarm are kept whole, as `alarmed`.
    So are any `images` of the scores.
    """

    def __init__(
        self,
        pca: Core,
        X: Any,
        *,
        components: Sequence[int] = (1, 2),
        colouring: Colouring | None = None,
        alpha: float = 0.01,
        ids: Sequence[str] = (),
        timeline: Timeline | None = None,
        images: ScoreImages | None = None,
    ) -> None:
        self.pca = pca
        self.view = view = view_of(pca)
        self.source = source = view.rows(X)
        self.ids = ids
        self.components = _checked_components(components, pca.n_components_)
        self.monitor = monitor_for(view, source.dtype, alpha)
        self.timeline = timeline
        self.images = images
        self.colouring = colouring
        self.n_rows = self.n_incomplete = self.n_t2_alarms = self.n_spe_alarms = 0
        self.variation = 0.0  # the sum of the rows' squared distances from the centre
        self.farthest: Floats = np.empty(0)  # the largest of those
        self.outliers: list[Outlier] = []
        self.alarmed: list[Outlier] = []
        self.extremes: Columns = {}
        self._parts: list[Columns] = []
        self._rng = np.random.default_rng(0)
        self._rate = 1.0  # a row's chance of being in the sample, which falls as more are read
        if source.n_rows and not view.options.gaps.drops_rows:
            # Start near the final rate, so that few rows are kept only to be dropped.
            self._rate = min(1.0, SAMPLE_MARGIN * SAMPLE_ROWS / source.n_rows)

        if ids or (timeline and timeline.is_carried) or (colouring and colouring.values.is_carried):
            source = carrying(source)
        self._steps = self.monitor.steps(view.options, checks=True)
        for block, scores, measures in judged_blocks(view, source, self.monitor):
            if timeline:
                measures["time"] = timeline.add(block, measures)
            if images:
                images.add(block.start, scores)
            self._add(block, scores, measures)
        if colouring:
            colouring.values.finish(self.n_rows)
        if timeline:
            timeline.finish()
        if not self.n_complete:
            raise ValueError("The input has no complete rows to show.")
        self.sample = self._thinned()

    @property
    def n_complete(self) -> int:
        return self.n_rows - self.n_incomplete

    def _add(self, block: Block, scores: Array, measures: Columns) -> None:
        complete = ~np.isnan(measures["t2"])
        self.n_rows += len(block)
        self.n_incomplete += len(block) - int(np.count_nonzero(complete))
        self.n_t2_alarms += int(np.count_nonzero(measures["t2_alarm"] & complete))
        self.n_spe_alarms += int(np.count_nonzero(measures["spe_alarm"] & complete))

        weights = self.pca.explained_variance_ if self.pca.whiten else np.ones(scores.shape[1])
        squares = np.square(scores, dtype=np.float64) @ weights + measures["spe"]
        self.variation += float(squares.sum(where=complete))
        self.farthest = np.append(self.farthest, squares[complete])
        self.farthest = self.farthest[_largest(self.farthest, N_FARTHEST)]

        def taken(rows: np.ndarray) -> Columns:
            axes = {axis: scores[rows, number - 1] for axis, number in zip("xy", self.components, strict=False)}
            return {"row": block.start + rows, **axes, **_rows_of(measures, rows)}

        severity = np.where(complete, np.fmax(*self.excess(measures)), -1)
        worst = _largest(severity, N_EXTREMES)
        worst = worst[complete[worst]]
        self.extremes = _joined([self.extremes, taken(worst) | {"severity": severity[worst]}])
        self.extremes = _rows_of(self.extremes, _largest(self.extremes["severity"], N_EXTREMES))
        self.outliers = self._highest(self.outliers, N_OUTLIERS, block, severity, measures)

        # Each row draws a ticket, and the sample is the rows with the lowest.
        tickets = self._rng.random(len(block))
        if self.timeline:
            luck = np.where(complete & (measures["t2_alarm"] | measures["spe_alarm"]), 1 - tickets, -1)
            count = max(N_OUTLIERS, min(N_ALARMED, ALARMED_CELLS // self.source.n_features))
            self.alarmed = self._highest(self.alarmed, count, block, luck, measures)
        rows = np.flatnonzero(complete & (tickets < self._rate))
        self._parts.append(taken(rows) | {"ticket": tickets[rows]} | self._labelled(block, rows))
        if sum(len(part["row"]) for part in self._parts) > THIN_AT * SAMPLE_ROWS or len(self._parts) > MOST_PARTS:
            self._parts = [self._thinned()]

    def excess(self, measures: Columns) -> tuple[Floats, Floats]:
        """T² and SPE as multiples of their limits. A constant column that has moved outranks any ordinary row."""
        limits = self.monitor.limits
        t2_unit = limits.t2 if limits.t2 < np.inf else max(1, self.monitor.model.rank)
        with np.errstate(invalid="ignore"):
            spe_excess = measures["spe"] / (limits.spe or np.inf)
        has_moved = measures["spe_alarm"] & ~(spe_excess > 1)
        return measures["t2"] / t2_unit, np.where(has_moved, MOVED_EXCESS, spe_excess)

    def _highest(
        self, earlier: list[Outlier], count: int, block: Block, priorities: Floats, measures: Columns
    ) -> list[Outlier]:
        """So many rows of the highest priority, of the earlier ones and this block's. A negative one is never kept."""
        candidates = np.flatnonzero(priorities > (earlier[-1].priority if len(earlier) == count else -1))
        fresh = []
        for row in candidates[_largest(priorities[candidates], count)].tolist():
            stored = Block(to_dense(to_host(block.values[row : row + 1])).copy(), block.start + row)
            values = through(self._steps, stored, self.source).values
            ids = tuple(block.carried[row, name] for name in self.ids)
            fresh.append(Outlier(block.start + row, priorities[row], values, ids, _rows_of(measures, row)))
        return sorted(earlier + fresh, key=lambda outlier: -outlier.priority)[:count]

    def _labelled(self, block: Block, rows: np.ndarray) -> Columns:
        if self.colouring is None:
            return {}
        codes, numbers = self.colouring.encode(self.colouring.values.of(block).gather(rows))
        return {"code": codes, "number": numbers}

    def _thinned(self) -> Columns:
        sample = _joined(self._parts)
        self._parts = []
        if len(sample["row"]) > SAMPLE_ROWS:
            self._rate = np.partition(sample["ticket"], SAMPLE_ROWS)[SAMPLE_ROWS]
        return _rows_of(sample, np.flatnonzero(sample["ticket"] < self._rate))


def judged_blocks(view: FittedView, source: Source, monitor: Monitor) -> Iterator[tuple[Block, Array, Columns]]:
    """Each block of input, with its scores and the columns of `PCA.diagnose`."""
    max_rows = min(BLOCK_ROWS, max(1, BLOCK_BYTES // max(8, source.row_bytes)))
    for block, (scores, found) in measured_blocks(monitor, view.whiten, view.options, source, max_rows):
        yield block, scores, monitor.judge(found)


def _largest(values: Floats, count: int) -> np.ndarray:
    """The places of the largest values, in falling order."""
    places = np.argpartition(values, -count)[-count:] if len(values) > count else np.arange(len(values))
    return places[np.lexsort((places, -values[places]))]


def _rows_of(columns: Columns, rows: Any) -> Columns:
    return {name: column[rows] for name, column in columns.items()}


def _joined(parts: list[Columns]) -> Columns:
    return {name: np.concatenate([part[name] for part in parts if part]) for name in parts[-1]}


def _checked_components(components: Sequence[int], n_kept: int) -> tuple[int, ...]:
    if tuple(components) == (1, 2):
        return (1, 2)[:n_kept]
    if len(components) != 2 or not all(number in range(1, n_kept + 1) for number in components):
        raise ValueError(f"components takes two numbers from 1 to {n_kept}, such as (1, 2), but got {components}.")
    return tuple(components)

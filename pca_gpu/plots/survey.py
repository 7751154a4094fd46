"""One read of any number of rows, which keeps what pictures and reports need in bounded memory."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl

from pca_gpu.analysis.diagnostics import measured_blocks, monitor_for
from pca_gpu.analysis.diagnostics.monitor import Monitor
from pca_gpu.core.arrays import Array, Block, Floats, rows_at, to_dense, to_host
from pca_gpu.estimator.core import Core
from pca_gpu.estimator.fitted import FittedView, view_of
from pca_gpu.plots.colours import Colouring
from pca_gpu.plots.fields import ScoreImages
from pca_gpu.plots.timeline import Columns, Timeline, has_alarm, rows_of
from pca_gpu.sources.base import Source, carrying

SAMPLE_ROWS = 500_000  # enough for a smooth density
SAMPLE_MARGIN = 1.05  # by which the sampling rate starts high, so that chance does not leave the sample short
THIN_AT = 1.5  # times a shortlist's size, or at this many parts, the rows held are cut back to it
MOST_PARTS = 1000
BLOCK_ROWS = 250_000  # which, with the bytes, bounds the memory for one block's scores and measures
BLOCK_BYTES = 32 << 20
N_EXTREMES = 2000  # drawn in the outlier map even if they are not in the sample
N_OUTLIERS = 20  # listed in the report
N_ALARMED = 400  # random rows with an alarm, which show the features behind alarms to within a few percent
ALARMED_CELLS = 2_000_000  # which bounds their memory
MOVED_EXCESS = 1000  # the multiple of its limit at which a row ranks if a constant column moved in it


class Shortlist:
    """The `size` rows of the highest priority so far. Only a priority over `bar` counts, and NaN never does."""

    def __init__(self, size: int, bar: float = -np.inf) -> None:
        self._size = size
        self._bar = bar
        self._parts: list[Columns] = []

    def offer(self, priorities: Floats, columns_of: Callable[[np.ndarray], Columns]) -> None:
        """Consider a block's rows. `columns_of` gives what to keep of those at some places."""
        places = np.flatnonzero(priorities > self._bar)
        places = places[_largest(priorities[places], self._size)]
        if len(places) or not self._parts:
            self._parts.append(columns_of(places) | {"priority": priorities[places]})
        if sum(len(part["priority"]) for part in self._parts) > THIN_AT * self._size or len(self._parts) > MOST_PARTS:
            self.rows()

    def rows(self) -> Columns:
        """The rows, in the order of the input."""
        rows = joined(self._parts)
        self._parts = [rows]
        if len(rows["priority"]) > self._size:
            self._parts = [rows_of(rows, _largest(rows["priority"], self._size))]
            self._bar = self._parts[0]["priority"].min()
        return self._parts[0]

    def ranked(self) -> Columns:
        """The rows, by falling priority."""
        rows = self.rows()
        return rows_of(rows, np.argsort(-rows["priority"], kind="stable"))


class Survey:
    """Totals over all the rows, and some shortlists of the complete ones.

    Each has the columns of `PCA.diagnose`, the `row` number, and the two chosen scores, `x` and `y`. A `timeline` and
    `images` of the scores are filled in the same read.
    """

    sample: Columns  # random rows, with the `label` that colours them
    extremes: Columns  # the rows furthest over a limit, the worst first
    outliers: Columns  # the first few of those, with their stored `values` and their `ids`
    alarmed: Columns  # random rows that raise an alarm, with the same; only if there is a timeline
    farthest: Floats  # the largest squared distances from the centre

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
        self.n_rows = self.n_complete = self.n_t2_alarms = self.n_spe_alarms = 0
        self.variation = 0.0  # the sum of the rows' squared distances from the centre
        self._rng = np.random.default_rng(0)
        # If the final rate of sampling is known, starting near it saves keeping rows only to drop them.
        rate = SAMPLE_MARGIN * SAMPLE_ROWS / source.n_rows if source.n_rows and not view.options.gaps.drops_rows else 1
        self._sample = Shortlist(SAMPLE_ROWS, bar=1 - rate)
        self._extremes = Shortlist(N_EXTREMES)
        self._outliers = Shortlist(N_OUTLIERS)
        self._alarmed = Shortlist(max(N_OUTLIERS, min(N_ALARMED, ALARMED_CELLS // source.n_features)), bar=0)
        self._farthest = Shortlist(N_OUTLIERS)

        if ids or (timeline and timeline.is_carried) or (colouring and colouring.values.is_carried):
            source = carrying(source)
        for block, scores, measures in judged_blocks(view, source, self.monitor):
            if timeline:
                measures["time"] = timeline.add(block, measures)
            if images:
                images.add(block.start, scores)
            self._add(block, scores, measures)
        if colouring:
            colouring.values.finish(self.n_rows)
        if not self.n_complete:
            raise ValueError("The input has no complete rows to show.")
        if timeline:
            timeline.finish()
            self.alarmed = self._alarmed.rows()
        self.sample = self._sample.rows()
        self.extremes = self._extremes.ranked()
        self.outliers = self._outliers.ranked()
        self.farthest = self._farthest.rows()["priority"]

    def _add(self, block: Block, scores: Array, measures: Columns) -> None:
        def measured(places: np.ndarray) -> Columns:
            axes = {axis: scores[places, number - 1] for axis, number in zip("xy", self.components, strict=False)}
            return {"row": block.start + places, **axes, **rows_of(measures, places)}

        def labelled(places: np.ndarray) -> Columns:
            return measured(places) | ({"label": self.colouring.values.of(block)[places]} if self.colouring else {})

        def whole(places: np.ndarray) -> Columns:
            ids = {"ids": block.carried[places, self.ids]} if self.ids else {}
            return measured(places) | ids | {"values": to_dense(to_host(rows_at(block.values, places)))}

        is_complete = ~np.isnan(measures["t2"])
        self.n_rows += len(block)
        self.n_complete += int(np.count_nonzero(is_complete))
        self.n_t2_alarms += int(np.count_nonzero(measures["t2_alarm"] & is_complete))
        self.n_spe_alarms += int(np.count_nonzero(measures["spe_alarm"] & is_complete))

        weights = self.pca.explained_variance_ if self.pca.whiten else np.ones(scores.shape[1])
        squares = np.square(scores, dtype=np.float64) @ weights + measures["spe"]
        self.variation += float(squares.sum(where=is_complete))
        self._farthest.offer(squares, lambda _: {})

        severity = np.where(is_complete, np.fmax(*self.excess(measures)), np.nan)
        self._extremes.offer(severity, measured)
        self._outliers.offer(severity, whole)

        luck = np.where(is_complete, self._rng.random(len(block)), np.nan)
        self._sample.offer(luck, labelled)
        if self.timeline:
            self._alarmed.offer(luck * has_alarm(measures), whole)

    def excess(self, measures: Columns) -> tuple[Floats, Floats]:
        """T² and SPE as multiples of their limits. A constant column that has moved outranks any ordinary row."""
        limits = self.monitor.limits
        t2_unit = limits.t2 if limits.t2 < np.inf else max(1, self.monitor.model.rank)
        with np.errstate(invalid="ignore"):
            spe_excess = measures["spe"] / (limits.spe or np.inf)
        has_moved = measures["spe_alarm"] & ~(spe_excess > 1)
        return measures["t2"] / t2_unit, np.where(has_moved, MOVED_EXCESS, spe_excess)


def judged_blocks(view: FittedView, source: Source, monitor: Monitor) -> Iterator[tuple[Block, Array, Columns]]:
    """Each block of input, with its scores and the columns of `PCA.diagnose`."""
    max_rows = min(BLOCK_ROWS, max(1, BLOCK_BYTES // max(8, source.row_bytes)))
    for block, (scores, found) in measured_blocks(monitor, view.whiten, view.options, source, max_rows):
        yield block, scores, monitor.judge(found)


def _largest(values: Floats, count: int) -> np.ndarray:
    """The places of the largest values, in rising order of place."""
    return np.sort(np.argpartition(values, -count)[-count:]) if len(values) > count else np.arange(len(values))


def joined(parts: list[Columns]) -> Columns:
    """The parts end to end. Their columns are NumPy's, but for labels and ids, which are polars'."""
    joins: dict[str, Any] = {"label": pl.concat, "ids": pl.concat}
    return {name: joins.get(name, np.concatenate)([part[name] for part in parts]) for name in parts[0]}


def _checked_components(components: Sequence[int], n_kept: int) -> tuple[int, ...]:
    if tuple(components) == (1, 2):
        return (1, 2)[:n_kept]
    if len(components) != 2 or not all(number in range(1, n_kept + 1) for number in components):
        raise ValueError(f"components takes two numbers from 1 to {n_kept}, such as (1, 2), but got {components}.")
    return tuple(components)

"""Outliers: each row's Hotelling T² within the components, and its squared prediction error (SPE) outside them."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from pca_gpu.analysis.diagnostics.monitor import ALARMS, COLUMNS, Monitor
from pca_gpu.analysis.diagnostics.subspace import per_model
from pca_gpu.analysis.selection import rearranged
from pca_gpu.core.accuracy import Accuracy
from pca_gpu.core.arrays import TINY, Block, Floats, Mask
from pca_gpu.core.model import Model
from pca_gpu.core.options import Options
from pca_gpu.core.variation import LEAST_FREEDOM, T2, RowSample, Variation, by_count
from pca_gpu.passes import executors
from pca_gpu.passes.apply import Application, side_by_side
from pca_gpu.passes.missing import rows_with_no_finite_sum, zeroed
from pca_gpu.passes.row_maps import Scores
from pca_gpu.passes.rows import Rows
from pca_gpu.sources import as_source
from pca_gpu.sources.base import Source

if TYPE_CHECKING:
    import polars as pl

    from pca_gpu.estimator.fitted import FittedView

__all__ = ["COLUMNS"]

MOST_GAPPY_COMPONENTS = 32  # with which a sample of incomplete rows is measured; the work grows as their cube
GAPPY_ROWS_PER_COMPONENT = 8  # with fewer, such rows vary unlike those of a complete fit
CALIBRATION_CELLS = 1 << 20  # of scores, that are measured at a time


def monitor_for(view: "FittedView", dtype: np.dtype, alpha: float) -> Monitor:
    """The monitor of a fitted model, for rows of this dtype."""
    variation = variation_of(view.model, view.fit_options, view.accuracy)
    are_genotypes = view.fit_options.standardize == "binomial"  # most new samples have an allele that the fit lacked
    return Monitor(view.model, view.accuracy, dtype, alpha, view.options.gaps, variation, not are_genotypes)


def diagnose(view: "FittedView", source: Source, alpha: float) -> "pl.DataFrame":
    """The table of `PCA.diagnose`."""
    monitor = monitor_for(view, source.dtype, alpha)
    return _to_frame(monitor, view.options, distances(view, source, monitor))


def distances(view: "FittedView", source: Source, monitor: Monitor) -> Floats:
    """What `monitor` measures, for all rows, on the host."""
    parts = Application(monitor, view.options).to_host(source)
    return parts[0] if len(parts) == 1 else np.concatenate([part.T for part in parts], axis=1).T


def measured_blocks(
    monitor: Monitor, whiten: bool, options: Options, source: Source, max_rows: float = np.inf
) -> Iterator[tuple[Block, list[Floats]]]:
    """In one read: each block of input, with its scores as `transform` gives them and what `monitor` measures."""
    applications = Application(Scores(monitor.model, whiten), options), Application(monitor, options)
    return side_by_side(applications, applications[1].rows(source), max_rows)


def diagnosed_blocks(
    view: "FittedView", scores: Scores, options: Options, alpha: float, source: Source
) -> Iterator[Block]:
    """Blocks of scores, whose `carried` frames have gained the columns of `PCA.diagnose`."""
    monitor = monitor_for(view, source.dtype, alpha)
    job = partial(_diagnosed, monitor, scores, options)
    return executors.map_blocks(Application(monitor, options).rows(source), job, scores.n_columns + len(COLUMNS))


@per_model
def variation_of(model: Model, options: Options, accuracy: Accuracy) -> Variation | None:
    """How the distances vary among the rows of the fit, or of `calibrate`. None if that is not known."""
    parts = model.sample.variations(model)
    if model.sample.parts and (sampled := _variation_of_sample(model, options, accuracy)):
        parts.append(sampled.fitted_to(model))
    return Variation.pooled(parts) if parts else None


def calibrated(view: "FittedView", source: Source) -> Model:
    """The model with its limits taken from these rows."""
    model = view.model
    monitor = monitor_for(view, source.dtype, alpha=0.01)
    blocks = _by_count(monitor, view.options, source, CALIBRATION_CELLS // (model.rank + 1))
    parts = [Variation.of_new_rows(model, found, np.ones(known.sum())) for known, found in blocks if known.any()]
    if sum(part.weight for part in parts) < LEAST_FREEDOM:
        raise ValueError(
            f"calibrate needs at least {LEAST_FREEDOM} normal rows that can be scored, and does best with a thousand."
        )
    return replace(model, sample=RowSample(measured=(Variation.pooled(parts),)))


def _variation_of_sample(model: Model, options: Options, accuracy: Accuracy) -> Variation | None:
    values, weights = model.sample.joined()
    values = values if model.empty is None else zeroed(values, model.empty)
    values = values.astype(np.float64) if values.dtype.kind == "f" else values
    model = replace(model, preprocessing=None)  # the steps have been done
    has_gaps = rows_with_no_finite_sum(values)
    is_gappy = has_gaps.mean() > 0.5
    if is_gappy:
        count = min(
            model.rank, MOST_GAPPY_COMPONENTS, int(model.live.sum()) // 2, model.n_rows // GAPPY_ROWS_PER_COMPONENT
        )
        model = rearranged(model, np.arange(count), np.ones(count))
    else:
        values, weights = values[np.flatnonzero(~has_gaps)], weights[~has_gaps]
    missing = options.missing if options.gaps.counts_incomplete_rows else "pairwise"
    options = replace(options, missing=missing, device="cpu", memory_limit=None, progress=False)
    variation = None
    # Putting an incomplete row on the scale of a complete one takes the variation, so a first round estimates that.
    for _ in range(1 + is_gappy):
        monitor = Monitor(model, accuracy, values.dtype, 0.01, options.gaps, variation and variation.fitted_to(model))
        is_known, found = zip(*_by_count(monitor, options, as_source(values)), strict=True)
        variation = Variation.of_fitted_rows(model, np.concatenate(found, -1), weights[np.concatenate(is_known)])
    return variation


def _by_count(
    monitor: Monitor, options: Options, source: Source, max_rows: float = np.inf
) -> Iterator[tuple[Mask, Floats]]:
    """For each block: which rows could be measured, and their distances for each count of components."""
    for _, (scores, found) in measured_blocks(monitor, False, options, source, max_rows):
        is_known = np.isfinite(found.sum(axis=1))
        t2, spe = found[is_known, :2].T
        distances = by_count(monitor.model, scores[is_known], spe)
        distances[T2] *= t2 / np.maximum(distances[T2, -1], TINY)  # which differ in a row that has gaps
        yield is_known, distances


def _diagnosed(monitor: Monitor, scoring: Scores, options: Options, rows: Rows) -> Iterator[Block]:
    applications = Application(scoring, options), Application(monitor, options)
    for block, (scores, found) in side_by_side(applications, rows):
        frame = _to_frame(monitor, options, found)
        if block.carried is not None and block.carried.width:
            frame = block.carried.hstack(frame)
        yield replace(block, values=scores, carried=frame)


def _to_frame(monitor: Monitor, options: Options, found: Floats) -> "pl.DataFrame":
    import polars as pl

    frame = pl.DataFrame([pl.Series(name, column) for name, column in monitor.judge(found).items()])
    if options.gaps.allows_gaps:  # a row that was not measured gets no verdict
        frame = frame.with_columns(pl.when(pl.col("t2").is_not_nan()).then(pl.col(name)) for name in ALARMS)
    return frame

"""Outliers: each row's Hotelling T² within the components, and its squared prediction error (SPE) outside them."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from pca_gpu.analysis.diagnostics.monitor import ALARMS, COLUMNS, Monitor
from pca_gpu.core.arrays import Floats
from pca_gpu.core.blocks import Block
from pca_gpu.core.options import Options
from pca_gpu.passes import executors
from pca_gpu.passes.apply import Application, side_by_side
from pca_gpu.passes.row_maps import Scores
from pca_gpu.passes.rows import Rows
from pca_gpu.sources.base import Source

if TYPE_CHECKING:
    import polars as pl

    from pca_gpu.estimator.fitted import FittedState

__all__ = ["COLUMNS", "diagnose", "diagnosed_blocks", "distances", "measured_blocks", "monitor_for"]


def monitor_for(pca: "FittedState", dtype: np.dtype, alpha: float) -> Monitor:
    return Monitor(pca._model, pca._state.accuracy, dtype, alpha, pca._options().gaps)


def diagnose(pca: "FittedState", source: Source, alpha: float) -> "pl.DataFrame":
    monitor = monitor_for(pca, source.dtype, alpha)
    return _to_frame(monitor, pca._options(), distances(pca, source, monitor))


def distances(pca: "FittedState", source: Source, monitor: Monitor) -> Floats:
    """What `monitor` measures, for all rows, on the host."""
    parts = Application(monitor, pca._options()).to_host(source)
    return parts[0] if len(parts) == 1 else np.concatenate([part.T for part in parts], axis=1).T


def measured_blocks(
    monitor: Monitor, whiten: bool, options: Options, source: Source, max_rows: float = np.inf
) -> Iterator[tuple[Block, list[Floats]]]:
    """In one read: each block of input, with its scores as `transform` gives them and what `monitor` measures."""
    applications = _scoring_and_measuring(monitor, Scores(monitor.model, whiten), options)
    return side_by_side(applications, applications[1].rows(source), max_rows)


def diagnosed_blocks(
    pca: "FittedState", scores: Scores, options: Options, alpha: float, source: Source
) -> Iterator[Block]:
    """Blocks of scores, whose `carried` frames have gained the columns of `PCA.diagnose`."""
    monitor = monitor_for(pca, source.dtype, alpha)
    job = partial(_diagnosed, monitor, scores, options)
    return executors.map_blocks(Application(monitor, options).rows(source), job, pca.n_components_ + len(COLUMNS))


def _scoring_and_measuring(monitor: Monitor, scores: Scores, options: Options) -> list[Application]:
    return [Application(scores, options), Application(monitor, options)]


def _diagnosed(monitor: Monitor, scoring: Scores, options: Options, rows: Rows) -> Iterator[Block]:
    for block, (scores, found) in side_by_side(_scoring_and_measuring(monitor, scoring, options), rows):
        frame = _to_frame(monitor, options, found)
        if block.carried is not None and block.carried.width:
            if taken := [name for name in COLUMNS if name in block.carried.columns]:
                raise ValueError(f"The input has a column {taken[0]!r}, as the diagnostics do. Rename or remove it.")
            frame = block.carried.hstack(frame)
        yield replace(block, values=scores, carried=frame)


def _to_frame(monitor: Monitor, options: Options, found: Floats) -> "pl.DataFrame":
    import polars as pl

    frame = pl.DataFrame([pl.Series(name, column) for name, column in monitor.judge(found).items()])
    if options.gaps.allows_gaps:  # a row that was not measured gets no verdict
        frame = frame.with_columns(pl.when(pl.col("t2").is_not_nan()).then(pl.col(name)) for name in ALARMS)
    return frame

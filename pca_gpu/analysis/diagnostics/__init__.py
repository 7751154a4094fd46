"""Outliers: each row's Hotelling T² within the components, and its squared prediction error (SPE) outside them."""

import operator
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from pca_gpu.analysis.diagnostics.monitor import ALARMS, COLUMNS, Monitor
from pca_gpu.analysis.empty_rows import unless_empty
from pca_gpu.core.arrays import Floats, float_dtype
from pca_gpu.core.blocks import Block
from pca_gpu.core.options import Options
from pca_gpu.passes.apply import Scores, backend_to_map, input_blocks, write_block
from pca_gpu.passes.data import block_rows
from pca_gpu.passes.tasks import blocks_from, reduced, task_for
from pca_gpu.sources.base import Source

if TYPE_CHECKING:
    import polars as pl

    from pca_gpu.estimator.fitted import FittedState

__all__ = ["COLUMNS", "diagnose", "diagnosed_blocks", "distances", "measured_blocks", "monitor_for"]


def monitor_for(pca: "FittedState", dtype: np.dtype, alpha: float) -> Monitor:
    return Monitor(pca._model, pca._state.accuracy, dtype, alpha)


def diagnose(pca: "FittedState", source: Source, alpha: float) -> "pl.DataFrame":
    monitor = monitor_for(pca, source.dtype, alpha)
    return _to_frame(monitor, pca._options(), distances(pca, source, monitor))


def distances(pca: "FittedState", source: Source, monitor: Monitor) -> Floats:
    """What `monitor` measures, for all rows, on the host."""
    parts = reduced(source, task_for(source, partial(_measure, monitor), pca._options()), operator.add)
    return parts[0] if len(parts) == 1 else np.concatenate([part.T for part in parts], axis=1).T


def _measure(monitor: Monitor, options: Options, source: Source) -> list[Floats]:
    backend = backend_to_map(source, monitor, options)
    row_map = unless_empty(monitor, options)
    parts = [monitor.empty(source.n_rows or 0)]
    with source.owner.active(), backend.active():
        for block in input_blocks(source, options, block_rows(source, backend)):
            if source.n_rows is None:
                out = monitor.empty(len(block))
                parts.append(out)
            else:
                out = parts[0][block.rows]
            write_block(backend, block, source, row_map, options, out)
    return parts


def measured_blocks(
    monitor: Monitor, whiten: bool, options: Options, source: Source, max_rows: float = np.inf
) -> Iterator[tuple[Block, Floats, Floats]]:
    """In one read: each block of input, its scores as `transform` gives them, and what `monitor` measures."""
    scoring = Scores(monitor.model, whiten)
    dtype = float_dtype(source.dtype)
    backend = backend_to_map(source, monitor, options)
    result_row_bytes = dtype.itemsize * scoring.n_columns + np.float64().itemsize * monitor.n_columns
    max_rows = min(max_rows, block_rows(source, backend), max(1, backend.block_bytes // 2 // result_row_bytes))
    for block in input_blocks(source, options, int(max_rows)):
        scores = np.empty((len(block), scoring.n_columns), dtype)
        found = monitor.empty(len(block))
        with source.owner.active(), backend.active():
            write_block(backend, block, source, scoring, options, scores)
            write_block(backend, block, source, unless_empty(monitor, options), options, found)
        yield block, scores, found


def diagnosed_blocks(pca: "FittedState", source: Source, alpha: float = 0.01) -> Iterator[Block]:
    """Blocks of scores, whose `carried` frames have gained the columns of `PCA.diagnose`."""
    source = pca._rows(source)
    job = partial(_diagnosed, monitor_for(pca, source.dtype, alpha), pca.whiten)
    return blocks_from(source, job, pca._options(), pca.n_components_ + len(COLUMNS))


def _diagnosed(monitor: Monitor, whiten: bool, options: Options, source: Source) -> Iterator[Block]:
    for block, scores, found in measured_blocks(monitor, whiten, options, source):
        frame = _to_frame(monitor, options, found)
        if block.carried is not None and block.carried.width:
            if taken := [name for name in COLUMNS if name in block.carried.columns]:
                raise ValueError(f"The input has a column {taken[0]!r}, as the diagnostics do. Rename or remove it.")
            frame = block.carried.hstack(frame)
        yield replace(block, values=scores, carried=frame)


def _to_frame(monitor: Monitor, options: Options, found: Floats) -> "pl.DataFrame":
    import polars as pl

    frame = pl.DataFrame([pl.Series(name, column) for name, column in monitor.judge(found).items()])
    if options.missing != "raise":  # a row that was not measured gets no verdict
        frame = frame.with_columns(pl.when(pl.col("t2").is_not_nan()).then(pl.col(name)) for name in ALARMS)
    return frame

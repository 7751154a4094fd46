"""Each feature's part in a row's T² and SPE."""

from collections.abc import Sequence

import numpy as np

from pca_gpu.analysis.diagnostics.monitor import Monitor
from pca_gpu.backends import open_backend
from pca_gpu.backends.cpu.plain import centre
from pca_gpu.core.arrays import Array, Block, Floats, rows_at, to_dense, to_host
from pca_gpu.passes.incomplete import piece_rows
from pca_gpu.passes.missing import filled
from pca_gpu.passes.rows import COPIED_BLOCK_BYTES
from pca_gpu.passes.steps import Step, through
from pca_gpu.sources.base import Source

MOST_CELLS = 10_000_000  # each is a line of a frame, which at this size takes about half a gigabyte


def contributions(monitor: Monitor, rows: Array) -> tuple[Floats, Floats]:
    """For dense host rows, two matrices of their shape, whose rows add up to T² and to SPE. A gap has no part."""
    gaps = np.isnan(rows)
    parts = _of_complete_rows(monitor, filled(rows, monitor.model.mean) if gaps.any() else rows)
    is_unknown = gaps.any(axis=1)
    if monitor.gaps.counts_incomplete_rows:
        backend = open_backend("cpu", compiled=False)
        incomplete = np.flatnonzero(is_unknown)
        drift = parts[1] * (1 - monitor.subspace(careful=True).counted)
        step = piece_rows(monitor.model, backend)
        for some in np.split(incomplete, range(step, len(incomplete), step)) if len(incomplete) else []:
            for column, measured in monitor.from_other_cells(backend, rows[some]).items():
                parts[column][some] = measured.parts() + (drift[some] if column else 0)
        is_unknown = gaps[:, monitor.model.used].all(axis=1)
    for matrix in parts:
        matrix[is_unknown] = np.nan
    return parts


def _of_complete_rows(monitor: Monitor, rows: Array) -> tuple[Floats, Floats]:
    model = monitor.model
    subspace = monitor.subspace(careful=True)
    centred = centre(rows, model.centring, "float64")
    n_axes = model.rank
    with np.errstate(all="ignore"):
        scores = centred @ subspace.whitening
        residuals = centred - scores[:, : len(subspace.axes)] @ subspace.axes
        squares = residuals**2 * subspace.counted
        if model.centered:
            moves = centred[:, subspace.constant]
            squares[:, subspace.constant] = moves**2 * (np.abs(moves) > subspace.tolerance)
        return (scores[:, :n_axes] @ model.components[:n_axes]) ** 2, squares


def chosen_rows(source: Source, rows: int | Sequence[int] | None, steps: list[Step]) -> tuple[np.ndarray, Array]:
    """The numbers of the rows, or of all, and their values after the steps. It reads no further than the last."""
    if rows is None:
        _check_size(source.n_rows or 0, source)
        values = _read_rows(source, None, steps)
        return np.arange(len(values)), values
    numbers = _checked_numbers(rows, source)
    _check_size(len(numbers), source)
    wanted = np.unique(numbers)
    return numbers, _read_rows(source, wanted, steps)[np.searchsorted(wanted, numbers)]


def _read_rows(source: Source, wanted: np.ndarray | None, steps: list[Step]) -> Array:
    """The rows with these rising numbers, or all of them."""
    parts = [np.empty((0, source.n_features), np.bool_)]  # which joins any dtype without widening it
    n_read = 0
    block_rows = max(1, int(COPIED_BLOCK_BYTES // max(np.float64().itemsize, source.row_bytes)))
    with source.owner.active():
        for block in source.blocks(block_rows):
            n_read = block.rows.stop
            if wanted is None:
                _check_size(n_read, source)
                numbers = np.arange(block.start, n_read)
            else:
                numbers = wanted[(wanted >= block.start) & (wanted < n_read)]
            if len(numbers):
                parts.append(_after(steps, block, numbers, source))
            if wanted is not None and n_read > wanted.max(initial=0):
                break
    if wanted is not None and (wanted >= n_read).any():
        raise ValueError(f"There is no row {wanted[-1]}: the input has {n_read} rows, counted from 0.")
    return np.concatenate(parts)


def _after(steps: list[Step], block: Block, numbers: np.ndarray, source: Source) -> Array:
    """These rows of a block, dense and on the host."""
    values = to_dense(to_host(rows_at(block.values, numbers - block.start)))
    try:
        return through(steps, Block(values), source).values
    except ValueError as error:
        unplaced = error  # it names a row by its place among the chosen
    for number, row in zip(numbers.tolist(), values, strict=True):
        through(steps, Block(row[None], number), source)
    raise unplaced


def _checked_numbers(rows: int | Sequence[int], source: Source) -> np.ndarray:
    numbers = np.atleast_1d(np.asarray(rows))
    if numbers.ndim == 1 and numbers.dtype == bool and source.n_rows in (None, len(numbers)):
        return np.flatnonzero(numbers)
    if numbers.ndim != 1 or (len(numbers) and (numbers.dtype.kind not in "iu" or numbers.min() < 0)):
        raise ValueError("rows takes row numbers, counted from 0, or one true or false for each row.")
    return numbers.astype(np.int64)


def _check_size(n_rows: int, source: Source) -> None:
    if n_rows * source.n_features > max(MOST_CELLS, source.n_features):
        raise ValueError(
            f"Contributions take a line for each row and feature, and at most {MOST_CELLS:,} lines. "
            "Choose fewer rows, as in rows=[3, 17]."
        )

"""Finding, dropping and filling the missing cells (NaN) of a block, on whichever device holds it."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import issparse

from pca_gpu.core.arrays import Floats, Matrix, namespace, to_host, unpacked
from pca_gpu.core.blocks import Block
from pca_gpu.core.observed import Observed
from pca_gpu.sources.base import Source
from pca_gpu.sources.wrappers import first_row


def incomplete_rows(block: Block, source: Source, allow_nan: bool) -> NDArray[np.bool_] | None:
    """Which rows have a missing cell; None if none has. Infinity, or a NaN that is not allowed, is an error."""
    if block.values.dtype.kind != "f":
        return None
    block = replace(block, values=unpacked(block.values))
    values, xp = block.values, namespace(block.values)
    with np.errstate(all="ignore"):  # a row's sum is the quickest sign of trouble
        by_product = xp is np and values.dtype.itemsize >= 4
        sums = values @ np.ones(values.shape[1], values.dtype) if by_product else values.sum(axis=1)
    suspects = ~to_host(xp.isfinite(sums))
    if not suspects.any():
        return None
    rows, found = only_rows(block, suspects).values, np.flatnonzero(suspects)
    cells = rows.data if issparse(rows) else rows
    refused = xp.isinf(cells) if allow_nan else ~xp.isfinite(cells)
    if bool(refused.any()):
        place = int(xp.argmax(refused))
        row, column = (
            (int(_row_of_entries(rows)[place]), int(rows.indices[place]))
            if issparse(rows)
            else divmod(place, rows.shape[1])
        )
        where = source.locate(first_row(source) + block.start + int(found[row]), column)
        if np.isnan(float(rows[row, column])):
            raise ValueError(
                f"Input contains NaN, a missing value, at {where}. Pass missing='drop' to leave out incomplete "
                "rows or missing='mean' to fill the gaps (--missing on the command line)."
            )
        raise ValueError(f"Input contains infinity at {where}. Replace it with a number, or with NaN if it is missing.")
    gaps = xp.isnan(cells)
    if issparse(rows):
        suspects[found] = np.bincount(_row_of_entries(rows)[gaps], minlength=len(found)) > 0
    else:
        suspects[found] = to_host(gaps.any(axis=1))
    return suspects if suspects.any() else None


def only_rows(block: Block, keep: NDArray[np.bool_]) -> Block:
    values, rows = unpacked(block.values), np.flatnonzero(keep)
    if isinstance(values, np.ndarray) and values.flags.c_contiguous:
        values = values.take(rows, axis=0)  # several times as fast as indexing, on short rows
    else:
        values = values[namespace(values).asarray(rows)]
    weights = None if block.weights is None else block.weights[keep]
    gaps = None if block.gaps is None else block.gaps[keep]
    return Block(values, block.start, weights, gaps=gaps, columns=block.columns)


def empty_rows(block: Block) -> NDArray[np.bool_] | None:
    """Which rows have every cell missing; None if none has."""
    values = unpacked(block.values)
    if issparse(values):  # a cell that is not stored is zero
        empty = np.bincount(_row_of_entries(values)[np.isnan(values.data)], minlength=len(block)) == values.shape[1]
    else:
        empty = to_host(namespace(values).isnan(values).all(axis=1))
    return empty if empty.any() else None


def filled(values: Matrix, fill: Floats) -> Matrix:
    """A float64 copy with each missing cell set to its column's `fill`."""
    values = unpacked(values)
    if issparse(values):
        data = np.where(np.isnan(values.data), fill[values.indices], values.data)
        return type(values)((data, values.indices, values.indptr), values.shape)
    xp = namespace(values)
    return xp.where(xp.isnan(values), xp.asarray(fill), values)


def observed(block: Block) -> Observed:
    values, n_features = unpacked(block.values), block.values.shape[1]
    weights = np.ones(len(block)) if block.weights is None else block.weights
    xp = namespace(values)
    if issparse(values):
        gaps, entry_weights = np.isnan(values.data), weights[_row_of_entries(values)]
        full = np.bincount(values.indices, minlength=n_features) == len(block)
        unstored = np.where(full, 0, weights.sum() - np.bincount(values.indices, entry_weights, n_features))
        weight = unstored + np.bincount(values.indices, entry_weights * ~gaps, n_features)

        def total(about: Any) -> Any:
            deviations = np.where(gaps, 0, values.data - about[values.indices])
            return np.bincount(values.indices, entry_weights * deviations, n_features) - unstored * about
    else:
        gaps, row_weights = xp.isnan(values), xp.asarray(weights)
        weight = row_weights @ (~gaps).astype(np.float64)

        def total(about: Any) -> Any:
            return row_weights @ xp.where(gaps, 0.0, values - about)

    mean = xp.zeros(n_features)
    for _ in range(2):  # the second round makes a constant column's mean exactly that constant
        mean = mean + total(mean) / xp.maximum(weight, 1e-300)
    return Observed(to_host(mean), to_host(weight), int(gaps.sum()))


def _row_of_entries(rows: Matrix) -> NDArray[np.intp]:
    return np.repeat(np.arange(rows.shape[0]), np.diff(rows.indptr))

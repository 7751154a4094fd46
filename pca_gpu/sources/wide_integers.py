"""Integers beyond 2^53, which a block must round if it also holds decimals or gaps."""

from collections.abc import Generator, Iterable, Sequence

import numpy as np

from pca_gpu.core.accuracy import STRICT_NULL_RATIO
from pca_gpu.core.arrays import Array, Block, Mask
from pca_gpu.sources.base import Source
from pca_gpu.sources.read_options import listing

# Rounding n values to steps of s moves their variance by up to about 10 s / (range * sqrt(n)), and by (s / range)^2.
FEWEST_STEPS = 1e9
MOST_AVERAGED = 10**8
RANGE_IN_DEVIATIONS = 4
EXACT_UP_TO = 2**53  # float64 holds every integer up to here


def is_wide(dtype: np.dtype) -> bool:
    return dtype.kind in "iu" and dtype.itemsize == 8


def wide_columns(source: Source) -> range:
    """All of its columns if it is stored as 64-bit integers, and otherwise none."""
    return range(source.n_features if is_wide(source.dtype) else 0)


def unrounded(blocks: Iterable[Block], source: Source, columns: Sequence[int]) -> Generator[Block, None, None]:
    """The blocks, and then an error if rounding has cost these integer columns the accuracy promised."""
    spread = _HugeColumns(columns)
    for block in blocks:
        if len(spread.columns) and len(block):
            spread.add(block.values)
        yield block
    if spread.is_rounded and (lost := spread.are_lost()).any():
        names = source.feature_names or source.columns.numbered or range(source.n_features)
        raise ValueError(
            f"Column {listing(names[column] for column in spread.columns[lost])} holds integers near "
            f"{spread.sizes[lost].max():.3g} that differ by too little to be stored as floats, as decimals or gaps "
            "beside them require. Subtract the smallest value from each such column, or leave it out."
        )


class _HugeColumns:
    """How far huge columns vary: each alone, and in combination, as the end of an event does from its start."""

    def __init__(self, columns: Sequence[int]) -> None:
        self.columns = np.array(columns, int)
        self.is_rounded = False
        self._n_rows = 0
        self._n_complete = 0  # the rows that have all of these columns
        self._extremes = np.full((2, len(columns)), np.nan)
        self._triangle: Array = np.empty((0, 1 + len(columns)))  # those rows' QR factor, after a column of ones

    def add(self, values: Array) -> None:
        # A column with one modest value is either exact or spread far enough.
        is_huge = ~(np.abs(values[0, self.columns].astype(float)) < EXACT_UP_TO / 2)
        self.columns = self.columns[is_huge]
        cells = values[:, self.columns].astype(float)
        self.is_rounded |= bool(is_huge.any()) and values.dtype.kind == "f"
        self._n_rows += len(cells)
        seen = np.concatenate([self._extremes[:, is_huge], cells])
        self._extremes = np.stack([np.fmin.reduce(seen), np.fmax.reduce(seen)])
        complete = cells[np.isfinite(cells).all(axis=1)]
        self._n_complete += len(complete)
        rows = np.column_stack([np.ones(len(complete)), complete])
        self._triangle = np.linalg.qr(np.concatenate([self._triangle[:, [True, *is_huge]], rows]), mode="r")

    @property
    def sizes(self) -> Array:
        return np.abs(self._extremes).max(axis=0)

    def are_lost(self) -> Mask:
        low, high = self._extremes
        is_beyond = self.sizes >= EXACT_UP_TO
        step = np.spacing(self.sizes)
        lost = is_beyond & _are_too_few((high - low) / step, self._n_rows)
        if lost.any() or is_beyond.sum() < 2 or self._n_complete < 2:
            return lost
        centred = self._triangle[1:, 1:][:, is_beyond] / step[is_beyond]
        _, roots, combinations = np.linalg.svd(centred, full_matrices=False)
        is_thin = _are_too_few(RANGE_IN_DEVIATIONS * roots / self._n_complete**0.5, self._n_complete)
        is_thin &= roots > STRICT_NULL_RATIO**0.5 * roots[0]  # a null component, as of two equal columns, loses nothing
        lost[is_beyond] = (combinations[is_thin] ** 2 > 0.5 / len(centred.T)).any(axis=0)  # their main columns
        return lost


def _are_too_few(n_steps: Array, n_rows: int) -> Mask:
    """Whether rounding so many values, over a range of so many steps, could break the promise for their variance."""
    return (n_steps * min(n_rows, MOST_AVERAGED) ** 0.5 < FEWEST_STEPS) & (n_rows > 1)

"""Integers beyond 2^53, which a block must round if it also holds decimals or gaps."""

from collections.abc import Generator, Iterable, Sequence

import numpy as np

from pca_gpu.core.blocks import Block
from pca_gpu.sources.base import Source

# Rounding n values to steps of s moves their variance by up to about 10 s / (range * sqrt(n)), and by (s / range)^2.
FEWEST_STEPS = 1e9
MOST_AVERAGED = 10**8
EXACT_UP_TO = 2**53  # float64 holds every integer up to here


def is_wide(dtype: np.dtype) -> bool:
    return dtype.kind in "iu" and dtype.itemsize == 8


def wide_columns(source: Source) -> range:
    """All of its columns if it is stored as 64-bit integers, and otherwise none."""
    return range(source.n_features if is_wide(source.dtype) else 0)


def unrounded(blocks: Iterable[Block], source: Source, columns: Sequence[int]) -> Generator[Block, None, None]:
    """The blocks, and then an error if rounding has cost one of these integer columns the accuracy promised."""
    if not len(columns):
        yield from blocks
        return
    watched = np.array(columns, int)
    low = np.full(source.n_features, np.nan)
    high = np.full(source.n_features, np.nan)
    n_rows = 0
    is_rounded = False
    for block in blocks:
        if len(watched) and len(block):
            # A column with one modest value is either exact or spread far enough.
            is_modest = np.abs(block.values[0, watched].astype(float)) < EXACT_UP_TO / 2
            watched = watched[~is_modest]
            cells = block.values[:, watched]
            low[watched] = np.fmin(low[watched], np.fmin.reduce(cells))
            high[watched] = np.fmax(high[watched], np.fmax.reduce(cells))
            n_rows += len(block)
            is_rounded |= cells.dtype.kind == "f"
        yield block
    if is_rounded and n_rows > 1:
        for column in watched.tolist():
            _check_spread(source, column, (low[column], high[column]), n_rows)


def _check_spread(source: Source, column: int, extremes: tuple[float, float], n_rows: int) -> None:
    low, high = extremes
    size = max(-low, high)
    n_steps = (high - low) / np.spacing(size)
    if size >= EXACT_UP_TO and n_steps * min(n_rows, MOST_AVERAGED) ** 0.5 < FEWEST_STEPS:
        names = source.feature_names or source.columns.numbered
        name = repr(names[column]) if names else column
        raise ValueError(
            f"Column {name} holds integers near {size:.3g} that differ by too little to be stored as floats, as "
            "decimals or gaps beside them require. Subtract its smallest value from it, or leave it out."
        )

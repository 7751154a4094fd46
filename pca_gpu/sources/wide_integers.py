"""Integers beyond 2^53, which a block must round if it also holds decimals or gaps."""

from collections.abc import Generator, Iterable, Sequence

import numpy as np

from pca_gpu.core.blocks import Block
from pca_gpu.sources.base import Source

# Rounding n values to steps of s moves their variance by up to about 10 s / (range * sqrt(n)), and by (s / range)^2.
FEWEST_STEPS, MOST_AVERAGED = 1e9, 10**8


def is_wide(dtype: np.dtype) -> bool:
    return dtype.kind in "iu" and dtype.itemsize == 8


def unrounded(blocks: Iterable[Block], source: Source, columns: Sequence[int]) -> Generator[Block, None, None]:
    """The blocks, and then an error if rounding has cost one of these integer columns the accuracy promised."""
    watched, n_rows, is_rounded = np.array(columns, int), 0, False
    low, high = np.full((2, source.n_features if len(columns) else 0), np.nan)
    for block in blocks:
        if len(watched) and len(block):
            # A column with one modest value is either exact or spread far enough.
            watched = watched[~(np.abs(block.values[0, watched].astype(float)) < 2**52)]
            cells = block.values[:, watched]
            low[watched] = np.fmin(low[watched], np.fmin.reduce(cells))
            high[watched] = np.fmax(high[watched], np.fmax.reduce(cells))
            n_rows, is_rounded = n_rows + len(block), is_rounded or cells.dtype.kind == "f"
        yield block
    for column in watched.tolist() if is_rounded and n_rows > 1 else ():
        size, spread = max(-low[column], high[column]), high[column] - low[column]
        if size >= 2**53 and spread * min(n_rows, MOST_AVERAGED) ** 0.5 < FEWEST_STEPS * np.spacing(size):
            names = source.feature_names or source.numbered_columns
            name = repr(names[column]) if names else column
            raise ValueError(
                f"Column {name} holds integers near {size:.3g} that differ by too little to be stored as floats, as "
                "decimals or gaps beside them require. Subtract its smallest value from it, or leave it out."
            )

"""NumPy's masked arrays, whose masked cells are missing values."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pca_gpu.core.arrays import float_dtype
from pca_gpu.core.blocks import Block
from pca_gpu.sources.abilities import Rereadable
from pca_gpu.sources.base import Source
from pca_gpu.sources.memory.array import numpy_source
from pca_gpu.sources.wide_integers import unrounded, wide_columns

FILLED_CELLS = 2**21  # copied at a time, to put NaN in the gaps


def masked_source(masked: np.ma.MaskedArray) -> Source:
    unmasked = numpy_source(masked.data)
    return MaskedSource(masked, unmasked) if np.ma.is_masked(masked) else unmasked


class MaskedSource(Rereadable):
    def __init__(self, masked: np.ma.MaskedArray, unmasked: Source) -> None:
        self._masked = masked
        self._integer_columns = wide_columns(unmasked)
        self.n_rows, self.n_features = masked.shape
        self.dtype = float_dtype(unmasked.dtype)
        self.origin = unmasked.origin

    def blocks(self, max_rows: int) -> Iterator[Block]:
        step = min(max_rows, max(1, FILLED_CELLS // self.n_features))
        return unrounded(map(self._filled, Block(self._masked).pieces(step)), self, self._integer_columns)

    def _filled(self, block: Block) -> Block:
        return replace(block, values=np.asarray(block.values.astype(self.dtype).filled(np.nan)))

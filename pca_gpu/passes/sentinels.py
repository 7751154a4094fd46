"""Wild values: those so far beyond a column's ordinary spread that their squares drown the other rows' in rounding.

A sentinel such as 999999999 is the usual kind. In one column alone it does no harm, because every solver keeps each
column's own scale. In two or more, it hides the differences between those columns.
"""

from dataclasses import dataclass
from functools import lru_cache
from math import ceil
from typing import Any

import numpy as np

from pca_gpu._util.threads import serial_blas
from pca_gpu.backends.base import Backend
from pca_gpu.backends.cpu.plain import SMALL_CELLS
from pca_gpu.core.accuracy import accuracy_for
from pca_gpu.core.arrays import Array, Block, Floats, is_sparse, on_device, to_dense, to_host
from pca_gpu.core.maps import Affine
from pca_gpu.core.moments import Moments
from pca_gpu.passes.missing import only_rows

SAMPLE_ROWS = 32  # enough to show a column's ordinary spread
NARROW_FEATURES = 256  # up to here, merging the moments of each block costs little
MOST_SUSPECTS = 32  # rows of a block that are looked at cell by cell


@np.errstate(all="ignore")
def ordinary_spread(sample: Array) -> Floats:
    """About each column's range without its wild values, however many those are; infinite if the sample is constant.

    It is the median spacing of the distinct values, times their number.
    """
    spacings = np.diff(np.sort(sample.astype(np.float64), axis=0), axis=0, append=np.inf)
    spacings = np.sort(np.where(spacings > 0, spacings, np.inf), axis=0)
    n_spacings = np.isfinite(spacings).sum(axis=0)
    medians = spacings[np.maximum(n_spacings - 1, 0) // 2, np.arange(spacings.shape[1])]
    return medians * (n_spacings + 1)


def is_wild(distances: Floats, limits: Floats) -> bool:
    """Whether some row of `distances` is beyond the `limits` in two columns or more."""
    return bool((np.count_nonzero(distances > limits, axis=-1) >= 2).any())


@dataclass(frozen=True)
class _UsualRange:
    """Where each column's values lie, apart from the wild ones."""

    centre: Floats
    limits: Floats  # how far from it a value is wild


class WildScreen:
    """Finds the blocks that hold wild values, in rows that cannot be read again."""

    def __init__(self, backend: Backend, wild_from: float) -> None:
        self._backend = backend
        self._wild_from = wild_from
        self._ordinary: _UsualRange | None = None  # of the latest block that had no wild value

    def wants_moments(self, block: Block) -> bool:
        """Whether to measure the block first. For narrow rows on the CPU, a search takes as long as that does."""
        n_rows, n_features = block.values.shape
        is_long = n_features <= NARROW_FEATURES and n_rows * n_features > SMALL_CELLS
        return is_long and self._backend.name == "cpu" and block.weights is None

    @np.errstate(all="ignore")
    def finds_any(self, block: Block, moments: Moments | None) -> bool:
        """Whether the block as a whole is wild beside the one before it, or some of its rows are beside the others."""
        stride = ceil(len(block) / SAMPLE_ROWS)
        sample = _host_rows(block, np.arange(0, len(block), stride))
        centre = np.sort(sample, axis=0)[len(sample) // 2].astype(np.float64)
        own = _UsualRange(centre, self._wild_from * ordinary_spread(sample))
        earlier = self._ordinary or own
        limits = np.minimum(own.limits, earlier.limits)
        if is_wild(np.abs(centre - earlier.centre), limits):
            return True
        is_cleared = moments is not None and not is_wild(_reach(moments, centre), limits)
        suspects = np.empty(0, np.intp) if is_cleared else self._suspects(block, _UsualRange(centre, limits))
        if len(suspects) and is_wild(np.abs(_host_rows(block, suspects) - centre), limits):
            return True
        self._ordinary = _UsualRange(centre, np.where(np.isfinite(own.limits), own.limits, limits))
        return False

    def _suspects(self, block: Block, ordinary: _UsualRange) -> Array:
        """The rows that lie far out along one direction, which a single product finds."""
        values = block.values
        real: Any = np.float32 if accuracy_for(values.dtype).is_single else np.float64
        weights = (_direction(len(ordinary.centre)) / ordinary.limits).astype(real)
        centre = ordinary.centre.astype(real)
        if on_device(values):
            scores = self._backend.xp.empty((len(block), 1), real)
            self._backend.project(values, Affine(centre, weights[:, None], np.zeros(1, real)), scores)
        else:
            with serial_blas():
                scores = values @ weights - centre @ weights
        distances = abs(scores).ravel()
        if float(distances.max()) < 1:
            return np.empty(0, np.intp)
        distances = to_host(distances)
        suspects = np.flatnonzero(~(distances < 1))
        # Spread over the whole range, since the farthest may all be wild in one column only.
        farthest_first = suspects[np.argsort(-distances[suspects])]
        return np.sort(farthest_first[:: 1 + len(suspects) // MOST_SUSPECTS])


def _reach(moments: Moments, centre: Floats) -> Floats:
    """A bound on each column's distances from `centre`, since each square is a part of its sum of squares."""
    return np.nan_to_num(np.sqrt(moments.squares) + np.abs(moments.mean - centre), nan=np.inf)


@lru_cache(maxsize=8)
def _direction(n_features: int) -> Floats:
    """Positive, so that equal sentinels add up, and uneven, so that opposite ones do not cancel."""
    return np.random.default_rng(0).uniform(1, 10, n_features)


def _host_rows(block: Block, numbers: Array) -> Array:
    if not is_sparse(block.values):
        return to_host(block.values[numbers])
    return to_dense(only_rows(block, np.isin(np.arange(len(block)), numbers)).values)

"""Passes over the columns of wide data, a slab at a time."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from operator import iadd

import numpy as np
from scipy.sparse import issparse

from pca_gpu.backends.base import Centring, State
from pca_gpu.core.arrays import Array, to_host
from pca_gpu.core.blocks import Block
from pca_gpu.core.moments import Moments
from pca_gpu.core.precision import Precision
from pca_gpu.passes.data import Data
from pca_gpu.passes.missing import filled, only_rows
from pca_gpu.solvers.problem import centring_for, check_size
from pca_gpu.sources.abilities import ColumnReadable


class Columns:
    """The centred, scaled and weighted data ``Z``. Its column moments are a by-product of the first pass."""

    def __init__(self, data: Data) -> None:
        data.find_fill()
        self.data, self.backend, self.kept = data, data.backend, data.kept_rows()
        self.n_rows = data.source.n_rows or 0 if self.kept is None else int(self.kept.sum())
        count = self.n_rows if data.weights is None else float(data.weights[self.kept].sum())
        check_size(self.n_rows, count, data.source.n_features, data.options)
        origin, offset, squares, noise = self.backend.xp.zeros((4, data.source.n_features))
        self._moments = Moments(self.n_rows, count, origin, offset, squares, noise, "diagonal")
        self.precision = Precision.FLOAT64  # of the latest Gram matrix
        self._measured = False

    @cached_property
    def moments(self) -> Moments:
        """Of the columns, on the host. Only after a pass."""
        assert self._measured
        return self._moments.moved(to_host)

    def gram(self, precision: Precision, without: Array) -> Array:
        """``Z @ Z.T`` on the device, after the directions in the rows of `without` are taken out of each column."""
        backend = self.backend
        used = set()

        def add(total: Array, slab: Block, centring: Centring) -> Array:
            panel = backend.panel(slab, centring, precision.real)
            if len(without):
                panel -= without.T @ (without @ panel)
            used.add(backend.add_row_gram(total, panel, precision))
            return total

        # A slab several times as wide as it is tall makes the n x n additions cheap beside the product.
        width = min(6 * self.n_rows, 1 + backend.block_bytes // (8 * self.n_rows))
        totals = self._fold(lambda: backend.xp.zeros((self.n_rows, self.n_rows)), add, width)
        self.precision = min(used)
        return backend.symmetric(backend.merged(iadd, totals))

    def combine(self, precision: Precision, mixes: Array, out: Array) -> None:
        """Write ``mixes @ Z`` to `out`. Both are on the device."""
        matrix = self.backend.xp.ascontiguousarray(mixes.T, precision.real)

        def write(_: None, slab: Block, centring: Centring) -> None:
            product = self.backend.transposed_product(slab, centring, matrix)
            out[:, slab.start : slab.start + len(product)] = product.T

        self._fold(lambda: None, write)

    def _fold(
        self, start: Callable[[], State], step: Callable[[State, Block, Centring], State], width: int = 1
    ) -> list[State]:
        data, backend, n = self.data, self.backend, self.n_rows

        def on_slab(state: State, piece: Block) -> State:
            with np.errstate(over="ignore", invalid="ignore"):  # float32 may overflow, which the solver notices
                return step(state, *self._slab(piece))

        width = max(width, 2 * backend.panel_bytes // (8 * n))
        width -= width % 16 if width > 16 else 0  # so that each row of a panel is aligned
        with data.reading():
            per_block = max(1, backend.block_bytes // (data.source.dtype.itemsize * (data.source.n_rows or 1)))
            if data.source.device == backend.name != "cpu":
                per_block = width  # used in place
            assert isinstance(data.source, ColumnReadable)
            blocks = data.opened(data.source.column_blocks(per_block), data.source.n_features, "columns")
            lanes = backend.fold(blocks, start, on_slab, width, 16 * n * n + 8 * n * width)
        self._measured = True
        return lanes

    def _slab(self, piece: Block) -> tuple[Block, Centring]:
        """The columns that a piece of the transpose holds, on the device. Its `start` is the first of them."""
        values, columns, whole = piece.values.T, piece.rows, self._moments
        slab = Block(values.tocsr() if issparse(values) else values, piece.start, weights=self.data.weights)
        if self.kept is not None and self.n_rows < len(slab):
            slab = only_rows(slab, self.kept)
        if self.data.fill is not None and self.data.n_filled:
            slab = replace(slab, values=filled(slab.values, self.data.fill[columns]))
        slab = replace(slab, values=self.backend.put(slab.values))
        if not self._measured:
            found = self.backend.column_moments(slab)
            whole.origin[columns], whole.offset[columns] = found.origin, found.offset
            whole.spread[columns], whole.noise[columns] = found.spread, found.noise
        return slab, centring_for(whole.moved(lambda array: array[columns]), self.data.options)

"""The passes of the wide solver, which read all of the rows and a few of the columns at a time."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from operator import iadd

import numpy as np
from scipy.sparse import issparse

from pca_gpu.backends.base import State
from pca_gpu.core.accuracy import accuracy_for
from pca_gpu.core.arrays import Array, Block, to_host
from pca_gpu.core.maps import Centring, centring_for
from pca_gpu.core.moments import ALL, Moments
from pca_gpu.core.options import Options, check_size
from pca_gpu.core.precision import Precision
from pca_gpu.core.totals import Observed
from pca_gpu.passes.accumulate import complete_rows
from pca_gpu.passes.missing import measured_with_gaps
from pca_gpu.passes.row_sizes import steps_with_sizes
from pca_gpu.passes.rows import Rows, only_kept
from pca_gpu.passes.steps import through

WIDTH_PER_ROW = 6  # of a panel, so that adding its n x n products to the total is cheap beside forming them
ALIGNED_COLUMNS = 16  # a panel's width is a multiple of this, which suits vector loads


class Columns:
    """The centred, scaled and weighted data ``Z``. Its column moments are a by-product of the first pass.

    So are the means that fill its gaps, since a block of columns holds all of their rows.
    """

    def __init__(self, rows: Rows, options: Options) -> None:
        self.backend = rows.backend
        self.precision = Precision.FLOAT64  # of the latest Gram matrix
        self.n_dropped = 0
        self._rows = rows
        self._options = options
        keep = None
        if options.gaps.drops_rows:
            keep, self.n_dropped = complete_rows(rows)
        self._steps = [adapted for step in steps_with_sizes(rows) if (adapted := step.for_columns(keep))]

        # A block of no columns shows which rows count, and for how much.
        source = rows.source
        counted = self._stepped(np.empty((source.n_rows or 0, 0)), slice(0, 0))
        self.n_rows = len(counted)
        self.weights = np.ones(self.n_rows) if counted.weights is None else counted.weights
        check_size(self.n_rows, counted.total_weight, source.n_features, options, self.n_dropped)
        origin, offset, spread, noise = self.backend.xp.zeros((4, source.n_features))
        count = counted.total_weight
        self._moments = Moments(self.n_rows, count, origin, offset, spread=spread, noise=noise, form="diagonal")
        self._is_measured = False
        self._fills_gaps = options.gaps.fills_with_means and source.dtype.kind == "f"
        # On the host, since they decide what is done to each panel.
        self._observed_weight = np.full(source.n_features, count)
        self._n_gaps = np.zeros(source.n_features)

    @cached_property
    def moments(self) -> Moments:
        """The columns' moments, on the host. They exist only after a pass."""
        assert self._is_measured
        return self._moments.moved(to_host)

    @cached_property
    def observed(self) -> Observed:
        """What the first pass found of the gaps. A column with no values counts as the constant 0."""
        return Observed(self.moments.mean, self._observed_weight, int(self._n_gaps.sum()), self.n_rows)

    def gram(self, precision: Precision, without: Array) -> Array:
        """``Z @ Z.T`` on the device, after the directions in the rows of `without` are taken out of each column."""
        backend = self.backend
        used = set()

        def add(total: Array, piece: Block, centring: Centring) -> Array:
            panel = self._panel(piece, centring, precision.real)
            if len(without):
                panel -= without.T @ (without @ panel)
            used.add(backend.add_row_gram(total, panel, precision))
            return total

        width = min(WIDTH_PER_ROW * self.n_rows, 1 + backend.block_bytes // (8 * self.n_rows))
        totals = self._fold(lambda: backend.xp.zeros((self.n_rows, self.n_rows)), add, width)
        self.precision = min(used)
        return backend.symmetric(backend.merged(iadd, totals))

    def combine(self, precision: Precision, mixes: Array, out: Array) -> None:
        """Write ``mixes @ Z`` to `out`. Both are on the device."""
        backend = self.backend
        matrix = backend.xp.ascontiguousarray(mixes.T, precision.real)

        def write(_: None, piece: Block, centring: Centring) -> None:
            if self._has_gaps(piece):
                product = backend.multiply(self._panel(piece, centring, matrix.dtype).T, matrix)
            else:
                product = backend.transposed_product(piece, centring, matrix)
            out[:, piece.columns] = product.T

        self._fold(lambda: None, write)

    def _has_gaps(self, piece: Block) -> bool:
        return self._fills_gaps and bool(self._n_gaps[piece.columns].any())

    def _panel(self, piece: Block, centring: Centring, real: np.dtype) -> Array:
        """The piece's columns of ``Z``."""
        backend = self.backend
        if not self._has_gaps(piece):
            return backend.panel(piece, centring, real)
        # Filling after the centring loses none of a large mean's digits.
        moments = self._moments_of(piece.columns)
        fill = ((moments.origin - centring.origin) + (moments.offset - centring.offset)) * centring.gain
        panel = backend.filled(backend.panel(Block(piece.values), centring, real), fill.astype(real))
        if piece.weights is not None:
            panel *= backend.put(np.sqrt(piece.weights))[:, None]
        return panel

    def _fold(
        self, start: Callable[[], State], step: Callable[[State, Block, Centring], State], least_width: int = 1
    ) -> list[State]:
        """One pass, which gives `step` each piece of the columns with their centring."""
        rows = self._rows
        backend = self.backend
        n_rows = self.n_rows

        @np.errstate(over="ignore", invalid="ignore")  # float32 may overflow, which the solver notices
        def on_piece(state: State, transposed: Block) -> State:
            piece = self._stepped(transposed.values.T, transposed.rows)
            piece = replace(piece, values=backend.put(piece.values))
            return step(state, piece, self._centring(piece))

        width = max(least_width, backend.panel_bytes // (4 * n_rows))
        if width > ALIGNED_COLUMNS:
            width -= width % ALIGNED_COLUMNS
        column_bytes = rows.source.dtype.itemsize * (rows.source.n_rows or 1)
        block_columns = width if rows.are_on_device else max(1, backend.block_bytes // column_bytes)
        state_bytes = 8 * (2 * n_rows**2 + n_rows * width)  # a total, a product to add to it, and a panel
        with rows.reading():
            states = backend.fold(rows.stored_column_blocks(block_columns), start, on_piece, width, state_bytes)
        self._is_measured = True
        return states

    def _stepped(self, values: Array, columns: slice) -> Block:
        block = Block(values.tocsr() if issparse(values) else values, columns=columns)
        return only_kept(through(self._steps, block, self._rows.source, self.backend))

    def _centring(self, piece: Block) -> Centring:
        """The centring of the piece's columns, which the first pass measures here."""
        if not self._is_measured:
            self._measure(piece)
        return centring_for(self._moments_of(piece.columns), self._options, piece.columns or ALL)

    def _moments_of(self, columns: slice | None) -> Moments:
        return self._moments.moved(lambda vector: vector[columns])

    def _measure(self, piece: Block) -> None:
        columns = piece.columns
        if self._fills_gaps:
            gappy = measured_with_gaps(piece, self.backend)
            self._observed_weight[columns] = to_host(gappy.weight)
            self._n_gaps[columns] = to_host(gappy.n_gaps)
            found = gappy.moments
        else:
            found = self.backend.column_moments(piece)
        if piece.empty is not None:
            self._observed_weight[columns] *= ~piece.empty
            self._n_gaps[columns] = piece.empty * self.n_rows
        found = found.without_rounding_columns(accuracy_for(self._rows.source.dtype).resolution)
        whole = self._moments
        whole.origin[columns] = found.origin
        whole.offset[columns] = found.offset
        whole.spread[columns] = found.spread
        whole.noise[columns] = found.noise

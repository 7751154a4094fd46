"""Adding rows to a float64 Gram matrix, by the route that their precision and width call for."""

from dataclasses import dataclass, field, replace

import cupy
import numpy as np

from pca_gpu.backends.cuda import blas, digits, launches, sizes
from pca_gpu.backends.cuda.feeding import Feeder, Piece, empty_panel
from pca_gpu.backends.cuda.sizes import Slabs
from pca_gpu.backends.cuda.variants import real_for
from pca_gpu.core.arrays import Array
from pca_gpu.core.blocks import Block
from pca_gpu.core.precision import Precision


@dataclass
class Gram:
    """Only the lower triangle of `matrix` is sure to be filled."""

    feeder: Feeder
    matrix: Array
    read_once: bool = False
    used: set[Precision] = field(default_factory=set)  # by the pieces so far
    _check: digits.ReadOnceCheck = field(default_factory=digits.ReadOnceCheck)

    def precision_for(self, block: Block, wanted: Precision) -> Precision:
        """`wanted`, or the nearest that this block and this card allow."""
        dtype = block.values.dtype
        is_single = real_for(dtype, np.float32) == np.float32  # whether a float32 holds every value
        if wanted.digits and block.weights is None and digits.are_usable(self.feeder.card):
            if dtype.itemsize == 1:
                return Precision.INT8
            # The check for rows that are read once keeps only the promise for float32 input.
            if wanted != Precision.INT8 and (is_single or not self.read_once):
                return wanted
        return Precision.FLOAT32 if wanted <= Precision.FLOAT32 and is_single else Precision.FLOAT64

    def add(self, block: Block, shift: Array, precision: Precision) -> Array:
        """Add the products of ``block - shift``, and return the sums that round_digits.cu lists."""
        n_columns = len(self.matrix)
        sums = cupy.zeros((launches.N_SUMS, n_columns))
        if precision.digits:
            feeder = replace(self.feeder, scratch_bytes=self.feeder.budgets.long_piece)
            scratch_per_row = sizes.digit_scratch_per_row(n_columns, precision.digits)
            feeder.feed(block, lambda piece: self._add_digits(piece, shift, precision, sums), scratch_per_row)
        else:
            narrow = sizes.is_narrow_gram(n_columns, precision.real, block.weights is not None)
            scratch_per_row = sizes.narrow_scratch_per_row(n_columns) if narrow else n_columns * precision.real.itemsize
            self.feeder.feed(block, lambda piece: self._add_floats(piece, shift, precision, sums), scratch_per_row)
        return sums

    def _add_digits(self, piece: Piece, shift: Array, precision: Precision, sums: Array) -> None:
        """Rows that cannot be read again get more digits, and at last float64, until their rounding is fine enough."""
        is_checked = self.read_once and precision != Precision.INT8
        candidates = [precision]
        if is_checked:
            candidates = [finer for finer in digits.READ_ONCE_PRECISIONS if finer >= precision]
        is_rounded = any(self._try_digits(piece, shift, each, sums) for each in candidates)  # stops at the first
        if not is_rounded:
            self._add_floats(piece, shift, Precision.FLOAT64, sums)
        if is_checked:
            self._check.count(len(piece.values), is_rounded)

    def _try_digits(self, piece: Piece, shift: Array, precision: Precision, sums: Array) -> bool:
        """Add the piece and return True, or else change nothing."""
        # A sample would miss the peaks of mostly empty columns, and rows that are read once need the finest steps.
        may_sample = not (piece.was_sparse or self.read_once)
        rounded = digits.rounded(piece.values, shift, precision, may_sample)
        if self.read_once and precision != Precision.INT8 and not self._check.passes(rounded):
            return False
        if not digits.add_products(self.feeder.card, rounded, self.matrix):
            return False
        sums += rounded.sums
        self.used.add(precision)
        return True

    def _add_floats(self, piece: Piece, shift: Array, precision: Precision, sums: Array) -> None:
        if sizes.is_narrow_gram(len(self.matrix), precision.real, piece.roots is not launches.NULL):
            slabs = launches.narrow_gram(self.feeder.card, piece.values, shift, precision.real)
            launches.add_slabs(slabs[:, :-2], self.matrix)
            launches.add_slabs(slabs[:, -2:], sums[:2])
        else:
            self._add_panel(piece, shift, precision.real, sums)
        self.used.add(precision)

    def _add_panel(self, piece: Piece, shift: Array, real: np.dtype, sums: Array) -> None:
        n_rows, n_columns = piece.values.shape
        slabs = Slabs.of_floats(n_rows, n_columns, real)
        panel = empty_panel(piece.values, slabs.count * slabs.rows, real)
        room = cupy.empty(slabs.count * slabs.strip_rows * n_columns, real)

        partial_sums = launches.centre(
            self.feeder.card, piece.values, shift, roots=piece.roots, panel=panel, summed=True
        )
        launches.add_slabs(partial_sums, sums[:2])
        if len(panel) > n_rows:
            panel[n_rows:] = 0
        stack = panel.reshape(slabs.count, slabs.rows, n_columns)
        for top, bottom in slabs.strips:
            shape = (slabs.count, bottom - top, bottom)
            products = room[: np.prod(shape)].reshape(shape)
            blas.multiply(stack[:, :, top:bottom].transpose(0, 2, 1), stack[:, :, :bottom], products)
            launches.add_slabs(products, self.matrix[top:bottom, :bottom])

"""Adding rows to a float64 Gram matrix, by the route that their precision and width call for.

For the integer tensor cores, each shifted value is rounded to a few signed 8-bit digits, and every pair of digits is
multiplied. Those products are exact, so the only error is the rounding of the data, which the kernel measures.
"""

import warnings
from dataclasses import dataclass, field, replace

import cupy
import numpy as np
from cupy_backends.cuda.libs import cublas

from pca_gpu.backends.cuda import blas, launches, sizes
from pca_gpu.backends.cuda.card import Card
from pca_gpu.backends.cuda.feeding import Feeder, Piece, empty_panel
from pca_gpu.backends.cuda.launches import Digits
from pca_gpu.backends.cuda.sizes import SAMPLE_ROWS, Slabs
from pca_gpu.backends.cuda.variants import real_for
from pca_gpu.core.arrays import Array, Block, to_host
from pca_gpu.core.precision import Precision
from pca_gpu.core.rounding import correlated_squares, error_noise, suits_any_spectrum

# A sample's peaks are multiplied by this. With the step rounded up too, few slabs of light-tailed data go beyond it.
HEADROOM = 1.5
READ_ONCE_PRECISIONS = (Precision.INT8X3, Precision.INT8X4)  # two digits are too coarse to suit any spectrum

_verdicts: dict[int, bool] = {}  # by card: whether integer products work


@dataclass
class GramSum:
    """A Gram matrix that blocks are added to. Only its lower triangle is sure to be filled."""

    feeder: Feeder
    matrix: Array
    read_once: bool = False
    used: set[Precision] = field(default_factory=set)  # by the pieces so far
    # Of the rows so far, if they are read once: how many, and the rows that `_centred` gives.
    _n_rows: int = 0
    _totals: Array = 0

    def precision_for(self, block: Block, wanted: Precision) -> Precision:
        """`wanted`, or the nearest that this block and this card allow."""
        dtype = block.values.dtype
        is_single = real_for(dtype, np.float32) == np.float32  # whether a float32 holds every value
        if wanted.digits and block.weights is None and integers_work(self.feeder.card):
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
        if self.read_once and precision != Precision.INT8:
            self._add_checked(piece, shift, precision, sums)
            return
        # A sample would miss the peaks of mostly empty columns.
        rounded = self._rounded(piece, shift, precision, may_sample=not piece.was_sparse)
        if not self._add_products(rounded, precision, sums):
            self._add_floats(piece, shift, Precision.FLOAT64, sums)

    def _add_checked(self, piece: Piece, shift: Array, precision: Precision, sums: Array) -> None:
        """Add rows that cannot be read again. This waits for the GPU.

        They get more digits, and at last float64, until their rounding and that of the rows before suit any spectrum.
        """
        n_rows = len(piece.values)
        for finer in (each for each in READ_ONCE_PRECISIONS if each >= precision):
            rounded = self._rounded(piece, shift, finer, may_sample=False)
            measured = _centred(to_host(rounded.sums), n_rows)
            is_fine_enough = _is_fine_enough(self._totals + measured, self._n_rows + n_rows)
            if is_fine_enough and self._add_products(rounded, finer, sums):
                break
            del rounded  # so that its memory can serve the next
        else:
            self._add_floats(piece, shift, Precision.FLOAT64, sums)
            measured[1:] = 0  # which leaves no rounding error
        self._n_rows += n_rows
        self._totals = self._totals + measured

    def _rounded(self, piece: Piece, shift: Array, precision: Precision, may_sample: bool) -> Digits:
        """The digits of the piece's shifted values.

        A column's step must suit its peak. Guessing the peaks from a sample saves a read, but gives coarser steps.
        """
        values = piece.values
        slabs = Slabs.of_digits(
            *values.shape, precision.digits, self.feeder.card.n_processors, self.feeder.budgets.panel
        )
        rounded = Digits(values, shift, precision.digits, slabs)
        if precision == Precision.INT8:
            rounded.round("guess")
        elif not may_sample or len(values) < 2 * SAMPLE_ROWS:
            rounded.round("guess", rounded.peaks_of(values))
        else:
            guesses = rounded.peaks_of(values[:: len(values) // SAMPLE_ROWS])
            rounded.round("guess", guesses, HEADROOM)
            rounded.round("correct", guesses, HEADROOM)
        return rounded

    def _add_products(self, rounded: Digits, precision: Precision, sums: Array) -> bool:
        """Add the piece and return True; or if cuBLAS refuses, change nothing."""
        products = _products(self.feeder.card, rounded.digits, rounded.slabs)
        if products is None:
            return False
        rounded.add_products(products, self.matrix)
        launches.add_slabs(rounded.sums[None], sums)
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

        partial_sums = launches.centre(self.feeder.card, piece.values, shift, roots=piece.roots, panel=panel, n_sums=2)
        launches.add_slabs(partial_sums, sums[:2])
        if len(panel) > n_rows:
            panel[n_rows:] = 0
        stack = panel.reshape(slabs.count, slabs.rows, n_columns)
        for top, bottom in slabs.strips:
            shape = (slabs.count, bottom - top, bottom)
            products = room[: np.prod(shape)].reshape(shape)
            blas.multiply(stack[:, :, top:bottom].transpose(0, 2, 1), stack[:, :, :bottom], products)
            launches.add_slabs(products, self.matrix[top:bottom, :bottom])


@np.errstate(all="ignore")
def _centred(piece_sums: Array, n_rows: int) -> Array:
    """Five rows, which add up over pieces: the centred squares, then the four sums of errors."""
    sums, squares, error_sum, cross, error_squares, coarse_squares = piece_sums
    mean = sums / n_rows
    centred = np.maximum(squares - mean * sums, 0)
    return np.stack([centred, error_sum, cross - mean * error_sum, error_squares, coarse_squares])


@np.errstate(all="ignore")
def _is_fine_enough(totals: Array, n_rows: int) -> bool:
    squares, _, _, error_squares, coarse_squares = totals
    correlated = correlated_squares(totals[1:4], squares, n_rows)
    return suits_any_spectrum(correlated, error_noise(error_squares, coarse_squares), squares)


def _products(card: Card, digits: Array, slabs: Slabs) -> Array | None:
    """The products of every pair of digits, as far as the diagonal. None if cuBLAS refuses them."""
    products = cupy.empty((slabs.count, slabs.width, slabs.width), np.int32)
    try:
        for top, bottom in slabs.strips:
            right = digits[:, :bottom].transpose(0, 2, 1)
            blas.multiply(digits[:, top:bottom], right, products[:, top:bottom, :bottom])
    except cublas.CUBLASError as error:
        if blas.is_shortage(error):  # which says nothing of the card
            raise
        _give_up(card, f"cuBLAS refused them: {error}")
        return None
    return products


def integers_work(card: Card) -> bool:
    """Whether integer products work on this card. A process's first call checks a known answer."""
    if card.index not in _verdicts:
        slabs = Slabs(count=2, rows=2048, width=32, strip_rows=16)
        digits = np.random.default_rng(0).integers(-128, 128, (slabs.count, slabs.width, slabs.rows), np.int8)
        # These rows' products are large and odd, so a float32 on the way would round them.
        digits[:, 0] = -128
        digits[:, 1] = 127
        digits[:, :2, 0] = 1
        known = digits.astype(np.float64) @ digits.astype(np.float64).mT
        found = _products(card, cupy.asarray(digits), slabs)
        if found is not None and not np.array_equal(np.tril(found.get()), np.tril(known)):
            _give_up(card, "they gave a wrong answer")
    return _verdicts.setdefault(card.index, True)


def _give_up(card: Card, reason: str) -> None:
    _verdicts[card.index] = False
    message = f"Integer products do not work on the {card.name} ({reason}), so slower floating-point ones are used."
    warnings.warn(message, RuntimeWarning, stacklevel=2)

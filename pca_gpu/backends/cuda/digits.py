"""The Gram matrix of a piece on the integer tensor cores.

Each shifted value is rounded to a few signed 8-bit digits, and every pair of digits is multiplied. Those products are
exact, so the only error is the rounding of the data, which the kernel measures.
"""

import warnings
from dataclasses import dataclass

import cupy
import numpy as np
from cupy_backends.cuda.libs import cublas

from pca_gpu.backends.cuda import blas, launches
from pca_gpu.backends.cuda.card import Card
from pca_gpu.backends.cuda.launches import N_SUMS, Rounding
from pca_gpu.backends.cuda.sizes import SAMPLE_ROWS, Slabs
from pca_gpu.core.arrays import Array, to_host
from pca_gpu.core.precision import Precision
from pca_gpu.core.rounding import correlated_squares, error_noise, suits_any_spectrum

# A sample's peaks are multiplied by this. With the step rounded up too, few slabs of light-tailed data go beyond it.
HEADROOM = 1.5
READ_ONCE_PRECISIONS = (Precision.INT8X3, Precision.INT8X4)  # two digits are too coarse to suit any spectrum

_verdicts: dict[int, bool] = {}  # by card: whether integer products work


@dataclass(frozen=True)
class Digits:
    """A piece, rounded."""

    n_rows: int
    slabs: Slabs
    digits: Array  # [slab][column and digit][row]
    steps: Array  # [slab][column]
    sums: Array  # the rows that round_digits.cu lists
    middles: Array = launches.NULL  # for 8-bit values: what to add to a digit to get the shifted value


def rounded(values: Array, shift: Array, precision: Precision, may_sample: bool) -> Digits:
    """The digits of ``values - shift``.

    A column's step must suit its peak. Guessing the peaks from a sample saves a read, at the price of coarser steps.
    """
    n_rows, n_columns = values.shape
    slabs = Slabs.of_digits(n_rows, n_columns, precision.digits)
    rounding = Rounding.allocated(values, shift, precision.digits, slabs)
    middles = launches.NULL
    if precision == Precision.INT8:
        rounding.run("bytes")
        middle_of_type = 0 if values.dtype == np.int8 else 128
        middles = middle_of_type - shift
    elif not may_sample or n_rows < 2 * SAMPLE_ROWS:
        rounding.run("guess", launches.peaks(values, shift), headroom=1)
    else:
        guesses = launches.peaks(values[:: n_rows // SAMPLE_ROWS], shift)
        rounding.run("guess", guesses, HEADROOM)
        rounding.run("correct", guesses, HEADROOM)
    sums = cupy.zeros((N_SUMS, n_columns))
    launches.add_slabs(rounding.chunk_sums, sums)
    return Digits(n_rows, slabs, rounding.digits, rounding.steps, sums, middles)


class ReadOnceCheck:
    """Whether rows that cannot be read again are rounded finely enough, taken together with those before them."""

    def __init__(self) -> None:
        self._n_rows = 0
        # Each has five rows: the centred squares, then the four sums of errors.
        self._totals: Array = 0  # of the pieces that were added
        self._piece: Array = 0  # of the piece that was last checked

    def passes(self, piece: Digits) -> bool:
        """This waits for the GPU."""
        sums, squares, error_sum, cross, error_squares, coarse_squares = to_host(piece.sums)
        with np.errstate(all="ignore"):
            mean = sums / piece.n_rows
            centred = np.maximum(squares - mean * sums, 0)
            self._piece = np.stack([centred, error_sum, cross - mean * error_sum, error_squares, coarse_squares])
            return _is_fine_enough(self._totals + self._piece, self._n_rows + piece.n_rows)

    def count(self, n_rows: int, is_rounded: bool) -> None:
        """Add the piece that was last checked. If it went in unrounded, it brings no error."""
        if not is_rounded:
            self._piece[1:] = 0
        self._n_rows += n_rows
        self._totals = self._totals + self._piece


def _is_fine_enough(totals: Array, n_rows: int) -> bool:
    squares, error_sum, cross, error_squares, coarse_squares = totals
    correlated = correlated_squares(np.stack([error_sum, cross, error_squares]), squares, n_rows)
    return suits_any_spectrum(correlated, error_noise(error_squares, coarse_squares), squares)


def add_products(card: Card, piece: Digits, gram: Array) -> bool:
    """Add to the lower triangle of `gram`. If cuBLAS refuses, leave it as it was and return False."""
    try:
        products = _products(piece.digits, piece.slabs)
    except cublas.CUBLASError as error:
        _give_up(card, f"cuBLAS refused them: {error}")
        return False
    launches.add_digits(products, piece.steps, gram, middles=piece.middles, sums=piece.sums[0], n_rows=piece.n_rows)
    return True


def _products(digits: Array, slabs: Slabs) -> Array:
    products = cupy.empty((slabs.count, slabs.width, slabs.width), np.int32)
    for top, bottom in slabs.strips:
        blas.multiply(digits[:, top:bottom], digits[:, :bottom].transpose(0, 2, 1), products[:, top:bottom, :bottom])
    return products


def are_usable(card: Card) -> bool:
    """Whether integer products work on this card. The first call checks a known answer."""
    if card.index not in _verdicts:
        slabs = Slabs(count=2, rows=2048, width=48, strip_rows=32)
        digits = np.random.default_rng(0).integers(-128, 128, (slabs.count, slabs.width, slabs.rows), np.int8)
        # These rows' products are large and odd, so a float32 on the way would round them.
        digits[:, 0] = -128
        digits[:, 1] = 127
        digits[:, :2, 0] = 1
        known = digits.astype(np.float64) @ digits.astype(np.float64).mT
        try:
            found = _products(cupy.asarray(digits), slabs).get()
        except cublas.CUBLASError as error:
            _give_up(card, f"cuBLAS refused them: {error}")
        else:
            _verdicts[card.index] = True
            if not np.array_equal(np.tril(found), np.tril(known)):
                _give_up(card, "they gave a wrong answer")
    return _verdicts[card.index]


def _give_up(card: Card, reason: str) -> None:
    _verdicts[card.index] = False
    message = f"Integer products do not work on the {card.name} ({reason}), so slower floating-point ones are used."
    warnings.warn(message, RuntimeWarning, stacklevel=2)

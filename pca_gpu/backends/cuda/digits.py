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

HEADROOM = 1.5  # over a sample's peaks. With the step rounded up too, few slabs of light-tailed data go beyond it.
FINEST = (Precision.INT8X3, Precision.INT8X4)

_verdicts: dict[int, bool] = {}


@dataclass(frozen=True)
class Digits:
    """A piece, rounded."""

    n_rows: int
    slabs: Slabs
    digits: Array  # [slab][column and digit][row]
    steps: Array  # [slab][column]
    sums: Array  # the rows that round_digits.cu lists
    middles: Array = launches.NULL  # what the digits of 8-bit values lack


def rounded(values: Array, shift: Array, precision: Precision, samples: bool) -> Digits:
    """If it `samples`, the steps are guessed from some of the rows. Otherwise all are read first, for the finest."""
    n_rows, n_columns = values.shape
    slabs = Slabs.of_digits(n_rows, n_columns, precision.digits)
    rounding = Rounding(values, shift, precision.digits, slabs)
    middles = launches.NULL
    if precision == Precision.INT8:
        rounding.run("bytes")
        middles = (0 if values.dtype == np.int8 else 128) - shift
    elif not samples or n_rows < 2 * SAMPLE_ROWS:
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
        self._totals: Array = 0  # the centred squares, and the four sums of errors
        self._piece: Array = 0

    def passes(self, piece: Digits) -> bool:
        """This waits for the GPU."""
        sums, squares, error_sum, cross, error_squares, coarse_squares = to_host(piece.sums)
        with np.errstate(all="ignore"):
            mean = sums / piece.n_rows
            centred = np.maximum(squares - mean * sums, 0)
            self._piece = np.stack([centred, error_sum, cross - mean * error_sum, error_squares, coarse_squares])
            totals = self._totals + self._piece
            correlated = correlated_squares(totals[1:4], totals[0], self._n_rows + piece.n_rows)
            return suits_any_spectrum(correlated, error_noise(totals[3], totals[4]), totals[0])

    def count(self, n_rows: int, is_rounded: bool) -> None:
        """Add the piece that was last checked. If it went in unrounded, it brings no error."""
        if not is_rounded:
            self._piece[1:] = 0
        self._n_rows += n_rows
        self._totals = self._totals + self._piece


def add_products(card: Card, piece: Digits, gram: Array) -> bool:
    """Add to the lower triangle of `gram`. If cuBLAS refuses, leave it as it was and return False."""
    try:
        products = _products(piece.digits, piece.slabs)
    except cublas.CUBLASError as error:
        _give_up(card, f"cuBLAS refused them: {error}")
        return False
    launches.add_digits(products, piece.steps, piece.middles, piece.sums[0], piece.n_rows, gram)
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
        digits[:, 0] = -128  # these sums have more digits than a float32 holds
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


def have_failed(card: Card) -> bool:
    return _verdicts.get(card.index) is False


def _give_up(card: Card, reason: str) -> None:
    _verdicts[card.index] = False
    message = f"Integer products do not work on the {card.name} ({reason}), so slower floating-point ones are used."
    warnings.warn(message, RuntimeWarning, stacklevel=2)

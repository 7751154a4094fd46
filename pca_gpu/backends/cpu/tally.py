"""Each thread's running sums during a pass for the scatter matrix."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Self

import numpy as np
from scipy.sparse import issparse

from pca_gpu.backends.cpu.plain import shifted
from pca_gpu.backends.shifts import ShiftedSums, choose_shift
from pca_gpu.core.arrays import Block, Floats, to_dense
from pca_gpu.core.deflation import Deflation
from pca_gpu.core.errors import NotFiniteError
from pca_gpu.core.precision import Precision
from pca_gpu.kernels import sparse
from pca_gpu.kernels.columnwise import column_sums
from pca_gpu.kernels.gram import add_gram, new_gram
from pca_gpu.kernels.project import Deflate
from pca_gpu.kernels.rounded_gram import add_rounded_gram

# Above these shares of stored cells, dense tiles multiply faster than the sparse kernel does.
DENSE_FROM = {Precision.INT16: 0.12, Precision.FLOAT32: 0.17, Precision.FLOAT64: 0.24}
CONVERTED_BYTES = 1 << 24  # of rows that must be copied for the dense kernel, at a time
LEAST_CONVERTED_ROWS = 256  # so that adding to the Gram matrix is cheap beside the products
FRESH_GRAM_UP_TO = 128  # features; see `Tally.add`


@np.errstate(all="ignore")
def shifted_sums(piece: Block, precision: Precision, gram: Floats | None) -> ShiftedSums:
    """The piece's sums. Its products about the same shift are added to the lower triangle of `gram`, if given."""
    values = piece.values
    shift = choose_shift(piece, precision.real)
    if values.dtype.itemsize == 1:  # so that 8-bit values stay whole numbers
        shift = np.rint(shift)
    if issparse(values) and (gram is None or values.nnz < DENSE_FROM[precision] * len(piece) * len(shift)):
        return _checked(piece, shift, [sparse.add_gram(shifted(values, shift), piece.weights, gram)])
    is_converted = issparse(values) or not values.dtype.isnative
    parts = _short_pieces(piece) if is_converted else [piece]
    return _checked(piece, shift, [_dense_sums(part, shift, precision, gram) for part in parts])


def _short_pieces(piece: Block) -> Iterator[Block]:
    return piece.pieces(max(LEAST_CONVERTED_ROWS, CONVERTED_BYTES // (8 * piece.values.shape[1])))


def _checked(piece: Block, shift: Floats, sums_of_parts: list[Sequence[Floats]]) -> ShiftedSums:
    sums, squares, *errors = np.sum(sums_of_parts, axis=0)
    if not np.isfinite([sums, *errors[:1]]).all():
        raise NotFiniteError
    return ShiftedSums(len(piece), piece.total_weight, shift, sums, squares, np.array(errors) if errors else None)


def _dense_sums(piece: Block, shift: Floats, precision: Precision, gram: Floats | None) -> Sequence[Floats]:
    """The sums and the squares, and after them any `ShiftedSums.errors`."""
    values = to_dense(piece.values)
    if gram is None:
        return column_sums(values, shift, piece.weights)
    if precision != Precision.INT16:
        return add_gram(values, shift, piece.weights, precision.real.name, gram)
    if piece.weights is not None:  # the rounding kernel takes none
        return add_gram(values, shift, piece.weights, "float64", gram)
    coarse_squares = np.zeros(len(shift))  # errors of random rounding never follow the values
    return [*add_rounded_gram(values, shift, gram, seed=piece.start), coarse_squares]


class Tally:
    """The shifted sums, and the lower triangle of the Gram matrix, of the pieces added so far."""

    def __init__(self, precision: Precision, n_features: int) -> None:
        self.precision = precision
        self.n_features = n_features
        self.parts: list[ShiftedSums] = []
        self.gram = new_gram(n_features)

    @np.errstate(all="ignore")
    def add(self, piece: Block) -> Self:
        # Narrow data has so many panels that adding each to the grand total would pile up rounding errors.
        gram = new_gram(self.n_features) if self.parts and self.n_features <= FRESH_GRAM_UP_TO else self.gram
        self.parts.append(self._sums(piece, gram))
        if gram is not self.gram:
            self.gram += gram
        return self

    def _sums(self, piece: Block, gram: Floats) -> ShiftedSums:
        return shifted_sums(piece, self.precision, gram)


class DeflatedTally(Tally):
    """The tally of the rows' residuals and scores, side by side, and the sums of the rows themselves."""

    def __init__(self, precision: Precision, deflation: Deflation) -> None:
        super().__init__(precision, deflation.width)
        self._origin = deflation.origin.astype(np.float64)
        self._split = Deflate(self._origin, deflation.forward, deflation.backward)
        self.column_parts: list[ShiftedSums] = []

    def _sums(self, piece: Block, gram: Floats) -> ShiftedSums:
        shift = np.zeros(self.n_features)  # residuals and scores are about a mean already
        of_split = []
        of_rows = []
        for part in _short_pieces(piece):
            split = replace(part, values=self._split(to_dense(part.values)))
            of_rows.append(_dense_sums(part, self._origin, self.precision, gram=None))
            of_split.append(_dense_sums(split, shift, self.precision, gram))
        self.column_parts.append(_checked(piece, self._origin, of_rows))
        return _checked(piece, shift, of_split)

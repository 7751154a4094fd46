"""Each thread's running sums during a pass for the scatter matrix, and their total."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from scipy.sparse import issparse

from pca_gpu.backends.cpu.sparse import shifted
from pca_gpu.backends.cpu.team import Team
from pca_gpu.backends.shifts import ShiftedSums, choose_shift
from pca_gpu.core.arrays import Floats, to_dense
from pca_gpu.core.blocks import Block
from pca_gpu.core.errors import NotFiniteError
from pca_gpu.kernels import sparse
from pca_gpu.kernels.gram import add_gram, new_gram
from pca_gpu.kernels.sums import column_sums

# Above these shares of stored cells, dense tiles multiply faster than the sparse kernel does.
DENSE_FROM = {"float32": 0.17, "float64": 0.24}
CONVERTED_BYTES = 1 << 24  # of rows that must be copied for the dense kernel, at a time
LEAST_CONVERTED_ROWS = 256  # so that adding to the Gram matrix is cheap beside the products
FRESH_GRAM_UP_TO = 128  # features; see `Tally.add`
BAND_ROWS = 128  # of the Gram matrices, which stay in the cache while they are added up and mirrored
BANDS_PER_THREAD = 4  # the fewest, over all the matrices, that are worth a thread
ABOVE_DIAGONAL = ~np.tri(BAND_ROWS, dtype=bool)


@np.errstate(all="ignore")
def shifted_sums(piece: Block, precision: str, gram: Floats | None) -> ShiftedSums:
    """The piece's sums. Its products about the same shift are added to the lower triangle of `gram`, if given."""
    values = piece.values
    shift = choose_shift(piece, precision)
    if values.dtype.itemsize == 1:  # so that 8-bit values stay whole numbers
        shift = np.rint(shift)
    if issparse(values) and (gram is None or values.nnz < DENSE_FROM[precision] * len(piece) * len(shift)):
        sums, squares = sparse.add_gram(shifted(values, shift), piece.weights, gram)
    else:
        is_converted = issparse(values) or not values.dtype.isnative
        n_rows = max(LEAST_CONVERTED_ROWS, CONVERTED_BYTES // (8 * len(shift))) if is_converted else len(piece)
        measure = column_sums if gram is None else partial(add_gram, precision=precision, gram=gram)
        measured = [measure(to_dense(part.values), shift, part.weights) for part in piece.pieces(n_rows)]
        sums, squares = np.sum(measured, axis=0)
    if not np.isfinite(sums).all():
        raise NotFiniteError
    return ShiftedSums(len(piece), piece.total_weight, shift, sums, squares)


class Tally:
    """The shifted sums, and the lower triangle of the Gram matrix, of the pieces added so far."""

    def __init__(self, precision: str, n_features: int) -> None:
        self.precision = precision
        self.n_features = n_features
        self.parts: list[ShiftedSums] = []
        self.gram = new_gram(n_features)

    @np.errstate(all="ignore")
    def add(self, piece: Block) -> "Tally":
        # Narrow data has so many panels that adding each to the grand total would pile up rounding errors.
        gram = new_gram(self.n_features) if self.parts and self.n_features <= FRESH_GRAM_UP_TO else self.gram
        self.parts.append(shifted_sums(piece, self.precision, gram))
        if gram is not self.gram:
            self.gram += gram
        return self


def total_gram(tallies: Sequence[Tally], team: Team) -> Floats:
    """The symmetric sum of the tallies' Gram matrices."""
    grams = [tally.gram for tally in tallies]
    n_features = tallies[0].n_features
    total = np.empty((n_features, n_features))

    @np.errstate(all="ignore")
    def fill(tops: Sequence[int]) -> None:
        """Add up the bands of rows that start at `tops`, as far as the diagonal, and mirror them above it."""
        for top in tops:
            end = min(top + BAND_ROWS, n_features)
            band = total[top:end, :end]
            band[...] = grams[0][top:end, :end]
            for gram in grams[1:]:
                band += gram[top:end, :end]
            np.copyto(band[:, top:], band[:, top:].T, where=ABOVE_DIAGONAL[: end - top, : end - top])
            total[:top, top:end] = band[:, :top].T

    tops = range(0, n_features, BAND_ROWS)
    n_threads = max(1, min(len(grams), len(tops), len(tops) * len(grams) // BANDS_PER_THREAD))
    team.map(fill, [tops[thread::n_threads] for thread in range(n_threads)])
    return total

"""Each thread's running sums during a pass, and their total."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy.sparse import issparse

from pca_gpu.arrays import Floats, to_dense
from pca_gpu.backends.cpu import small
from pca_gpu.backends.cpu.threads import Team
from pca_gpu.backends.shifts import NotFiniteError, ShiftedSums, choose_shift
from pca_gpu.blocks import Block

# Above these shares of stored cells, dense tiles multiply faster than the sparse kernel does.
DENSE_FROM = {"float32": 0.17, "float64": 0.24}
CONVERTED_BYTES = 1 << 24
NARROW = 128
BAND_ROWS = 128


@dataclass
class Tally:
    """Shifted sums, and with `cross` the lower triangle of the Gram matrix, of the pieces added so far."""

    precision: str
    cross: bool = True
    parts: list[ShiftedSums] = field(default_factory=list)
    gram: Floats | None = None
    symmetric: bool = True

    def add(self, piece: Block) -> "Tally":
        shift = choose_shift(piece, self.precision)
        if self.symmetric and small.is_small(piece.values):
            sums, squares, gram = small.gram(piece.values, shift, piece.weights, self.cross)
            self.gram = gram if self.gram is None else self.gram + gram
        else:
            sums, squares = self._add_compiled(piece, shift)
        if not np.isfinite(sums).all():
            raise NotFiniteError
        self.parts.append(ShiftedSums(len(piece), piece.total_weight, shift, sums, squares))
        return self

    @np.errstate(all="ignore")
    def _add_compiled(self, piece: Block, shift: Floats) -> tuple[Floats, Floats]:
        from pca_gpu.backends.cpu.sparse import kernels, shifted
        from pca_gpu.kernels.gram import add_gram, new_gram

        values, n_features = piece.values, len(shift)
        if self.cross and self.symmetric:
            earlier, self.gram, self.symmetric = self.gram, new_gram(n_features), False
            if earlier is not None:
                self.gram[:n_features, :n_features] = earlier
        if issparse(values) and (not self.cross or values.nnz < DENSE_FROM[self.precision] * len(piece) * n_features):
            return kernels.add_gram(shifted(values, shift), piece.weights, self.gram)
        # Narrow data has so many panels that adding each to the grand total would pile up rounding errors.
        gram = new_gram(n_features) if self.cross and n_features <= NARROW else self.gram
        copied = issparse(values) or not values.dtype.isnative
        runs = piece.pieces(max(256, CONVERTED_BYTES // (8 * n_features)) if copied else len(piece))
        sums, squares = sum(
            np.array(add_gram(to_dense(run.values), shift, run.weights, self.precision, gram)) for run in runs
        )  # type: ignore[misc]
        if self.gram is not None and gram is not self.gram:
            self.gram += gram
        return sums, squares


def total_gram(tallies: Sequence[Tally], n_features: int) -> Floats:
    """The symmetric sum of the tallies' Gram matrices."""
    grams = [tally.gram for tally in tallies if tally.gram is not None]
    if len(grams) == 1 and tallies[0].symmetric:
        return grams[0]
    total = np.empty((n_features, n_features))

    @np.errstate(all="ignore")
    def fill(tops: Sequence[int]) -> None:
        for top in tops:
            end = min(top + BAND_ROWS, n_features)
            band = total[top:end, :end]
            band[...] = grams[0][top:end, :end]
            for gram in grams[1:]:
                band += gram[top:end, :end]
            band[:, top:] = np.tril(band[:, top:]) + np.tril(band[:, top:], -1).T
            total[:top, top:end] = band[:, :top].T

    tops = range(0, n_features, BAND_ROWS)
    n_threads = max(1, min(len(grams), len(tops) // 2))
    with Team() as team:
        team.map(fill, [tops[thread::n_threads] for thread in range(n_threads)])
    return total

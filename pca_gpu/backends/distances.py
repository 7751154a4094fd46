"""How far rows lie from the centre within a subspace, and from the subspace itself, on any back end."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from pca_gpu.arrays import Array, Floats, Matrix, on_device, to_host
from pca_gpu.blocks import Block

if TYPE_CHECKING:
    from pca_gpu.backends.base import Backend, Centring, Precision


@dataclass(frozen=True, eq=False)
class Subspace:
    """Host arrays that give each centred and scaled row ``z`` two or three squared distances.

    - within: the sum of the squares of ``t = z @ whitening``;
    - outside: the sum of the squares of ``z - t @ axes``, over the `counted` columns;
    - drift, if there are `constant` columns: the sum of the squares of their moves from `mean` beyond `tolerance`.
    """

    mean: Floats
    variance: Floats
    centring: "Centring"
    whitening: Floats  # has at least one column
    axes: Floats  # has no rows if no counted column has a part in `whitening`
    counted: Floats  # 1 or 0
    constant: Array  # column numbers
    tolerance: Floats  # for each of those
    precision: "Precision"
    thin: bool  # whether what lies outside is too little to find by Pythagoras

    @property
    def n_distances(self) -> int:
        return 2 + bool(len(self.constant))

    @property
    def column_tolerance(self) -> Floats:
        """`tolerance` for every column: infinite for those that are not constant."""
        tolerance = np.full(len(self.mean), np.inf)
        tolerance[self.constant] = self.tolerance
        return tolerance


def from_panels(backend: "Backend", values: Matrix, subspace: Subspace, out: Array) -> bool:
    """`Backend.distances` in array operations. It waits for the device once, at the end."""
    xp, real = backend.xp, np.dtype(subspace.precision)
    centring = subspace.centring.moved(backend.put)
    whitening, axes, counted = (
        backend.put(part.astype(real, copy=False)) for part in (subspace.whitening, subspace.axes, subspace.counted)
    )
    if len(subspace.constant):
        levels = (subspace.mean - subspace.centring.origin)[subspace.constant]
        constant, levels, tolerance = map(backend.put, (subspace.constant, levels, subspace.tolerance))
    result = out if on_device(out) or xp is np else xp.empty(out.shape)

    @np.errstate(all="ignore")
    def measure(_: None, piece: Block) -> None:
        panel = backend.panel(piece, centring, subspace.precision)
        if len(subspace.constant):
            moves = panel[:, constant] - levels
            result[2, piece.rows] = (moves * moves * (xp.abs(moves) > tolerance)).sum(axis=1)
        scores = panel @ whitening
        if len(axes):
            panel -= scores @ axes
        scores *= scores
        panel *= panel
        result[0, piece.rows], result[1, piece.rows] = scores.sum(axis=1), panel @ counted

    backend.fold(
        [Block(values)], lambda: None, measure, max(1, backend.panel_bytes // (2 * real.itemsize * len(counted)))
    )
    if result is not out:
        out[...] = to_host(result)
    return bool(np.isfinite(out).all())

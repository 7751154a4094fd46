"""How far rows lie from the centre within a subspace, and from the subspace itself, on any back end."""

from dataclasses import dataclass

import numpy as np

from pca_gpu.core.arrays import Array, Floats
from pca_gpu.core.maps import Centring


@dataclass(frozen=True, eq=False)
class Subspace:
    """Host arrays that give each centred and scaled row ``z`` two or three squared distances.

    - within: the sum of the squares of ``t = z @ whitening``;
    - outside: the sum of the squares of ``z - t @ axes``, over the `counted` columns;
    - drift, if there are `constant` columns: the sum of the squares of their moves from `mean` beyond `tolerance`.
    """

    mean: Floats
    variance: Floats
    centring: Centring
    whitening: Floats  # has at least one column
    axes: Floats  # has no rows if no counted column has a part in `whitening`
    counted: Floats  # 1 or 0
    constant: Array  # column numbers
    tolerance: Floats  # for each of those
    precision: str  # the name of the float to compute in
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

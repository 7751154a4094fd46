"""The means that fill gaps."""

from dataclasses import dataclass

import numpy as np

from pca_gpu.core.arrays import TINY, Floats, Mask
from pca_gpu.core.variation import NO_SAMPLE, RowSample


@dataclass(frozen=True)
class Observed:
    """Each column's mean over the cells that are not missing, and their total weight."""

    mean: Floats
    weight: Floats
    n_missing: int = 0
    n_rows: int = 0
    count: float = 0.0  # the rows' total weight; it and the next two are measured only for EM
    squares: Floats | float = 0.0  # of those cells, about their mean
    sample: RowSample = NO_SAMPLE

    @np.errstate(over="ignore", invalid="ignore")
    def merge(self, other: "Observed") -> "Observed":
        weight = self.weight + other.weight
        share = other.weight / np.maximum(weight, TINY)
        step = np.where((self.weight > 0) & (other.weight > 0), other.mean - self.mean, 0)
        return Observed(
            mean=np.where(self.weight > 0, self.mean + step * share, other.mean),
            weight=weight,
            n_missing=self.n_missing + other.n_missing,
            n_rows=self.n_rows + other.n_rows,
            count=self.count + other.count,
            squares=self.squares + other.squares + step * step * self.weight * share,
            sample=self.sample.merge(other.sample),
        )

    @property
    def empty(self) -> Mask:
        """The columns with no value at all. Their mean is 0."""
        return self.weight == 0

    @property
    def n_filled(self) -> int:
        """The missing cells of the other columns."""
        return self.n_missing - self.n_rows * int(self.empty.sum())

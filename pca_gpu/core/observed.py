"""The means that fill gaps."""

from dataclasses import dataclass

import numpy as np

from pca_gpu.core.arrays import TINY, Floats


class EmptyColumnError(ValueError):
    """A column has no value to take a mean of."""

    def __init__(self, column: int | str) -> None:
        super().__init__(column)
        self.column = column

    def __str__(self) -> str:
        return f"Column {self.column!r} has no values, so missing='mean' has no mean to fill it with. Leave it out."

    def named(self, names: tuple[str, ...] | None) -> "EmptyColumnError":
        return EmptyColumnError(names[self.column]) if names and isinstance(self.column, int) else self


@dataclass(frozen=True)
class Observed:
    """Each column's mean over the cells that are not missing, and their total weight."""

    mean: Floats
    weight: Floats
    n_missing: int = 0

    def merge(self, other: "Observed") -> "Observed":
        weight = self.weight + other.weight
        mean = self.mean + (other.mean - self.mean) * (other.weight / np.maximum(weight, TINY))
        return Observed(np.where(self.weight > 0, mean, other.mean), weight, self.n_missing + other.n_missing)

    def complete_mean(self) -> Floats:
        if not self.weight.all():
            raise EmptyColumnError(int(np.argmin(self.weight)))
        return self.mean

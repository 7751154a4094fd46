"""A covariance matrix that is of low rank but for its diagonal, and its leading eigenpairs."""

from dataclasses import dataclass

import numpy as np

from pca_gpu.core.arrays import Floats

REFINEMENTS = 6  # the diagonal turns the eigenvectors only a little from where they start


@dataclass(frozen=True, eq=False)
class Factors:
    """The matrix ``loadings.T @ loadings + diag(noise)``."""

    loadings: Floats
    noise: Floats

    def times(self, vectors: Floats) -> Floats:
        """The product of the matrix with each row of `vectors`."""
        return (vectors @ self.loadings.T) @ self.loadings + vectors * self.noise

    def rough_eigenpairs(self, count: int) -> tuple[Floats, Floats]:
        """The eigenpairs within the span of the loadings and of the `count` noisiest columns."""
        units = np.zeros((count, len(self.noise)))
        units[np.arange(count), np.argpartition(-self.noise, count - 1)[:count]] = 1
        return self._within(np.concatenate([self.loadings, units]))

    def eigenpairs(self, count: int) -> tuple[Floats, Floats]:
        """At least `count` leading eigenvalues, falling, and their eigenvectors in rows."""
        values, vectors = self.rough_eigenpairs(count)
        n_held = max(count, len(self.loadings))
        for _ in range(REFINEMENTS):
            values, vectors = self._within(np.concatenate([vectors[:n_held], self.times(vectors[:n_held])]))
        return values[:n_held], vectors[:n_held]

    def _within(self, span: Floats) -> tuple[Floats, Floats]:
        """The best eigenpairs within the span of these rows (Rayleigh-Ritz)."""
        basis = np.linalg.qr(span.T)[0].T
        values, mixes = np.linalg.eigh(self.times(basis) @ basis.T)
        return values[::-1], mixes.T[::-1] @ basis

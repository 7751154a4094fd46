"""Decompositions on the host: LAPACK's, each with a second method for when it fails, and one for low-rank matrices."""

from dataclasses import dataclass, field

import numpy as np
import scipy  # which loads scipy.linalg only when it is first used

from pca_gpu.core.arrays import Array, Floats

REFINEMENTS = 6  # the diagonal of `Factors` turns the eigenvectors only a little from where they start


@dataclass(frozen=True)
class Eigenpairs:
    """The leading eigenvalues and eigenvectors that a solver found, in descending order."""

    values: Floats
    vectors: Array  # in rows, on the host or on a GPU
    uncertainty: Floats | float  # of the values, from the solver alone
    later: Floats = field(default_factory=lambda: np.empty(0))  # rough values that come next
    rest_norm: float = 0.0  # the root sum of squares of all those after that


def eigh(matrix: Floats) -> tuple[Floats, Floats]:
    """Ascending eigenvalues, and eigenvectors in columns: by divide and conquer, or else by the slower QR iteration."""
    try:
        return np.linalg.eigh(matrix)
    except np.linalg.LinAlgError:
        return scipy.linalg.eigh(matrix, driver="ev")


def thin_svd(matrix: Floats) -> tuple[Floats, Floats, Floats]:
    """The thin singular value decomposition, with the same two methods."""
    try:
        return np.linalg.svd(matrix, full_matrices=False)
    except np.linalg.LinAlgError:
        return scipy.linalg.svd(matrix, full_matrices=False, lapack_driver="gesvd")


def cholesky_factor(scatter: Floats, noise: float) -> Floats:
    """An ``R`` with ``R.T @ R == scatter``, accurate for each column at its own scale.

    It has no rows for what is under `noise`, relative to the diagonal.
    """
    norms = np.sqrt(np.maximum(scatter.diagonal(), 0))
    safe = np.where(norms > 0, norms, 1)
    upper, pivots, rank, _ = scipy.linalg.lapack.dpstrf(scatter / safe / safe[:, None], tol=noise)
    return np.triu(upper[:rank])[:, np.argsort(pivots)] * norms


@dataclass(frozen=True, eq=False)
class Factors:
    """A covariance matrix that is of low rank but for its diagonal: ``loadings.T @ loadings + diag(noise)``."""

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

"""Eigenpairs, and LAPACK's decompositions on the host, each with a second method for when the first fails."""

from dataclasses import dataclass, field

import numpy as np
import scipy  # which loads scipy.linalg only when it is first used

from pca_gpu.core.arrays import Array, Floats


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

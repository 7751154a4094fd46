"""A few columns of very different scales: with the largest first, the QR iteration usually resolves them all."""

import numpy as np
from scipy.linalg import lapack

from pca_gpu.core.accuracy import EIGH_ERROR
from pca_gpu.core.arrays import Floats
from pca_gpu.core.linalg import Eigenpairs
from pca_gpu.solvers.problem import Problem

MOST_COLUMNS = 64  # beyond this, the SVD of a factor is as quick
MOST_ERROR = 0.1  # relative; the bound on each eigenvalue holds only while it is small


def defeats_eigh(problem: Problem) -> bool:
    """Whether the diagonal alone shows that the last eigenvalue wanted will drown in the rounding of the first."""
    least_wanted = problem.most_components if problem.options.keeps_all else 1
    last = min(problem.options.fixed_count or least_wanted, problem.n_live)
    diagonal = np.sort(problem.diagonal)[::-1]
    return last > 0 and diagonal[last - 1 :].sum() * problem.accuracy.tolerance < EIGH_ERROR * diagonal[0]


def suits(problem: Problem) -> bool:
    return problem.options.center and problem.n_live <= MOST_COLUMNS


@np.errstate(all="ignore")
def eigenpairs(matrix: Floats) -> Eigenpairs:
    """All of them, each with the error that the vectors prove."""
    order = (-matrix.diagonal()).argsort()
    vectors = np.empty(matrix.shape)
    _, ascending, _ = lapack.dsyev(matrix.take(order, 0).take(order, 1), lower=1)
    vectors[::-1, order] = ascending.T  # descending, and with the columns back in their own order
    rotated = vectors @ matrix @ vectors.T
    values = np.abs(rotated.diagonal())
    # Scaled to a unit diagonal, what is left off it bounds every relative error (Demmel and Veselić).
    sizes = np.sqrt(values)
    left = rotated / sizes / sizes[:, None] - np.eye(len(matrix))
    error = np.vdot(left, left) ** 0.5 + EIGH_ERROR
    return Eigenpairs(values, vectors, error * values if error < MOST_ERROR else values.max())

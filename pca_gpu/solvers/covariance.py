"""Tall data: the eigenvectors of the scatter matrix.

Where its eigenvalues span too many digits, the singular values of a factor of it, which span half as many, are used.
"""

from dataclasses import replace

import numpy as np
from scipy.linalg import lapack

from pca_gpu.backends.base import Backend
from pca_gpu.core.accuracy import EIGH_ERROR
from pca_gpu.core.arrays import Array, Floats, beside, to_host
from pca_gpu.core.linalg import Eigenpairs, thin_svd
from pca_gpu.core.pairs import PairwiseMoments
from pca_gpu.solvers.problem import Problem
from pca_gpu.solvers.spectrum import Spectrum, spectrum_of, tail_shape
from pca_gpu.solvers.symmetric import eigenpairs


def solve(problem: Problem, backend: Backend) -> Spectrum:
    """The spectrum, as accurately as the problem's moments allow."""
    if _is_indefinite(problem):
        return _of_indefinite(problem, backend)
    if problem.moments.form == "factor" or _defeats_eigh(problem):
        return _from_factor(problem)
    pairs = eigenpairs(_matrix(problem), problem, backend, problem.n_needed)
    return _if_solved(problem, pairs) or _from_factor(problem)


def _if_solved(problem: Problem, pairs: Eigenpairs) -> Spectrum | None:
    """The spectrum, if it is accurate or if the doubt lies in the moments, where no other solver could lift it."""
    spectrum = spectrum_of(problem, pairs, noisy=True)
    return spectrum if spectrum.accurate or spectrum_of(problem, pairs).accurate else None


def _matrix(problem: Problem) -> Array:
    """The scatter matrix of the scaled live columns."""
    matrix = problem.moments.scatter
    if problem.options.rescales:
        scale = beside(matrix, problem.scale)
        matrix = matrix / scale
        matrix /= scale[:, None]
    if problem.mean_row is not None:
        mean_row = beside(matrix, problem.mean_row)
        matrix = matrix + mean_row[:, None] * mean_row
    if problem.n_live < len(matrix):
        live = beside(matrix, np.flatnonzero(problem.live))
        matrix = matrix[live[:, None], live]
    return matrix


def _defeats_eigh(problem: Problem) -> bool:
    """Whether the diagonal alone shows that the last eigenvalue wanted will drown in the rounding of the first."""
    least_wanted = problem.most_components if problem.options.keeps_all else 1
    last = min(problem.options.fixed_count or least_wanted, problem.n_live)
    diagonal = np.sort(problem.diagonal)[::-1]
    return last > 0 and diagonal[last - 1 :].sum() * problem.accuracy.tolerance < EIGH_ERROR * diagonal[0]


def _from_factor(problem: Problem) -> Spectrum:
    """The spectrum by an SVD of a factor of the scatter matrix, on the host."""
    live = problem.live
    root = problem.moments.moved(to_host).as_factor().spread[:, live] / problem.scale[live]
    if problem.mean_row is not None:
        root = np.concatenate([problem.mean_row[None, live], root])
    n_vectors = min(root.shape[1], problem.most_components)
    root = np.pad(root, [(0, max(0, n_vectors - len(root))), (0, 0)])

    _, sizes, vectors = thin_svd(root)
    slack = EIGH_ERROR * sizes.max(initial=0)  # in each singular value
    pairs = Eigenpairs(_values(problem, sizes, vectors), vectors, slack * (2 * sizes + slack))
    if spectrum := _if_solved(problem, pairs):
        return spectrum

    sizes, vectors = _jacobi_svd(root)  # slower, but for columns of very different scales more accurate
    pairs = Eigenpairs(_values(problem, sizes, vectors), vectors, EIGH_ERROR * sizes**2)
    return spectrum_of(problem, pairs, noisy=True)


def _values(problem: Problem, sizes: Floats, vectors: Floats) -> Floats:
    """The eigenvalues. They are measured on the scatter matrix if there is one, since its factor is less exact."""
    if problem.moments.form == "factor":
        return sizes**2
    vectors = problem.on_all_columns(vectors)
    unscaled = vectors / problem.scale
    values = np.einsum("ij,ij->i", unscaled @ to_host(problem.moments.scatter), unscaled)
    return np.maximum(values, 0) + (0 if problem.mean_row is None else (vectors @ problem.mean_row) ** 2)


def _jacobi_svd(matrix: Floats) -> tuple[Floats, Floats]:
    """Singular values to full relative accuracy however the rows and columns are scaled, and right vectors in rows."""
    # Scaled rows and columns (joba), only one side's vectors (jobu, jobv), and no value cut off or perturbed.
    is_wide = len(matrix) < matrix.shape[1]  # LAPACK takes only tall ones, so then it gets the transpose
    sides = {"jobu": 0, "jobv": 3} if is_wide else {"jobu": 3, "jobv": 0}
    tall = matrix.T if is_wide else matrix
    sizes, left, right, work, _, info = lapack.dgejsv(tall, joba=2, **sides, jobr=0, jobt=0, jobp=0)
    if info:
        raise np.linalg.LinAlgError("The Jacobi SVD did not converge. Pass standardize=True.")
    return sizes * (work[0] / work[1]), (left if is_wide else right).T


def _is_indefinite(problem: Problem) -> bool:
    """Whether the matrix is pairwise and has no Cholesky factor, which the other solvers count on."""
    moments = problem.moments
    if not isinstance(moments, PairwiseMoments):
        return False
    varies = moments.squares > 0
    try:
        np.linalg.cholesky(moments.scatter[varies][:, varies])
    except np.linalg.LinAlgError:
        return True
    return False


def _of_indefinite(problem: Problem, backend: Backend) -> Spectrum:
    """The spectrum of a pairwise matrix with negative eigenvalues, which count as null.

    Errors in the pairs spread the eigenvalues both ways, so the positive ones overstate the tail. The tail is therefore
    that of the nearest true scatter matrix with the same trace, whose eigenvalues are all less by one excess. It gains
    one more, the size of the most negative, since the components are off by as much as that shows. Neither depends on
    how many components are kept, so `PCA.select` can find the tail of any fewer.
    """

    def n_needed(values: Array) -> int:
        return problem.n_needed(np.maximum(values, 0))

    values, vectors = backend.leading_eigh(_matrix(problem), n_needed)
    leading = np.maximum(values[: len(vectors)], 0)
    spectrum = spectrum_of(problem, Eigenpairs(leading, vectors, EIGH_ERROR * values[0]))
    problem.total = max(problem.total, float(spectrum.values.sum()))
    rest = values[np.count_nonzero(spectrum.values) :]
    if np.abs(rest).max(initial=0) <= problem.null_floor(values[0]):
        return replace(spectrum, tail=0.0, tail_shape=np.ones(2))
    excess = _excess(values)
    later = np.append(np.maximum(rest - excess, 0), max(-values[-1], 0))
    tail = float(later.sum())
    problem.total = max(problem.total, tail)
    return replace(spectrum, tail=tail, tail_shape=tail_shape(later, 0.0, tail), excess=excess)


def _excess(values: Floats) -> float:
    """What to take off each of these falling values, so that those left over 0 have the sum of them all."""
    later_sums = np.cumsum(values[::-1])[::-1][1:]
    return float((-later_sums / np.arange(1, len(values))).max(initial=0))

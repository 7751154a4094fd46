"""A pairwise scatter matrix with negative eigenvalues. They count as null."""

from dataclasses import replace

import numpy as np

from pca_gpu.backends.base import Backend
from pca_gpu.core.accuracy import EIGH_ERROR
from pca_gpu.core.arrays import Array, Floats
from pca_gpu.core.linalg import Eigenpairs
from pca_gpu.core.pairs import PairwiseMoments
from pca_gpu.solvers.problem import Problem
from pca_gpu.solvers.spectrum import Spectrum, spectrum_of, tail_shape


def applies(problem: Problem) -> bool:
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


def solve(problem: Problem, matrix: Array, backend: Backend) -> Spectrum:
    """Errors in the pairs spread the eigenvalues both ways, so the positive ones overstate the tail.

    The tail is that of the nearest true scatter matrix with the same trace, whose eigenvalues are all less by one
    excess. It gains one more, the size of the most negative, since the components are off by as much as that shows.
    Neither depends on how many components are kept, so `PCA.select` can find the tail of any fewer.
    """

    def n_needed(values: Array) -> int:
        return problem.n_needed(np.maximum(values, 0))

    values, vectors = backend.leading_eigh(matrix, n_needed)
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

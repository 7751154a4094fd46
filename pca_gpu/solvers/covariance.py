"""Tall data: the eigenvectors of the scatter matrix."""

import numpy as np

from pca_gpu.backends.base import Backend
from pca_gpu.solvers import factor
from pca_gpu.solvers.problem import EIGH_ERROR, Problem, Spectrum
from pca_gpu.solvers.symmetric import eigenpairs


def solve(problem: Problem, backend: Backend) -> Spectrum:
    """The spectrum, as accurately as the problem's moments allow."""
    if problem.moments.form == "factor" or _too_graded_for_eigh(problem):
        return factor.solve(problem)

    matrix = problem.moments.scatter
    if problem.options.standardize:
        matrix = matrix / problem.scale
        matrix /= problem.scale[:, None]
    if problem.mean_row is not None:
        matrix = matrix + np.outer(problem.mean_row, problem.mean_row)
    if problem.n_live < len(matrix):
        matrix = matrix[np.ix_(problem.live, problem.live)]

    pairs = eigenpairs(matrix, problem, backend, problem.n_needed)
    spectrum = problem.spectrum(pairs, noisy=True)
    if spectrum.accurate or problem.spectrum(pairs).accurate:
        return spectrum  # any doubt lies in the moments, where no solver can lift it
    return factor.solve(problem)


def _too_graded_for_eigh(problem: Problem) -> bool:
    """Whether the diagonal alone shows that the last eigenvalue wanted will drown in the rounding of the first."""
    last = min(problem.options.fixed_count or (problem.most if problem.options.keeps_all else 1), problem.n_live)
    diagonal = np.sort(problem.diagonal)[::-1]
    return last > 0 and diagonal[last - 1 :].sum() * problem.accuracy.tolerance < EIGH_ERROR * diagonal[0]

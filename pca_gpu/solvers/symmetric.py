"""Eigenpairs of a matrix in memory, by the quickest of a direct decomposition and two iterations."""

from collections.abc import Callable
from contextlib import nullcontext, suppress

import numpy as np

from pca_gpu.backends.base import Backend, Rates
from pca_gpu.core.arrays import Floats, to_host
from pca_gpu.solvers import lanczos, tridiagonal
from pca_gpu.solvers.budget import BLOCK, Budget, NotConvergedError, fewest_steps, step_seconds
from pca_gpu.solvers.problem import EIGH_ERROR, Eigenpairs, Problem

THREADED_FROM = 1500  # rows of the matrix
RESIDUAL_SHARE = 0.3  # of the tolerance


def _seconds(size: int, count: int | None, rates: Rates) -> tuple[float, float, float]:
    """The cost of a direct decomposition, and of iterating on one vector and on a block."""
    direct = (size + 700) * size**2 / rates.eigh
    if not count or count > size / 4:
        return direct, np.inf, np.inf
    step = step_seconds(size, count, BLOCK) + 4 * BLOCK * size**2 / rates.float64
    return 0.75 * direct, tridiagonal.seconds(size, count), 1.5 * fewest_steps(count, BLOCK) * step


def solve_seconds(size: int, count: int | None, rates: Rates) -> float:
    return min(_seconds(size, count, rates))


def eigenpairs(matrix: Floats, problem: Problem, backend: Backend, n_wanted: Callable[[Floats], int]) -> Eigenpairs:
    """All eigenpairs, or at least those wanted."""
    if not len(matrix):
        return Eigenpairs(np.empty(0), matrix, 0)
    count, tolerance = problem.options.fixed_count or 0, RESIDUAL_SHARE * problem.accuracy.tolerance
    direct, by_vector, by_block = _seconds(len(matrix), count, backend.rates)
    if min(by_vector, by_block) < direct:
        with suppress(NotConvergedError), backend.light_algebra() if len(matrix) < THREADED_FROM else nullcontext():
            if by_vector < by_block:
                return tridiagonal.leading_eigenpairs(matrix, count, tolerance, problem.rng, direct)
            resident, step = backend.put(matrix), by_block / (1.5 * fewest_steps(count, BLOCK))
            pairs = lanczos.leading_eigenpairs(
                lambda rows: to_host(resident @ backend.put(np.ascontiguousarray(rows.T))).T,
                n_wanted,
                lambda _: tolerance,
                matrix[:0],
                problem.rng,
                Budget(direct / step, step),
                BLOCK,
            )
            if EIGH_ERROR * pairs.values[0] < tolerance * pairs.values[-1]:
                return pairs
    values, vectors = backend.leading_eigh(matrix, None if problem.options.keeps_all else n_wanted)
    return Eigenpairs(values[: len(vectors)], vectors, EIGH_ERROR * max(values[0], 0), values[len(vectors) :])

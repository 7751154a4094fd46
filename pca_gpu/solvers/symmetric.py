"""Eigenpairs of a matrix in memory, by the quicker of a direct decomposition and an iteration."""

from collections.abc import Callable
from contextlib import nullcontext, suppress

import numpy as np

from pca_gpu.arrays import Floats, to_host
from pca_gpu.backends.base import Backend, Rates
from pca_gpu.solvers.lanczos import BLOCK, Budget, NotConvergedError, basis_size, fewest_steps, leading_eigenpairs
from pca_gpu.solvers.problem import EIGH_ERROR, Eigenpairs, Problem

HOST_FLOPS = 4e10  # the iteration's own arithmetic, on thin matrices
THREADED_FROM = 1500  # rows of the matrix
RESIDUAL_SHARE = 0.3  # of the tolerance


def step_seconds(size: int, n_wanted: int) -> float:
    """The cost of a Lanczos step apart from its product."""
    held = 0.5 * basis_size(n_wanted)
    return 4e-4 + (12 * BLOCK * held * size + 4 * held**3) / HOST_FLOPS


def _seconds(size: int, n_wanted: int | None, rates: Rates) -> tuple[float, float]:
    """The cost of a direct decomposition, and of one step of the iteration."""
    if not n_wanted or n_wanted > size / 4:
        return size**3 / rates.eigh, np.inf
    return size**3 / rates.eigh / 2, step_seconds(size, n_wanted) + 4 * BLOCK * size**2 / rates.float64


def solve_seconds(size: int, n_wanted: int | None, rates: Rates) -> float:
    direct, step = _seconds(size, n_wanted, rates)
    return min(direct, 2 * step * fewest_steps(n_wanted or 0))


def eigenpairs(matrix: Floats, problem: Problem, backend: Backend, n_wanted: Callable[[Floats], int]) -> Eigenpairs:
    """All eigenpairs, or at least those wanted."""
    if not len(matrix):
        return Eigenpairs(np.empty(0), matrix, 0)
    count = problem.options.fixed_count
    direct, step = _seconds(len(matrix), count, backend.rates)
    if 1.5 * step * fewest_steps(count or 0) < direct:
        resident, tolerance = backend.put(matrix), RESIDUAL_SHARE * problem.accuracy.tolerance
        with suppress(NotConvergedError), backend.light_algebra() if len(matrix) < THREADED_FROM else nullcontext():
            pairs = leading_eigenpairs(
                lambda rows: to_host(backend.put(rows) @ resident),
                n_wanted,
                lambda _: tolerance,
                matrix[:0],
                problem.rng,
                Budget(direct / step, cheap_steps=True),
            )
            if EIGH_ERROR * pairs.values[0] < tolerance * pairs.values[-1]:
                return pairs
    few = not problem.options.keeps_all and (count or 0) <= len(matrix) / 4
    values, vectors = backend.leading_eigh(matrix, n_wanted if few else None)
    return Eigenpairs(values[: len(vectors)], vectors, EIGH_ERROR * max(values[0], 0), values[len(vectors) :])

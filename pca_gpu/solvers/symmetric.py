"""Eigenpairs of a matrix in memory, by the quicker of a full decomposition and an iteration."""

from collections.abc import Callable
from contextlib import suppress
from itertools import count

import numpy as np

from pca_gpu.arrays import Floats, to_host
from pca_gpu.backends.base import Backend, Rates
from pca_gpu.solvers.lanczos import BLOCK, NotConvergedError, basis_size, leading_eigenpairs
from pca_gpu.solvers.problem import EIGH_ERROR, Eigenpairs, Problem

HOST_FLOPS = 4e10  # the iteration's own arithmetic, on thin matrices
RESIDUAL_SHARE = 0.1  # of the tolerance


def expected_steps(n_wanted: int) -> float:
    """Lanczos steps for a spectrum that is nearly flat, which is the slow case."""
    return 30 + 0.6 * n_wanted


def step_seconds(size: int, n_wanted: int) -> float:
    """The cost of a Lanczos step apart from its product."""
    held = 0.7 * basis_size(n_wanted)
    return 3e-4 + (12 * BLOCK * held * size + 6 * held**3) / HOST_FLOPS


def _seconds(size: int, n_wanted: int | None, rates: Rates) -> tuple[float, float]:
    """The cost of a full decomposition, and of one step of the iteration."""
    if not n_wanted:
        return size**3 / rates.eigh, np.inf
    return size**3 / rates.eigh, step_seconds(size, n_wanted) + 4 * BLOCK * size**2 / rates.float64


def solve_seconds(size: int, n_wanted: int | None, rates: Rates) -> float:
    whole, step = _seconds(size, n_wanted, rates)
    return min(whole, step * expected_steps(n_wanted or 0))


def eigenpairs(matrix: Floats, problem: Problem, backend: Backend, n_wanted: Callable[[Floats], int]) -> Eigenpairs:
    """All eigenpairs, or at least those wanted."""
    count_asked = problem.options.fixed_count
    whole, step = _seconds(len(matrix), count_asked, backend.rates)
    if step * expected_steps(count_asked or 0) < whole:
        resident, steps = backend.put(matrix), count()

        def apply(rows: Floats) -> Floats:
            if next(steps) * step > 2 * whole:
                raise NotConvergedError
            return to_host(backend.put(rows) @ resident)

        tolerance = RESIDUAL_SHARE * problem.accuracy.tolerance
        with suppress(NotConvergedError):
            pairs = leading_eigenpairs(
                apply, len(matrix), n_wanted, lambda _: tolerance, problem.rng, matrix[:0], cheap_steps=True
            )
            if EIGH_ERROR * pairs.values[0] < tolerance * pairs.values[-1]:
                return pairs
    values, vectors = backend.eigh(matrix) if len(matrix) else (np.empty(0), matrix)
    return Eigenpairs(values[::-1], vectors.T[::-1], EIGH_ERROR * values.max(initial=0))

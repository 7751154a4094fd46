"""The eigenpairs of a matrix in memory: by iteration if few are wanted, and otherwise by a direct decomposition."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from pca_gpu.backends.base import Backend
from pca_gpu.core.accuracy import EIGH_ERROR
from pca_gpu.core.arrays import Array, Floats
from pca_gpu.core.errors import NotConvergedError
from pca_gpu.core.linalg import Eigenpairs
from pca_gpu.solvers import lanczos
from pca_gpu.solvers.problem import Problem

FEW_SHARE = 0.1  # of the eigenpairs; more are found sooner all together
# Rows of the matrix:
LEAST_ITERATED = 200  # a smaller one is decomposed in a millisecond or two
LEAST_ITERATED_FLOAT64 = 400  # an iteration leaves float64 vectors short of their last digits, so it must save more
MOST_CACHED = 4096  # a larger one is slow to read, and block Lanczos needs the least reading and arithmetic together
DIRECT_PRODUCTS = 0.5  # a direct decomposition takes as long as multiplying so many vectors for each row


def iterates(size: int, count: int | None) -> bool:
    """Whether an iteration is tried for `count` leading eigenpairs of a matrix with `size` rows."""
    return size >= LEAST_ITERATED and 0 < (count or 0) <= FEW_SHARE * size


def eigenpairs(matrix: Array, problem: Problem, backend: Backend, n_wanted: Callable[[Floats], int]) -> Eigenpairs:
    """The leading eigenpairs of a positive semi-definite matrix: at least those wanted."""
    size = len(matrix)
    if not size:
        return Eigenpairs(np.empty(0), np.empty((0, 0)), 0)
    count = problem.options.fixed_count or 0
    if iterates(size, count) and (problem.accuracy.is_single or size >= LEAST_ITERATED_FLOAT64):
        with suppress(NotConvergedError, np.linalg.LinAlgError, MemoryError):
            if size <= MOST_CACHED:
                return backend.few_eigenpairs(matrix, count, problem.accuracy.residual, problem.rng)
            return _by_block_lanczos(backend.put(matrix), problem, backend, n_wanted)
    values, vectors = backend.leading_eigh(matrix, None if problem.options.keeps_all else n_wanted)
    return Eigenpairs(values[: len(vectors)], vectors, EIGH_ERROR * max(values[0], 0), values[len(vectors) :])


def _by_block_lanczos(
    matrix: Array, problem: Problem, backend: Backend, n_wanted: Callable[[Floats], int]
) -> Eigenpairs:
    tolerance = problem.accuracy.residual
    pairs = lanczos.leading_eigenpairs(
        lanczos.Operator(lambda rows: rows @ matrix, backend.xp.empty((0, len(matrix))), backend),
        lanczos.Goal(n_wanted, lambda _: tolerance),
        problem.rng,
        lanczos.Budget(steps=DIRECT_PRODUCTS * len(matrix) / lanczos.BLOCK),
    )
    if EIGH_ERROR * pairs.values[0] >= tolerance * pairs.values[-1]:
        raise NotConvergedError("The spectrum is too steep")
    return pairs

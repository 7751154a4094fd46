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
LEAST_SIZE_TO_ITERATE = 200  # a matrix with fewer rows is decomposed in a millisecond or two
LEAST_SIZE_TO_ITERATE_FLOAT64 = 400  # iterating leaves float64 vectors short of their last digits, so it must save more
BLOCK_LANCZOS_ABOVE_SIZE = 4096  # a larger matrix is slow to read, and block Lanczos reads it the fewest times
DIRECT_PRODUCTS = 0.5  # decomposing an n x n matrix costs as much as this times n products with a vector


def iterates(size: int, count: int, is_single: bool) -> bool:
    """Whether an iteration is tried for `count` leading eigenpairs of a matrix with `size` rows."""
    least_size = LEAST_SIZE_TO_ITERATE if is_single else LEAST_SIZE_TO_ITERATE_FLOAT64
    return size >= least_size and 0 < count <= FEW_SHARE * size


def eigenpairs(matrix: Array, problem: Problem, backend: Backend, n_wanted: Callable[[Floats], int]) -> Eigenpairs:
    """The leading eigenpairs of a positive semi-definite matrix: at least those wanted.

    `n_wanted` takes the eigenvalues, and says how many eigenvectors are needed.
    """
    size = len(matrix)
    if not size:
        return Eigenpairs(np.empty(0), np.empty((0, 0)), 0)
    count = problem.options.fixed_count or 0
    if iterates(size, count, problem.accuracy.is_single):
        with suppress(NotConvergedError, np.linalg.LinAlgError, MemoryError):
            if size <= BLOCK_LANCZOS_ABOVE_SIZE:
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
        raise NotConvergedError("Rounding in the largest eigenvalue exceeds the error allowed in the smallest")
    return pairs

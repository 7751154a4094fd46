"""A few eigenvectors of a symmetric matrix on the CPU: directly, with all of the eigenvalues, or by iteration.

All of it is on SciPy's BLAS, whose threads would fight with NumPy's.
"""

from collections.abc import Callable, Iterator

import numpy as np
from scipy.linalg import blas, eigh_tridiagonal, eigvalsh_tridiagonal, lapack

from pca_gpu.backends.base import count_of_vectors
from pca_gpu.core.accuracy import EIGH_ERROR, STEEP
from pca_gpu.core.arrays import Floats
from pca_gpu.core.errors import NotConvergedError
from pca_gpu.core.linalg import Eigenpairs

PANEL_COLUMNS = 12  # quicker than the 32 that LAPACK asks for
FEW_SHARE = 0.3  # of the eigenvectors; more are quicker to find all together than one by one

MISS_CHANCE = 1e-7  # that the second run overlooks a copy
DIRECT_STEPS = 0.35  # for each row of the matrix: so many steps take as long as a direct decomposition
N_LATER = 16  # eigenvalues after those wanted that are estimated too


def few_eigenvectors(matrix: Floats, n_wanted: Callable[[Floats], int]) -> tuple[Floats, Floats]:
    """Descending eigenvalues, and leading eigenvectors in rows."""
    size = len(matrix)
    reflectors, diagonal, beside, scales, _ = lapack.dsytrd(matrix.T, lower=1, lwork=PANEL_COLUMNS * size)
    values = eigvalsh_tridiagonal(diagonal, beside, check_finite=False, lapack_driver="sterf")[::-1]
    count = count_of_vectors(values, n_wanted)
    if count <= FEW_SHARE * size:
        vectors = _by_inverse_iteration(diagonal, beside, values[:count])
    else:
        vectors = eigh_tridiagonal(diagonal, beside, check_finite=False)[1][:, ::-1][:, :count]
    vectors[1:] = lapack.dormqr("L", "N", reflectors[1:, :-1], scales, vectors[1:], lwork=128 * size)[0]
    return values, vectors.T


def _by_inverse_iteration(diagonal: Floats, beside: Floats, values: Floats) -> Floats:
    """The eigenvectors of a tridiagonal matrix for its leading `values`, in columns."""
    size = len(diagonal)
    unit = values[0]  # LAPACK's routine does not scale the matrix itself
    block_of_value = np.ones(size, np.int32)
    block_ends = np.full(size, size, np.int32)
    vectors, n_failed = lapack.dstein(diagonal / unit, beside / unit, values[::-1] / unit, block_of_value, block_ends)
    if n_failed:
        raise np.linalg.LinAlgError("Inverse iteration did not converge.")
    return vectors[:, ::-1]


def _likely_steps(count: int, flatness: float) -> float:
    """A fit to the steps that were counted. `flatness` is the squared mean eigenvalue over the mean square."""
    return (40 + 2.2 * count) * (1 + 1.8 * flatness) + 200 * flatness**2


def by_lanczos(
    matrix: Floats, count: int, tolerance: float, rng: np.random.Generator, direct_steps: float = DIRECT_STEPS
) -> Eigenpairs:
    """`Backend.few_eigenpairs` by Lanczos iteration on one vector, for a matrix that stays in the cache.

    That takes far fewer products than a block does, but finds only one copy of a repeated eigenvalue, so a second run
    looks for others. A spectrum that is likely to take over `direct_steps` for each row is declined.
    """
    size = len(matrix)
    matrix = np.asfortranarray(matrix.T)
    norm = blas.dnrm2(matrix.ravel("F"))
    flatness = (matrix.trace() / norm) ** 2 / size if norm else 1
    if _likely_steps(count, flatness) > direct_steps * size:
        raise NotConvergedError("The spectrum is too flat")
    basis = np.empty((size, size // 2), order="F")
    entries, next_check = [], 2 * count + N_LATER
    for entry in _steps(matrix, basis, 0, rng):
        entries.append(entry)
        if len(entries) >= next_check:
            diagonal, beside = np.transpose(entries)
            values, mixes = (part[..., ::-1] for part in eigh_tridiagonal(diagonal, beside[:-1]))
            if values[count] <= STEEP * values[0]:
                raise NotConvergedError("The spectrum is too steep")
            residuals = beside[-1] * np.abs(mixes[-1, :count]) + EIGH_ERROR * values[0]
            if (excess := (residuals / (tolerance * values[:count])).max()) <= 1:
                break
            next_check = len(entries) + 3 + int(len(entries) / 20 * np.log10(excess))

    basis[:, :count] = blas.dgemm(1, basis[:, : len(entries)], mixes[:, :count])
    _check_all_under(values[count - 1] * (1 + 2 * tolerance), _steps(matrix, basis, count, rng), size)
    known = values[: count + N_LATER]
    rest_norm = norm * np.sqrt(max(1 - ((known / norm) ** 2).sum(), 0))
    return Eigenpairs(known[:count], basis[:, :count].T, residuals, np.maximum(known[count:], 0), rest_norm)


def _steps(matrix: Floats, basis: Floats, n_locked: int, rng: np.random.Generator) -> Iterator[tuple[float, float]]:
    """Fill the columns of `basis` after the locked ones, and yield the entries of the tridiagonal matrix."""

    def without(vector: Floats, columns: Floats) -> Floats:
        return blas.dgemv(-1, columns, blas.dgemv(1, columns, vector, trans=1), 1, vector)

    image = rng.standard_normal(len(matrix))
    image = without(image, basis[:, :n_locked]) if n_locked else image
    beside = blas.dnrm2(image)
    for step in range(n_locked, basis.shape[1]):
        basis[:, step] = vector = image / beside
        image = blas.dsymv(1, matrix, vector)
        diagonal = blas.ddot(image, vector)
        # A second run needs only its recurrence, and not all of its own vectors orthogonal.
        image = without(without(image, basis[:, max(0, step - 1) : step + 1]), basis[:, : n_locked or step + 1])
        beside = blas.dnrm2(image)
        if not beside > STEEP * abs(diagonal):
            break
        yield diagonal, beside
    raise NotConvergedError("One vector did not separate the components")


def _check_all_under(ceiling: float, steps: Iterator[tuple[float, float]], size: int) -> None:
    """Raise an error unless a second run finds no eigenvalue above `ceiling`.

    The Lanczos polynomial changes sign at `ceiling` once such an eigenvalue shows. Until then, the start's part along
    its eigenvector is at most the reciprocal of that polynomial, and a random start has about 1/sqrt(size).
    """
    polynomial, earlier_term = 1.0, 0.0
    for entries in steps:
        diagonal, beside = (entry / ceiling for entry in entries)
        polynomial, earlier_term = ((1 - diagonal) * polynomial - earlier_term) / beside, beside * polynomial
        if polynomial <= 0:
            raise NotConvergedError("An eigenvalue is repeated")
        if polynomial > size**0.5 / MISS_CHANCE:
            return

"""All eigenvalues of a symmetric matrix, but only the eigenvectors that are wanted."""

from collections.abc import Callable

import numpy as np
from scipy.linalg import eigh_tridiagonal, lapack

from pca_gpu.arrays import Floats

STEEP = 1e-6  # beyond this, whether a component is null depends on vectors that were not asked for


def few_eigenvectors(matrix: Floats, n_wanted: Callable[[Floats], int]) -> tuple[Floats, Floats] | None:
    """Descending eigenvalues and leading eigenvectors, in rows; None if the values show that all are needed."""
    size = len(matrix)
    work = int(lapack.dsytrd_lwork(size, lower=1)[0])
    reflectors, diagonal, beside, scales, _ = lapack.dsytrd(matrix.T, lower=1, lwork=work)
    values = eigh_tridiagonal(diagonal, beside, eigvals_only=True, lapack_driver="sterf")[::-1]
    count = min(max(1, n_wanted(values)), size)
    if values[count - 1] <= STEEP * values[0]:
        return None
    wanted = {"select": "i", "select_range": (size - count, size - 1)}
    try:
        vectors = eigh_tridiagonal(diagonal, beside, lapack_driver="stemr", **wanted)[1]
    except np.linalg.LinAlgError:  # it can give up on tight clusters
        return None
    vectors[1:] = lapack.dormqr("L", "N", reflectors[1:, :-1], scales, vectors[1:], lwork=128 * size)[0]
    return values, vectors.T[::-1]

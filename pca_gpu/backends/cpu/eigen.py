"""All eigenvalues of a symmetric matrix, but only the eigenvectors that are wanted."""

from collections.abc import Callable

import numpy as np
from scipy.linalg import eigh_tridiagonal, eigvalsh_tridiagonal, lapack

from pca_gpu.core.accuracy import STEEP
from pca_gpu.core.arrays import Floats

PANEL_COLUMNS = 12  # quicker than the 32 that LAPACK asks for
FEW_SHARE = 0.2  # of the eigenvectors; more are quicker to find all together than one by one
# Rows of the matrix, from which:
SMALL = 64  # BLAS would start its threads
THREADED = 400  # they gain on a whole decomposition
LARGE = 1400  # the reduction takes so long that NumPy's spinning threads no longer matter
SERIAL_ROWS = 2200  # under this over the thread count, a few vectors come as quickly on one thread


def is_serial(size: int, few: bool, threads: int) -> bool:
    """Whether to hold BLAS to one thread. It keeps to one by itself on a small matrix."""
    return SMALL <= size < max(THREADED, few * SERIAL_ROWS // threads)


def few_are_quicker(size: int, threads: int) -> bool:
    """They run on SciPy's threads, which fight with NumPy's for as long as those spin."""
    return is_serial(size, True, threads) or size >= LARGE


def few_eigenvectors(matrix: Floats, n_wanted: Callable[[Floats], int]) -> tuple[Floats, Floats]:
    """Descending eigenvalues, and leading eigenvectors in rows."""
    size = len(matrix)
    reflectors, diagonal, beside, scales, _ = lapack.dsytrd(matrix.T, lower=1, lwork=PANEL_COLUMNS * size)
    values = eigvalsh_tridiagonal(diagonal, beside, check_finite=False, lapack_driver="sterf")[::-1]
    count = min(max(1, n_wanted(values)), size)
    if values[count - 1] <= STEEP * values[0]:
        count = size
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

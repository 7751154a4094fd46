"""All eigenvalues of a symmetric matrix, but only the eigenvectors that are wanted."""

from collections.abc import Callable

from scipy.linalg import eigh_tridiagonal, lapack

from pca_gpu.core.arrays import Floats

PANEL_COLUMNS = 12  # quicker than the 32 that LAPACK asks for
STEEP = 1e-6  # beyond this, whether a component is null depends on vectors that were not asked for
SMALL, THREADED, LARGE = 64, 400, 1400  # rows of the matrix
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
    values, vectors = (part[..., ::-1] for part in eigh_tridiagonal(diagonal, beside, check_finite=False))
    count = min(max(1, n_wanted(values)), size)
    vectors = vectors[:, : size if values[count - 1] <= STEEP * values[0] else count]
    vectors[1:] = lapack.dormqr("L", "N", reflectors[1:, :-1], scales, vectors[1:], lwork=128 * size)[0]
    return values, vectors.T

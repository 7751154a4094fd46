"""The symmetric eigenproblem: on cuSOLVER where that is quicker, and checked."""

import warnings
from collections.abc import Callable

import cupy
import cupyx
import numpy as np
from cupy_backends.cuda.libs import cusolver

from pca_gpu.backends.cpu.eigen import STEEP
from pca_gpu.backends.cuda.sizes import GPU_EIGH_SIZES
from pca_gpu.core import linalg
from pca_gpu.core.arrays import Array, Floats, to_host

WORKSPACE_MATRICES = 6  # the scaled matrix, the vectors, and cuSOLVER's workspace
TOLERANCE = 1e-10  # far above float64's rounding, and far below what a failed solve leaves


def leading_eigh(
    matrix: Array, n_wanted: Callable[[Floats], int] | None, memory: int, put: Callable[[Array], Array]
) -> tuple[Floats, Array]:
    """As `Backend.leading_eigh`."""
    values, vectors = _eigh(matrix, memory, put)
    values = values[::-1]
    count = min(max(1, n_wanted(values)), len(values)) if n_wanted else len(values)
    if values[count - 1] <= STEEP * values[0]:
        count = len(values)
    return values, vectors.T[::-1][:count]


def _eigh(matrix: Array, memory: int, put: Callable[[Array], Array]) -> tuple[Floats, Array]:
    if len(matrix) in GPU_EIGH_SIZES and WORKSPACE_MATRICES * 8 * matrix.size <= memory:
        try:
            return _checked_eigh(put(matrix).astype(np.float64, copy=False))
        except cupy.cuda.memory.OutOfMemoryError:
            pass
        except (np.linalg.LinAlgError, cusolver.CUSOLVERError) as error:
            warnings.warn(f"cuSOLVER failed ({error}), so the CPU solved instead.", RuntimeWarning, stacklevel=2)
    return linalg.eigh(to_host(matrix).astype(np.float64, copy=False))


def _checked_eigh(matrix: Array) -> tuple[Floats, Array]:
    # cuSOLVER has crashed on huge values. A power of two scales exactly.
    _, exponent = np.frexp(float(cupy.abs(matrix).max()))
    scale = 2.0 ** (int(exponent) - 1)
    matrix = matrix / scale
    with cupyx.errstate(linalg="raise"):
        values, vectors = cupy.linalg.eigh(matrix)

    # One random mixture of the eigenpairs shows a fault in any of them, at the cost of a few reads of the matrix.
    mixture = cupy.asarray(np.random.default_rng(0).standard_normal(len(matrix)))
    mixed = vectors @ mixture
    misfits = [matrix @ mixed - vectors @ (values * mixture), vectors.T @ mixed - mixture]
    values, residual, skew = cupy.stack([values, *misfits]).get()
    if not (np.abs(residual).max() <= TOLERANCE * np.abs(values).max() and np.abs(skew).max() <= TOLERANCE):
        raise np.linalg.LinAlgError("its eigenpairs do not fit the matrix")
    return values * scale, vectors

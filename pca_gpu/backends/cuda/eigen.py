"""The symmetric eigenproblem: on cuSOLVER where that is quicker, and checked."""

import warnings

import cupy
import cupyx
import numpy as np
from cupy_backends.cuda.libs import cusolver

from pca_gpu.backends.base import Backend
from pca_gpu.backends.cuda.blas import multiply, product
from pca_gpu.core import linalg
from pca_gpu.core.arrays import Array, Floats, to_host

GPU_EIGH_SIZES = range(129, 25_000)  # below, LAPACK is done sooner than cuSOLVER's launches; above, cuSOLVER has failed
WORKSPACE_MATRICES = 6  # the scaled matrix, the vectors, and cuSOLVER's workspace
TOLERANCE = 1e-10  # far above float64's rounding, and far below what a failed solve leaves


def eigenpairs(matrix: Array, gpu: Backend) -> tuple[Floats, Array]:
    """The eigenvalues, descending, and their vectors in rows."""
    if len(matrix) in GPU_EIGH_SIZES and WORKSPACE_MATRICES * 8 * matrix.size <= gpu.memory:
        try:
            return _checked_eigh(gpu.put(matrix).astype(np.float64, copy=False))
        except MemoryError:
            pass
        except (np.linalg.LinAlgError, cusolver.CUSOLVERError) as error:
            warnings.warn(f"cuSOLVER failed ({error}), so the CPU solved instead.", RuntimeWarning, stacklevel=2)
    values, vectors = linalg.eigh(to_host(matrix).astype(np.float64, copy=False))
    return values[::-1], vectors.T[::-1]


def _checked_eigh(matrix: Array) -> tuple[Floats, Array]:
    """Products do the measuring and checking, since a reduction in CuPy would take over a second to compile."""
    mixture = np.random.default_rng(0).standard_normal((1, len(matrix)))
    # cuSOLVER has crashed on huge values. A power of two scales exactly, and its sign puts the largest value first.
    _, exponent = np.frexp(np.abs(product(cupy.asarray(mixture / len(matrix)), matrix).get()).max())
    scale = -(2.0 ** (int(exponent) - 1))
    matrix = matrix / scale
    with cupyx.errstate(linalg="raise"):
        values, columns = cupy.linalg.eigh(matrix)
    values = values.get()

    # One random mixture of the eigenpairs shows a fault in any of them, at the cost of a few reads of the matrix.
    found = cupy.empty((4, len(matrix)))
    multiply(cupy.asarray(np.concatenate([values * mixture, mixture])), columns.T, found[:2])
    multiply(found[1:2], matrix, found[2:3])
    multiply(found[1:2], columns, found[3:])
    expected, _, image, unmixed = found.get()
    residual, skew = np.abs(image - expected).max(), np.abs(unmixed - mixture).max()
    if not (residual <= TOLERANCE * np.abs(values).max() and skew <= TOLERANCE):
        raise np.linalg.LinAlgError("its eigenpairs do not fit the matrix")
    return values * scale, columns.T

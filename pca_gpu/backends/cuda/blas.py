"""Matrix products through cuBLAS, on views, at exactly the precision of their dtype.

CuPy's ``@`` would copy a view, and obeys CUPY_TF32.
"""

import cupy
import numpy as np
from cupy.cuda import runtime
from cupy_backends.cuda.libs import cublas

from pca_gpu.backends.cuda.launches import steps
from pca_gpu.core.arrays import Array

TYPES = {4: (runtime.CUDA_R_32F, cublas.CUBLAS_COMPUTE_32F), 8: (runtime.CUDA_R_64F, cublas.CUBLAS_COMPUTE_64F)}
ZERO_AND_ONE = {size: np.array([0, 1], f"f{size}") for size in TYPES}


def multiply(left: Array, right: Array, out: Array) -> None:
    """``out = left @ right``, for matrices or equal stacks of them. `out` is C-contiguous."""
    data_type, compute_type = TYPES[out.itemsize]
    zero = ZERO_AND_ONE[out.itemsize].ctypes.data
    one = zero + out.itemsize
    n_rows, n_columns = out.shape[-2:]
    # cuBLAS sees row-major memory as its transpose, so it is asked for out.T = right.T @ left.T.
    first_operation, first_pitch, first_step = _layout(right)
    second_operation, second_pitch, second_step = _layout(left)
    cublas.gemmStridedBatchedEx(
        cupy.cuda.get_cublas_handle(),
        *(first_operation, second_operation, n_columns, n_rows, left.shape[-1], one),
        *(right.data.ptr, data_type, first_pitch, first_step),
        *(left.data.ptr, data_type, second_pitch, second_step, zero),
        *(out.data.ptr, data_type, n_columns, n_rows * n_columns),
        *(len(out) if out.ndim == 3 else 1, compute_type, cublas.CUBLAS_GEMM_DEFAULT),
    )


def _layout(matrices: Array) -> tuple[int, int, int]:
    """The operation, leading dimension and batch stride by which cuBLAS reads the transposes of `matrices`."""
    n_rows, n_columns = matrices.shape[-2:]
    *stack, row_step, column_step = steps(matrices)
    step = stack[0] if stack and len(matrices) > 1 else 0
    if n_columns == 1 or column_step == 1:  # an axis of length 1 may have any stride
        return cublas.CUBLAS_OP_N, row_step if n_rows > 1 else n_columns, step
    return cublas.CUBLAS_OP_T, column_step, step

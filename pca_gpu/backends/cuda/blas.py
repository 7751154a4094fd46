"""Matrix products through cuBLAS, on views, at exactly the precision of their dtype.

CuPy's ``@`` would copy a view, and obeys CUPY_TF32.
"""

import cupy
import numpy as np
from cupy.cuda import runtime
from cupy_backends.cuda.libs import cublas

from pca_gpu.backends.cuda.launches import steps
from pca_gpu.backends.cuda.memory import reclaim
from pca_gpu.core.arrays import Array

# By the operands' dtype: their type, the result's type, and the type to compute in.
TYPES = {
    np.dtype(np.int8): (runtime.CUDA_R_8I, runtime.CUDA_R_32I, cublas.CUBLAS_COMPUTE_32I),
    np.dtype(np.float32): (runtime.CUDA_R_32F, runtime.CUDA_R_32F, cublas.CUBLAS_COMPUTE_32F),
    np.dtype(np.float64): (runtime.CUDA_R_64F, runtime.CUDA_R_64F, cublas.CUBLAS_COMPUTE_64F),
}


def product(left: Array, right: Array) -> Array:
    """``left @ right``, for float matrices of one dtype, each contiguous along one axis."""
    out = cupy.empty((len(left), right.shape[1]), left.dtype)
    multiply(left, right, out)
    return out


def multiply(left: Array, right: Array, out: Array, alpha: float = 1, beta: float = 0) -> None:
    """``out = alpha * left @ right + beta * out``, for matrices or equal stacks of them. `out` has contiguous rows.

    For int8 operands and an int32 result, so must be the rows of `left` and the columns of `right`, and every size,
    stride and address must be a multiple of 16. Only then do all cards take the product, on their tensor cores.
    """
    operand_type, result_type, compute_type = TYPES[left.dtype]
    factors = np.array([alpha, beta], out.dtype)  # cuBLAS takes them by their addresses
    n_rows, n_columns = out.shape[-2:]
    n_products = len(out) if out.ndim == 3 else 1
    # cuBLAS sees row-major memory as its transpose, so it is asked for out.T = right.T @ left.T.
    first_operation, first_pitch, first_step = _layout(right)
    second_operation, second_pitch, second_step = _layout(left)
    _, out_pitch, out_step = _layout(out)
    arguments = (
        *(first_operation, second_operation, n_columns, n_rows, left.shape[-1], factors[:1].ctypes.data),
        *(right.data.ptr, operand_type, first_pitch, first_step),
        *(left.data.ptr, operand_type, second_pitch, second_step, factors[1:].ctypes.data),
        *(out.data.ptr, result_type, out_pitch, out_step),
        *(n_products, compute_type, cublas.CUBLAS_GEMM_DEFAULT),
    )
    try:
        cublas.gemmStridedBatchedEx(cupy.cuda.get_cublas_handle(), *arguments)
    except cublas.CUBLASError as error:
        if not is_shortage(error):
            raise
        reclaim()
        cublas.gemmStridedBatchedEx(cupy.cuda.get_cublas_handle(), *arguments)


def is_shortage(error: Exception) -> bool:
    """Whether cuBLAS had no memory for its handle or its workspace, which it allocates outside any pool."""
    return str(error) in ("CUBLAS_STATUS_ALLOC_FAILED", "CUBLAS_STATUS_NOT_INITIALIZED")


def _layout(matrices: Array) -> tuple[int, int, int]:
    """The operation, leading dimension and batch stride by which cuBLAS reads the transposes of `matrices`."""
    n_rows, n_columns = matrices.shape[-2:]
    *stack, row_step, column_step = steps(matrices)
    step = stack[0] if stack and len(matrices) > 1 else 0
    if n_columns == 1 or column_step == 1:  # an axis of length 1 may have any stride
        return cublas.CUBLAS_OP_N, row_step if n_rows > 1 else n_columns, step
    return cublas.CUBLAS_OP_T, column_step, step

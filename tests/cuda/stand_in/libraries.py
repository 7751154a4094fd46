"""The few calls of the CUDA runtime and cuBLAS that take raw pointers, with their bounds and rules checked."""

import ctypes
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np

from tests.cuda.stand_in.compiler import running_product
from tests.cuda.stand_in.machine import device_bytes, get_current_stream, is_pinned, machine, pinned_bytes, streams

RUNTIME_CONSTANTS = {
    "memcpyHostToDevice": 1,
    "memcpyDeviceToHost": 2,
    "memcpyDeviceToDevice": 3,
    "CUDA_R_32F": 0,
    "CUDA_R_64F": 1,
    "CUDA_R_8I": 3,
    "CUDA_R_32I": 10,
    "memoryTypeHost": 1,
    "cudaDevAttrSingleToDoublePrecisionPerfRatio": 87,
}
CUBLAS_CONSTANTS = {
    "CUBLAS_OP_N": 0,
    "CUBLAS_OP_T": 1,
    "CUBLAS_COMPUTE_32F": 68,
    "CUBLAS_COMPUTE_64F": 70,
    "CUBLAS_COMPUTE_32I": 72,
    "CUBLAS_GEMM_DEFAULT": -1,
}
# By the types of A, B and C and the compute type: the operands' and the result's.
GEMM_TYPES = {
    (0, 0, 0, 68): (ctypes.c_float, ctypes.c_float),
    (1, 1, 1, 70): (ctypes.c_double, ctypes.c_double),
    (3, 3, 10, 72): (ctypes.c_int8, ctypes.c_int32),
}
FIRST_HANDLE = 0xB1A5


class CUDARuntimeError(RuntimeError):
    pass


class CUSOLVERError(RuntimeError):
    pass


class CUBLASError(RuntimeError):
    pass


def driverGetVersion():
    return 13000


def pointerGetAttributes(ptr):
    return SimpleNamespace(type=RUNTIME_CONSTANTS["memoryTypeHost"] if is_pinned(ptr) else 0)


def getDeviceCount():
    if not machine.n_gpus:
        raise CUDARuntimeError("cudaErrorNoDevice: no CUDA-capable device is detected")
    return machine.n_gpus


def getDevice():
    return machine.device


def getDeviceProperties(device):
    sizes = {"totalGlobalMem": machine.memory, "multiProcessorCount": machine.n_processors}
    return {"name": b"CPU stand-in", "major": 9, "minor": 0, **sizes}


def deviceGetAttribute(attrib, device):
    return {87: machine.float64_slowdown}[attrib]


def memGetInfo():
    return max(0, machine.memory - machine.usage["taken"]), machine.memory


def memcpyAsync(dst, src, size, kind, stream):
    find_target, find_source, count = {
        1: (device_bytes, pinned_bytes, "bytes up"),
        2: (pinned_bytes, device_bytes, "bytes down"),
    }[kind]
    target, source = find_target(dst, size), find_source(src, size)
    machine.counts.copied(count, size)
    streams[stream].queue.append(lambda: np.copyto(target, source))


def memcpy2DAsync(dst, dpitch, src, spitch, width, height, kind, stream):
    assert kind == RUNTIME_CONSTANTS["memcpyDeviceToDevice"] and width <= min(dpitch, spitch)
    target, source = (
        np.lib.stride_tricks.as_strided(device_bytes(start, pitch * (height - 1) + width), (height, width), (pitch, 1))
        for start, pitch in ((dst, dpitch), (src, spitch))
    )
    streams[stream].queue.append(lambda: np.copyto(target, source))


def getVersion():
    return 13, 0


def getSupportedArchs():
    return 75, 80, 90, 100


def find_nvidia_header_directory(libname):
    return "include"


def errstate(*, linalg=None):
    return nullcontext()


def get_cublas_handle():
    return FIRST_HANDLE + machine.device


def _column_major(address, dtype, n_rows, n_columns, pitch, step, count):
    if min(n_rows, n_columns, count) < 1 or max(n_rows, n_columns, count, pitch) >= 2**31:
        raise ValueError("cuBLAS takes sizes from 1 to 2**31 - 1")
    if pitch < n_rows or address % dtype.itemsize:
        raise ValueError("CUBLAS_STATUS_INVALID_VALUE")
    extent = (count - 1) * step + (n_columns - 1) * pitch + n_rows
    strides = np.array([step, 1, pitch]) * dtype.itemsize
    return np.ndarray((count, n_rows, n_columns), dtype, device_bytes(address, extent * dtype.itemsize), 0, strides)


def _check_integer_product(transposes, sizes, addresses, constants):
    """cuBLAS's manual demands operands that are 4-byte aligned, with leading dimensions that are multiples of 4. For
    the tensor cores it adds the same of C, m and k. Blackwell cards are reported to refuse what it only recommends, so
    all of that is demanded here, with the TN layout that those cores read and an alpha and a beta of 0 or 1.
    """
    if transposes != (1, 0) or any(number % 4 for number in (*sizes, *addresses)) or not {*constants} <= {0, 1}:
        raise CUBLASError("CUBLAS_STATUS_NOT_SUPPORTED")


def gemmStridedBatchedEx(
    handle, transa, transb, m, n, k, alpha, A, Atype, lda, strideA, B, Btype, ldb, strideB,
    beta, C, Ctype, ldc, strideC, batchCount, computeType, algo,
):  # fmt: skip
    if handle != get_cublas_handle() or algo != -1 or (batchCount > 1 and strideC < ldc * n):
        raise ValueError("CUBLAS_STATUS_INVALID_VALUE")
    if (Atype, Btype, Ctype, computeType) not in GEMM_TYPES:
        raise CUBLASError("CUBLAS_STATUS_NOT_SUPPORTED")
    operand, result = GEMM_TYPES[Atype, Btype, Ctype, computeType]
    alpha, beta = result.from_address(alpha).value, result.from_address(beta).value
    if operand is ctypes.c_int8:
        sizes = m, n, k, lda, ldb, ldc, strideA, strideB
        _check_integer_product((transa, transb), sizes, (A, B, C), (alpha, beta))
    a = _column_major(A, np.dtype(operand), *((k, m) if transa else (m, k)), lda, strideA, batchCount)
    b = _column_major(B, np.dtype(operand), *((n, k) if transb else (k, n)), ldb, strideB, batchCount)
    c = _column_major(C, np.dtype(result), m, n, ldc, strideC, batchCount)
    a, b = a.mT if transa else a, b.mT if transb else b
    machine.counts.product(a, b, c, machine.n_processors)

    def run():
        with np.errstate(all="ignore"):
            for left, right, out in zip(a, b, c, strict=True):
                out[...] = alpha * _product(left, right) + (beta * out if beta else 0)

    get_current_stream().queue.append(run)


def _product(left, right):
    if left.dtype == np.int8:  # exact in float64, and then wrapped around as an int32 would be
        return (left.astype(np.float64) @ right.astype(np.float64)).astype(np.int64).astype(np.int32)
    return running_product(left, right) if left.dtype == np.float32 else left @ right

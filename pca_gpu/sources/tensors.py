"""PyTorch tensors. This module is imported only once one has been seen."""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from scipy.sparse import coo_array, csr_array

from pca_gpu.arrays import Array
from pca_gpu.sources.array import ArraySource, check_matrix
from pca_gpu.sources.base import Source
from pca_gpu.sources.foreign import Borrowed, cuda_interop, widened
from pca_gpu.sources.sliced import SlicedSource
from pca_gpu.sources.sparse import SparseSource


def tensor_source(tensor: torch.Tensor) -> Source:
    tensor = tensor.detach().resolve_conj().resolve_neg()
    dtype, device = _numpy_dtype(tensor.dtype), tensor.device
    check_matrix(tuple(tensor.shape), np.dtype(np.float32) if dtype is None else dtype)
    inner: Source
    if tensor.layout != torch.strided:
        inner = SparseSource(_to_scipy(tensor.cpu()))
    elif device.type == "cuda" and torch.version.hip is None:
        return CudaTensor(tensor)
    elif dtype is None:
        inner = widened(tensor, _to_numpy)
    elif device.type == "cpu":
        inner = ArraySource(tensor.numpy())
    else:
        inner = SlicedSource(tensor, dtype, _to_numpy)
    return Borrowed(inner, lambda result: torch.from_numpy(result).to(device))


class CudaTensor(Borrowed):
    """Read in place, on the stream that is PyTorch's current one."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._gpu, self._interop = tensor.device, cuda_interop()
        with self.active():
            is_plain = _numpy_dtype(tensor.dtype) is not None
            inner = ArraySource(self._view(tensor)) if is_plain else widened(tensor, lambda x: self._view(x.float()))
        super().__init__(inner, torch.from_dlpack)

    def active(self) -> AbstractContextManager[object]:
        return self._interop.on_stream(self._gpu.index, torch.cuda.current_stream(self._gpu).cuda_stream)

    def _view(self, tensor: torch.Tensor) -> Array:
        with torch.cuda.device(self._gpu):  # PyTorch exports only from its current device
            return self._interop.view(tensor)


def _numpy_dtype(dtype: torch.dtype) -> np.dtype | None:
    """None for the floats that NumPy lacks: bfloat16 and the 8-bit ones."""
    if dtype.is_floating_point and dtype not in (torch.float16, torch.float32, torch.float64):
        return None
    return torch.empty(0, dtype=dtype, device="cpu").numpy().dtype


def _to_numpy(tensor: torch.Tensor) -> Array:
    if tensor.dtype == torch.bfloat16:
        # It is the top half of a float32. A fit is slower if PyTorch's own threads widen it between ours.
        bits = tensor.cpu().view(torch.int16).numpy().view(np.uint16)
        return np.left_shift(bits, 16, dtype=np.uint32).view(np.float32)
    return (tensor if _numpy_dtype(tensor.dtype) is not None else tensor.float()).cpu().numpy()


def _to_scipy(tensor: torch.Tensor) -> Any:
    shape = tuple(tensor.shape)
    if tensor.layout == torch.sparse_csr:
        return csr_array(tuple(map(_to_numpy, (tensor.values(), tensor.col_indices(), tensor.crow_indices()))), shape)
    tensor = tensor.to_sparse_coo().coalesce()
    return coo_array((_to_numpy(tensor.values()), tuple(tensor.indices().numpy())), shape)

"""PyTorch tensors. This module is imported only once one has been seen."""

from contextlib import AbstractContextManager
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from scipy.sparse import coo_array, csr_array

from pca_gpu.core.arrays import Array
from pca_gpu.sources import sliced
from pca_gpu.sources.array import ArraySource, check_matrix
from pca_gpu.sources.base import Source
from pca_gpu.sources.foreign import Borrowed, Foreign, cuda_interop
from pca_gpu.sources.sliced import SlicedSource
from pca_gpu.sources.sparse import SparseSource


def tensor_source(tensor: torch.Tensor) -> Source:
    dtype, device = _read_as(tensor.dtype), tensor.device
    check_matrix(tuple(tensor.shape), dtype)
    if tensor.requires_grad or tensor.is_neg():
        tensor = tensor.detach().resolve_neg()
    inner: Source
    if tensor.layout != torch.strided:
        inner = SparseSource(_to_scipy(tensor.cpu()))
    elif device.type == "cuda" and torch.version.hip is None:
        return CudaTensor(tensor)
    elif device.type == "cpu" and (_is_plain(tensor.dtype) or tensor.numel() * dtype.itemsize <= sliced.BLOCK_BYTES):
        return HostTensor(tensor)
    else:
        inner = SlicedSource(tensor, dtype, _to_numpy)
    return Foreign(inner, lambda result: torch.from_numpy(result).to(device))


class HostTensor(Borrowed, ArraySource):
    """Read in place, or widened as one block. That waits until it is read, since a list of batches is opened whole."""

    hand_back = staticmethod(torch.from_numpy)

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor, self.dtype = tensor, _read_as(tensor.dtype)
        self.n_rows, self.n_features = tensor.shape

    @cached_property
    def matrix(self) -> Array:  # type: ignore[override]
        return _to_numpy(self._tensor)


class CudaTensor(Foreign):
    """Read in place, on the stream that is PyTorch's current one."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._gpu, self._interop = tensor.device, cuda_interop()
        inner: Source
        if _is_plain(tensor.dtype):
            with self.active():
                inner = ArraySource(self._view(tensor))
        elif tensor.dtype == torch.bfloat16:  # as integers, since PyTorch and CuPy disagree on how to name this type
            with self.active():
                inner = ArraySource(self._interop.view_bfloat16(self._view(tensor.view(torch.int16))))
        else:
            inner = SlicedSource(tensor, _read_as(tensor.dtype), lambda part: self._view(part.float()))
            inner.device = f"cuda:{self._gpu.index}"
        super().__init__(inner, torch.from_dlpack)

    def active(self) -> AbstractContextManager[object]:
        return self._interop.on_stream(self._gpu.index, torch.cuda.current_stream(self._gpu).cuda_stream)

    def _view(self, tensor: torch.Tensor) -> Array:
        with torch.cuda.device(self._gpu):  # PyTorch exports only from its current device
            return self._interop.view(tensor)


def _is_plain(dtype: torch.dtype) -> bool:
    """False for the floats that NumPy lacks: bfloat16 and the 8-bit ones."""
    return not dtype.is_floating_point or dtype in (torch.float16, torch.float32, torch.float64)


@cache
def _read_as(dtype: torch.dtype) -> np.dtype:
    return torch.empty(0, dtype=dtype if _is_plain(dtype) else torch.float32, device="cpu").numpy().dtype


def _to_numpy(tensor: torch.Tensor) -> Array:
    if tensor.dtype == torch.bfloat16:
        # It is the top half of a float32. A fit is slower if PyTorch's own threads widen it between ours.
        bits = tensor.cpu().view(torch.int16).numpy().view(np.uint16)
        return np.left_shift(bits, 16, dtype=np.uint32).view(np.float32)
    return (tensor if _is_plain(tensor.dtype) else tensor.float()).cpu().numpy()


def _to_scipy(tensor: torch.Tensor) -> Any:
    shape = tuple(tensor.shape)
    if tensor.layout == torch.sparse_csr:
        return csr_array(tuple(map(_to_numpy, (tensor.values(), tensor.col_indices(), tensor.crow_indices()))), shape)
    tensor = tensor.to_sparse_coo().coalesce()
    return coo_array((_to_numpy(tensor.values()), tuple(tensor.indices().numpy())), shape)

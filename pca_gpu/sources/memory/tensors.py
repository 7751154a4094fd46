"""PyTorch tensors. This module is imported only once one has been seen."""

from contextlib import AbstractContextManager
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from scipy.sparse import coo_array, csr_array

from pca_gpu.core.arrays import Array
from pca_gpu.sources.base import Owner, Source
from pca_gpu.sources.memory import sliced
from pca_gpu.sources.memory.array import ArraySource, SparseSource, check_matrix
from pca_gpu.sources.memory.foreign import cuda_interop, lend_from_gpu
from pca_gpu.sources.memory.sliced import SlicedSource, Slices

HOST_OWNER = Owner(hand_back=torch.from_numpy)


def tensor_source(tensor: torch.Tensor) -> Source:
    dtype = _read_as(tensor.dtype)
    device = tensor.device
    check_matrix(tuple(tensor.shape), dtype)
    if tensor.requires_grad or tensor.is_neg():
        tensor = tensor.detach().resolve_neg()
    if tensor.layout != torch.strided:
        return SparseSource(_to_scipy(tensor.cpu()), _owner_via_host(device))
    if _is_on_nvidia(tensor):
        return _cuda_source(tensor)
    if device.type == "cpu" and (_is_plain(tensor.dtype) or tensor.numel() * dtype.itemsize <= sliced.BLOCK_BYTES):
        return HostTensor(tensor)
    return SlicedSource(*tensor_slices(tensor))


def _owner_via_host(device: torch.device) -> Owner:
    return Owner(hand_back=lambda result: torch.from_numpy(result).to(device))


class HostTensor(ArraySource):
    """A tensor that is read in place or widened whole. That waits until it is read, as a list is opened all at once."""

    owner = HOST_OWNER

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor
        self.dtype = _read_as(tensor.dtype)
        self.n_rows, self.n_features = tensor.shape

    @cached_property
    def matrix(self) -> Array:
        return _to_numpy(self._tensor)


def tensor_slices(tensor: torch.Tensor) -> tuple[Slices, np.dtype, Owner]:
    """How to read a dense tensor of any shape a slice at a time, which is in place unless it must be widened."""
    tensor = tensor.detach().resolve_neg()
    dtype = _read_as(tensor.dtype)
    if not _is_on_nvidia(tensor):
        return Slices(tensor, _to_numpy), dtype, _owner_via_host(tensor.device)
    return Slices(tensor, _to_cupy, f"cuda:{tensor.device.index}"), dtype, _cuda_owner(tensor.device)


def _is_on_nvidia(tensor: torch.Tensor) -> bool:
    return tensor.device.type == "cuda" and torch.version.hip is None


def _cuda_owner(gpu: torch.device) -> Owner:
    def on_current_stream() -> AbstractContextManager[object]:
        return cuda_interop().on_stream(gpu.index, torch.cuda.current_stream(gpu).cuda_stream)

    return Owner(torch.from_dlpack, on_current_stream, lend_from_gpu)


def _cuda_source(tensor: torch.Tensor) -> Source:
    """A tensor on a GPU, read in place on the stream that is PyTorch's current one."""
    owner = _cuda_owner(tensor.device)
    with owner.active():
        if _is_plain(tensor.dtype):
            return ArraySource(_to_cupy(tensor), owner)
        if tensor.dtype == torch.bfloat16:  # as integers, since PyTorch and CuPy disagree on how to name this type
            return ArraySource(cuda_interop().view_bfloat16(_to_cupy(tensor.view(torch.int16))), owner)
    return SlicedSource(*tensor_slices(tensor))


def _to_cupy(tensor: torch.Tensor) -> Array:
    with torch.cuda.device(tensor.device):  # PyTorch exports only from its current device
        return cuda_interop().view(tensor if _is_plain(tensor.dtype) else tensor.float())


def _is_plain(dtype: torch.dtype) -> bool:
    """Whether NumPy has this dtype. It lacks bfloat16 and the 8-bit floats."""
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

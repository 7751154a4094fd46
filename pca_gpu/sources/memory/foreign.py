"""The arrays of other libraries, read in place through DLPack or the CUDA array interface."""

import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from pca_gpu.core.arrays import Array, device_of, on_device
from pca_gpu.core.blocks import Block
from pca_gpu.sources.base import Owner, Source
from pca_gpu.sources.memory.array import ArraySource, check_matrix, density_of
from pca_gpu.sources.memory.sliced import SlicedSource, Slices
from pca_gpu.sources.recognise import is_bfloat16

DLPACK_HOST = (1, 3)  # plain and pinned memory
DLPACK_CUDA = (2, 13)  # device and managed memory


def lend_from_gpu(blocks: Iterator[Block]) -> Iterator[Block]:
    """Finish with each block before asking for the next, as its owner may then reuse the memory on any stream."""
    for block in blocks:
        yield block
        if on_device(block.values):
            cuda_interop().finish_reading(block.values)


def foreign_owner(array: Any) -> Owner:
    """Results are of the array's own kind if it follows the array API standard, and otherwise NumPy's or CuPy's."""
    if hasattr(array, "__array_namespace__"):
        return Owner(hand_back=array.__array_namespace__().from_dlpack, lend=lend_from_gpu)
    return Owner(lend=lend_from_gpu)


def foreign_source(array: Any) -> Source:
    owner = foreign_owner(array)
    return _bfloat16_source(array, owner) if is_bfloat16(array) else ArraySource(shared(array), owner)


def _bfloat16_source(array: Any, owner: Owner) -> Source:
    """Only the GPU's kernels read bfloat16 as it is. Elsewhere it is converted a block at a time."""
    if on_device(array):
        return ArraySource(cuda_interop().view_bfloat16(array.view(np.uint16)), owner)

    def widened(part: Any) -> Array:
        return shared(part.astype(np.float32))

    slices = Slices(array, widened, device_of(widened(array[:1] if array.shape else array)))
    return SlicedSource(slices, np.dtype(np.float32), owner)


class CupySparse(SlicedSource):
    """Its rows stay sparse on its GPU. Only its columns and samples are made dense."""

    bytes_per_second = float("inf")

    def __init__(self, matrix: Any) -> None:
        check_matrix(matrix.shape, matrix.dtype)
        gpu = matrix.data.device.id
        owner = Owner(active=partial(sys.modules["cupy"].cuda.Device, gpu), lend=lend_from_gpu)
        view = cuda_interop().view_sparse
        with owner.active():
            rows = matrix.tocsr()
            if not rows.has_canonical_format:
                rows = rows.copy()
                rows.sum_duplicates()
            self._rows = Block(view(rows))
        super().__init__(Slices(rows, lambda part: view(part).dense(), f"cuda:{gpu}"), rows.dtype, owner)
        self.density = density_of(rows.nnz, rows.shape)

    def blocks(self, max_rows: int) -> Iterator[Block]:
        return self.owner.lend(self._rows.pieces(max_rows))


def shared(array: Any) -> Array:
    """A NumPy or CuPy array on the same memory."""
    if isinstance(array, np.ndarray) or on_device(array):
        return array
    if not hasattr(array, "__dlpack_device__"):
        return cuda_interop().view(array)
    kind = array.__dlpack_device__()[0]
    if kind not in DLPACK_HOST + DLPACK_CUDA:
        raise ValueError(f"This array is on neither the host nor an NVIDIA GPU (DLPack device {kind}). Move it to one.")
    return np.from_dlpack(array) if kind in DLPACK_HOST else cuda_interop().view(array)


def cuda_interop() -> Any:
    """The one thing that sources need of a back end: CuPy's views of other libraries' GPU memory."""
    from pca_gpu.backends.cuda import count_gpus

    count_gpus()  # says what is missing, if CuPy cannot be used
    from pca_gpu.backends.cuda import interop

    return interop

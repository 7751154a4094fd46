"""The arrays of other libraries, read in place through DLPack or the CUDA array interface."""

import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from pca_gpu.core.arrays import Array, Block, device_of, float_dtype, on_device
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
        return Owner(array.__array_namespace__().from_dlpack, lend=lend_from_gpu, shares_stream=False)
    return Owner(lend=lend_from_gpu, shares_stream=False)


def foreign_source(array: Any) -> Source:
    owner = foreign_owner(array)
    return _bfloat16_source(array, owner) if is_bfloat16(array) else ArraySource(shared(array), owner)


def _bfloat16_source(array: Any, owner: Owner) -> Source:
    """An array of bfloat16. The GPU's kernels read it as it is, and elsewhere it is converted a block at a time."""
    if on_device(array):
        return ArraySource(cuda_interop().view_bfloat16(array.view(np.uint16)), owner)

    def widened(part: Any) -> Array:
        return shared(part.astype(np.float32))

    slices = Slices(array, widened, device_of(widened(array[:1] if array.shape else array)))
    return SlicedSource(slices, np.dtype(np.float32), owner)


class CupySparse(SlicedSource):
    """A CuPy sparse matrix, whose rows stay sparse on its GPU. Only its columns and samples are made dense."""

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


class CudfFrame(SlicedSource):
    """A cuDF frame, copied within its GPU a slice at a time. Every column is a feature, and a null is a gap."""

    bytes_per_second = float("inf")

    def __init__(self, frame: Any) -> None:
        names = list(frame.columns)
        dtypes = {name: getattr(dtype, "numpy_dtype", dtype) for name, dtype in zip(names, frame.dtypes, strict=True)}
        if others := [name for name in names if getattr(dtypes[name], "kind", "O") not in "biuf"]:
            raise ValueError(f"The column {others[0]!r} does not hold numbers. Pass frame.drop(columns={others}).")
        gap = np.nan if any(frame[name].null_count for name in names) else None
        dtype = np.result_type(bool, *set(dtypes.values()))
        dtype = dtype if gap is None else float_dtype(dtype)
        device = f"cuda:{sys.modules['cupy'].cuda.runtime.getDevice()}"  # cuDF imports CuPy, and uses the current GPU
        slices = Slices(_ByPosition(frame), lambda part: part.astype(dtype).to_cupy(na_value=gap), device)
        super().__init__(slices, dtype, Owner(lend=lend_from_gpu))
        self.feature_names = tuple(names) if all(isinstance(name, str) for name in names) else None


class _ByPosition:
    """A frame that is sliced as an array is."""

    def __init__(self, frame: Any) -> None:
        self._frame = frame
        self.shape = frame.shape

    def __getitem__(self, key: tuple[slice, slice]) -> Any:
        return self._frame.iloc[key]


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

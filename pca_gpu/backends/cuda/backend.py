"""The `Backend` for one NVIDIA GPU. It computes on CuPy's current stream."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import cupy
import numpy as np
from scipy.sparse import issparse

from pca_gpu.backends.base import Affine, Backend, Centring, Precision, State
from pca_gpu.backends.cuda import distances, eigen, gram, launches, projection, transfers
from pca_gpu.backends.cuda.card import Card
from pca_gpu.backends.cuda.feeding import Feeder, Piece
from pca_gpu.backends.cuda.variants import device_dtype, real_for
from pca_gpu.backends.distances import Subspace
from pca_gpu.backends.shifts import SAMPLE_ROWS, ShiftedSums, assemble, choose_shift
from pca_gpu.core.arrays import Array, Floats, Matrix, on_device
from pca_gpu.core.blocks import Block
from pca_gpu.core.moments import Moments

SHARE_OF_FREE_MEMORY = 0.8
TRANSFER_BYTES = 32 << 20
BLOCK_BYTES = 128 << 20
PANEL_BYTES = 512 << 20
SMALL_BYTES = 1 << 20  # CuPy's own copy does for these

# A model's maps stay on each GPU that has applied them, since a loop over batches would upload them for every one.
_resident: WeakKeyDictionary[Affine | Subspace, dict[tuple[str, np.dtype], Any]] = WeakKeyDictionary()


class CudaBackend(Backend):
    xp = cupy

    def __init__(self, card: Card, memory_limit: int | None) -> None:
        self.card = card
        self.name = f"cuda:{card.index}"
        self.description = f"{self.name} ({card.name}, {card.total_bytes / 2**30:.0f} GiB)"
        self.rates = card.rates
        self._memory_limit = memory_limit

    # Asking how much memory is free starts a CUDA context, which a plan that chooses the CPU should not pay for.
    @cached_property
    def memory(self) -> int:  # type: ignore[override]
        free = int(SHARE_OF_FREE_MEMORY * self.card.free_bytes())
        return free if self._memory_limit is None else min(free, self._memory_limit)

    @cached_property
    def block_bytes(self) -> int:  # type: ignore[override]
        return self._share(4, BLOCK_BYTES)

    @cached_property
    def panel_bytes(self) -> int:  # type: ignore[override]
        return self._share(8, PANEL_BYTES)

    @contextmanager
    def active(self) -> Iterator[None]:
        """Make this GPU current. Leaving the outermost context waits for it, so any stream may read the results."""
        try:
            with cupy.cuda.Device(self.card.index), transfers.borrowed(self.card.index):
                yield
        except cupy.cuda.memory.OutOfMemoryError as error:
            raise MemoryError(
                f"{self.description} ran out of memory. Free some of it, pass a smaller memory_limit so that the work "
                f'is planned within what is free, or pass device="cpu". ({error})'
            ) from error

    def put(self, values: Matrix) -> Matrix:
        if issparse(values) or on_device(values):
            return values
        dtype = device_dtype(values.dtype)
        with self.active():
            if values.nbytes <= SMALL_BYTES or values.ndim != 2:
                return cupy.asarray(values.astype(dtype, copy=False))
            copy = cupy.empty(values.shape, dtype, "F" if launches.is_column_major(values) else "C")
            self._feeder().feed(Block(values), lambda piece: copy.__setitem__(piece.rows, piece.values), 0)
            return copy

    def fold(
        self,
        blocks: Iterable[Block],
        start: Callable[[], State],
        step: Callable[[State, Block], State],
        max_rows: int,
        state_bytes: int = 0,
    ) -> list[State]:
        with self.active():
            state = start()
            for block in blocks:
                for piece in block.pieces(max_rows):
                    state = step(state, piece)
            return [state]

    def moments(self, blocks: Iterable[Block], precision: Precision) -> Moments:
        with self.active():
            feeder, parts, products, used = self._feeder(), [], None, set()
            for block in blocks:
                n_columns = block.values.shape[1]
                if products is None:
                    products = cupy.zeros((n_columns, n_columns))
                real = gram.product_dtype(self.card, block, precision)
                used.add(real.name)
                shift, sums = self._shift(block, real), cupy.zeros((2, n_columns))
                gram.add_block(feeder, block, shift, real, products, sums)
                parts.append(ShiftedSums(len(block), block.total_weight, shift, sums[0], sums[1]))
            launches.mirror(products)
            return assemble(parts, products, "float32" if "float32" in used else "float64")

    def column_sums(self, piece: Block) -> ShiftedSums:
        with self.active():
            shift, sums = self._shift(piece, launches.FLOAT64), cupy.zeros((2, piece.values.shape[1]))

            def add(part: Piece) -> None:
                launches.add_slabs(launches.centre(self.card, part.values, shift, roots=part.roots, summed=True), sums)

            self._feeder().feed(piece, add, 0)
            return ShiftedSums(len(piece), piece.total_weight, shift, sums[0], sums[1])

    def panel(self, piece: Block, centring: Centring, precision: Precision) -> Array:
        with self.active():
            column_major = not issparse(piece.values) and launches.is_column_major(piece.values)
            real = real_for(piece.values.dtype, precision)
            panel = cupy.empty(piece.values.shape, real, "F" if column_major else "C")
            centring = centring.moved(lambda vector: cupy.ascontiguousarray(vector, np.float64))

            def fill(part: Piece) -> None:
                launches.centre(
                    *(self.card, part.values, centring.origin),
                    offset=centring.offset,
                    gain=centring.gain,
                    roots=part.roots,
                    panel=panel[part.rows],
                )

            self._feeder().feed(piece, fill, 0)
            return panel.astype(precision, copy=False)

    def project(self, values: Matrix, affine: Affine, out: Array) -> bool:
        if out.size == 0:
            return True
        with self.active():
            resident = self._kept(affine, projection.upload, real_for(values.dtype, affine.matrix.dtype))
            return projection.project(self._feeder(), values, resident, out)

    def distances(self, values: Matrix, subspace: Subspace, out: Array) -> bool:
        with self.active():
            resident = self._kept(subspace, distances.upload, real_for(values.dtype, subspace.precision))
            return distances.measure(self._feeder(), values, resident, out)

    def eigh(self, matrix: Array) -> tuple[Floats, Floats]:
        values, vectors = self.leading_eigh(matrix, None)
        return values[::-1], vectors[::-1].T

    def leading_eigh(self, matrix: Array, n_wanted: Callable[[Floats], int] | None) -> tuple[Floats, Floats]:
        with self.active():
            return eigen.leading_eigh(matrix, n_wanted, self.memory, self.put)

    def _shift(self, block: Block, real: np.dtype) -> Array:
        if on_device(block.values) and block.weights is None:
            return launches.choose_shift(block.values[:: launches.ceil_div(len(block), SAMPLE_ROWS)], real)
        return self.put(choose_shift(block, real.name))

    def _kept(self, model: Affine | Subspace, upload: Callable[..., Any], real: np.dtype) -> Any:
        copies = _resident.setdefault(model, {})
        if (self.name, real) not in copies:
            copy = upload(self, model, real)
            cupy.cuda.get_current_stream().synchronize()  # before another thread's stream can find it
            copies[self.name, real] = copy
        return copies[self.name, real]

    def _feeder(self) -> Feeder:
        return Feeder(self.card, transfers.current(self.card.index), self._share(32, TRANSFER_BYTES), self.panel_bytes)

    def _share(self, divisor: int, most: int) -> int:
        """A part of the memory. As a power of two it seldom moves with what is free, nor do the results' last bits."""
        return min(most, 1 << (max(self.memory // divisor, 1).bit_length() - 1))

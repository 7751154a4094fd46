"""Cutting blocks into pieces that fit the GPU, and presenting each as dense rows on it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import cupy
import numpy as np
from scipy.sparse import issparse

from pca_gpu.backends.cuda import launches
from pca_gpu.backends.cuda.card import Card
from pca_gpu.backends.cuda.transfers import Transfers
from pca_gpu.core.arrays import Array, on_device, row_range
from pca_gpu.core.blocks import Block


@dataclass(frozen=True)
class Piece:
    """Dense rows on the device, valid only while they are being worked on."""

    values: Array
    roots: Array  # the square roots of the weights, or a null pointer
    rows: slice  # where they stand in their block


@dataclass
class Feeder:
    card: Card
    transfers: Transfers
    transfer_bytes: int  # the most to copy at a time
    scratch_bytes: int  # the most to allocate for the work on one piece
    _most_rows: int = 2**62  # lowered when memory runs out

    def feed(
        self, block: Block, work: Callable[[Piece], None], scratch_per_row: int, download_per_row: int = 0
    ) -> None:
        """Call `work` on each piece of `block`, in order.

        If memory runs out the pieces shrink and the call is repeated, so `work` must allocate before it accumulates.
        """
        if on_device(block.values) and block.values.device.id != self.card.index:
            raise ValueError(
                f"The data is on cuda:{block.values.device.id}, but the work is on cuda:{self.card.index}. "
                f"Pass device='cuda:{block.values.device.id}'."
            )
        if issparse(block.values):
            scratch_per_row += block.values.shape[1] * block.values.dtype.itemsize
        transfer_per_row = max(_upload_per_row(block), download_per_row)
        first = 0
        while first < len(block):
            left = len(block) - first
            budgets = (self.scratch_bytes, scratch_per_row), (self.transfer_bytes, transfer_per_row)
            most = min(left, self._most_rows, *(n_bytes // per_row for n_bytes, per_row in budgets if per_row))
            n_rows = launches.ceil_div(left, launches.ceil_div(left, max(most, 1)))
            try:
                with self._piece(block, slice(first, first + n_rows)) as piece:
                    work(piece)
                first += n_rows
            except cupy.cuda.memory.OutOfMemoryError:
                if n_rows == 1:
                    raise
                self.transfers.finish_downloads()
                self.transfers.settle()
                self._most_rows = n_rows // 2

    @contextmanager
    def _piece(self, block: Block, rows: slice) -> Iterator[Piece]:
        values = row_range(block.values, rows.start, rows.stop)
        if issparse(values):
            parts = [values.data, values.indices.astype(np.int32, copy=False), values.indptr.astype(np.int64)]
        else:
            parts = [] if on_device(values) else [values]
        if block.weights is not None:
            parts.append(np.sqrt(block.weights[rows], dtype=np.float64))
        if not parts:
            yield Piece(values, launches.NULL, rows)
            return
        with self.transfers.uploaded(parts) as copies:
            roots = launches.NULL if block.weights is None else copies.pop()
            if issparse(values):
                values = launches.densify(copies[0], copies[1], copies[2], values.shape)
            elif copies:
                values = copies[0]
            yield Piece(values, roots, rows)


def _upload_per_row(block: Block) -> int:
    values, weight = block.values, 0 if block.weights is None else 8
    if issparse(values):
        return weight + 8 + launches.ceil_div(values.nnz, max(len(block), 1)) * (values.dtype.itemsize + 4)
    return weight if on_device(values) else weight + values.shape[1] * values.itemsize


def empty_panel(like: Array, n_rows: int, real: np.dtype) -> Array:
    """Room for `n_rows` rows, laid out as `like` is and with every row or column aligned as cuBLAS likes it."""
    n_columns = like.shape[1]
    if launches.is_column_major(like):
        return cupy.empty((n_columns, launches.ceil_div(n_rows, 4) * 4), real).T[:n_rows]
    return cupy.empty((n_rows, launches.ceil_div(n_columns, 4) * 4), real)[:, :n_columns]

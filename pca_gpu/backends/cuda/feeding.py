"""Cutting blocks into pieces that fit the GPU, and presenting each as rows on it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import cupy
import numpy as np
from scipy.sparse import issparse

from pca_gpu.backends.cuda import launches
from pca_gpu.backends.cuda.card import Card
from pca_gpu.backends.cuda.sizes import SORT_BYTES, Budgets, ceil_div, round_up
from pca_gpu.backends.cuda.sparse import SparseRows
from pca_gpu.backends.cuda.transfers import Transfers
from pca_gpu.core.arrays import Array, Block, Matrix, is_sparse, on_device, row_range, unpacked


@dataclass(frozen=True)
class Piece:
    """Rows on the device, valid only while they are being worked on."""

    values: Matrix
    roots: Array  # the square roots of the weights, or a null pointer
    rows: slice  # where they stand in their block
    was_sparse: bool = False


@dataclass
class Feeder:
    """Brings the rows of blocks to the GPU, in pieces that keep within the budgets."""

    card: Card
    transfers: Transfers
    budgets: Budgets
    scratch_bytes: int  # the most to allocate for the work on one piece
    _most_rows: int = 2**62  # lowered when memory runs out

    def feed(
        self,
        block: Block,
        work: Callable[[Piece], None],
        scratch_per_row: int = 0,
        download_per_row: int = 0,
        stays_sparse: bool = False,
    ) -> None:
        """Call `work` on each piece of `block`, in order. Sparse rows are made dense, unless `stays_sparse`.

        If memory runs out the pieces shrink and the call is repeated, so `work` must allocate before it accumulates.
        """
        values = block.values
        if on_device(values) and values.device.id != self.card.index:
            raise ValueError(
                f"The data is on cuda:{values.device.id}, but the work is on cuda:{self.card.index}. "
                f"Pass device='cuda:{values.device.id}'."
            )
        densifies = is_sparse(values) and not stays_sparse
        if densifies:
            scratch_per_row += values.shape[1] * values.dtype.itemsize
        if stays_sparse:  # with room to be transposed
            scratch_per_row += SORT_BYTES * values.nnz // len(block)
        most_rows = len(block)
        if scratch_per_row:
            most_rows = (self.budgets.long_piece if stays_sparse else self.scratch_bytes) // scratch_per_row
        if transfer_per_row := max(_upload_per_row(block), download_per_row):
            most_rows = min(most_rows, self.budgets.transfer // transfer_per_row)

        first = 0
        while first < len(block):
            n_left = len(block) - first
            n_pieces = ceil_div(n_left, max(1, min(most_rows, self._most_rows)))
            n_rows = ceil_div(n_left, n_pieces)  # so that the last is as long as the others
            try:
                with self._piece(block, slice(first, first + n_rows)) as piece:
                    work(replace(piece, values=piece.values.dense(), was_sparse=True) if densifies else piece)
                first += n_rows
            except MemoryError:
                if n_rows == 1:
                    raise
                self.transfers.finish_downloads()
                self.transfers.settle()
                self._most_rows = n_rows // 2
        self.transfers.release_originals()

    def copy(self, block: Block, target: Array) -> None:
        def write(piece: Piece) -> None:
            target[piece.rows] = unpacked(piece.values)

        self.feed(block, write)

    @contextmanager
    def _piece(self, block: Block, rows: slice) -> Iterator[Piece]:
        values = row_range(block.values, rows.start, rows.stop)
        parts = []  # what has to be uploaded
        if issparse(values):
            parts += sparse_parts(values)
        elif not on_device(values):
            parts.append(values)
        if block.weights is not None:
            parts.append(np.sqrt(block.weights[rows], dtype=np.float64))
        if not parts:
            yield Piece(values, launches.NULL, rows)
            return
        with self.transfers.uploaded(parts) as copies:
            roots = launches.NULL if block.weights is None else copies.pop()
            if issparse(values):
                values = SparseRows(copies[0], copies[1], copies[2], values.shape[1])
            elif copies:
                values = copies[0]
            yield Piece(values, roots, rows)


def sparse_parts(rows: Matrix) -> list[Array]:
    """The entries, columns and row starts of SciPy's CSR rows, with the index types that the kernels read."""
    return [rows.data, rows.indices.astype(np.int32, copy=False), rows.indptr.astype(np.int64)]


def _upload_per_row(block: Block) -> int:
    values = block.values
    weight_bytes = 0 if block.weights is None else 8
    if on_device(values):
        return weight_bytes
    if issparse(values):  # a 64-bit start for the row, and a 32-bit column for each entry
        n_entries = ceil_div(values.nnz, max(len(block), 1))
        return weight_bytes + 8 + n_entries * (values.dtype.itemsize + 4)
    return weight_bytes + values.shape[1] * values.itemsize


def empty_panel(like: Array, n_rows: int, real: np.dtype) -> Array:
    """Room for `n_rows` rows, laid out as `like` is and with every row or column aligned as cuBLAS likes it."""
    n_columns = like.shape[1]
    if launches.is_column_major(like):
        return cupy.empty((n_columns, round_up(n_rows, 4)), real).T[:n_rows]
    return cupy.empty((n_rows, round_up(n_columns, 4)), real)[:, :n_columns]

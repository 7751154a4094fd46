"""The CPU back end: each block's rows are split evenly over a team of threads."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from itertools import chain

import numpy as np
from scipy.sparse import issparse

from pca_gpu.arrays import Array, Floats, Matrix, to_dense, to_host
from pca_gpu.backends.base import Affine, Backend, Centring, Precision, Rates, State
from pca_gpu.backends.cpu import small
from pca_gpu.backends.cpu.eigen import few_eigenvectors
from pca_gpu.backends.cpu.threads import Team, serial_blas, thread_count
from pca_gpu.backends.distances import Subspace
from pca_gpu.backends.shifts import ShiftedSums, assemble
from pca_gpu.blocks import Block
from pca_gpu.memory import default_host_limit
from pca_gpu.moments import Moments

THREAD_BLOCK_BYTES = 64 << 20
PIECE_CELLS = 1 << 24
SHARE_CELLS = 1 << 18
SMALL_MATRIX, THREADED_MATRIX = 64, 400


class CpuBackend(Backend):
    name = "cpu"
    xp = np

    def __init__(self, memory_limit: int | None = None) -> None:
        self.memory = memory_limit or default_host_limit()
        self.threads = thread_count()
        self.description = f"cpu ({self.threads} thread{'s' * (self.threads > 1)})"
        self.block_bytes = min(THREAD_BLOCK_BYTES * self.threads, self.memory // 8)
        self.panel_bytes = min(8 << 20, self.block_bytes // self.threads)

    @cached_property
    def rates(self) -> Rates:  # type: ignore[override]
        n = self.threads
        return Rates(8e10 * n, 4e10 * n, 6e9 * n**0.5, min(1e10 * n, 8e10), sparse=1.8e9 * n, latency=1e-4)

    def light_algebra(self) -> AbstractContextManager[object]:
        return serial_blas(self.threads <= 8)  # with more, serial algebra would cost more than the spinning does

    def put(self, values: Matrix) -> Matrix:
        return to_host(values)

    def fold(
        self,
        blocks: Iterable[Block],
        start: Callable[[], State],
        step: Callable[[State, Block], State],
        max_rows: int,
        state_bytes: int = 0,
    ) -> list[State]:
        def run(lane: int, share: Block) -> State:
            state = states[lane] if lane < len(states) else start()
            for piece in share.pieces(max_rows):
                state = step(state, piece)
            return state

        states: list[State] = []
        most_lanes = max(1, min(self.threads, self.memory // 2 // max(state_bytes, 1)))
        with Team() as team:
            for block in blocks:
                shares = _shares(replace(block, values=to_host(block.values)), most_lanes)
                states[: len(shares)] = team.map(run, range(len(shares)), shares)
        return states

    def moments(self, blocks: Iterable[Block], precision: Precision) -> Moments:
        blocks, total = iter(blocks), None
        for block in blocks:
            n_features = block.values.shape[1]
            if not small.is_small(block.values) or (total and total.n_rows * n_features > 8 * small.SMALL_CELLS):
                rest = self._compiled_moments(chain([block], blocks), n_features, precision)
            else:
                rest = small.moments(replace(block, values=to_host(block.values)))
            total = total.merge(rest) if total else rest
        assert total is not None
        return total

    def _compiled_moments(self, blocks: Iterable[Block], n_features: int, precision: Precision) -> Moments:
        from pca_gpu.backends.cpu.tally import Tally, total_gram

        piece_rows = max(4096, PIECE_CELLS // n_features)
        tallies = self.fold(blocks, lambda: Tally(precision, n_features), Tally.add, piece_rows, 8 * n_features**2)
        gram = total_gram(tallies)
        with self.light_algebra():
            return assemble([part for tally in tallies for part in tally.parts], gram, precision)

    def column_sums(self, piece: Block) -> ShiftedSums:
        if small.is_small(piece.values):
            return small.column_sums(piece)
        from pca_gpu.backends.cpu.tally import shifted_sums

        return shifted_sums(piece, "float64", None)

    def panel(self, piece: Block, centring: Centring, precision: Precision) -> Array:
        if small.is_small(piece.values):
            panel = small.centre(piece.values, centring, precision)
        else:
            from pca_gpu.kernels.centre import centre

            panel = centre(to_dense(piece.values), centring.origin, centring.offset, centring.gain, precision)
        if piece.weights is not None:
            panel *= np.sqrt(piece.weights)[:, None]
        return panel

    def normal_product(self, piece: Block, centring: Centring, vectors: Array) -> Array:
        if small.is_small(piece.values):
            return super().normal_product(piece, centring, vectors)
        from pca_gpu.backends.cpu import dense, sparse

        return (sparse if issparse(piece.values) else dense).normal_product(piece, centring, vectors)

    def transposed_product(self, piece: Block, centring: Centring, matrix: Array) -> Array:
        if small.is_small(piece.values) or issparse(piece.values):
            return super().transposed_product(piece, centring, matrix)
        from pca_gpu.backends.cpu import dense

        return dense.transposed_product(piece, centring, matrix)

    def project(self, values: Matrix, affine: Affine, out: Array) -> bool:
        values = to_host(values)
        if small.is_small(values):
            return small.project(values, affine, out)
        if issparse(values):
            from pca_gpu.backends.cpu import sparse

            def step(finite: bool, piece: Block) -> bool:
                return sparse.project(piece.values, affine, out[piece.rows]) and finite
        else:
            from pca_gpu.kernels.project import project, strips_of

            strips = strips_of(affine.matrix)

            def step(finite: bool, piece: Block) -> bool:
                return project(piece.values, affine.shift, strips, affine.bias, out[piece.rows]) and finite

        piece_rows = max(4096, PIECE_CELLS // 4 // (out.shape[1] if issparse(values) else values.shape[1]))
        return all(self.fold([Block(values)], lambda: True, step, piece_rows))

    def distances(self, values: Matrix, subspace: Subspace, out: Array) -> bool:
        values = to_host(values)
        if small.is_small(values) or (issparse(values) and subspace.thin):
            return super().distances(values, subspace, out)
        from pca_gpu.backends.cpu.distances import dense_writer, sparse_writer

        write = sparse_writer(subspace) if issparse(values) else dense_writer(subspace)

        def step(finite: bool, piece: Block) -> bool:
            return write(piece.values, out[:, piece.rows]) and finite

        width = subspace.whitening.shape[1] if issparse(values) else values.shape[1]
        return all(self.fold([Block(values)], lambda: True, step, max(4096, PIECE_CELLS // 4 // width)))

    def eigh(self, matrix: Array) -> tuple[Floats, Floats]:
        return np.linalg.eigh(matrix)

    def leading_eigh(self, matrix: Array, n_wanted: Callable[[Floats], int] | None) -> tuple[Floats, Floats]:
        with serial_blas(SMALL_MATRIX <= len(matrix) < THREADED_MATRIX):
            pairs = few_eigenvectors(matrix, n_wanted) if n_wanted and len(matrix) >= SMALL_MATRIX else None
            return pairs or super().leading_eigh(matrix, None)


def _shares(block: Block, most: int) -> list[Block]:
    """The block in equal parts, none of them small: a thread would take longer to start than to finish."""
    count = 1 if small.is_small(block.values) else min(most, len(block) * block.values.shape[1] // SHARE_CELLS)
    return list(block.pieces(-(-len(block) // count)))

"""The CPU back end: each block's rows are split evenly over a team of threads."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import replace
from itertools import chain, islice
from operator import iadd
from weakref import WeakKeyDictionary

import numpy as np
from scipy.sparse import issparse

from pca_gpu._util.memory import default_host_limit
from pca_gpu._util.threads import serial_blas, thread_count
from pca_gpu.backends.base import Backend, State
from pca_gpu.backends.cpu import eigen, small
from pca_gpu.backends.cpu.costs import CpuCosts
from pca_gpu.backends.cpu.team import Team, split
from pca_gpu.backends.distances import Subspace
from pca_gpu.backends.shifts import assemble
from pca_gpu.core import linalg
from pca_gpu.core.arrays import Array, Floats, Matrix, to_dense, to_host
from pca_gpu.core.blocks import Block
from pca_gpu.core.maps import Affine, Centring
from pca_gpu.core.moments import Moments
from pca_gpu.core.precision import Precision

PIECE_CELLS = 1 << 24
SHARED_BY_BLAS = 1 << 17  # cells; from here, its threads spend more on passing rows about than they save
_STRIPS: WeakKeyDictionary[Affine, Array] = WeakKeyDictionary()


class CpuBackend(Backend):
    name = "cpu"
    xp = np

    def __init__(self, memory_limit: int | None = None) -> None:
        self.memory = memory_limit or default_host_limit()
        self.threads = thread_count()
        self.description = f"cpu ({self.threads} thread{'s' * (self.threads > 1)})"
        self.costs = CpuCosts(self.threads, self.memory)
        self.block_bytes = self.costs.block_bytes
        self.panel_bytes = min(8 << 20, self.block_bytes // self.threads)
        self._team = Team()

    def active(self) -> AbstractContextManager[object]:
        return self._team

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
        cell_operations: float | None = None,
    ) -> list[State]:
        def run(lane: int, share: Block) -> State:
            state = states[lane] if lane < len(states) else start()
            for piece in share.pieces(max_rows):
                state = step(state, piece)
            return state

        states: list[State] = []
        most_lanes = max(1, min(self.threads, self.memory // 2 // max(state_bytes, 1)))
        with self.active(), ExitStack() as held:
            for block in blocks:
                parts = split(block.on_host(), most_lanes, state_bytes, cell_operations)
                if len(parts) > 1 >= len(states):
                    held.enter_context(serial_blas())  # between blocks too
                states[: len(parts)] = self._team.map(run, range(len(parts)), parts)
        return states

    def merged(self, merge: Callable[[State, State], State], states: list[State]) -> State:
        with self._team:
            return self._team.reduce(merge, states)

    def moments(self, blocks: Iterable[Block], precision: Precision, read_once: bool = False) -> Moments:
        blocks, total = iter(blocks), None
        for block in blocks:
            n_features = block.values.shape[1]
            if not small.is_small(block.values) or (total and total.n_rows * n_features > 8 * small.SMALL_CELLS):
                rest = self._compiled_moments(chain([block], blocks), n_features, precision)
            else:
                with serial_blas(len(block) * n_features > SHARED_BY_BLAS):
                    rest = small.moments(block.on_host())
            total = total.merge(rest) if total else rest
        assert total is not None
        return total if total.precision == precision else replace(total, precision=precision)

    def _compiled_moments(self, blocks: Iterable[Block], n_features: int, precision: Precision) -> Moments:
        from pca_gpu.backends.cpu.tally import Tally, total_gram

        piece_rows = max(4096, PIECE_CELLS // n_features)
        with self.active(), self.light_algebra():
            tallies = self.fold(
                blocks, lambda: Tally(precision.value, n_features), Tally.add, piece_rows, 8 * n_features**2
            )
            gram = total_gram(tallies, self._team)
            return assemble(
                [part for tally in tallies for part in tally.parts], gram, gram.diagonal().copy(), precision
            )

    def column_moments(self, piece: Block) -> Moments:
        if small.is_small(piece.values):
            return small.column_sums(piece).moments()
        from pca_gpu.backends.cpu.tally import shifted_sums

        return shifted_sums(piece, "float64", None).moments()

    def panel(self, piece: Block, centring: Centring, real: np.dtype) -> Array:
        if small.is_small(piece.values):
            panel = small.centre(piece.values, centring, real.name)
        else:
            from pca_gpu.kernels.centre import centre

            panel = centre(to_dense(piece.values), centring.origin, centring.offset, centring.gain, real.name)
        if piece.weights is not None:
            panel *= np.sqrt(piece.weights)[:, None]
        return panel

    def normal_product(self, blocks: Iterable[Block], centring: Centring, vectors: Array) -> Floats:
        blocks = iter(blocks)
        ahead = list(islice(blocks, 1))
        blocks = chain(ahead, blocks)
        if all(small.is_small(block.values) for block in ahead):
            return super().normal_product(blocks, centring, vectors)
        from pca_gpu.backends.cpu.products import NormalProduct

        product, count = NormalProduct(centring, vectors), vectors.shape[1]
        piece_rows = max(1, self.panel_bytes // (8 * count))  # of scores
        lanes = self.fold(blocks, product.start, product.add, piece_rows, 32 * vectors.size, 4 * count)
        return product.finished(self.merged(iadd, lanes))

    def transposed_product(self, piece: Block, centring: Centring, matrix: Array) -> Array:
        if small.is_small(piece.values) or issparse(piece.values):
            return super().transposed_product(piece, centring, matrix)
        from pca_gpu.backends.cpu.products import transposed_product

        return transposed_product(piece, centring, matrix)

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

            strips = _STRIPS[affine] if affine in _STRIPS else _STRIPS.setdefault(affine, strips_of(affine.matrix))

            def step(finite: bool, piece: Block) -> bool:
                return project(piece.values, affine.shift, strips, affine.bias, out[piece.rows]) and finite

        piece_rows = max(4096, PIECE_CELLS // 4 // (out.shape[1] if issparse(values) else values.shape[1]))
        return all(self.fold([Block(values)], lambda: True, step, piece_rows, 0, 2 * out.shape[1]))

    def distances(self, values: Matrix, subspace: Subspace, out: Array) -> bool:
        values = to_host(values)
        if small.is_small(values):
            return small.distances(values, subspace, out)
        from pca_gpu.backends.cpu.distances import writer

        write = writer(subspace, issparse(values))

        def step(finite: bool, piece: Block) -> bool:
            return write(piece.values, out[:, piece.rows]) and finite

        width = subspace.whitening.shape[1] if issparse(values) else values.shape[1]
        return all(self.fold([Block(values)], lambda: True, step, max(4096, PIECE_CELLS // 4 // width)))

    def leading_eigh(self, matrix: Array, n_wanted: Callable[[Floats], int] | None) -> tuple[Floats, Floats]:
        with serial_blas(eigen.is_serial(len(matrix), n_wanted is not None, self.threads)):
            if n_wanted and eigen.few_are_quicker(len(matrix), self.threads):
                with suppress(np.linalg.LinAlgError):
                    return eigen.few_eigenvectors(matrix, n_wanted)
            values, vectors = linalg.eigh(matrix)
            return values[::-1], vectors.T[::-1]

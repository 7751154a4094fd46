"""The CPU back end: each block's rows are split evenly over a team of threads.

The compiled kernels are imported only if the back end is `compiled` and the piece is not small. Otherwise NumPy does
the work, in `plain.py`.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import replace
from functools import partial, reduce
from importlib import import_module
from itertools import chain, islice
from operator import iadd
from types import ModuleType
from typing import TYPE_CHECKING, TypeVar
from weakref import WeakKeyDictionary
from zlib import crc32

import numpy as np
from scipy.sparse import issparse

from pca_gpu._util.memory import default_host_limit
from pca_gpu._util.threads import serial_blas, thread_count
from pca_gpu.backends.base import PRODUCT_BYTES_PER_ENTRY, Backend, State
from pca_gpu.backends.cpu import distances, eigen, plain
from pca_gpu.backends.cpu.products import NormalProduct, project_sparse, transposed_product
from pca_gpu.backends.cpu.team import Team, split, symmetric_sum
from pca_gpu.backends.shifts import assemble
from pca_gpu.backends.systems import Solved
from pca_gpu.core import linalg
from pca_gpu.core.arrays import Array, Block, Floats, Matrix, to_dense, to_host
from pca_gpu.core.deflation import Deflation
from pca_gpu.core.linalg import Eigenpairs
from pca_gpu.core.maps import Affine, Centring, Subspace
from pca_gpu.core.moments import Moments
from pca_gpu.core.precision import Precision

if TYPE_CHECKING:
    from pca_gpu.backends.cpu.tally import Tally

AnyTally = TypeVar("AnyTally", bound="Tally")
# A kernel is called on pieces: long beside the cost of a call, yet with copies and temporary arrays of bounded size.
PIECE_CELLS = 1 << 24
APPLIED_PIECE_CELLS = PIECE_CELLS // 4  # for scores and distances
LEAST_PIECE_ROWS = 4096
THREAD_BLOCK_BYTES = 64 << 20  # so much work makes the hand-over of a block to a thread cheap
PANEL_BYTES = 8 << 20  # so that a panel is still in the cache when it is multiplied
SERIAL_BLAS_FROM = 1 << 17  # cells of a small block; from here, BLAS's threads cost more than they save
LONG_STREAM = 8  # times `SMALL_CELLS`; after so many cells in small blocks, the kernels are the quicker
MOST_THREADS_FOR_SERIAL_ALGEBRA = 8  # with more, it would cost more than the spinning of BLAS's idle threads does
LARGEST_IN_KERNEL = 96  # equations; a batch of larger systems would not stay in the cache
# Rows of a symmetric matrix, from which:
LEAST_FOR_FEW_VECTORS = 64  # a few eigenvectors are quicker to find than all, and BLAS would start its threads
THREADED_EIGH = 400  # those threads gain on a whole decomposition
THREADED_FEW_VECTORS = 1100  # they gain on a few eigenvectors, even while NumPy's still spin beside SciPy's
_STRIPS: WeakKeyDictionary[Affine, Array] = WeakKeyDictionary()  # each matrix in the form that `project` reads


class CpuBackend(Backend):
    """The `Backend` for this machine's cores. By default it uses as many threads as BLAS may."""

    name = "cpu"
    xp = np

    def __init__(self, memory_limit: int | None = None, compiled: bool = True, threads: int | None = None) -> None:
        self.compiled = compiled
        self.earns_kernels: Callable[[int], bool] | None = None  # asked after each block of a stream, with its rows
        self.memory = memory_limit or default_host_limit()
        self.threads = threads or thread_count()
        self.description = "cpu (1 thread)" if self.threads == 1 else f"cpu ({self.threads} threads)"
        self.block_bytes = min(THREAD_BLOCK_BYTES * self.threads, self.memory // 8)
        self.panel_bytes = min(PANEL_BYTES, self.block_bytes // self.threads)
        self._team = Team()

    def uses_kernels(self, values: Matrix) -> bool:
        """Whether to give these values to a Numba kernel. Otherwise NumPy does the work."""
        return self.compiled and not plain.is_small(values)

    def active(self) -> AbstractContextManager[object]:
        return self._team

    def light_algebra(self) -> AbstractContextManager[object]:
        return serial_blas(self.threads <= MOST_THREADS_FOR_SERIAL_ALGEBRA)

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
        """`cell_operations` is what `step` spends on each cell, which decides how many threads are worth starting."""
        states: list[State] = []

        def run(thread: int, part: Block) -> State:
            state = states[thread] if thread < len(states) else start()
            for piece in part.pieces(max_rows):
                state = step(state, piece)
            return state

        most_threads = max(1, min(self.threads, self.memory // 2 // max(state_bytes, 1)))
        with self.active(), ExitStack() as held:
            for block in blocks:
                parts = split(block.on_host(), most_threads, state_bytes, cell_operations)
                if len(parts) > 1 and len(states) <= 1:  # from the first block that is split, and between blocks too
                    held.enter_context(serial_blas())
                states[: len(parts)] = self._team.map(run, range(len(parts)), parts)
                if self.earns_kernels and not self.compiled:
                    self.compiled = self.earns_kernels(len(block))
        return states

    def merged(self, merge: Callable[[State, State], State], states: list[State]) -> State:
        with self._team:
            return self._team.reduce(merge, states)

    def moments(self, blocks: Iterable[Block], precision: Precision, read_once: bool = False) -> Moments:
        blocks = iter(blocks)
        total: Moments | None = None
        for block in blocks:
            n_features = block.values.shape[1]
            is_long = total is not None and total.n_rows * n_features > LONG_STREAM * plain.SMALL_CELLS
            if is_long or not plain.is_small(block.values):  # the threads take this block and all the others
                if self.compiled:
                    more = self._compiled_moments(chain([block], blocks), n_features, precision)
                else:
                    more = self._plain_moments(chain([block], self._until_compiled(blocks)), n_features, precision)
            else:
                with serial_blas(len(block) * n_features > SERIAL_BLAS_FROM):
                    more = plain.small_moments(block.on_host())
            total = total.merge(more) if total else more
        assert total is not None
        return total if total.precision == precision else replace(total, precision=precision)

    def _until_compiled(self, blocks: Iterator[Block]) -> Iterator[Block]:
        while not self.compiled and (block := next(blocks, None)) is not None:
            yield block

    def _plain_moments(self, blocks: Iterable[Block], n_features: int, precision: Precision) -> Moments:
        piece_rows = max(plain.run_rows(n_features), PIECE_CELLS // n_features)
        start = partial(plain.PlainTally, precision.real, n_features)
        with self.active(), self.light_algebra():
            tallies = self.fold(blocks, start, plain.PlainTally.add, piece_rows, plain.tally_bytes(n_features))
            gram = self.merged(iadd, [tally.gram for tally in tallies])
            sums = [part for tally in tallies for part in tally.parts]
            return assemble(sums, gram, gram.diagonal().copy(), precision)

    def _compiled_moments(self, blocks: Iterable[Block], n_features: int, precision: Precision) -> Moments:
        from pca_gpu.backends.cpu.tally import Tally

        with self.active(), self.light_algebra():
            return self._assembled(self._tallies(blocks, n_features, partial(Tally, precision, n_features)))

    def deflated_moments(self, blocks: Iterable[Block], precision: Precision, deflation: Deflation) -> Moments:
        from pca_gpu.backends.cpu.tally import DeflatedTally

        with self.active(), self.light_algebra():
            tallies = self._tallies(blocks, deflation.width, partial(DeflatedTally, precision, deflation))
            columns = reduce(Moments.merge, [part.moments() for tally in tallies for part in tally.column_parts])
            return deflation.undone(self._assembled(tallies), columns)

    def _tallies(self, blocks: Iterable[Block], width: int, start: Callable[[], AnyTally]) -> list[AnyTally]:
        piece_rows = max(LEAST_PIECE_ROWS, PIECE_CELLS // width)
        return self.fold(blocks, start, lambda tally, piece: tally.add(piece), piece_rows, state_bytes=8 * width**2)

    def _assembled(self, tallies: Sequence["Tally"]) -> Moments:
        width = tallies[0].n_features
        gram = symmetric_sum([tally.gram for tally in tallies], np.empty((width, width)), self._team)
        sums = [part for tally in tallies for part in tally.parts]
        return assemble(sums, gram, gram.diagonal().copy(), tallies[0].precision)

    def column_moments(self, piece: Block) -> Moments:
        if not self.uses_kernels(piece.values):
            return plain.column_sums(piece).moments()
        from pca_gpu.backends.cpu.tally import shifted_sums

        return shifted_sums(piece, Precision.FLOAT64, gram=None).moments()

    def panel(self, piece: Block, centring: Centring, real: np.dtype) -> Array:
        if not self.uses_kernels(piece.values):
            panel = plain.centre(piece.values, centring, real.name)
        else:
            from pca_gpu.kernels.columnwise import centre

            panel = centre(to_dense(piece.values), centring.origin, centring.offset, centring.gain, real.name)
        if piece.weights is not None:
            panel *= np.sqrt(piece.weights)[:, None]
        return panel

    def observed_sums(self, piece: Block, shift: Array) -> Array:
        weights = np.ones(len(piece)) if piece.weights is None else piece.weights
        return self._columnwise(piece.values).observed_sums(to_dense(piece.values), shift, weights)

    def filled(self, panel: Array, fill: Array) -> Array:
        self._columnwise(panel).fill_gaps(panel, fill)
        return panel

    def _columnwise(self, values: Matrix) -> ModuleType:
        return import_module("pca_gpu.kernels.columnwise") if self.uses_kernels(values) else plain

    def solved(self, matrices: Array, rights: Array) -> Solved:
        if not self.compiled or len(rights) > LARGEST_IN_KERNEL:
            return super().solved(matrices, rights)
        from pca_gpu.kernels.sweep import sweep

        matrices = np.ascontiguousarray(matrices)
        solutions = np.array(rights, order="C")
        pivots = np.empty_like(solutions)
        sweep(matrices, solutions, pivots)
        return Solved(solutions, matrices, np.log(np.abs(pivots)).sum(axis=0))

    def add_row_gram(self, total: Array, panel: Array, precision: Precision) -> Precision:
        if precision != Precision.INT16:
            total += panel @ panel.T
            return precision
        from pca_gpu.kernels.rounded_gram import add_rounded_gram

        seed = crc32(panel[0].tobytes())  # which differs from panel to panel, but not from run to run
        add_rounded_gram(panel.T, np.zeros(len(panel)), total, seed)
        return precision

    def symmetric(self, total: Array) -> Array:
        with self.active():
            return symmetric_sum([total], total, self._team)

    def normal_product(self, blocks: Iterable[Block], centring: Centring, vectors: Array) -> Floats:
        blocks = iter(blocks)
        ahead = list(islice(blocks, 1))
        blocks = chain(ahead, blocks)
        if all(plain.is_small(block.values) for block in ahead):
            return super().normal_product(blocks, centring, vectors)
        product = NormalProduct(centring, vectors, self.compiled)
        piece_rows = max(1, self.panel_bytes // (8 * product.n_vectors))  # so that their scores fill a panel
        state_bytes = PRODUCT_BYTES_PER_ENTRY * vectors.size
        cell_operations = 4 * product.n_vectors  # a multiplication and an addition in each of two products
        totals = self.fold(blocks, product.start, product.add, piece_rows, state_bytes, cell_operations)
        return product.finished(self.merged(iadd, totals))

    def transposed_product(self, piece: Block, centring: Centring, matrix: Array) -> Array:
        if plain.is_small(piece.values) or issparse(piece.values):
            return super().transposed_product(piece, centring, matrix)
        return transposed_product(piece, centring, matrix, self.compiled)

    def project(self, values: Matrix, affine: Affine, out: Array) -> bool:
        values = to_host(values)
        if plain.is_small(values):
            return plain.project_panel(values, affine, out)
        if issparse(values):

            def write(piece: Block) -> bool:
                return project_sparse(piece.values, affine, out[piece.rows], self.compiled)
        elif not self.compiled:

            def write(piece: Block) -> bool:
                return plain.project(piece.values, affine, out[piece.rows])
        else:
            from pca_gpu.kernels.project import project, strips_of

            if affine not in _STRIPS:
                _STRIPS[affine] = strips_of(affine.matrix)
            strips = _STRIPS[affine]

            def write(piece: Block) -> bool:
                return project(piece.values, affine.shift, strips, affine.bias, out[piece.rows])

        return self._write_pieces(values, write, n_results=out.shape[1], cell_operations=2 * out.shape[1])

    def distances(self, values: Matrix, subspace: Subspace, out: Array) -> bool:
        values = to_host(values)
        if plain.is_small(values):
            return distances.plain_distances(values, subspace, out)
        write = distances.writer(subspace, issparse(values), self.compiled)
        n_results = subspace.whitening.shape[1]
        return self._write_pieces(values, lambda piece: write(piece.values, out[:, piece.rows]), n_results)

    def _write_pieces(
        self, values: Matrix, write: Callable[[Block], bool], n_results: int, cell_operations: float | None = None
    ) -> bool:
        """Call `write` on every piece, and say whether it found all of its results finite."""

        def step(were_finite: bool, piece: Block) -> bool:
            return write(piece) and were_finite

        width = n_results if issparse(values) else values.shape[1]  # of the widest dense array in the work
        piece_rows = max(LEAST_PIECE_ROWS, APPLIED_PIECE_CELLS // width)
        return all(self.fold([Block(values)], lambda: True, step, piece_rows, cell_operations=cell_operations))

    def leading_eigh(self, matrix: Array, n_wanted: Callable[[Floats], int] | None) -> tuple[Floats, Floats]:
        size = len(matrix)
        if n_wanted and size >= LEAST_FOR_FEW_VECTORS:
            with suppress(np.linalg.LinAlgError), serial_blas(size < THREADED_FEW_VECTORS):
                return eigen.few_eigenvectors(matrix, n_wanted)
        with serial_blas(LEAST_FOR_FEW_VECTORS <= size < THREADED_EIGH):
            values, vectors = linalg.eigh(matrix)
        return values[::-1], vectors.T[::-1]

    def few_eigenpairs(self, matrix: Array, count: int, tolerance: float, rng: np.random.Generator) -> Eigenpairs:
        with serial_blas(len(matrix) < THREADED_FEW_VECTORS):
            return eigen.by_lanczos(to_host(matrix), count, tolerance, rng)

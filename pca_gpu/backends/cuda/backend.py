"""The `Backend` for one NVIDIA GPU. It computes on CuPy's current stream."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial, reduce
from itertools import accumulate
from typing import Any
from weakref import WeakKeyDictionary

import cupy
import numpy as np
from cupy_backends.cuda.libs import cublas
from numpy.typing import NDArray
from scipy.sparse import issparse, vstack

from pca_gpu._util.threads import serial_blas
from pca_gpu.backends.base import Backend, RowBuffer, State, count_of_vectors
from pca_gpu.backends.cuda import blas, chebyshev, eigen, launches, memory, projection, sparse, transfers
from pca_gpu.backends.cuda.card import Card
from pca_gpu.backends.cuda.feeding import Feeder, Piece, sparse_parts
from pca_gpu.backends.cuda.gram import GramSum
from pca_gpu.backends.cuda.interop import DeviceRowBuffer, every_nth_row
from pca_gpu.backends.cuda.sizes import SHARE_OF_FREE_MEMORY, Budgets, ceil_div
from pca_gpu.backends.cuda.sparse import SparseRows
from pca_gpu.backends.cuda.variants import device_dtype, real_for
from pca_gpu.backends.shifts import SAMPLE_ROWS, ShiftedSums, assemble, choose_shift
from pca_gpu.core.arrays import MOST_CELLS, Array, Block, Floats, Matrix, is_sparse, on_device
from pca_gpu.core.linalg import Eigenpairs
from pca_gpu.core.maps import Affine, Centring, Subspace
from pca_gpu.core.moments import Moments
from pca_gpu.core.precision import Precision

SMALL_BYTES = 1 << 20  # CuPy's own copy does for these
SAMPLED_RUN_ROWS = 128
MOST_GATHERED_BYTES = 12  # that a sparse product may fetch for each cell; a dense panel moves about as many

# A model's maps stay on each GPU that has applied them, since a loop over batches would upload them for every one.
_resident: WeakKeyDictionary[Affine | Subspace, dict[tuple[str, np.dtype], Any]] = WeakKeyDictionary()


class CudaBackend(Backend):
    """One GPU, for the length of one call: it measures the free memory only once."""

    xp = cupy

    def __init__(self, card: Card, memory_limit: int | None) -> None:
        self.card = card
        self.name = f"cuda:{card.index}"
        self.description = f"{self.name} ({card.name}, {card.total_bytes / 2**30:.0f} GiB)"
        self._memory_limit = memory_limit

    # Asking how much memory is free starts a CUDA context, which a plan that chooses the CPU should not pay for.
    @cached_property
    def memory(self) -> int:  # type: ignore[override]
        share = int(SHARE_OF_FREE_MEMORY * self.card.free_bytes())
        return min(share, self._memory_limit or share)

    @cached_property
    def budgets(self) -> Budgets:
        return Budgets.within(self.memory)

    @property
    def block_bytes(self) -> int:  # type: ignore[override]
        return self.budgets.block

    @property
    def panel_bytes(self) -> int:  # type: ignore[override]
        return self.budgets.panel

    @property
    def memory_remedy(self) -> str:
        if self.memory == self._memory_limit:
            return super().memory_remedy
        with cupy.cuda.Device(self.card.index):
            return f'{memory.holders()} Free some of it, pass device="cpu"'

    @contextmanager
    def active(self) -> Iterator[None]:
        """Make this GPU current. Leaving the outermost context waits for it, so any stream may read the results."""
        with cupy.cuda.Device(self.card.index):
            try:
                with memory.pooled(self.card.total_bytes, self._memory_limit), transfers.borrowed(self.card.index):
                    yield
            except cublas.CUBLASError as error:
                if not blas.is_shortage(error):
                    raise
                raise memory.shortage(error) from error

    def put(self, values: Matrix) -> Matrix:
        if issparse(values) or on_device(values):
            return values
        with self.active():
            if values.nbytes <= SMALL_BYTES:  # copied, since CuPy reads pinned memory late, when it may be refilled
                return cupy.asarray(values.astype(device_dtype(values.dtype)))
            rows = values[:, None] if values.ndim == 1 else values
            return self._joined([Block(rows)], len(rows), values.dtype).reshape(values.shape)

    def keep(self, blocks: Iterable[Block], n_rows: int, dtype: np.dtype, dense: bool) -> list[Block]:
        with self.active():
            if dense:
                return [Block(self._joined(blocks, n_rows, dtype))]
            return [Block(self._kept_sparse(block.values), block.start) for block in blocks]

    def copy_of_rows(self, values: Matrix, numbers: NDArray[np.intp]) -> tuple[Matrix, NDArray[np.intp]]:
        if not on_device(values):
            return super().copy_of_rows(values, numbers)
        if is_sparse(values):  # a few runs, which come to the host
            length = min(SAMPLED_RUN_ROWS, len(numbers))
            starts = range(0, len(values), len(values) * length // len(numbers))
            runs = [np.arange(start, min(start + length, len(values))) for start in starts]
            return vstack([values[run[0] : run[-1] + 1].unpacked() for run in runs], "csr"), np.concatenate(runs)
        step = ceil_div(len(values), len(numbers)) | 1  # an even one could keep step with a batch of sequences
        return every_nth_row(values, step), np.arange(0, len(values), step)

    def new_buffer(self, like: Matrix, n_rows: int) -> RowBuffer:
        with self.active():
            return DeviceRowBuffer(like, n_rows)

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

    def most_rows(self, n_features: int) -> int:
        return MOST_CELLS  # the feeder cuts its own pieces

    def moments(self, blocks: Iterable[Block], precision: Precision, read_once: bool = False) -> Moments:
        with self.active():
            gram = None
            counts = []  # for each block: its rows, and their total weight
            tables = []  # for each block: its shift, then its sums
            for block in blocks:
                n_columns = block.values.shape[1]
                gram = gram or GramSum(self._feeder(), cupy.zeros((n_columns, n_columns)), read_once)
                chosen = gram.precision_for(block, precision)
                shift = self._shift_for_products(block, chosen)
                tables += [shift.reshape(1, -1), gram.add(block, shift, chosen)]
                counts.append((len(block), block.total_weight))
            assert gram is not None
            tables.append(launches.mirror(gram.matrix))

            # One download brings every vector to the host, where the many small steps on them cost no launches.
            found = _downloaded_together(tables)
            diagonal = found[-1]
            is_rounded = any(used.digits for used in gram.used)
            parts = []
            for (n_rows, weight), table in zip(counts, np.split(found[:-1], len(counts)), strict=True):
                shift, sums, squares = table[:3]
                errors = table[3:] if is_rounded else None
                parts.append(ShiftedSums(n_rows, weight, shift, sums, squares, errors))
            return assemble(parts, gram.matrix, diagonal, min(gram.used), partial(blas.multiply, beta=1))

    def add_row_gram(self, total: Array, panel: Array, precision: Precision) -> Precision:
        with self.active():
            gram = GramSum(self._feeder(), total)
            columns = Block(panel.T)
            no_shift = cupy.zeros(len(panel))  # the panel is centred already
            gram.add(columns, no_shift, gram.precision_for(columns, precision))
            return min(gram.used)

    def symmetric(self, total: Array) -> Array:
        launches.mirror(total)
        return total

    def column_moments(self, piece: Block) -> Moments:
        with self.active():
            if self._stays_sparse(piece.values, 1, launches.FLOAT64):
                return self._sparse_column_moments(piece)
            shift = self._shift(piece, launches.FLOAT64)
            sums, squares = self._column_sums(piece, shift, n_sums=2)
            return ShiftedSums(len(piece), piece.total_weight, shift, sums, squares).moments()

    def _sparse_column_moments(self, block: Block) -> Moments:
        parts = []

        def add(piece: Piece) -> None:
            weight = len(piece.values) if block.weights is None else block.weights[piece.rows].sum()
            parts.append(sparse.column_sums(piece.values, piece.roots, float(weight)).moments())

        self._feeder().feed(block, add, scratch_per_row=8, stays_sparse=True)  # a row's weight
        return reduce(Moments.merge, parts)

    def panel(self, piece: Block, centring: Centring, real: np.dtype) -> Array:
        with self.active():
            panel = cupy.empty(piece.values.shape, real_for(piece.values.dtype, real), launches.order_of(piece.values))
            centring = centring.moved(lambda vector: cupy.ascontiguousarray(vector, np.float64))

            def fill(part: Piece) -> None:
                launches.centre(
                    self.card,
                    part.values,
                    centring.origin,
                    offset=centring.offset,
                    gain=centring.gain,
                    roots=part.roots,
                    panel=panel[part.rows],
                )

            self._feeder().feed(piece, fill)
            return panel.astype(real, copy=False)

    def observed_sums(self, piece: Block, shift: Array) -> Array:
        with self.active():
            return self._column_sums(piece, shift, n_sums=4)

    def _column_sums(self, block: Block, shift: Array, n_sums: int) -> Array:
        """The rows that centre.cu lists."""
        sums = cupy.zeros((n_sums, len(shift)))

        def add(piece: Piece) -> None:
            launches.add_slabs(launches.centre(self.card, piece.values, shift, roots=piece.roots, n_sums=n_sums), sums)

        self._feeder().feed(block, add)
        return sums

    def multiply(self, left: Array, right: Array) -> Array:
        return blas.product(left, right)

    def normal_product(self, blocks: Iterable[Block], centring: Centring, vectors: Array) -> Array:
        with self.active():
            centring = centring.moved(self.put)
            vectors = self.put(vectors)
            total = cupy.zeros(vectors.shape)
            scaled = None  # the vectors times the gains, which sparse rows leave to them

            def add(piece: Piece) -> None:
                nonlocal total
                product = sparse.normal_product(self.card, piece.values, piece.roots, centring, scaled)
                total += product * centring.gain[:, None]

            for block in blocks:
                real = real_for(block.values.dtype, vectors.dtype)
                if self._stays_sparse(block.values, vectors.shape[1], real):
                    if scaled is None or scaled.dtype != real:
                        scaled = cupy.ascontiguousarray(vectors * centring.gain[:, None], real)
                    score_bytes = 8 + 4  # in float64, and rounded to float32
                    self._feeder().feed(block, add, score_bytes * vectors.shape[1], stays_sparse=True)
                else:
                    total += super().normal_product([block], centring, vectors)
            return total

    def project(self, values: Matrix, affine: Affine, out: Array) -> bool:
        if out.size == 0:
            return True
        with self.active():
            if self._stays_sparse(values, out.shape[1], launches.FLOAT64):
                resident = self._resident_copy(affine, projection.upload, launches.FLOAT64)
                return projection.project_sparse(self._feeder(), values, resident, out)
            resident = self._resident_copy(affine, projection.upload, real_for(values.dtype, affine.matrix.dtype))
            return projection.project(self._feeder(), values, resident, out)

    def distances(self, values: Matrix, subspace: Subspace, out: Array) -> bool:
        with self.active():
            resident = self._resident_copy(
                subspace, projection.upload_subspace, real_for(values.dtype, subspace.precision)
            )
            return projection.measure(self._feeder(), values, resident, out)

    def few_eigenpairs(self, matrix: Array, count: int, tolerance: float, rng: np.random.Generator) -> Eigenpairs:
        with self.active(), serial_blas():  # the host's matrices are small
            return chebyshev.leading_eigenpairs(self.put(matrix), count, tolerance, rng)

    def leading_eigh(self, matrix: Array, n_wanted: Callable[[Floats], int] | None) -> tuple[Floats, Array]:
        with self.active():
            values, vectors = eigen.eigenpairs(matrix, self)
        return values, vectors[: count_of_vectors(values, n_wanted)]

    def _stays_sparse(self, values: Matrix, n_vectors: int, real: np.dtype) -> bool:
        if not is_sparse(values):
            return False
        density = values.nnz / (values.shape[0] * values.shape[1])
        return density * n_vectors * real.itemsize < MOST_GATHERED_BYTES

    def _shift_for_products(self, block: Block, precision: Precision) -> Array:
        """One that the kernels hold exactly. Before rounding to digits, they subtract it in float32 if they can."""
        real = real_for(block.values.dtype, np.float32 if precision.digits else precision.real)
        return self._shift(block, real, whole=precision == Precision.INT8)

    def _shift(self, block: Block, real: np.dtype, whole: bool = False) -> Array:
        if isinstance(block.values, SparseRows):
            return launches.choose_shift(block.values[:SAMPLE_ROWS].dense(), real, whole)
        if on_device(block.values) and block.weights is None:
            return launches.choose_shift(block.values[:: ceil_div(len(block), SAMPLE_ROWS)], real, whole)
        shift = choose_shift(block, real)
        return self.put(np.rint(shift) if whole else shift)

    def _joined(self, blocks: Iterable[Block], n_rows: int, dtype: np.dtype) -> Array:
        """Dense blocks as one array on the GPU, in the layout of the first."""
        whole = None
        for block in blocks:
            if whole is None:
                whole = cupy.empty(
                    (n_rows, block.values.shape[1]), device_dtype(dtype), launches.order_of(block.values)
                )
            self._feeder().copy(block, whole[block.rows])
        return whole

    def _kept_sparse(self, rows: Matrix) -> Matrix:
        if on_device(rows):
            return rows
        if not issparse(rows):  # a list may mix dense blocks with sparse ones
            return self.put(rows)
        entries, columns, row_starts = map(self.put, sparse_parts(rows))
        return SparseRows(entries, columns, row_starts, rows.shape[1])

    def _resident_copy(self, model: Affine | Subspace, upload: Callable[..., Any], real: np.dtype) -> Any:
        copies = _resident.setdefault(model, {})
        if (self.name, real) not in copies:
            copy = upload(self, model, real)
            cupy.cuda.get_current_stream().synchronize()  # before another thread's stream can find it
            copies[self.name, real] = copy
        return copies[self.name, real]

    def _feeder(self) -> Feeder:
        return Feeder(self.card, transfers.current(self.card.index), self.budgets, self.budgets.panel)


def _downloaded_together(tables: list[Array]) -> Floats:
    """The rows of all the tables. `cupy.concatenate` would compile a kernel, and plain copies do not."""
    joined = cupy.empty((sum(map(len, tables)), tables[0].shape[1]))
    for table, end in zip(tables, accumulate(map(len, tables)), strict=True):
        joined[end - len(table) : end] = table
    return joined.get()

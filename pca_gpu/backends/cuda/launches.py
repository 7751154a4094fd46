"""One function for each kernel in kernels/*.cu: it sizes the grid and passes the arguments, on the current stream.

CuPy passes a Python int as 64 bits and does not look at the kernel's signature, so every `int` is an `np.int32` here.
"""

from functools import cache, cached_property
from typing import Any, Literal

import cupy
import numpy as np

from pca_gpu.backends.cuda.card import Card
from pca_gpu.backends.cuda.sizes import DIGIT_COLUMNS, NARROW_THREADS, Slabs, ceil_div, narrow_gram_blocks
from pca_gpu.backends.cuda.variants import KernelVariant, real_for, type_name
from pca_gpu.core.accuracy import FLOAT32_LIMIT
from pca_gpu.core.arrays import Array, Matrix, Packed, is_sparse
from pca_gpu.core.preprocessing import Preprocessing

NULL = np.uint64(0)  # a null pointer, for an array that a kernel can do without
FLOAT64 = np.dtype(np.float64)
BLOCKS_PER_PROCESSOR = 12  # four waves of the three that a multiprocessor holds at once

# As in the kernels.
THREADS = 256
DEPTH = 8
PROJECT_THREADS = 128
PROJECT_SIDE_BYTES = 128  # of the results that a block owns in each row
DISTANCE_THREADS = 128
SPARSE_RUN = 8
ROUNDING_MODES = ("measure", "guess", "correct")
AS_THEY_ARE, BY_LENGTH, BY_TOTAL = range(3)  # how rows are normalised
N_SUMS = 6  # for each column: of the rounded values, of their squares, and four that measure the rounding errors


@cache
def _kernel(name: str, stored: str = "float64", real: np.dtype = FLOAT64, n_digits: int = 0) -> cupy.RawKernel:
    variant = KernelVariant(name, stored, real.name, n_digits)
    return cupy.RawKernel(variant.source, name, variant.options)


def _stored(values: Any) -> tuple[Array, str]:
    """Dense rows as an array to pass to a kernel, and the name of their type."""
    return (values.bits, "bfloat16") if isinstance(values, Packed) else (values, type_name(values.dtype))  # type: ignore[attr-defined]


def steps(array: Array) -> list[int]:
    """The strides, in elements."""
    return [stride // array.itemsize for stride in array.strides]


def is_column_major(matrix: Array) -> bool:
    return len(matrix.shape) == 2 and min(matrix.shape) > 1 and 0 < abs(matrix.strides[0]) < abs(matrix.strides[1])


def order_of(values: Matrix) -> Literal["C", "F"]:
    """The layout for a dense copy of a matrix or a vector."""
    return "F" if not is_sparse(values) and is_column_major(values) else "C"


def choose_shift(sample: Array, real: np.dtype, whole: bool) -> Array:
    """A shift near each column's mean that `real` holds exactly, and that is a `whole` number if asked."""
    sample, stored = _stored(sample)
    n_rows, n_columns = sample.shape
    shift = cupy.empty(n_columns)
    arguments = (sample, np.int32(n_rows), n_columns, *steps(sample), np.int32(whole), shift)
    _kernel("choose_shift", stored, real)((ceil_div(n_columns, THREADS),), (THREADS,), arguments)
    return shift


def narrow_gram(card: Card, values: Array, shift: Array, real: np.dtype) -> Array:
    """Slabs that add up to the Gram matrix of ``values - shift``, with its sums and squares as two more rows."""
    values, stored = _stored(values)
    n_rows, n_columns = values.shape
    row_step, column_step = steps(values)
    pack = 16 // real.itemsize
    n_blocks = narrow_gram_blocks(n_rows, n_columns, real, card.n_processors)
    aligned = values.data.ptr % (pack * values.itemsize) == 0 and row_step % pack == 0
    packed = aligned and column_step == 1 and n_columns % pack == 0
    layout = (row_step, column_step, np.int32(is_column_major(values)), np.int32(packed))
    slabs = cupy.empty((n_blocks, n_columns + 2, n_columns), FLOAT64)
    arguments = (values, n_rows, np.int32(n_columns), *layout, shift, slabs)
    _kernel("narrow_gram", stored, real)((n_blocks,), (NARROW_THREADS,), arguments)
    return slabs


def narrow_project(values: Array, shift: Array, matrix: Array, bias: Array, out: Array, not_finite: Array) -> None:
    values, stored = _stored(values)
    n_rows, n_columns = values.shape
    n_results = len(bias)
    grid = (ceil_div(n_rows, 2 * PROJECT_THREADS) * ceil_div(n_results, PROJECT_SIDE_BYTES // matrix.itemsize),)
    layout = (n_rows, np.int32(n_columns), *steps(values), np.int32(is_column_major(values)))
    outs = (NULL, out) if out.dtype == FLOAT64 else (out, NULL)
    arguments = (values, *layout, shift, matrix, bias, np.int32(n_results), *outs, not_finite)
    _kernel("narrow_project", stored, matrix.dtype)(grid, (PROJECT_THREADS,), arguments)


def distances(
    values: Array, table: Array, scores: Array, axes: Array, fitted: Array, out: Array, not_finite: Array
) -> None:
    values, stored = _stored(values)
    n_rows, n_columns = values.shape
    pack = 16 // table.itemsize
    # The threads that share a row: enough to read whole sectors and, as longer rows are fewer, to fill the GPU.
    across = 4 if n_columns <= 4 * pack else min(DISTANCE_THREADS, max(8, 1 << (n_columns // 64).bit_length()))
    grid = (ceil_div(n_rows, DISTANCE_THREADS // across * DEPTH),)
    layout = (n_rows, np.int32(n_columns), *steps(values), np.int32(across))
    model = (table, scores, np.int32(scores.shape[1] // pack), axes, fitted)
    arguments = (values, *layout, *model, np.int32(len(out)), out, steps(out)[0], not_finite)
    _kernel("distances", stored, table.dtype)(grid, (DISTANCE_THREADS,), arguments)


def centre(
    card: Card,
    values: Array,
    origin: Array,
    *,
    offset: Array = NULL,
    gain: Array = NULL,
    roots: Array = NULL,
    panel: Array = NULL,
    n_sums: int = 0,
) -> Array:
    """Write the centred rows to `panel`. Return slabs that add up to the `n_sums` rows that centre.cu lists."""
    values, stored = _stored(values)
    column_major = is_column_major(values)
    grid, block_columns = _column_grid(card, values.shape, 4 if column_major else 128)
    slabs = cupy.empty((grid[1], n_sums, values.shape[1]), FLOAT64) if n_sums else NULL
    real = FLOAT64 if panel is NULL else panel.dtype
    panel_steps = [0, 0] if panel is NULL else steps(panel)
    layout = (*values.shape, *steps(values), block_columns, np.int32(column_major))
    arguments = (values, *layout, origin, offset, gain, roots, panel, *panel_steps, np.int32(n_sums), slabs)
    _kernel("centre", stored, real)(grid, (THREADS,), arguments)
    return slabs


def add_bias(card: Card, products: Array, bias: Array, out: Array, not_finite: Array) -> None:
    grid, block_columns = _column_grid(card, products.shape, 128)
    arguments = (products, *products.shape, block_columns, bias, out, not_finite)
    _kernel("add_bias", out.dtype.name, products.dtype)(grid, (THREADS,), arguments)


def add_slabs(slabs: Array, total: Array) -> None:
    """``total += slabs.sum(axis=0)``. Each slab is contiguous, and so is each row of `total`."""
    block_values = THREADS // min(32, 1 << (len(slabs) // 4).bit_length())
    layout = (np.int32(len(slabs)), steps(slabs)[0], total.size, total.shape[1], np.int32(block_values))
    grid = (ceil_div(total.size, block_values),)
    _kernel("add_slabs", real=slabs.dtype)(grid, (THREADS,), (slabs, *layout, total, steps(total)[0]))


def mirror(matrix: Array) -> Array:
    """Copy the lower triangle to the upper, and return the diagonal as a row."""
    diagonal = cupy.empty((1, len(matrix)))
    _kernel("mirror")((len(matrix),), (THREADS,), (matrix, len(matrix), diagonal))
    return diagonal


def densify(entries: Array, columns: Array, row_starts: Array, shape: tuple[int, int]) -> Array:
    dense = cupy.zeros(shape, entries.dtype)
    grid = (ceil_div(shape[0], THREADS // 32),)
    bits = np.dtype(f"u{entries.itemsize}")
    _kernel("densify", bits.name)(grid, (THREADS,), (entries.view(bits), columns, row_starts, *shape, dense.view(bits)))
    return dense


def preprocessed(rows: Matrix, asked: Preprocessing, real: np.dtype, theta: float) -> Matrix:
    """The rows after `normalize`, `log1p` and `clip`, or None if some value needs a closer look. This waits.

    The statistics that `asked` has learned are those of these rows and columns.
    """
    learned = asked.learned
    if is_sparse(rows):
        rows = rows.trimmed()
        values, stored = _stored(rows.entries)
        length = rows.nnz // len(rows)
        layout = [0, 1, rows.columns, rows.row_starts]
    else:
        values, stored = _stored(rows)
        length = rows.shape[1]
        layout = [*steps(values), NULL, NULL]
    column_major = is_column_major(values)
    out = cupy.empty(values.shape, real, order_of(values))
    is_unusual = cupy.zeros(1, np.int32)
    # Neighbouring threads read neighbouring memory, and a block's rows stay in the cache for their second read.
    block_rows = 32 if column_major else THREADS // min(THREADS, 1 << max(2, (length // 16).bit_length()))

    def vector(host: Array, dtype: np.dtype = real) -> Array:
        return NULL if host is None else cupy.asarray(host.astype(dtype))

    kind = AS_THEY_ARE if asked.normalize is None else BY_LENGTH if asked.normalize == "l2" else BY_TOTAL
    total = learned.total if asked.normalize == "total" else asked.normalize
    target = 1.0 if total is None or isinstance(total, str) else float(total)
    sizes = (np.int32(kind), vector(learned.row_sizes, FLOAT64), FLOAT32_LIMIT, target)
    pearson = (vector(learned.shares), float(theta), float(learned.limit or 0))
    last = (np.int32(asked.log1p), np.int32(asked.takes_counts), vector(learned.low), vector(learned.high))
    arguments = (values, *rows.shape, *layout, np.int32(block_rows), np.int32(column_major), *sizes, *pearson, *last)
    _kernel("preprocess", stored, real)((ceil_div(len(rows), block_rows),), (THREADS,), (*arguments, out, is_unusual))
    if is_unusual.get()[0]:
        return None
    return type(rows)(out, rows.columns, rows.row_starts, rows.shape[1]) if is_sparse(rows) else out


def sparse_product(
    rows: Matrix,
    matrix: Array,
    *,
    column_shifts: Array = NULL,
    row_shifts: Array = NULL,
    bias: Array = NULL,
    squared: bool = False,
) -> Array:
    """The product in float64, for a C-contiguous `matrix`."""
    n_results = matrix.shape[1]
    across = min(n_results, 16)  # the threads that share a row, each for one column of the result
    # So many such groups share the row's entries that each gets two to four runs of them.
    runs_per_row = rows.nnz // len(rows) // SPARSE_RUN
    depth = min(THREADS // across, 1 << (runs_per_row // 4).bit_length())
    block_rows = THREADS // across // depth
    grid = (ceil_div(len(rows), block_rows), ceil_div(n_results, across))
    out = cupy.empty((len(rows), n_results))
    data = (rows.entries, rows.columns, rows.row_starts, len(rows), column_shifts, row_shifts, np.int32(squared))
    arguments = (*data, matrix, np.int32(n_results), bias, np.int32(across), np.int32(depth), out)
    _kernel("sparse_product", type_name(rows.dtype), matrix.dtype)(grid, (THREADS,), arguments)
    return out


class Digits:
    """A piece that is being rounded, and the arrays that round_digits.cu fills for it."""

    def __init__(self, values: Array, shift: Array, n_digits: int, slabs: Slabs) -> None:
        self.values = values
        self.shift = shift
        self.n_digits = n_digits
        self.slabs = slabs
        n_columns = values.shape[1]
        self.digits = cupy.empty((slabs.count, slabs.width, slabs.rows), np.int8)  # [slab][column and digit][row]
        self._peaks = cupy.zeros((slabs.count, n_columns), np.uint64)  # float64 bits: integers have an atomic maximum
        self._steps = cupy.empty((slabs.count, n_columns))
        self._chunk_sums = cupy.empty((slabs.n_chunks, N_SUMS, n_columns))

    def peaks_of(self, rows: Array) -> Array:
        """The largest magnitude in each column of some of the shifted rows."""
        peaks = cupy.zeros(rows.shape[1], np.uint64)
        whole = Slabs(count=1, rows=len(rows), width=0, strip_rows=0)
        self._launch(rows, whole, "measure", (NULL, 1.0, peaks, NULL, NULL, NULL))
        return peaks.view(FLOAT64)

    def round(self, mode: str, guesses: Array = NULL, headroom: float = 1.0) -> None:
        """The kernel's first comment explains each of the `ROUNDING_MODES`."""
        outputs = (self._peaks, self.digits, self._steps, self._chunk_sums)
        self._launch(self.values, self.slabs, mode, (guesses, headroom, *outputs))

    @cached_property
    def sums(self) -> Array:
        """The rows that the kernel lists, once the piece has been rounded."""
        sums = cupy.zeros(self._chunk_sums.shape[1:])
        add_slabs(self._chunk_sums, sums)
        return sums

    def add_products(self, products: Array, gram: Array) -> None:
        """Add the digits' `products` to the lower triangle of `gram`."""
        n_rows, n_columns = self.values.shape
        layout = (np.int32(self.slabs.count), self.slabs.width, np.int32(self.n_digits), np.int32(n_columns))
        middle = 0.0 if self.values.dtype == np.int8 else 128.0
        arguments = (products, *layout, self._steps, middle, self.shift, self.sums, float(n_rows), gram)
        _kernel("add_digits")((n_columns, ceil_div(n_columns, THREADS)), (THREADS,), arguments)

    def _launch(self, values: Array, slabs: Slabs, mode: str, last_arguments: tuple[Any, ...]) -> None:
        real = real_for(values.dtype, np.float32)
        values, stored = _stored(values)
        n_rows, n_columns = values.shape
        row_step, column_step = steps(values)
        pack = 16 // real.itemsize
        aligned = values.data.ptr % (pack * values.itemsize) == 0 and column_step % pack == 0
        layout = (row_step, column_step, np.int32(is_column_major(values)), np.int32(aligned and row_step == 1))
        settings = (np.int32(ROUNDING_MODES.index(mode)), np.int32(slabs.rows))
        arguments = (values, n_rows, np.int32(n_columns), *layout, self.shift, *settings, *last_arguments)
        grid = (ceil_div(n_columns, DIGIT_COLUMNS) * slabs.n_chunks,)
        _kernel("round_digits", stored, real, self.n_digits)(grid, (THREADS,), arguments)


def _column_grid(card: Card, shape: tuple[int, int], most_columns: int) -> tuple[tuple[int, int], np.int32]:
    """The grid, and the columns to a block, for a kernel whose threads each own one column."""
    n_rows, n_columns = shape
    block_columns = min(n_columns, most_columns)
    across = ceil_div(n_columns, block_columns)
    chunks = ceil_div(n_rows, THREADS // block_columns * DEPTH)
    down = min(chunks, ceil_div(BLOCKS_PER_PROCESSOR * card.n_processors, across))
    return (across, down), np.int32(block_columns)

"""One function for each kernel in kernels/*.cu: it sizes the grid and passes the arguments, on the current stream.

CuPy passes a Python int as 64 bits and does not look at the kernel's signature, so every `int` is an `np.int32` here.
"""

from functools import cache

import cupy
import numpy as np

from pca_gpu.backends.cuda.card import Card
from pca_gpu.backends.cuda.variants import VARIANTS, Variant, type_name
from pca_gpu.core.arrays import Array

NULL = np.uint64(0)
FLOAT64 = np.dtype(np.float64)
THREADS, DEPTH = 256, 8  # as in the kernels
NARROW_THREADS, NARROW_DEPTH = 192, 6
PROJECT_THREADS = 128
DISTANCE_THREADS = 128
NARROW_TILES = 16  # along each side, at most: a thread has to own each tile of the triangle
FLOAT32_TERMS = 2048  # the most products to add up in float32 before going on in float64


@cache
def _kernel(name: str, stored: np.dtype = FLOAT64, real: np.dtype = FLOAT64) -> cupy.RawKernel:
    variant = Variant(name, type_name(stored), real.name)
    if variant not in VARIANTS:
        raise TypeError(f"The GPU cannot read values of dtype {stored}. Convert them to float32 or float64.")
    return cupy.RawKernel(variant.source, name, variant.options)


def ceil_div(total: int, size: int) -> int:
    return -(-total // size)


def steps(array: Array) -> list[int]:
    """The strides, in elements."""
    return [stride // array.itemsize for stride in array.strides]


def is_column_major(matrix: Array) -> bool:
    return min(matrix.shape) > 1 and 0 < abs(matrix.strides[0]) < abs(matrix.strides[1])


def choose_shift(sample: Array, real: np.dtype) -> Array:
    (n_rows, n_columns), shift = sample.shape, cupy.empty(sample.shape[1])
    arguments = (cupy.ascontiguousarray(sample, FLOAT64), np.int32(n_rows), n_columns, shift)
    _kernel("choose_shift", real=real)((ceil_div(n_columns, THREADS),), (THREADS,), arguments)
    return shift


def narrow_limit(real: np.dtype) -> int:
    """The most columns that `narrow_gram` takes."""
    return NARROW_TILES * 32 // real.itemsize


def narrow_gram(card: Card, values: Array, shift: Array, real: np.dtype) -> Array:
    """Slabs that add up to the Gram matrix of ``values - shift``, with its sums and squares as two more rows."""
    n_rows, n_columns = values.shape
    row_step, column_step = steps(values)
    pack = 16 // real.itemsize
    n_tiles = ceil_div(n_columns, 2 * pack)
    n_groups = NARROW_THREADS // (n_tiles * (n_tiles + 1) // 2)
    chunk_rows = NARROW_THREADS // ceil_div(n_columns, pack) * NARROW_DEPTH
    wave = 2 * card.n_processors
    least_rows = max(chunk_rows, 2 * n_columns)  # with fewer, a block's slab would outweigh its input
    n_blocks = min(ceil_div(n_rows, least_rows), ceil_div(n_rows, n_groups * FLOAT32_TERMS * wave) * wave)
    aligned = values.data.ptr % (pack * values.itemsize) == 0 and row_step % pack == 0
    packed = aligned and column_step == 1 and n_columns % pack == 0
    layout = (row_step, column_step, np.int32(is_column_major(values)), np.int32(packed))
    slabs = cupy.empty((n_blocks, n_columns + 2, n_columns), FLOAT64)
    arguments = (values, n_rows, np.int32(n_columns), *layout, shift, slabs)
    _kernel("narrow_gram", values.dtype, real)((n_blocks,), (NARROW_THREADS,), arguments)
    return slabs


def project_side(real: np.dtype) -> int:
    """How many columns of results one block of `narrow_project` owns."""
    return 128 // real.itemsize


def narrow_project(values: Array, shift: Array, matrix: Array, bias: Array, out: Array, not_finite: Array) -> None:
    (n_rows, n_columns), n_results = values.shape, len(bias)
    grid = (ceil_div(n_rows, 2 * PROJECT_THREADS) * ceil_div(n_results, project_side(matrix.dtype)),)
    layout = (n_rows, np.int32(n_columns), *steps(values), np.int32(is_column_major(values)))
    outs = (NULL, out) if out.dtype == FLOAT64 else (out, NULL)
    arguments = (values, *layout, shift, matrix, bias, np.int32(n_results), *outs, not_finite)
    _kernel("narrow_project", values.dtype, matrix.dtype)(grid, (PROJECT_THREADS,), arguments)


def distances(
    values: Array, table: Array, scores: Array, axes: Array, fitted: Array, out: Array, not_finite: Array
) -> None:
    (n_rows, n_columns), pack = values.shape, 16 // table.itemsize
    # The threads that share a row: enough to read whole sectors and, as longer rows are fewer, to fill the GPU.
    across = 4 if n_columns <= 4 * pack else min(DISTANCE_THREADS, max(8, 1 << (n_columns // 64).bit_length()))
    grid = (ceil_div(n_rows, DISTANCE_THREADS // across * DEPTH),)
    layout = (n_rows, np.int32(n_columns), *steps(values), np.int32(across))
    model = (table, scores, np.int32(scores.shape[1] // pack), axes, fitted)
    arguments = (values, *layout, *model, np.int32(len(out)), out, steps(out)[0], not_finite)
    _kernel("distances", values.dtype, table.dtype)(grid, (DISTANCE_THREADS,), arguments)


def centre(
    card: Card,
    values: Array,
    origin: Array,
    *,
    offset: Array = NULL,
    gain: Array = NULL,
    roots: Array = NULL,
    panel: Array = NULL,
    summed: bool = False,
) -> Array:
    """Write the centred rows to `panel`. If `summed`, return slabs that add up to their sums and their squares."""
    column_major = is_column_major(values)
    grid, block_columns = _column_grid(card, values.shape, 4 if column_major else 128)
    slabs = cupy.empty((grid[1], 2, values.shape[1]), FLOAT64) if summed else NULL
    real, panel_steps = (FLOAT64, [0, 0]) if panel is NULL else (panel.dtype, steps(panel))
    layout = (*values.shape, *steps(values), block_columns, np.int32(column_major))
    arguments = (values, *layout, origin, offset, gain, roots, panel, *panel_steps, slabs)
    _kernel("centre", values.dtype, real)(grid, (THREADS,), arguments)
    return slabs


def add_bias(card: Card, products: Array, bias: Array, out: Array, not_finite: Array) -> None:
    grid, block_columns = _column_grid(card, products.shape, 128)
    arguments = (products, *products.shape, block_columns, bias, out, not_finite)
    _kernel("add_bias", out.dtype, products.dtype)(grid, (THREADS,), arguments)


def add_slabs(slabs: Array, total: Array) -> None:
    """``total += slabs.sum(axis=0)``. Each slab is contiguous, and so is each row of `total`."""
    block_values = THREADS // min(32, 1 << (len(slabs) // 4).bit_length())
    layout = (np.int32(len(slabs)), steps(slabs)[0], total.size, total.shape[1], np.int32(block_values))
    grid = (ceil_div(total.size, block_values),)
    _kernel("add_slabs", real=slabs.dtype)(grid, (THREADS,), (slabs, *layout, total, steps(total)[0]))


def mirror(matrix: Array) -> None:
    _kernel("mirror")((len(matrix),), (THREADS,), (matrix, len(matrix)))


def densify(entries: Array, columns: Array, row_starts: Array, shape: tuple[int, int]) -> Array:
    dense = cupy.zeros(shape, entries.dtype)
    grid = (ceil_div(shape[0], THREADS // 32),)
    bits = np.dtype(f"u{entries.itemsize}")
    _kernel("densify", bits)(grid, (THREADS,), (entries.view(bits), columns, row_starts, *shape, dense.view(bits)))
    return dense


def _column_grid(card: Card, shape: tuple[int, int], most_columns: int) -> tuple[tuple[int, int], np.int32]:
    """The grid, and the columns to a block, for a kernel whose threads each own one column."""
    n_rows, n_columns = shape
    block_columns = min(n_columns, most_columns)
    across = ceil_div(n_columns, block_columns)
    chunks = ceil_div(n_rows, THREADS // block_columns * DEPTH)
    return (across, min(chunks, ceil_div(12 * card.n_processors, across))), np.int32(block_columns)

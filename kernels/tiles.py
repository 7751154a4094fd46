"""Vector operations on panels, for kernels to call without their first argument."""

from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import register_jitable

from .launch import ceil_div, inlined
from .operands import ArrayOperand, Factor, Pointer, Product, Strided, Upcoming, operation
from .simd import FUSED, HAS_AVX512, REGISTER_BYTES, TILE_ROWS, TILE_STRIPS, VECTOR_BYTES, Vectors, emit_prefetch

# The tile of `add_dots`. Its 12 sums, 3 left vectors and 1 right vector fill the 16 registers of AVX2.
DOT_ROWS = 3
DOT_COLUMNS = 4
SUM_REGISTERS = 16 if HAS_AVX512 else 12  # the most in a tile, which leave enough for the factors


@operation()
def store_tile(builder: Any, product: Product, base: Strided, out: Strided) -> None:
    """Write the first TILE_ROWS rows of ``base + product`` to `out`, which may be `base`."""
    for simd in each_width(product):
        for row, total in enumerate(simd.tile(product, range(TILE_ROWS))):
            out.row(row).store(builder.fadd(base.row(row).load(simd.own), total))


@operation()
def add_tile(builder: Any, product: Product, out: Strided, upcoming: Upcoming) -> None:
    """Add the first TILE_ROWS rows of `product` to `out`, which is float64."""
    for simd in each_width(product):
        for row, total in enumerate(simd.tile(product, range(TILE_ROWS), upcoming)):
            simd.add_to(out.row(row), total)


@operation()
def add_square(builder: Any, product: Product, n_rows: Any, out: Strided, upcoming: Upcoming) -> None:
    """Like `add_tile`, for as many rows as a strip has lanes. Tiles that start past `n_rows` are skipped."""
    for simd in each_width(product):
        tile = simd.tile_in_runs if product.right.dtype == types.float32 else simd.tile
        for rows in tiles_of_square(simd):
            with builder.if_then(builder.icmp_signed(">", n_rows, n_rows.type(rows.start)), likely=True):
                totals = tile(product, rows, upcoming if rows.start == 0 else None)
                for row, total in zip(rows, totals, strict=True):
                    simd.add_to(out.row(row), total)


def each_width(product: Product) -> Iterator[Vectors]:
    """Vectors for each width that the product may have. The body of a loop over them runs only for its actual width."""
    builder = product.right.builder
    if TILE_STRIPS == 1:
        yield Vectors(product.right)
        return
    with builder.if_else(cgutils.is_null(builder, product.second)) as (one_strip, two_strips):
        with one_strip:
            yield Vectors(product.right)
        with two_strips:
            yield Vectors(product.right, 2 * VECTOR_BYTES)


@register_jitable
def second_strip(n_strips_left: int, strip_size: int) -> int:
    """`Product.second`, in a loop that takes TILE_STRIPS at a time."""
    return strip_size if min(TILE_STRIPS, n_strips_left) > 1 else 0


def tiles_of_square(simd: Vectors) -> list[range]:
    """The rows of each tile. They are as few as the registers allow, since taller ones hide stalls better."""
    side = simd.lanes * VECTOR_BYTES // simd.n_bytes
    n_tiles = ceil_div(side, SUM_REGISTERS * REGISTER_BYTES // simd.n_bytes)
    return [range(side * tile // n_tiles, side * (tile + 1) // n_tiles) for tile in range(n_tiles)]


@operation()
def add_dots(builder: Any, left: Factor, right: Factor, depth: Any, out: Strided) -> None:
    """Add to ``out[r, j]`` the dot product of row r of `left` and row j of `right`, whose `depth` terms are vectors.

    This is for r < DOT_ROWS and j < DOT_COLUMNS.
    """
    simd = Vectors(left.start, REGISTER_BYTES)
    totals = [[simd.accumulator(simd.own) for _ in range(DOT_COLUMNS)] for _ in range(DOT_ROWS)]
    with cgutils.for_range(builder, depth) as loop:
        for register in range(VECTOR_BYTES // REGISTER_BYTES):
            lane = register * simd.lanes
            lefts = [left.term(r, loop.index).moved(lane).load(simd.own) for r in range(DOT_ROWS)]
            for j in range(DOT_COLUMNS):
                vector = right.term(j, loop.index).moved(lane).load(simd.own)
                for r in range(DOT_ROWS):
                    simd.multiply_add(totals[r][j], lefts[r], vector)
    stored = ir.VectorType(out.start.element, DOT_COLUMNS)
    for r in range(DOT_ROWS):
        dots = builder.fpext(simd.lane_sums([builder.load(total) for total in totals[r]]), stored)
        out.row(r).store(builder.fadd(out.row(r).load(stored), dots))


@operation(types.boolean)
def store_vectors(builder: Any, source: Strided, n_rows: Any, out: Strided) -> Any:
    """Convert one vector of each row of `source` to the dtype of `out`, in order, and say whether all are finite."""
    simd = Vectors(source.start)
    stored = ir.VectorType(out.start.element, simd.lanes)
    convert = builder.fpext if stored == simd.float64 else builder.fptrunc
    times_zero = simd.accumulator(stored)  # which stays zero unless a value is infinite or NaN
    with cgutils.for_range(builder, n_rows) as loop:
        vector = convert(source.row(loop.index).load(simd.own), stored)
        out.row(loop.index).store(vector)
        simd.multiply_add(times_zero, vector, stored(None))
    total = builder.load(times_zero)
    nan_lanes = builder.bitcast(builder.fcmp_unordered("uno", total, total), ir.IntType(simd.lanes))
    return cgutils.is_null(builder, nan_lanes)


@operation()
def store_squares(builder: Any, rows: Strided, n_vectors: Any, gain: Pointer, offset: Pointer, out: Pointer) -> None:
    """Write the squared norms of the first TILE_ROWS of ``rows * gain + offset``. A lane with no gain may hold junk."""
    simd = Vectors(rows.start)
    zero = simd.own(None)
    totals = [simd.accumulator(simd.own) for _ in range(TILE_ROWS)]
    with cgutils.for_range(builder, n_vectors) as loop:
        gains = gain.moved(loop.index, simd.lanes).load(simd.own)
        offsets = offset.moved(loop.index, simd.lanes).load(simd.own)
        for row, total in enumerate(totals):
            cells = rows.row(row).moved(loop.index, simd.lanes).load(simd.own)
            terms = builder.fadd(builder.fmul(cells, gains, flags=FUSED), offsets, flags=FUSED)
            terms = builder.select(builder.fcmp_ordered("!=", gains, zero), terms, zero)
            simd.multiply_add(total, terms, terms)
    out.store(simd.lane_sums([builder.load(total) for total in totals]))


@operation()
def add_sums(builder: Any, strip: Pointer, depth: Any, roots: Pointer, sums: Pointer, squares: Pointer) -> None:
    """Add `depth` vectors of `strip`, each times the root of its weight, to `sums`, and their squares to `squares`."""
    simd = Vectors(strip)
    total = simd.accumulator(simd.float64)
    total_squares = simd.accumulator(simd.float64)
    with cgutils.for_range(builder, depth) as loop:
        vector = simd.to_float64(strip.moved(loop.index, simd.lanes).load(simd.own))
        simd.multiply_add(total, vector, simd.load_broadcast(roots.moved(loop.index)))
        simd.multiply_add(total_squares, vector, vector)
    simd.add_to(sums, builder.load(total))
    simd.add_to(squares, builder.load(total_squares))


@operation(types.intp)
def pair_up(builder: Any, strip: Pointer, depth: Any, pairs: Pointer) -> Any:
    """If `pairs` is int32, pack `depth` vectors of `strip` as int16 into half as many there. It may be the same memory.

    Returns how many vectors `pairs` then holds.
    """
    if pairs.dtype == strip.dtype:
        return depth
    simd = Vectors(strip)
    index = depth.type

    def integers(row: Any) -> Any:
        return builder.fptosi(strip.moved(row, simd.lanes).load(simd.own), simd.int32)

    with cgutils.for_range_slice(builder, index(0), depth, index(2)) as (row, pair):
        has_next = builder.icmp_signed("<", builder.add(row, index(1)), depth)
        next_row = builder.add(row, builder.zext(has_next, index))
        high = builder.select(has_next, integers(next_row), simd.int32(None))
        pairs.moved(pair, simd.lanes).store(simd.packed(integers(row), high))
    return builder.lshr(builder.add(depth, index(1)), index(1))


@operation()
def add_multiple(
    builder: Any, factor: Any, source: ArrayOperand, source_row: Any, out: ArrayOperand, out_row: Any
) -> None:
    """``out[out_row] += factor * source[source_row]``, for float64 matrices a whole number of vectors wide."""
    simd = Vectors(out.start)
    pitch = out.shape[1]
    terms = source.start.moved(source_row, pitch)
    totals = out.start.moved(out_row, pitch)
    factors = simd.broadcast(factor)
    with cgutils.for_range_slice(builder, pitch.type(0), pitch, pitch.type(simd.lanes)) as (column, _):
        simd.add_to(totals.moved(column), builder.fmul(factors, terms.moved(column).load(simd.float64)))


@operation()
def prefetch(builder: Any, array: ArrayOperand, offset: Any) -> None:
    """Start to load the cache line that lies `offset` bytes into the array. Any position is safe."""
    emit_prefetch(array.start.as_bytes().moved(offset))


@inlined
def prefetch_tile(gram: Any, corner: int, side: int) -> None:
    """Start to load TILE_STRIPS squares of a float64 matrix, so that they are there when their products are done."""
    for row in range(side):
        for line in range(0, TILE_STRIPS * side * gram.itemsize, VECTOR_BYTES):
            prefetch(gram, (corner + row * gram.shape[1]) * gram.itemsize + line)


@register_jitable
def products_in_triangle(n_strips: int) -> int:
    """About how many products, of TILE_STRIPS squares each, cover the lower triangle of a Gram matrix."""
    return ceil_div(n_strips * (n_strips + TILE_STRIPS), 2 * TILE_STRIPS)


@inlined
def is_gapless(x: Any) -> Any:
    """Whether each row follows the last in memory, so that the next panel's rows can be prefetched as one run."""
    return x.strides[1] == x.itemsize and x.strides[0] == x.shape[1] * x.itemsize


@inlined
def weigh(strip: Any, n_rows: int, roots: Any) -> None:
    """Multiply the first vectors of a strip by the roots of their rows' weights."""
    for i in range(n_rows):
        for lane in range(VECTOR_BYTES // strip.itemsize):
            strip[i, lane] *= roots[i]


@register_jitable
def is_row_major(x: Any) -> Any:
    return abs(x.strides[1]) <= abs(x.strides[0])

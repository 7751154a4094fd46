"""Vector operations on panels, for kernels to call. Positions count elements, and are not checked."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from .launch import inlined
from .simd import INT32, REGISTER_BYTES, TILE_ROWS, VECTOR_BYTES, Vectors, byte_address, emit_prefetch, intrinsic

DOT_ROWS, DOTS = 3, 4


def _tile_heights(lanes: int) -> list[range]:
    """The rows of a square, in as few tiles as the registers allow: taller ones hide stalls better."""
    count = -(-lanes // (6 if TILE_ROWS == 4 else 16))
    return [range(lanes * tile // count, lanes * (tile + 1) // count) for tile in range(count)]


def _adder(heights: Callable[[int], list[range]]) -> Any:
    @intrinsic
    def add(
        typing: Any,
        a: Any,
        a_at: Any,
        a_row: Any,
        a_step: Any,
        b: Any,
        b_at: Any,
        depth: Any,
        c: Any,
        c_at: Any,
        c_row: Any,
        n_rows: Any,
        x: Any,
        ahead: Any,
        stride: Any,
    ) -> Any:
        """Like `store_tile`, but for the tiles that hold the first `n_rows`, and adding to `c`, which is float64.

        Meanwhile, ``depth * stride`` bytes of `x` are prefetched, from byte `ahead` on.
        """

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            simd = Vectors(context, builder, a.dtype)
            upcoming = byte_address(context, builder, x, args[11], args[12])

            def fetch(step: Any) -> None:
                emit_prefetch(builder, simd.step(upcoming, step, args[13]))

            def add_tiles(first_tile_step: Any) -> None:
                for rows in heights(simd.lanes):
                    with builder.if_then(builder.icmp_signed(">", args[10], args[10].type(rows.start)), likely=True):
                        totals = simd.tile(signature, args, rows, None if rows.start else first_tile_step)
                        for row, total in zip(rows, totals, strict=True):
                            simd.add_to(simd.step(simd.pointer(c, args[7], args[8]), row, args[9]), total)

            with builder.if_else(cgutils.is_not_null(builder, args[13])) as (fetching, plain):
                with fetching:
                    add_tiles(fetch)
                with plain:
                    add_tiles(None)

        n = types.intp
        return types.void(a, n, n, n, b, n, n, c, n, n, n, x, n, n), emit

    return add


add_square = _adder(_tile_heights)
add_tile = _adder(lambda lanes: [range(TILE_ROWS)])


@intrinsic
def add_dots(
    typing: Any,
    a: Any,
    a_at: Any,
    a_row: Any,
    a_step: Any,
    b: Any,
    b_at: Any,
    b_row: Any,
    b_step: Any,
    count: Any,
    c: Any,
    c_at: Any,
    c_row: Any,
) -> Any:
    """For r < DOT_ROWS and j < DOTS, add to ``c[c_at + r * c_row + j]`` the sum over t < count of the dot product of
    the vectors ``a[a_at + r * a_row + t * a_step:]`` and ``b[b_at + j * b_row + t * b_step:]``.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        simd = Vectors(context, builder, a.dtype, REGISTER_BYTES)
        totals = [[simd.zeros(simd.narrow) for _ in range(DOTS)] for _ in range(DOT_ROWS)]
        with cgutils.for_range(builder, args[8]) as loop:
            starts = [simd.step(simd.pointer(a, args[i], args[i + 1]), loop.index, args[i + 3]) for i in (0, 4)]
            for part in range(VECTOR_BYTES // REGISTER_BYTES):
                left, right = (simd.step(start, part, INT32(simd.lanes)) for start in starts)
                rows = [simd.load(simd.step(left, r, args[2]), simd.narrow) for r in range(DOT_ROWS)]
                for j in range(DOTS):
                    vector = simd.load(simd.step(right, j, args[6]), simd.narrow)
                    for row, sums in zip(rows, totals, strict=True):
                        simd.multiply_add(sums[j], row, vector)
        for r, sums in enumerate(totals):
            dots = simd.lane_sums([builder.load(total) for total in sums])
            if c.dtype != a.dtype:
                dots = builder.fpext(dots, ir.VectorType(simd.wide.element, DOTS))
            place = simd.step(simd.pointer(c, args[9], args[10]), r, args[11])
            simd.store(builder.fadd(simd.load(place, dots.type), dots), place)

    n = types.intp
    return types.void(a, n, n, n, b, n, n, n, n, c, n, n), emit


@intrinsic
def store_tile(
    typing: Any,
    a: Any,
    a_at: Any,
    a_row: Any,
    a_step: Any,
    b: Any,
    b_at: Any,
    depth: Any,
    c: Any,
    c_at: Any,
    c_row: Any,
    base: Any,
    base_row: Any,
) -> Any:
    """For r < TILE_ROWS, write to ``c[c_at + r * c_row:]`` the vector ``c[base + r * base_row:]`` plus the sum over
    t < depth of ``a[a_at + r * a_row + t * a_step]`` times vector t of ``b[b_at:]``.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        simd = Vectors(context, builder, a.dtype)
        for row, total in enumerate(simd.tile(signature, args)):
            start = simd.load(simd.step(simd.pointer(c, args[7], args[10]), row, args[11]), simd.narrow)
            simd.store(builder.fadd(start, total), simd.step(simd.pointer(c, args[7], args[8]), row, args[9]))

    n = types.intp
    return types.void(a, n, n, n, b, n, n, c, n, n, n, n), emit


@intrinsic
def store_vectors(
    typing: Any, source: Any, at: Any, source_row: Any, count: Any, out: Any, out_at: Any, out_row: Any
) -> Any:
    """For r < count, in order, convert the vector ``source[at + r * source_row:]`` to ``out[out_at + r * out_row:]``.

    Returns whether all that was written is finite.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        simd = Vectors(context, builder, source.dtype)
        stored = ir.VectorType(context.get_data_type(out.dtype), simd.lanes)
        zero_unless_bad = simd.zeros(stored)
        with cgutils.for_range(builder, args[3]) as loop:
            vector = simd.load(simd.step(simd.pointer(source, args[0], args[1]), loop.index, args[2]), simd.narrow)
            if stored != simd.narrow:
                vector = builder.fpext(vector, stored) if stored == simd.wide else builder.fptrunc(vector, stored)
            simd.store(vector, simd.step(simd.pointer(out, args[4], args[5]), loop.index, args[6]))
            simd.multiply_add(zero_unless_bad, vector, ir.Constant(stored, None))
        probe = builder.load(zero_unless_bad)
        bad = builder.bitcast(builder.fcmp_unordered("uno", probe, probe), ir.IntType(simd.lanes))
        return builder.icmp_unsigned("==", bad, bad.type(0))

    n = types.intp
    return types.boolean(source, n, n, n, out, n, n), emit


@intrinsic
def add_sums(
    typing: Any, strip: Any, at: Any, depth: Any, roots: Any, roots_at: Any, sums: Any, squares: Any, column: Any
) -> Any:
    """Add `depth` vectors of ``strip[at:]``, each times its root, to `sums`, and their squares to `squares`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        simd = Vectors(context, builder, strip.dtype)
        vectors, factors = simd.pointer(strip, args[0], args[1]), simd.pointer(roots, args[3], args[4])
        first, second = simd.zeros(simd.wide), simd.zeros(simd.wide)
        with cgutils.for_range(builder, args[2]) as loop:
            vector = simd.widen(simd.load(simd.step(vectors, simd.lanes, loop.index), simd.narrow))
            simd.multiply_add(first, vector, simd.broadcast(builder.gep(factors, [loop.index])))
            simd.multiply_add(second, vector, vector)
        simd.add_to(simd.pointer(sums, args[5], args[7]), builder.load(first))
        simd.add_to(simd.pointer(squares, args[6], args[7]), builder.load(second))

    n = types.intp
    return types.void(strip, n, n, roots, n, sums, squares, n), emit


@inlined
def is_gapless(x: Any) -> Any:
    """Whether each row follows the last in memory, so that the next panel can be prefetched as one run."""
    return x.strides[1] == x.itemsize and x.strides[0] == x.shape[1] * x.itemsize


@inlined
def weigh(strip: Any, count: int, roots: Any) -> None:
    """Multiply the first `count` vectors of a strip by their roots."""
    for i in range(count):
        for lane in range(VECTOR_BYTES // strip.itemsize):
            strip[i, lane] *= roots[i]


@intrinsic
def pair_up(typing: Any, strip: Any, at: Any, count: Any, pairs: Any) -> Any:
    """If `pairs` is int32, pack `count` vectors of ``strip[at:]`` as int16 into half as many of ``pairs[at:]``, which
    may be the same memory. Returns how many vectors that holds.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if pairs.dtype == strip.dtype:
            return args[2]
        simd, whole = Vectors(context, builder, strip.dtype), Vectors(context, builder, pairs.dtype).narrow
        source, result = simd.pointer(strip, args[0], args[1]), simd.pointer(pairs, args[3], args[1])
        index = args[2].type

        def integers(row: Any) -> Any:
            return builder.fptosi(simd.load(simd.step(source, simd.lanes, row), simd.narrow), whole)

        with cgutils.for_range_slice(builder, index(0), args[2], index(2)) as (row, place):
            present = builder.icmp_signed("<", builder.add(row, index(1)), args[2])
            high = builder.select(present, integers(builder.add(row, builder.zext(present, index))), whole(None))
            low = builder.and_(integers(row), whole([0xFFFF] * simd.lanes))
            pair = builder.or_(low, builder.shl(high, whole([16] * simd.lanes)))
            simd.store(pair, simd.step(result, simd.lanes, place))
        return builder.lshr(builder.add(args[2], index(1)), index(1))

    return types.intp(strip, types.intp, types.intp, pairs), emit


@intrinsic
def add_multiple(typing: Any, factor: Any, source: Any, source_row: Any, out: Any, out_row: Any) -> Any:
    """``out[out_row] += factor * source[source_row]``, for float64 matrices a whole number of vectors wide."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        simd = Vectors(context, builder, types.float64)
        pitch = builder.extract_value(context.make_array(out)(context, builder, args[3]).shape, 1)
        left, right = (simd.pointer(out, args[i], builder.mul(args[i + 1], pitch)) for i in (1, 3))
        factors = simd.broadcast(cgutils.alloca_once_value(builder, args[0]))
        with cgutils.for_range_slice(builder, pitch.type(0), pitch, pitch.type(simd.lanes)) as (column, _):
            product = builder.fmul(factors, simd.load(builder.gep(left, [column]), simd.wide))
            simd.add_to(builder.gep(right, [column]), product)

    return types.void(types.float64, source, types.intp, out, types.intp), emit


@intrinsic
def prefetch(typing: Any, array: Any, byte: Any) -> Any:
    """Start to load the cache line that lies `byte` bytes into the array. Any position is safe."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit_prefetch(builder, byte_address(context, builder, array, args[0], args[1]))

    return types.void(array, types.intp), emit

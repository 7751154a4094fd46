"""Explicit vector code for Numba, whose own vectoriser will not keep a tile of a matrix product in registers.

Positions count the elements of contiguous arrays, and are not checked.
"""

from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

VECTOR_BYTES = 64  # one cache line; LLVM splits it into the registers that the CPU has
# Two FMA units with a latency of four need eight registers of sums in flight.
TILE_ROWS = 8 if binding.get_host_cpu_features().get("avx512f") else 4

_INT32, _DOUBLE = ir.IntType(32), ir.DoubleType()


class _Vectors:
    """Emits instructions on cache-line vectors of one float type."""

    def __init__(self, context: Any, builder: Any, dtype: Any) -> None:
        self.context, self.builder = context, builder
        self.lanes = VECTOR_BYTES * 8 // dtype.bitwidth
        self.narrow = ir.VectorType(context.get_data_type(dtype), self.lanes)
        self.wide = ir.VectorType(_DOUBLE, self.lanes)

    def pointer(self, array_type: Any, array: Any, index: Any) -> Any:
        return self.builder.gep(self.context.make_array(array_type)(self.context, self.builder, array).data, [index])

    def step(self, pointer: Any, index: Any, stride: Any) -> Any:
        index = stride.type(index) if isinstance(index, int) else index
        return self.builder.gep(pointer, [self.builder.mul(index, stride)])

    def load(self, pointer: Any, vector: Any) -> Any:
        return self.builder.load(self.builder.bitcast(pointer, vector.as_pointer()), align=1)

    def store(self, value: Any, pointer: Any) -> None:
        self.builder.store(value, self.builder.bitcast(pointer, value.type.as_pointer()), align=1)

    def widen(self, value: Any) -> Any:
        return value if value.type == self.wide else self.builder.fpext(value, self.wide)

    def add_to(self, pointer: Any, value: Any) -> None:
        self.store(self.builder.fadd(self.load(pointer, self.wide), self.widen(value)), pointer)

    def zeros(self, vector: Any) -> Any:
        return cgutils.alloca_once_value(self.builder, ir.Constant(vector, None))

    def multiply_add(self, total: Any, left: Any, right: Any) -> None:
        product = self.builder.fmul(left, right, flags=["contract"])
        self.builder.store(self.builder.fadd(self.builder.load(total), product, flags=["contract"]), total)

    def broadcast(self, pointer: Any) -> Any:
        value = self.builder.load(pointer)
        first = self.builder.insert_element(ir.Constant(ir.VectorType(value.type, self.lanes), None), value, _INT32(0))
        return self.builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(_INT32, self.lanes), None))

    def difference(self, stored: Any, dtype: Any, shift: Any) -> Any:
        """``stored - shift``, for a vector of any real `dtype` and a float64 shift that our dtype holds exactly."""
        builder = self.builder
        bits = 16 if isinstance(dtype, types.Record) else dtype.bitwidth
        work = self.narrow if bits <= 16 or dtype == types.float32 else self.wide
        shift = shift if work == self.wide else builder.fptrunc(shift, work)
        if not isinstance(dtype, types.Integer):
            result = builder.fsub(stored if stored.type == work else builder.fpext(stored, work), shift)
        else:
            convert = builder.sitofp if dtype.signed else builder.uitofp
            if bits < 64:
                result = builder.fsub(convert(stored, work), shift)
            else:  # the top 53 bits convert exactly; the rest join after the shift has cancelled
                low = builder.and_(stored, ir.Constant(stored.type, [2047] * self.lanes))
                high = builder.fsub(convert(builder.xor(stored, low), work), shift)
                result = builder.fadd(high, builder.sitofp(builder.trunc(low, ir.VectorType(_INT32, self.lanes)), work))
        return result if work == self.narrow else builder.fptrunc(result, self.narrow)

    def tile(self, signature: Any, args: Any, rows: range = range(TILE_ROWS), each_step: Any = None) -> list[Any]:
        """The sums of products that the first seven arguments of `store_tile` describe, one vector for each row."""
        left, right = (self.pointer(signature.args[i], args[i], args[i + 1]) for i in (0, 4))
        totals = [self.zeros(self.narrow) for _ in rows]
        with cgutils.for_range(self.builder, args[6]) as loop:
            vector = self.load(self.step(right, self.lanes, loop.index), self.narrow)
            column = self.step(left, loop.index, args[3])
            if each_step:
                each_step(loop.index)
            for row, total in zip(rows, totals, strict=True):
                self.multiply_add(total, self.broadcast(self.step(column, row, args[2])), vector)
        return [self.builder.load(total) for total in totals]


def _byte(context: Any, builder: Any, array_type: Any, array: Any, offset: Any) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.gep(builder.bitcast(data, cgutils.voidptr_t), [offset])


def _prefetch(builder: Any, address: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [address.type, _INT32, _INT32, _INT32])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    read, into_level_2, as_data = _INT32(0), _INT32(2), _INT32(1)
    builder.call(function, [address, read, into_level_2, as_data])


def _tile_heights(lanes: int) -> list[range]:
    """The rows of a square, in as few tiles as the registers allow: taller ones hide stalls better."""
    count = -(-lanes // (6 if TILE_ROWS == 4 else 16))
    return [range(lanes * tile // count, lanes * (tile + 1) // count) for tile in range(count)]


@intrinsic
def add_square(typing, a, a_at, a_row, a_step, b, b_at, depth, c, c_at, c_row, n_rows, x, ahead, stride):  # type: ignore[no-untyped-def]
    """Like `store_tile`, but for `n_rows` or more, up to a vector's width, and adding to `c`, which is float64.

    Meanwhile, ``depth * stride`` bytes of `x` are prefetched, from byte `ahead` on.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        simd = _Vectors(context, builder, a.dtype)
        upcoming = _byte(context, builder, x, args[11], args[12])

        def fetch(step: Any) -> None:
            _prefetch(builder, simd.step(upcoming, step, args[13]))

        def add_tiles(first_tile_step: Any) -> None:
            for rows in _tile_heights(simd.lanes):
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


@intrinsic
def store_tile(typing, a, a_at, a_row, a_step, b, b_at, depth, c, c_at, c_row, base, base_row):  # type: ignore[no-untyped-def]
    """For r < TILE_ROWS, write to ``c[c_at + r * c_row:]`` the vector ``c[base + r * base_row:]`` plus the sum over
    t < depth of ``a[a_at + r * a_row + t * a_step]`` times vector t of ``b[b_at:]``.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        simd = _Vectors(context, builder, a.dtype)
        for row, total in enumerate(simd.tile(signature, args)):
            start = simd.load(simd.step(simd.pointer(c, args[7], args[10]), row, args[11]), simd.narrow)
            simd.store(builder.fadd(start, total), simd.step(simd.pointer(c, args[7], args[8]), row, args[9]))

    n = types.intp
    return types.void(a, n, n, n, b, n, n, c, n, n, n, n), emit


@intrinsic
def store_vectors(typing, source, at, source_row, count, out, out_at, out_row):  # type: ignore[no-untyped-def]
    """For r < count, in order, convert the vector ``source[at + r * source_row:]`` to ``out[out_at + r * out_row:]``.

    Returns whether all that was written is finite.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        simd = _Vectors(context, builder, source.dtype)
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
def add_sums(typing, strip, at, depth, roots, roots_at, sums, squares, column):  # type: ignore[no-untyped-def]
    """Add `depth` vectors of ``strip[at:]``, each times its root, to `sums`, and their squares to `squares`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        simd = _Vectors(context, builder, strip.dtype)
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


def _transposed(builder: Any, columns: list[Any]) -> list[Any]:
    """Four rows from columns of four, by shuffles that stay within groups of four lanes."""

    def shuffle(first: Any, second: Any, picks: list[int]) -> Any:
        return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_INT32, len(picks)), picks))

    def joined(parts: list[Any]) -> Any:
        if len(parts) == 1:
            return parts[0]
        half = len(parts) // 2
        return shuffle(joined(parts[:half]), joined(parts[half:]), list(range(4 * len(parts))))

    def in_groups(first: Any, second: Any, picks: tuple[int, ...]) -> Any:
        return shuffle(first, second, [group + pick for group in range(0, n, 4) for pick in picks])

    n = len(columns)
    a, b, c, d = (joined(columns[lane::4]) for lane in range(4))
    halves = [(in_groups(a, b, picks), in_groups(c, d, picks)) for picks in ((0, n, 1, n + 1), (2, n + 2, 3, n + 3))]
    return [in_groups(*half, picks) for half in halves for picks in ((0, 1, n, n + 1), (2, 3, n + 2, n + 3))]


@intrinsic
def store_deviations(typing, x, row, count, column, shift, out, at, out_row):  # type: ignore[no-untyped-def]
    """For r < count, write a vector of ``x[row + r, column:] - shift[column:]`` to ``out[at + r * out_row:]``.

    `x` has any strides and any real dtype, with float16 as a record. Lanes past its last column hold junk.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        simd = _Vectors(context, builder, out.dtype)
        array = context.make_array(x)(context, builder, args[0])
        (n_rows, n_columns), (row_bytes, column_bytes) = (
            cgutils.unpack_tuple(builder, part) for part in (array.shape, array.strides)
        )
        element = ir.HalfType() if isinstance(x.dtype, types.Record) else context.get_data_type(x.dtype)
        stored, index = ir.VectorType(element, simd.lanes), n_rows.type
        corner = simd.step(
            simd.step(builder.bitcast(array.data, cgutils.voidptr_t), args[1], row_bytes), args[3], column_bytes
        )
        shifts = simd.load(simd.pointer(shift, args[4], args[3]), simd.wide)
        result = simd.pointer(out, args[5], args[6])

        def store_row(row: Any, vector: Any) -> None:
            simd.store(simd.difference(vector, x.dtype, shifts), simd.step(result, row, args[7]))

        def cells(pointer: Any) -> list[Any]:
            inside = (builder.icmp_signed("<", index(lane), columns_left) for lane in range(simd.lanes))
            places = (builder.select(real, index(lane), index(0)) for lane, real in enumerate(inside))
            return [simd.step(pointer, place, column_bytes) for place in places]

        def by_vectors() -> None:
            with cgutils.for_range(builder, args[2]) as loop:
                store_row(loop.index, simd.load(simd.step(corner, loop.index, row_bytes), stored))

        def by_columns() -> None:
            """Column-major rows four at a time, and any others cell by cell."""
            down = builder.icmp_signed("==", row_bytes, array.itemsize)
            in_fours = builder.select(down, builder.and_(args[2], index(-4)), index(0))
            with cgutils.for_range_slice(builder, index(0), in_fours, index(4)) as (row, _):
                tops = cells(simd.step(corner, row, row_bytes))
                for top in tops:
                    _prefetch(builder, simd.step(top, args[2], row_bytes))
                columns = [simd.load(top, ir.VectorType(element, 4)) for top in tops]
                for below, vector in enumerate(_transposed(builder, columns)):
                    store_row(builder.add(row, index(below)), vector)
            with cgutils.for_range_slice(builder, in_fours, args[2], index(1)) as (row, _):
                vector = ir.Constant(stored, ir.Undefined)
                for lane, cell in enumerate(cells(simd.step(corner, row, row_bytes))):
                    vector = builder.insert_element(vector, simd.load(cell, element), _INT32(lane))
                store_row(row, vector)

        # A whole vector may run on into the next rows, provided that they follow without a gap.
        columns_left = builder.sub(n_columns, args[3])
        gapless = builder.icmp_signed("==", row_bytes, builder.mul(n_columns, column_bytes))
        cells_below = builder.mul(builder.sub(n_rows, builder.add(args[1], args[2])), n_columns)
        readable = builder.add(columns_left, builder.select(gapless, cells_below, index(0)))
        adjacent = builder.icmp_signed("==", column_bytes, array.itemsize)
        with builder.if_else(
            builder.and_(adjacent, builder.icmp_signed(">=", readable, index(simd.lanes)))
        ) as branches:
            with branches[0]:
                by_vectors()
            with branches[1]:
                by_columns()

    n = types.intp
    return types.void(x, n, n, n, shift, out, n, n), emit


@intrinsic
def add_multiple(typing, factor, source, source_row, out, out_row):  # type: ignore[no-untyped-def]
    """``out[out_row] += factor * source[source_row]``, for float64 matrices a whole number of vectors wide."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        simd = _Vectors(context, builder, types.float64)
        pitch = builder.extract_value(context.make_array(out)(context, builder, args[3]).shape, 1)
        left, right = (simd.pointer(out, args[i], builder.mul(args[i + 1], pitch)) for i in (1, 3))
        factors = simd.broadcast(cgutils.alloca_once_value(builder, args[0]))
        with cgutils.for_range_slice(builder, pitch.type(0), pitch, pitch.type(simd.lanes)) as (column, _):
            product = builder.fmul(factors, simd.load(builder.gep(left, [column]), simd.wide))
            simd.add_to(builder.gep(right, [column]), product)

    return types.void(types.float64, source, types.intp, out, types.intp), emit


@intrinsic
def prefetch(typing, array, byte):  # type: ignore[no-untyped-def]
    """Start to load the cache line that lies `byte` bytes into the array. Any position is safe."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _prefetch(builder, _byte(context, builder, array, args[0], args[1]))

    return types.void(array, types.intp), emit

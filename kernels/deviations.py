"""Reading rows of any dtype and layout into a panel, less a shift."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from .simd import INT32, Vectors, emit_prefetch, intrinsic


def _transposed(builder: Any, columns: list[Any]) -> list[Any]:
    """Four rows from columns of four, by shuffles that stay within groups of four lanes."""

    def shuffle(first: Any, second: Any, picks: list[int]) -> Any:
        return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(INT32, len(picks)), picks))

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
def store_deviations(
    typing: Any, x: Any, row: Any, count: Any, column: Any, shift: Any, out: Any, at: Any, out_row: Any
) -> Any:
    """For r < count, write a vector of ``x[row + r, column:] - shift[column:]`` to ``out[at + r * out_row:]``.

    `x` has any strides and any real dtype, with float16 as a record. Lanes past its last column hold junk.
    A 2-D `shift` is a column, with an entry for each row.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        simd = Vectors(context, builder, out.dtype)
        array = context.make_array(x)(context, builder, args[0])
        (n_rows, n_columns), (row_bytes, column_bytes) = (
            cgutils.unpack_tuple(builder, part) for part in (array.shape, array.strides)
        )
        element = ir.HalfType() if isinstance(x.dtype, types.Record) else context.get_data_type(x.dtype)
        stored, index = ir.VectorType(element, simd.lanes), n_rows.type
        corner = simd.step(
            simd.step(builder.bitcast(array.data, cgutils.voidptr_t), args[1], row_bytes), args[3], column_bytes
        )
        shifts = simd.pointer(shift, args[4], args[1 if shift.ndim == 2 else 3])
        across = None if shift.ndim == 2 else simd.load(shifts, simd.wide)
        result = simd.pointer(out, args[5], args[6])

        def store_row(row: Any, vector: Any) -> None:
            origin = across or simd.broadcast(builder.gep(shifts, [row]))
            simd.store(simd.difference(vector, x.dtype, origin), simd.step(result, row, args[7]))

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
                    emit_prefetch(builder, simd.step(top, args[2], row_bytes))
                columns = [simd.load(top, ir.VectorType(element, 4)) for top in tops]
                for below, vector in enumerate(_transposed(builder, columns)):
                    store_row(builder.add(row, index(below)), vector)
            with cgutils.for_range_slice(builder, in_fours, args[2], index(1)) as (row, _):
                vector = ir.Constant(stored, ir.Undefined)
                for lane, cell in enumerate(cells(simd.step(corner, row, row_bytes))):
                    vector = builder.insert_element(vector, simd.load(cell, element), INT32(lane))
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

"""Vector instructions on 32 bytes of text, which read a number of any usual length without a branch."""

from typing import Any

from llvmlite import ir
from numba import types

from pca_gpu.kernels.simd import INT32, intrinsic

WINDOW = 32
_INT64 = ir.IntType(64)


def _lanes(value: int | list[int], bits: int = 8) -> Any:
    return ir.Constant(ir.VectorType(ir.IntType(bits), 8 * WINDOW // bits), value)


def _load(context: Any, builder: Any, signature: Any, args: Any, offset: int) -> Any:
    """The window that starts at ``args[0][args[1] + offset]``."""
    text = context.make_array(signature.args[0])(context, builder, args[0]).data
    start = builder.gep(text, [builder.add(args[1], _INT64(offset))])
    return builder.load(builder.bitcast(start, _lanes(0).type.as_pointer()), align=1)


def _repeated(builder: Any, value: Any) -> Any:
    first = builder.insert_element(_lanes(0), builder.trunc(value, ir.IntType(8)), INT32(0))
    return builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(INT32, WINDOW), None))


def _bits(builder: Any, truths: Any) -> Any:
    return builder.zext(builder.bitcast(truths, ir.IntType(WINDOW)), _INT64)


@intrinsic
def trailing_zeros(typing: Any, bits: Any) -> Any:
    return bits(bits), lambda context, builder, signature, args: builder.cttz(args[0], ir.IntType(1)(0))


@intrinsic
def occurrences(typing: Any, text: Any, start: Any, code: Any) -> Any:
    """How many bytes of the window at `start` are `code`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        same = builder.icmp_unsigned("==", _load(context, builder, signature, args, 0), _repeated(builder, args[2]))
        return builder.ctpop(_bits(builder, same))

    return types.int64(text, types.int64, types.int64), emit


@intrinsic
def non_digits(typing: Any, text: Any, start: Any) -> Any:
    """A bit for each byte of the window at `start` that is no digit, and two more bits beyond it."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        digits = builder.sub(_load(context, builder, signature, args, 0), _lanes(ord("0")))
        return builder.or_(_bits(builder, builder.icmp_unsigned(">", digits, _lanes(9))), _INT64(3 << WINDOW))

    return types.int64(text, types.int64), emit


@intrinsic
def digits_before(typing: Any, text: Any, end: Any, count: Any, unbroken: Any) -> Any:
    """The `count` digits before `end`, as two numbers of 16 digits. A mark precedes the last `unbroken`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def last(count: Any) -> Any:
            return builder.icmp_signed(">", _repeated(builder, count), _lanes(list(reversed(range(WINDOW)))))

        after, before = (_load(context, builder, signature, args, offset) for offset in (-WINDOW, -WINDOW - 1))
        digits = builder.and_(builder.select(last(args[3]), after, before), _lanes(15))
        groups = builder.select(last(args[2]), digits, _lanes(0))
        for bits in (8, 16, 32):  # join neighbours: groups of 2, 4 and then 8 digits
            pairs = builder.bitcast(groups, _lanes(0, 2 * bits).type)
            leading = builder.mul(
                builder.and_(pairs, _lanes(2**bits - 1, 2 * bits)), _lanes(10 ** (bits // 8), 2 * bits)
            )
            groups = builder.add(leading, builder.lshr(pairs, _lanes(bits, 2 * bits)))
        eights = [builder.extract_element(groups, INT32(lane)) for lane in range(4)]
        halves = [builder.add(builder.mul(eights[lane], _INT64(10**8)), eights[lane + 1]) for lane in (0, 2)]
        return context.make_tuple(builder, signature.return_type, halves)

    return types.UniTuple(types.uint64, 2)(text, types.int64, types.int64, types.int64), emit

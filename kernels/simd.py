"""Explicit vector code for Numba, whose own vectoriser will not keep a tile of a matrix product in registers."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic as numba_intrinsic

from .target import HAS_AVX2, HAS_AVX512

VECTOR_BYTES = 64  # one cache line; LLVM splits it into the registers that the CPU has
# Two FMA units with a latency of four need eight registers of sums in flight.
TILE_ROWS = 8 if HAS_AVX512 else 4
REGISTER_BYTES = 8 * TILE_ROWS
MULTIPLIES_PAIRS = HAS_AVX2  # of int16, quicker than two float32

INT32, _DOUBLE = ir.IntType(32), ir.DoubleType()

intrinsic: Any = numba_intrinsic  # its callers leave out the first argument, which a type checker cannot know


class Vectors:
    """Emits instructions on vectors of one float type, or of int32 lanes that each hold a pair of int16 to multiply."""

    def __init__(self, context: Any, builder: Any, dtype: Any, size: int = VECTOR_BYTES) -> None:
        self.context, self.builder = context, builder
        self.lanes = size * 8 // dtype.bitwidth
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
        convert = self.builder.sitofp if value.type.element == INT32 else self.builder.fpext
        return value if value.type == self.wide else convert(value, self.wide)

    def add_to(self, pointer: Any, value: Any) -> None:
        self.store(self.builder.fadd(self.load(pointer, self.wide), self.widen(value)), pointer)

    def zeros(self, vector: Any) -> Any:
        return cgutils.alloca_once_value(self.builder, ir.Constant(vector, None))

    def multiply_add(self, total: Any, left: Any, right: Any) -> None:
        builder = self.builder
        if left.type.element == INT32:
            halves, whole = (ir.VectorType(ir.IntType(bits), 2 * self.lanes) for bits in (16, 32))
            products = builder.mul(*(builder.sext(builder.bitcast(side, halves), whole) for side in (left, right)))
            result = builder.add(
                builder.load(total), builder.add(*self._evens_and_odds(products, products, self.lanes))
            )
        else:
            result = builder.fadd(
                builder.load(total), builder.fmul(left, right, flags=["contract"]), flags=["contract"]
            )
        builder.store(result, total)

    def _evens_and_odds(self, left: Any, right: Any, count: int) -> list[Any]:
        masks = (ir.Constant(ir.VectorType(INT32, count), [*range(i, 2 * count, 2)]) for i in (0, 1))
        return [self.builder.shuffle_vector(left, right, mask) for mask in masks]

    def broadcast(self, pointer: Any) -> Any:
        value = self.builder.load(pointer)
        first = self.builder.insert_element(ir.Constant(ir.VectorType(value.type, self.lanes), None), value, INT32(0))
        return self.builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(INT32, self.lanes), None))

    def lane_sums(self, vectors: list[Any]) -> Any:
        """A vector of each one's sum, for a power of two of them. Folding them together saves most of the shuffles."""
        sums = vectors
        while len(sums) > 1:
            pairs = zip(sums[::2], sums[1::2], strict=True)
            sums = [self.builder.fadd(*self._evens_and_odds(left, right, self.lanes)) for left, right in pairs]
        total = sums[0]
        while total.type.count > len(vectors):
            total = self.builder.fadd(*self._evens_and_odds(total, total, total.type.count // 2))
        return total

    def difference(self, stored: Any, dtype: Any, shift: Any) -> Any:
        """``stored - shift``, for a vector of any real `dtype` and a float64 shift that our dtype holds exactly."""
        builder = self.builder
        bits = 16 if isinstance(dtype, types.Record) else dtype.bitwidth
        work = self.narrow if bits <= 16 or dtype == types.float32 else self.wide
        shift = shift if work == self.wide else builder.fptrunc(shift, work)
        if not isinstance(dtype, types.Integer):
            result = builder.fsub(stored if stored.type == work else builder.fpext(stored, work), shift)
        else:
            convert = builder.sitofp if dtype in types.signed_domain else builder.uitofp
            if bits < 64:
                result = builder.fsub(convert(stored, work), shift)
            else:  # the top 53 bits convert exactly; the rest join after the shift has cancelled
                low = builder.and_(stored, ir.Constant(stored.type, [2047] * self.lanes))
                high = builder.fsub(convert(builder.xor(stored, low), work), shift)
                result = builder.fadd(high, builder.sitofp(builder.trunc(low, ir.VectorType(INT32, self.lanes)), work))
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


def byte_address(context: Any, builder: Any, array_type: Any, array: Any, offset: Any) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.gep(builder.bitcast(data, cgutils.voidptr_t), [offset])


def emit_prefetch(builder: Any, address: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [address.type, INT32, INT32, INT32])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    read, into_level_2, as_data = INT32(0), INT32(2), INT32(1)
    builder.call(function, [address, read, into_level_2, as_data])

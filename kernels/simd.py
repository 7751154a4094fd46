"""Explicit vector code for Numba, whose own vectoriser will not keep a tile of a matrix product in registers."""

from collections.abc import Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target

from .operands import Pointer, Product, Upcoming

# The instructions that Numba compiles for, which settings such as NUMBA_CPU_NAME make fewer than the host's.
_TRIPLE, _, _FEATURE_LIST = cpu_target.target_context.codegen().magic_tuple()
_FEATURES = {feature[1:] for feature in _FEATURE_LIST.split(",") if feature.startswith("+")}

HAS_AVX2 = "avx2" in _FEATURES
HAS_AVX512 = "avx512f" in _FEATURES
# Without an instruction for float16, LLVM calls a library function that Numba does not link.
CONVERTS_FLOAT16 = _FEATURES.issuperset({"avx", "f16c"}) or _TRIPLE.startswith(("aarch64", "arm64"))

VECTOR_BYTES = 64  # one cache line; LLVM splits it into the registers that the CPU has
REGISTER_BYTES = 64 if HAS_AVX512 else 32
# Two FMA units with a latency of four need eight registers of sums in flight.
TILE_ROWS = 8 * REGISTER_BYTES // VECTOR_BYTES
# A tile that is two registers wide uses each number that it loads twice. One register wide, it waits for its loads.
TILE_STRIPS = 2 * REGISTER_BYTES // VECTOR_BYTES
MULTIPLIES_PAIRS = HAS_AVX2  # of int16, quicker than two float32
RUN_ROWS = 64  # in `tile_in_runs`. A shorter run is more accurate, but has to be added to the total more often.
INEXACT_BITS = 11  # the lowest of a 64-bit integer, beyond the 53 that float64 holds

INT16 = ir.IntType(16)
INT32 = ir.IntType(32)
FUSED = ("contract",)  # lets LLVM join a multiplication and an addition into one instruction


class Vectors:
    """Emits instructions on vectors of one float type, or of int32 lanes that each hold a pair of int16 to multiply."""

    def __init__(self, like: Pointer, n_bytes: int = VECTOR_BYTES) -> None:
        self.builder = like.builder
        self.n_bytes = n_bytes
        self.lanes = n_bytes * 8 // like.dtype.bitwidth
        self.own = ir.VectorType(like.element, self.lanes)
        self.float64 = ir.VectorType(ir.DoubleType(), self.lanes)
        self.int32 = ir.VectorType(INT32, self.lanes)

    def constant(self, number: float) -> Any:
        return self.own([float(number)] * self.lanes)

    def apply(self, name: str, vector: Any) -> Any:
        """One of LLVM's functions, such as "sqrt", of each float32 lane."""
        kind = ir.FunctionType(vector.type, [vector.type])
        function = cgutils.get_or_insert_function(self.builder.module, kind, f"llvm.{name}.v{self.lanes}f32")
        return self.builder.call(function, [vector])

    def largest(self, first: Any, *others: Any) -> Any:
        for other in others:
            first = self.builder.select(self.builder.fcmp_ordered(">", first, other), first, other)
        return first

    def packed(self, low: Any, high: Any) -> Any:
        """Two vectors of int32 that int16 can hold, as one vector of pairs."""
        builder = self.builder
        low = builder.and_(low, self.int32([2**INT16.width - 1] * self.lanes))
        return builder.or_(low, builder.shl(high, self.int32([INT16.width] * self.lanes)))

    def to_float64(self, vector: Any) -> Any:
        if vector.type == self.float64:
            return vector
        convert = self.builder.sitofp if vector.type.element == INT32 else self.builder.fpext
        return convert(vector, self.float64)

    def add_to(self, total: Pointer, vector: Any) -> None:
        """Add a vector to float64 values in memory."""
        total.store(self.builder.fadd(total.load(self.float64), self.to_float64(vector)))

    def accumulator(self, kind: Any) -> Any:
        """A vector of zeros for `add` and `multiply_add`, which LLVM keeps in registers."""
        return cgutils.alloca_once_value(self.builder, kind(None))

    def add(self, accumulator: Any, vector: Any) -> None:
        self.builder.store(self.builder.fadd(self.builder.load(accumulator), vector), accumulator)

    def multiply_add(self, accumulator: Any, left: Any, right: Any) -> None:
        builder = self.builder
        if left.type.element == INT32:
            total = builder.add(builder.load(accumulator), self._pair_products(left, right))
        else:
            total = builder.fadd(builder.load(accumulator), builder.fmul(left, right, flags=FUSED), flags=FUSED)
        builder.store(total, accumulator)

    def _pair_products(self, left: Any, right: Any) -> Any:
        """Each lane's sum of two int16 products, in the form that LLVM turns into one instruction (pmaddwd)."""
        builder = self.builder
        halves = ir.VectorType(INT16, 2 * self.lanes)
        widened = ir.VectorType(INT32, 2 * self.lanes)
        products = builder.mul(*(builder.sext(builder.bitcast(side, halves), widened) for side in (left, right)))
        return builder.add(*self._evens_and_odds(products, products, self.lanes))

    def _evens_and_odds(self, left: Any, right: Any, count: int) -> list[Any]:
        return [shuffle(self.builder, left, right, range(first, 2 * count, 2)) for first in (0, 1)]

    def broadcast(self, number: Any) -> Any:
        first = self.builder.insert_element(ir.VectorType(number.type, self.lanes)(None), number, INT32(0))
        return self.builder.shuffle_vector(first, first, ir.VectorType(INT32, self.lanes)(None))

    def load_broadcast(self, pointer: Pointer) -> Any:
        return self.broadcast(self.builder.load(pointer.address))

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
        bits = 16 if isinstance(dtype, types.Record) else dtype.bitwidth  # a record stands for float16
        fits_float32 = bits <= 16 or dtype == types.float32
        working = self.own if fits_float32 else self.float64
        if working != self.float64:
            shift = builder.fptrunc(shift, working)
        if isinstance(dtype, types.Integer):
            result = self._integer_difference(stored, dtype, shift)
        else:
            result = builder.fsub(builder.fpext(stored, working), shift)
        return builder.fptrunc(result, self.own)  # like fpext, this leaves a vector of that type as it is

    def _integer_difference(self, stored: Any, dtype: Any, shift: Any) -> Any:
        builder = self.builder
        convert = builder.sitofp if dtype.signed else builder.uitofp
        if dtype.bitwidth < 64:
            return builder.fsub(convert(stored, shift.type), shift)
        # The high bits convert exactly. The low ones join after the shift has cancelled.
        low = builder.and_(stored, stored.type([2**INEXACT_BITS - 1] * self.lanes))
        high = builder.fsub(convert(builder.xor(stored, low), shift.type), shift)
        return builder.fadd(high, builder.sitofp(builder.trunc(low, ir.VectorType(INT32, self.lanes)), shift.type))

    def tile(self, product: Product, rows: range, upcoming: Upcoming | None = None) -> list[Any]:
        """These rows of a product, as one vector each. For a product with two strips, ours must be twice the usual."""
        strip = Vectors(product.right)
        totals = [self.accumulator(self.own) for _ in rows]
        with cgutils.for_range(self.builder, product.depth) as loop:
            term = product.right.moved(loop.index, strip.lanes)
            right = term.load(strip.own)
            if self.lanes > strip.lanes:
                right = shuffle(self.builder, right, term.moved(product.second).load(strip.own), range(self.lanes))
            if upcoming:
                emit_prefetch(upcoming.start.moved(loop.index, upcoming.step))
            for row, total in zip(rows, totals, strict=True):
                self.multiply_add(total, self.load_broadcast(product.left.term(row, loop.index)), right)
        return [self.builder.load(total) for total in totals]

    def tile_in_runs(self, product: Product, rows: range, upcoming: Upcoming | None = None) -> list[Any]:
        """Like `tile`, but each run of terms is summed apart, and the runs are added in float32.

        That rounds float32 sums several times less, and keeps sums of int16 products within int32.
        """
        builder = self.builder
        index = product.depth.type
        is_paired = self.own.element == INT32
        run_terms = index(RUN_ROWS // 2 if is_paired else RUN_ROWS)
        float32 = ir.VectorType(ir.FloatType(), self.lanes)
        totals = [self.accumulator(float32) for _ in rows]
        with cgutils.for_range_slice(builder, index(0), product.depth, run_terms) as (first, _):
            n_left = builder.sub(product.depth, first)
            run = product._replace(
                left=product.left._replace(start=product.left.term(0, first)),
                right=product.right.moved(first, Vectors(product.right).lanes),
                depth=builder.select(builder.icmp_signed("<", n_left, run_terms), n_left, run_terms),
            )
            ahead = upcoming._replace(start=upcoming.start.moved(first, upcoming.step)) if upcoming else None
            for total, sums in zip(totals, self.tile(run, rows, ahead), strict=True):
                self.add(total, builder.sitofp(sums, float32) if is_paired else sums)
        return [builder.load(total) for total in totals]


def shuffle(builder: Any, first: Any, second: Any, lanes: Iterable[int]) -> Any:
    """These lanes of two vectors, whose lanes are numbered on from the first through the second."""
    picks = list(lanes)
    return builder.shuffle_vector(first, second, ir.VectorType(INT32, len(picks))(picks))


def emit_prefetch(byte: Pointer) -> None:
    kind = ir.FunctionType(ir.VoidType(), [byte.address.type, INT32, INT32, INT32])
    function = cgutils.get_or_insert_function(byte.builder.module, kind, "llvm.prefetch.p0")
    to_read = INT32(0)
    into_level_2 = INT32(2)
    as_data = INT32(1)
    byte.builder.call(function, [byte.address, to_read, into_level_2, as_data])

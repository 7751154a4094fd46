"""Emits code that rounds a strip of float32 columns to int16, and measures what that loses.

`rounded_gram` multiplies these integers, which is twice as fast as float32. Each int32 holds a column's values from
two consecutive rows, as the instruction for that product expects.

    value = (whole + error) * step        where a column's step is the spacing of its integers, 1 / scale

A value goes up or down at random, to the nearer integer the more often, so that its error is zero on average. Errors
are then unrelated to the data and to each other, even where values or whole rows repeat.
"""

from typing import Any, NamedTuple

import numpy as np
from numba.core import cgutils

from .operands import Pointer, Strided, operation
from .simd import FUSED, INT32, RUN_ROWS, VECTOR_BYTES, Vectors

# The largest norm of a scaled column in a run of `RUN_ROWS` rows. By Cauchy's inequality, no sum then reaches 2**31.
MOST_NORM = 46_300
MOST_WHOLE = 32_766  # which may still be rounded up
MOST_SCALE = 2.0**120  # for a column of zeros
SAFE_PEAKS = (1e-15, 1e15)  # between which squares neither underflow nor overflow in float32
SCALE_BITS = 5  # with so few significant bits in a scale, small whole numbers and markers of gaps are not rounded
FLOAT32_BITS = 24
MULTIPLIER = 0x2C9277B5  # of the random numbers, modulo 2**32
# The rows of `Rounded.sums`, as in round_digits.cu. CROSS is the sum of each rounded value times its error.
SUM, SQUARES, ERROR_SUM, CROSS, ERROR_SQUARES = range(N_SUMS := 5)


class Rounded(NamedTuple):
    """Where a rounded strip goes."""

    pairs: Any
    steps: Any
    sums: Strided  # that are added to


def random_state(seed: int) -> np.ndarray:
    """Odd numbers, one for each lane of each row of a pair."""
    return np.random.default_rng(seed).integers(-(2**31), 2**31, VECTOR_BYTES // 2, np.int32) | 1


@operation()
def round_strip(builder: Any, strip: Pointer, n_runs: Any, state: Pointer, out: Rounded) -> None:
    """Round whole runs of a float32 strip. A value that is not finite makes its column's sum of errors NaN."""
    simd = Vectors(strip)
    integers = Vectors(state)
    rounder = _Rounder(simd, _scales(simd, strip, n_runs))
    random = [cgutils.alloca_once_value(builder, state.moved(row, simd.lanes).load(integers.own)) for row in (0, 1)]
    squares = simd.accumulator(simd.float64)
    with cgutils.for_range(builder, n_runs) as run:
        rows = strip.moved(run.index, RUN_ROWS * simd.lanes)
        pairs = out.pairs.moved(run.index, RUN_ROWS // 2 * simd.lanes)
        run_squares = integers.accumulator(integers.own)
        with cgutils.for_range(builder, cgutils.intp_t(RUN_ROWS // 2)) as pair:
            both = Strided(rows.moved(pair.index, 2 * simd.lanes), simd.lanes)
            packed = integers.packed(*(rounder.whole(both.row(row).load(simd.own), random[row]) for row in (0, 1)))
            pairs.moved(pair.index, simd.lanes).store(packed)
            integers.multiply_add(run_squares, packed, packed)
        simd.add(squares, simd.to_float64(builder.load(run_squares)))
    for row in (0, 1):
        state.moved(row, simd.lanes).store(builder.load(random[row]))

    steps = builder.fdiv(simd.float64([1.0] * simd.lanes), simd.to_float64(rounder.scales))
    out.steps.store(steps)
    for kind, total in {**rounder.sums, SQUARES: squares}.items():
        unit = steps if kind in (SUM, ERROR_SUM) else builder.fmul(steps, steps)
        simd.add_to(out.sums.row(kind), builder.fmul(simd.to_float64(builder.load(total)), unit))


def _scales(simd: Vectors, strip: Pointer, n_runs: Any) -> Any:
    """The most that each column can be multiplied by, so that neither a value nor a run's products overflow."""
    builder = simd.builder
    peaks = simd.accumulator(simd.own)
    most_squares = simd.accumulator(simd.own)
    with cgutils.for_range(builder, n_runs) as run:
        rows = strip.moved(run.index, RUN_ROWS * simd.lanes)
        squares = simd.accumulator(simd.own)
        with cgutils.for_range(builder, cgutils.intp_t(RUN_ROWS // 4)) as group:
            # Four rows are taken at once, so that few operations wait for the one before.
            four = [rows.moved(group.index, 4 * simd.lanes).moved(row, simd.lanes).load(simd.own) for row in range(4)]
            sizes = [simd.apply("fabs", values) for values in four]
            builder.store(simd.largest(*sizes, builder.load(peaks)), peaks)
            group_squares = simd.accumulator(simd.own)
            for values in four:
                simd.multiply_add(group_squares, values, values)
            simd.add(squares, builder.load(group_squares))
        builder.store(simd.largest(builder.load(squares), builder.load(most_squares)), most_squares)

    peak = builder.load(peaks)
    least, most = map(simd.constant, SAFE_PEAKS)
    is_safe = builder.and_(builder.fcmp_ordered(">", peak, least), builder.fcmp_ordered("<", peak, most))
    for_norm = builder.fmul(simd.apply("sqrt", builder.load(most_squares)), simd.constant(1 / MOST_NORM))
    for_any_norm = builder.fmul(peak, simd.constant(RUN_ROWS**0.5 / MOST_NORM))
    for_peak = builder.fmul(peak, simd.constant(1 / MOST_WHOLE))
    step = simd.largest(builder.select(is_safe, for_norm, for_any_norm), for_peak, simd.constant(1 / MOST_SCALE))
    # Round each scale down to `SCALE_BITS` significant bits.
    bits = builder.bitcast(builder.fdiv(simd.constant(1), step), simd.int32)
    leading = simd.int32([-(1 << FLOAT32_BITS - SCALE_BITS)] * simd.lanes)
    return builder.bitcast(builder.and_(bits, leading), simd.own)


class _Rounder:
    """Emits the rounding of vectors, and keeps their sums, in units of a step."""

    def __init__(self, simd: Vectors, scales: Any) -> None:
        self.simd = simd
        self.scales = scales
        self.sums = {kind: simd.accumulator(simd.own) for kind in (SUM, ERROR_SUM, CROSS, ERROR_SQUARES)}

    def whole(self, values: Any, random: Any) -> Any:
        simd = self.simd
        builder = simd.builder
        scaled = builder.fmul(values, self.scales)
        nearest = simd.apply("rint", scaled)
        rest = builder.fsub(scaled, nearest)
        move = simd.apply("rint", builder.fadd(rest, self._uniform(random), flags=FUSED))
        whole = builder.fadd(nearest, move)
        error = builder.fsub(rest, move)
        simd.add(self.sums[SUM], whole)
        simd.add(self.sums[ERROR_SUM], error)
        simd.multiply_add(self.sums[CROSS], whole, error)
        simd.multiply_add(self.sums[ERROR_SQUARES], error, error)
        return builder.fptosi(whole, simd.int32)

    def _uniform(self, random: Any) -> Any:
        """The next random numbers, from -1/2 to 1/2."""
        simd = self.simd
        builder = simd.builder
        bits = builder.mul(builder.load(random), simd.int32([MULTIPLIER] * simd.lanes))
        builder.store(bits, random)
        return builder.fmul(builder.sitofp(bits, simd.own), simd.constant(2.0**-INT32.width), flags=FUSED)

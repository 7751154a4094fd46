"""Decimal digits to the nearest float, in Numba. The result is the one `float` gives, or none at all."""

import math
from fractions import Fraction
from typing import Any

import numba
import numpy as np

from pca_gpu.kernels.simd import intrinsic
from pca_gpu.sources.delimited.windows import WINDOW, digits_before, non_digits, trailing_zeros

_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy"}  # no reference counts, no checks for zero
compiled = numba.njit(**_OPTIONS)
inlined = numba.njit(forceinline=True, **_OPTIONS)

MOST_DIGITS = 19  # that 64 bits hold
LARGEST_EXPONENT = 280  # short of where the low halves below would underflow
NO_NUMBER = 2**40  # as an exponent
_POWERS = [Fraction(10) ** exponent for exponent in range(-LARGEST_EXPONENT, LARGEST_EXPONENT + 1)]
POWERS_HIGH = np.array([float(power) for power in _POWERS])
POWERS_LOW = np.array([float(power - Fraction(float(power))) for power in _POWERS])
ZERO, MINUS, PLUS, LOWER_E, UPPER_E = b"0-+eE"


@intrinsic
def _fma(context: Any, left: Any, right: Any, addend: Any) -> Any:
    return numba.float64(left, right, addend), lambda context, builder, signature, values: builder.fma(*values)


@inlined
def byte(text: np.ndarray, at: int) -> int:
    return text[np.uint64(at)]  # unsigned, so that Numba does not test for a negative index


@inlined
def is_digit(code: int) -> bool:
    return np.uint8(code - ZERO) < 10  # type: ignore[return-value]


@inlined
def _mantissa(text: np.ndarray, start: int, mark: int) -> tuple[int, Any, int, bool]:
    """Where a sign and digits with at most one `mark` end, the leading digits, their exponent, and if more follow."""
    n_signs = int(byte(text, start) == MINUS)
    if WINDOW < start < len(text) - 2 * WINDOW:
        ends = non_digits(text, start) ^ n_signs
        length = trailing_zeros(ends)
        n_digits, n_unbroken, exponent = length - n_signs, length, 0
        if byte(text, start + length) == mark:
            point, length = length, trailing_zeros(ends & (ends - 1))
            n_unbroken = length - point - 1
            n_digits, exponent = n_digits + n_unbroken, -n_unbroken
        high, low = digits_before(text, start + length, n_digits, n_unbroken)
        if high < np.uint64(10 ** (MOST_DIGITS - 16)) and n_digits > 0 and length < WINDOW:
            return start + length, high * np.uint64(10**16) + low, exponent, False
    return _mantissa_by_bytes(text, start + n_signs + (byte(text, start) == PLUS), mark)


@compiled
def _mantissa_by_bytes(text: np.ndarray, start: int, mark: int) -> tuple[int, Any, int, bool]:
    at, digits, n_digits, n_fraction, has_mark = start, np.uint64(0), 0, 0, False
    while is_digit(byte(text, at)) or (byte(text, at) == mark and not has_mark):
        code = byte(text, at)
        if code == mark:
            has_mark = True
        else:
            n_digits, n_fraction = n_digits + (n_digits > 0 or code != ZERO), n_fraction + has_mark
            if n_digits <= MOST_DIGITS:
                digits = digits * np.uint64(10) + np.uint64(code - ZERO)
        at += 1
    n_cut = max(0, n_digits - MOST_DIGITS)
    return at, digits, n_cut - n_fraction if at - start > has_mark else NO_NUMBER, n_cut > 0


@inlined
def _nearest(digits: Any, exponent: int, is_cut: bool) -> float:
    """``digits * 10**exponent``, or NaN if it is out of range or too near a tie to be sure of."""
    if digits < np.uint64(10**15) and -22 <= exponent <= 0:  # both are exact, so the quotient is rounded once
        return float(np.int64(digits)) / POWERS_HIGH[np.uint64(LARGEST_EXPONENT - exponent)]
    if abs(exponent) > LARGEST_EXPONENT:
        return np.nan
    # The digits, and then the product, as a sum of two floats. That is good to about 104 bits.
    upper, lower = 2048.0 * np.int64(digits >> np.uint64(11)), float(np.int64(digits & np.uint64(2047)))
    high, index = upper + lower, np.uint64(LARGEST_EXPONENT + exponent)
    if exponent == 0 and not is_cut:
        return high
    low, power = lower - (high - upper), POWERS_HIGH[index]
    product = high * power
    rest = _fma(high, power, -product) + high * POWERS_LOW[index] + low * power
    doubt = product * (2.0**-59 if is_cut else 2.0**-100)
    return product + rest if product + (rest - doubt) == product + (rest + doubt) else np.nan


@inlined
def read_number(text: np.ndarray, at: int, mark: int) -> tuple[int, float]:
    """Where the number at `at` ends, and its value: NaN if there is none. A line break must follow in `text`."""
    # Signs are as good as random, so a branch on one would cost as much as all the rest.
    sign = float(np.int64(byte(text, at) ^ MINUS)) - 0.5
    at, digits, exponent, is_cut = _mantissa(text, at, mark)
    if byte(text, at) == LOWER_E or byte(text, at) == UPPER_E:
        is_small, power = byte(text, at + 1) == MINUS, 0
        at = first = at + 1 + (is_small | (byte(text, at + 1) == PLUS))
        while is_digit(byte(text, at)) and at < first + 4:
            power, at = 10 * power + int(byte(text, at) - ZERO), at + 1
        exponent = exponent + (1 - 2 * is_small) * power if at > first else NO_NUMBER
    return at, math.copysign(_nearest(digits, exponent, is_cut), sign)

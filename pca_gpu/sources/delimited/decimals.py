"""Decimal digits to the nearest float, in Numba. The result is the one `float` gives, or none at all."""

import math
from fractions import Fraction
from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic

_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy"}  # no reference counts, no checks for zero
compiled = numba.njit(**_OPTIONS)
inlined = numba.njit(forceinline=True, **_OPTIONS)

MOST_DIGITS = 19  # that 64 bits hold
LARGEST_EXPONENT = 280  # short of where the low halves below would underflow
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
def _is_digit(code: int) -> bool:
    return np.uint8(code - ZERO) < 10  # type: ignore[return-value]


@inlined
def _digits(text: np.ndarray, at: int, total: Any) -> tuple[int, Any]:
    while _is_digit(byte(text, at)):
        total = total * np.uint64(10) + np.uint64(byte(text, at) - ZERO)
        at += 1
    return at, total


@compiled
def _leading_digits(text: np.ndarray, start: int, end: int) -> tuple[Any, int]:
    """As many significant digits as fit, and the number left over."""
    total, n_digits = np.uint64(0), 0
    for at in range(start, end):
        code = byte(text, at)
        if _is_digit(code):
            n_digits += n_digits > 0 or code != ZERO
            if n_digits <= MOST_DIGITS:
                total = total * np.uint64(10) + np.uint64(code - ZERO)
    return total, max(0, n_digits - MOST_DIGITS)


@inlined
def _nearest(digits: Any, exponent: int, is_cut: bool) -> float:
    """``digits * 10**exponent``, or NaN if it is out of range or too near a tie to be sure of."""
    if digits <= np.uint64(2**53) and -22 <= exponent <= 0:  # both are exact, so the quotient is rounded once
        return float(np.int64(digits)) / POWERS_HIGH[np.uint64(LARGEST_EXPONENT - exponent)]
    if exponent == 0 and not is_cut:
        return float(digits)
    if abs(exponent) > LARGEST_EXPONENT:
        return np.nan
    # The product as a sum of two floats, good to about 104 bits.
    high, power = float(digits), POWERS_HIGH[LARGEST_EXPONENT + exponent]
    low = float(np.int64(digits - np.uint64(high)))
    product = high * power
    rest = _fma(high, power, -product) + high * POWERS_LOW[LARGEST_EXPONENT + exponent] + low * power  # type: ignore[call-arg]
    doubt = product * (2.0**-59 if is_cut else 2.0**-100)
    return product + rest if product + (rest - doubt) == product + (rest + doubt) else np.nan


@inlined
def read_number(text: np.ndarray, at: int, mark: int) -> tuple[int, float]:
    """Where the number at `at` ends, and its value: NaN if there is none. A line break must follow in `text`."""
    # Signs are as good as random, so a branch on one would cost as much as all the rest.
    sign = float(np.int64(byte(text, at) ^ MINUS)) - 0.5
    start = at + ((byte(text, at) == MINUS) | (byte(text, at) == PLUS))
    at, digits = _digits(text, start, np.uint64(0))
    n_digits, exponent, n_cut = at - start, 0, 0
    if byte(text, at) == mark:
        point = at + 1
        at, digits = _digits(text, point, digits)
        n_digits, exponent = n_digits + at - point, point - at
    if n_digits > MOST_DIGITS:
        digits, n_cut = _leading_digits(text, start, at)
    if byte(text, at) == LOWER_E or byte(text, at) == UPPER_E:
        is_small = byte(text, at + 1) == MINUS
        first = at + 1 + (is_small | (byte(text, at + 1) == PLUS))
        at, power = _digits(text, first, np.uint64(0))
        exponent += (1 - 2 * is_small) * np.int64(power)
        n_digits *= 0 < at - first <= 4
    value = _nearest(digits, exponent + n_cut, n_cut > 0) if n_digits else np.nan
    return at, math.copysign(value, sign)

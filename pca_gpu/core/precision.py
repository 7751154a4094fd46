"""The arithmetic of a fit's matrix products. Their sums are always kept in float64."""

from enum import StrEnum

import numpy as np


class Precision(StrEnum):
    """A kind of product. They are ordered from the least accurate, and each equals the name that `plan_` shows.

    ``int8xN`` rounds each value to N signed 8-bit digits, whose products are exact. ``int8`` is for 8-bit data, which
    is one such digit already. Those are for a GPU. ``int16`` is the CPU's way, which rounds each value to 16 bits.
    """

    INT8X2 = "int8x2"
    INT16 = "int16"
    FLOAT32 = "float32"
    INT8X3 = "int8x3"
    INT8X4 = "int8x4"
    INT8 = "int8"
    FLOAT64 = "float64"

    @property
    def digits(self) -> int:
        """How many 8-bit digits a value becomes; 0 for the other precisions."""
        return _DIGITS.get(self, 0)

    @property
    def real(self) -> np.dtype:
        """The floating-point type for the work that goes with these products."""
        return np.dtype(np.float32 if self <= Precision.INT8X3 else np.float64)

    @property
    def typical_error(self) -> float:
        """The usual error of a scatter matrix, relative to its diagonal. It guides plans; a fit measures its own."""
        return _TYPICAL_ERROR[self]

    def error_over(self, n_rows: int) -> float:
        """`typical_error` for so many rows. The rounding to int16 averages out only over many of them."""
        return max(self.typical_error, _INT16_ERROR_OF_ONE_ROW / n_rows if self == Precision.INT16 else 0)

    def __lt__(self, other: str) -> bool:
        return _RANK[self] < _RANK[other]

    def __le__(self, other: str) -> bool:
        return _RANK[self] <= _RANK[other]

    def __gt__(self, other: str) -> bool:
        return _RANK[self] > _RANK[other]

    def __ge__(self, other: str) -> bool:
        return _RANK[self] >= _RANK[other]

    def __repr__(self) -> str:
        return repr(self.value)


_RANK: dict[str, int] = {precision: rank for rank, precision in enumerate(Precision)}
# The estimate in core/rounding.py is about 1.2e-3 * sqrt(diagonal / eigenvalue / n_rows). An error of this over n_rows
# reaches the tolerance of 1e-5 at the same eigenvalue.
_INT16_ERROR_OF_ONE_ROW = 0.14
_DIGITS = {Precision.INT8: 1, Precision.INT8X2: 2, Precision.INT8X3: 3, Precision.INT8X4: 4}
_TYPICAL_ERROR = {
    Precision.INT8X2: 4e-7,
    Precision.INT16: 4e-7,
    Precision.FLOAT32: 4e-8,
    Precision.INT8X3: 4e-10,
    Precision.INT8X4: 4e-13,
    Precision.INT8: 1e-15,
    Precision.FLOAT64: 1e-15,
}

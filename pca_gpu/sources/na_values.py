"""Numbers that mark a missing value, such as -999."""

from collections.abc import Iterable, Sequence
from decimal import Decimal

import numpy as np
from scipy.sparse import issparse

from pca_gpu.core.arrays import Matrix, namespace, to_host

# Numbers this large are the ends of a type's range, or netCDF's 9.96921e36, which every program prints rounded.
ROUNDED_FROM = 1e36
FEWEST_DIGITS = 2


def is_na_value(values: np.ndarray, marks: Iterable[float]) -> np.ndarray:
    """Which values are one of the marks, however they were rounded for storage."""
    found = np.zeros_like(values, bool)
    for mark in marks:
        if ROUNDED_FROM <= abs(mark) < np.inf:
            margin = _half_of_last_digit(mark)
            found |= (values >= np.float64(mark - margin)) & (values <= np.float64(mark + margin)) & np.isfinite(values)
        for stored in _as_stored(mark, values.dtype):
            found |= values == stored
    return found


def na_as_nan(values: Matrix, marks: Sequence[float]) -> Matrix:
    """The values with NaN for the marks, on whichever device holds them. They are copied only if they have one."""
    if not marks:
        return values
    if issparse(values):
        return type(values)((na_as_nan(values.data, marks), values.indices, values.indptr), shape=values.shape)
    missing = is_na_value(to_host(values), marks)
    xp = namespace(values)
    return xp.where(xp.asarray(missing), np.nan, values) if missing.any() else values


def _half_of_last_digit(mark: float) -> float:
    typed = Decimal(repr(mark))
    n_digits = max(len(typed.as_tuple().digits), FEWEST_DIGITS)
    return 0.5 * 10.0 ** (typed.adjusted() - n_digits + 1)


def _as_stored(mark: float, dtype: np.dtype) -> set[np.floating]:
    """The mark in `dtype`, and as it is after a spell in float32, if that keeps the digits that were typed."""
    with np.errstate(over="ignore"):
        own = (dtype if dtype.kind == "f" else np.dtype(np.float64)).type(mark)
        single = np.float32(mark)
    forms = {own} if np.isinf(own) == np.isinf(mark) else set()
    if dtype.kind == "f" and float(str(single)) == mark:
        forms.add(single)
    return forms

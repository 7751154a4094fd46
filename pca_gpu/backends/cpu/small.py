"""The kernels in plain NumPy, for inputs so small that loading a compiled one would take longer than the work."""

import numpy as np

from pca_gpu.arrays import Array, Floats, Matrix, to_dense
from pca_gpu.backends.base import Affine, Centring

SMALL_CELLS = 1 << 19


def is_small(values: Matrix) -> bool:
    return bool(values.shape[0] * values.shape[1] <= SMALL_CELLS)


def deviations(values: Matrix, shift: Array) -> Array:
    """``values - shift``, in the dtype of `shift`."""
    values = to_dense(values)
    if values.dtype.kind in "iu" and values.dtype.itemsize == 8:
        low = values & 2047  # what is left has 53 bits, and converts exactly
        return ((values - low) - shift + low).astype(shift.dtype, copy=False)
    return np.subtract(values, shift, dtype=shift.dtype)


@np.errstate(all="ignore")
def gram(values: Matrix, shift: Floats, weights: Floats | None, cross: bool) -> tuple[Floats, Floats, Floats | None]:
    """The weighted sums, sums of squares and, if `cross`, Gram matrix of the shifted rows."""
    rows = deviations(values, shift)
    roots = np.ones(len(rows)) if weights is None else np.sqrt(weights)
    if weights is not None:
        rows *= roots[:, None]
    if not cross:
        return roots @ rows, np.einsum("ij,ij->j", rows, rows), None
    products = rows.T @ rows
    return roots @ rows, products.diagonal().copy(), products


@np.errstate(all="ignore")
def project(values: Matrix, affine: Affine, out: Array) -> bool:
    np.matmul(deviations(values, affine.shift), affine.matrix, out=out)
    out += affine.bias
    return bool(np.isfinite(out).all())


@np.errstate(all="ignore")
def centre(values: Matrix, centring: Centring, precision: str) -> Array:
    rows = deviations(values, centring.origin)
    rows -= centring.offset
    rows *= centring.gain
    return rows.astype(precision, copy=False)

"""Each row's squared distances within and outside a subspace, in one read."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from .launch import aligned_zeros, jit, lanes, padded, rows_kernel
from .project import PANEL_ROWS, project_panel, strips_of
from .simd import TILE_ROWS, Vectors, intrinsic
from .sparse import _parts
from .tiles import store_tile

PANEL_BYTES = 256 << 10  # the rows wait in the second cache between the two products


class DenseDistances:
    """For ``y = x - shift`` and ``t = y @ forward + bias``: the squared norms of ``t`` and of
    ``(y + t @ backward) * gain + offset``, and the squares of the `constant` columns of ``y`` that exceed `tolerance`.

    The residual is formed outright, since a difference of two norms would cancel.
    """

    def __init__(
        self,
        shift: np.ndarray,
        forward: np.ndarray,
        bias: np.ndarray,
        backward: np.ndarray,
        gain: np.ndarray,
        offset: np.ndarray,
        constant: np.ndarray,
        tolerance: np.ndarray,
    ) -> None:
        real = self.real = shift.dtype
        self.bias = bias
        self.arguments = (
            *(padded(shift), strips_of(forward.astype(real)), strips_of(backward.astype(real))),
            *(padded(gain, real), padded(offset, real), padded(np.ones(len(bias)), real), padded(0 * bias, real)),
            *(constant.astype(np.uintp), tolerance.astype(np.float64)),
        )

    def write(self, values: np.ndarray, out: np.ndarray) -> bool:
        """Fill the rows of the float64 `out`, each contiguous, and say whether all is finite."""
        width = lanes(self.real)
        n_rows = min(PANEL_ROWS, max(1, PANEL_BYTES // (TILE_ROWS * values.shape[1] * self.real.itemsize)) * TILE_ROWS)
        panel = aligned_zeros((n_rows, (-(-values.shape[1] // width) | 1) * width), self.real)
        scores = aligned_zeros((n_rows + 1, (-(-len(self.bias) // width) | 1) * width), self.real)
        scores[-1, : len(self.bias)] = self.bias
        return bool(_dense(values, *self.arguments, panel, scores, out[0], out[1], out[-1]))


@intrinsic
def _store_squares(
    typing: Any, a: Any, at: Any, a_row: Any, count: Any, gain: Any, offset: Any, out: Any, out_at: Any
) -> Any:
    """For r < TILE_ROWS, set ``out[out_at + r]`` to the sum of the squares of ``a[at + r * a_row:] * gain + offset``
    over `count` vectors. A lane with no gain may hold junk.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        simd = Vectors(context, builder, a.dtype)
        zero, totals = ir.Constant(simd.narrow, None), [simd.zeros(simd.narrow) for _ in range(TILE_ROWS)]
        with cgutils.for_range(builder, args[3]) as loop:
            column = builder.mul(loop.index, loop.index.type(simd.lanes))
            gains, offsets = (simd.load(simd.pointer(gain, args[i], column), simd.narrow) for i in (4, 5))
            corner = simd.pointer(a, args[0], builder.add(args[1], column))
            for row, total in enumerate(totals):
                cells = simd.load(simd.step(corner, row, args[2]), simd.narrow)
                terms = builder.fadd(builder.fmul(cells, gains, flags=["contract"]), offsets, flags=["contract"])
                terms = builder.select(builder.fcmp_ordered("!=", gains, zero), terms, zero)
                simd.multiply_add(total, terms, terms)

        simd.store(simd.lane_sums([builder.load(total) for total in totals]), simd.pointer(out, args[6], args[7]))

    n = types.intp
    return types.void(a, n, n, n, gain, offset, out, n), emit


@rows_kernel
def _dense(
    x: np.ndarray,
    shift: np.ndarray,
    forward: np.ndarray,
    backward: np.ndarray,
    gain: np.ndarray,
    offset: np.ndarray,
    ones: np.ndarray,
    zeros: np.ndarray,
    constant: np.ndarray,
    tolerance: np.ndarray,
    panel: np.ndarray,
    scores: np.ndarray,
    within: np.ndarray,
    outside: np.ndarray,
    drift: np.ndarray,
) -> bool:
    n_rows = len(x)
    (n_strips, _, width), (n_vectors, n_axes, _) = forward.shape, backward.shape
    (panel_rows, pitch), scores_pitch = panel.shape, scores.shape[1]
    near, far = np.empty(panel_rows, panel.dtype), np.empty(panel_rows, panel.dtype)
    finite = True
    for first in range(0, n_rows, panel_rows):
        rows = min(panel_rows, n_rows - first)
        project_panel(x, first, rows, shift, forward, panel, scores)
        if len(constant):
            for i in range(rows):
                total = 0.0
                for j in range(len(constant)):
                    move = np.float64(panel[i, constant[j]])
                    if abs(move) > tolerance[j]:
                        total += move * move
                drift[first + i] = total
        for s in range(n_vectors if n_axes else 0):
            for r in range(0, rows, TILE_ROWS):
                at, strip = r * pitch + s * width, s * n_axes * width
                store_tile(
                    scores, r * scores_pitch, scores_pitch, 1, backward, strip, n_axes, panel, at, pitch, at, pitch
                )
        for r in range(0, rows, TILE_ROWS):
            _store_squares(scores, r * scores_pitch, scores_pitch, n_strips, ones, zeros, near, r)
            _store_squares(panel, r * pitch, pitch, n_vectors, gain, offset, far, r)
        for i in range(rows):
            within[np.uintp(first + i)], outside[np.uintp(first + i)] = near[i], far[i]
            finite &= near[i] + far[i] < np.inf
    return finite


def sparse_squares(rows: Any, gain: np.ndarray, offset: np.ndarray, tolerance: np.ndarray) -> np.ndarray:
    """For CSR rows: the squared norms of ``x * gain + offset``, and the squares of the entries beyond `tolerance`."""
    out = np.empty((2, rows.shape[0]))
    _sparse_squares(*_parts(rows), np.stack([gain * gain, 2 * gain * offset, tolerance], axis=1), offset @ offset, out)
    return out


@jit
def _sparse_squares(
    data: np.ndarray, indices: np.ndarray, starts: np.ndarray, columns: np.ndarray, empty: float, out: np.ndarray
) -> None:
    for row in range(out.shape[1]):
        total, drift = empty, 0.0
        for entry in range(np.uintp(starts[row]), np.uintp(starts[row + 1])):
            value, column = np.float64(data[entry]), indices[entry]
            total += value * (value * columns[column, 0] + columns[column, 1])
            if abs(value) > columns[column, 2]:
                drift += value * value
        out[0, row], out[1, row] = total, drift

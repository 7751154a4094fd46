"""Each row's squared distances within and outside a subspace, in one read."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .launch import jit, padded, rows_kernel
from .operands import Strided, at
from .project import PANEL_ROWS, add_back, new_panel, new_scores, project_panel, strips_of
from .simd import TILE_ROWS
from .sparse import csr_arrays
from .tiles import store_squares

PANEL_BYTES = 256 << 10  # the rows wait in the second cache between the two products


def dense_writer(
    shift: np.ndarray,
    forward: np.ndarray,
    bias: np.ndarray,
    backward: np.ndarray,
    gain: np.ndarray,
    offset: np.ndarray,
    constant: np.ndarray,
    tolerance: np.ndarray,
) -> Callable[[np.ndarray, np.ndarray], bool]:
    """A function that writes three sums of squares for each row, with ``y = x - shift`` and ``t = y @ forward + bias``.

    within   of ``t``
    outside  of ``(y + t @ backward) * gain + offset``, formed outright since a difference of two norms would cancel
    drift    of the `constant` columns of ``y`` that exceed `tolerance`
    """
    dtype = shift.dtype
    n_tiles = max(1, PANEL_BYTES // (TILE_ROWS * shift.nbytes))
    panel_rows = min(PANEL_ROWS, n_tiles * TILE_ROWS)
    kernel = partial(
        _dense,
        shift=padded(shift),
        forward=strips_of(forward.astype(dtype)),
        backward=strips_of(backward.astype(dtype)),
        gain=padded(gain, dtype),
        offset=padded(offset, dtype),
        ones=padded(np.ones(len(bias)), dtype),
        zeros=padded(np.zeros(len(bias)), dtype),
        constant=constant.astype(np.uintp),
        tolerance=tolerance.astype(np.float64),
    )

    def write(values: np.ndarray, out: np.ndarray) -> bool:
        """Fill the rows of the float64 `out`, each contiguous, and say whether all is finite."""
        panel = new_panel(panel_rows, len(shift), dtype)
        scores = new_scores(panel_rows, bias, dtype)
        # The drift is written only if there are constant columns, and then `out` has a row for it.
        return bool(kernel(values, panel=panel, scores=scores, within=out[0], outside=out[1], drift=out[-1]))

    return write


@rows_kernel
def _dense(
    x: np.ndarray,
    shift: np.ndarray,
    forward: np.ndarray,
    backward: np.ndarray,
    gain: np.ndarray,
    offset: np.ndarray,
    ones: np.ndarray,  # the scores' gain
    zeros: np.ndarray,  # and their offset
    constant: np.ndarray,
    tolerance: np.ndarray,
    panel: np.ndarray,
    scores: np.ndarray,
    within: np.ndarray,
    outside: np.ndarray,
    drift: np.ndarray,
) -> bool:
    n_score_strips = len(forward)
    n_strips, n_axes, _ = backward.shape
    panel_rows, pitch = panel.shape
    scores_pitch = scores.shape[1]
    panel_within = np.empty(panel_rows, panel.dtype)
    panel_outside = np.empty(panel_rows, panel.dtype)
    finite = True
    for first in range(0, len(x), panel_rows):
        rows = min(panel_rows, len(x) - first)
        project_panel(x, first, shift, forward, panel=panel, scores=scores)
        if len(constant):
            for i in range(rows):
                total = 0.0
                for j in range(len(constant)):
                    move = np.float64(panel[i, constant[j]])
                    if abs(move) > tolerance[j]:
                        total += move * move
                drift[first + i] = total

        if n_axes:
            add_back(scores, rows, backward, panel)  # which turns the panel into the residuals

        for r in range(0, rows, TILE_ROWS):
            score_rows = Strided(at(scores, r * scores_pitch), scores_pitch)
            residuals = Strided(at(panel, r * pitch), pitch)
            store_squares(score_rows, n_score_strips, at(ones, 0), at(zeros, 0), at(panel_within, r))
            store_squares(residuals, n_strips, at(gain, 0), at(offset, 0), at(panel_outside, r))
        for i in range(rows):
            row = np.uintp(first + i)  # unsigned, to spare Numba's test for a negative index
            within[row] = panel_within[i]
            outside[row] = panel_outside[i]
            finite &= panel_within[i] + panel_outside[i] < np.inf
    return finite


def sparse_squares(rows: Any, gain: np.ndarray, offset: np.ndarray, tolerance: np.ndarray) -> np.ndarray:
    """The squared norms of ``x * gain + offset`` for CSR rows, and the squares of their entries beyond `tolerance`."""
    out = np.empty((2, rows.shape[0]))
    # Side by side, so that an entry's three numbers come in one cache line.
    by_column = np.stack([gain * gain, 2 * gain * offset, tolerance], axis=1)
    _sparse_squares(*csr_arrays(rows), by_column=by_column, of_empty_row=offset @ offset, out=out)
    return out


@jit
def _sparse_squares(
    data: np.ndarray,
    indices: np.ndarray,
    starts: np.ndarray,
    by_column: np.ndarray,
    of_empty_row: float,
    out: np.ndarray,
) -> None:
    for row in range(out.shape[1]):
        total = of_empty_row
        drift = 0.0
        for entry in range(np.uintp(starts[row]), np.uintp(starts[row + 1])):
            value = np.float64(data[entry])
            column = indices[entry]
            quadratic = by_column[column, 0]
            linear = by_column[column, 1]
            tolerance = by_column[column, 2]
            total += value * (value * quadratic + linear)
            if abs(value) > tolerance:
                drift += value * value
        out[0, row] = total
        out[1, row] = drift

"""Shifted rows times a matrix, plus a bias, in one read."""

import numpy as np

from .deviations import store_deviations
from .launch import aligned_zeros, inlined, lanes, padded, rows_kernel
from .simd import TILE_ROWS, VECTOR_BYTES
from .tiles import is_gapless, prefetch, store_tile, store_vectors

PANEL_ROWS = 64
DEPTH = 384  # columns multiplied at a time, so that a strip of the matrix stays in the first cache


def strips_of(matrix: np.ndarray) -> np.ndarray:
    """The matrix as strips one vector wide, for `project`."""
    width = lanes(matrix.dtype)
    strips = aligned_zeros((-(-matrix.shape[1] // width), len(matrix), width), matrix.dtype)
    for s, strip in enumerate(strips):
        columns = matrix[:, s * width : (s + 1) * width]
        strip[:, : columns.shape[1]] = columns
    return strips


def project(values: np.ndarray, shift: np.ndarray, strips: np.ndarray, bias: np.ndarray, out: np.ndarray) -> bool:
    """Write ``(values - shift) @ matrix + bias`` to `out`, and say whether all of it is finite."""
    n_strips, n_features, width = strips.shape
    panel = aligned_zeros((PANEL_ROWS, (-(-min(n_features, DEPTH) // width) | 1) * width), strips.dtype)
    scores = aligned_zeros((PANEL_ROWS + 1, (n_strips | 1) * width), strips.dtype)
    scores[-1, : len(bias)] = bias
    return bool(_project(values, padded(shift), strips, panel, scores, out))


@inlined
def project_panel(
    x: np.ndarray,
    first: int,
    rows: int,
    shift: np.ndarray,
    strips: np.ndarray,
    panel: np.ndarray,
    scores: np.ndarray,
) -> None:
    """Fill `scores` from these rows and the bias in its last row. A `panel` as wide as the rows keeps them, shifted."""
    (n_strips, n_features, width), pitch, scores_pitch = strips.shape, panel.shape[1], scores.shape[1]
    n_tiles = len(panel) // TILE_ROWS * n_strips * -(-n_features // DEPTH)
    lines_per_tile = -(-len(panel) * x.strides[0] // (VECTOR_BYTES * n_tiles)) if is_gapless(x) else 0
    ahead = (first + rows) * x.strides[0]
    for left in range(0, n_features, DEPTH):
        depth, corner = min(DEPTH, n_features - left), left if pitch >= n_features else 0
        for column in range(0, depth, width):
            store_deviations(x, first, rows, left + column, shift, panel, corner + column, pitch)
        for s in range(n_strips):
            for r in range(0, rows, TILE_ROWS):
                for _ in range(lines_per_tile):
                    prefetch(x, ahead)
                    ahead += VECTOR_BYTES
                # The first run of columns starts from the bias; later runs add on.
                at, strip, cells = r * scores_pitch + s * width, (s * n_features + left) * width, r * pitch + corner
                base, base_row = (at, scores_pitch) if left else (len(panel) * scores_pitch + s * width, 0)
                store_tile(panel, cells, pitch, 1, strips, strip, depth, scores, at, scores_pitch, base, base_row)


@rows_kernel
def _project(
    x: np.ndarray, shift: np.ndarray, strips: np.ndarray, panel: np.ndarray, scores: np.ndarray, out: np.ndarray
) -> bool:
    (n_strips, _, width), scores_pitch, n_out = strips.shape, scores.shape[1], out.shape[1]
    finite = True
    for first in range(0, len(x), PANEL_ROWS):
        rows = min(PANEL_ROWS, len(x) - first)
        project_panel(x, first, rows, shift, strips, panel, scores)
        # A row's last vector spills into the rows after it, so it is written before they are.
        if (first + rows) * n_out + width <= out.size:
            for s in range(n_strips - 1, -1, -1):
                finite &= store_vectors(scores, s * width, scores_pitch, rows, out, first * n_out + s * width, n_out)
        else:
            for i in range(rows):
                for j in range(n_out):
                    out[first + i, j] = scores[i, j]
                    finite &= np.isfinite(out[first + i, j])
    return finite

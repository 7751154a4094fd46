"""Shifted rows times a matrix, in one read: for scores, and for the scores and residuals of a deflation."""

from typing import Any

import numpy as np

from .deviations import Cells, store_deviations
from .launch import aligned_empty, aligned_zeros, ceil_div, inlined, lanes, odd_pitch, padded, round_up, rows_kernel
from .operands import Factor, Product, Strided, at
from .simd import TILE_ROWS, TILE_STRIPS, VECTOR_BYTES
from .tiles import is_gapless, prefetch, second_strip, store_tile, store_vectors

PANEL_ROWS = 64  # enough to repay loading a strip of the matrix
DEPTH = 384  # columns multiplied at a time, so that a strip of the matrix stays in the first cache
# Any scores will do, since the residuals hold the rest. So each row's are stretched a little, by an amount of its own,
# and equal rows then have unrelated rounding errors in their residuals.
MOST_STRETCH = 2.0**-16
GOLDEN_RATIO = (1 + 5**0.5) / 2  # the fractions of its multiples are evenly spread
MOST_SCORE = 1e30  # a larger one becomes 0, so that no residual overflows


def strips_of(matrix: np.ndarray) -> np.ndarray:
    """The matrix as strips one vector wide, for `project`."""
    width = lanes(matrix.dtype)
    strips = aligned_zeros((ceil_div(matrix.shape[1], width), len(matrix), width), matrix.dtype)
    for s, strip in enumerate(strips):
        columns = matrix[:, s * width : (s + 1) * width]
        strip[:, : columns.shape[1]] = columns
    return strips


def new_panel(n_rows: int, n_columns: int, dtype: Any) -> np.ndarray:
    return aligned_zeros((n_rows, odd_pitch(n_columns, dtype)), dtype)


def new_scores(n_rows: int, bias: np.ndarray, dtype: Any) -> np.ndarray:
    """Room for the scores of a panel, with the bias in a row after them."""
    scores = new_panel(n_rows + 1, len(bias), dtype)
    scores[-1, : len(bias)] = bias
    return scores


def project(values: np.ndarray, shift: np.ndarray, strips: np.ndarray, bias: np.ndarray, out: np.ndarray) -> bool:
    """Write ``(values - shift) @ matrix + bias`` to `out`, and say whether all of it is finite."""
    panel = new_panel(PANEL_ROWS, min(values.shape[1], DEPTH), strips.dtype)
    scores = new_scores(PANEL_ROWS, bias, strips.dtype)
    return bool(_project(values, shift=padded(shift), strips=strips, panel=panel, scores=scores, out=out))


@inlined
def project_panel(
    x: np.ndarray, first: int, shift: np.ndarray, strips: np.ndarray, panel: np.ndarray, scores: np.ndarray
) -> None:
    """Fill `scores` for a panel's worth of rows from `first` on. A panel as wide as the rows keeps them, shifted."""
    n_strips, n_features, width = strips.shape
    panel_rows, pitch = panel.shape
    scores_pitch = scores.shape[1]
    rows = min(panel_rows, len(x) - first)

    # While this panel is multiplied, the rows of the next are fetched, a few cache lines with each tile.
    n_tiles = panel_rows // TILE_ROWS * ceil_div(n_strips, TILE_STRIPS) * ceil_div(n_features, DEPTH)
    lines_per_tile = ceil_div(panel_rows * x.strides[0], VECTOR_BYTES * n_tiles) if is_gapless(x) else 0
    next_byte = (first + rows) * x.strides[0]

    for left in range(0, n_features, DEPTH):
        depth = min(DEPTH, n_features - left)
        panel_column = left if pitch >= n_features else 0
        for column in range(0, depth, width):
            store_deviations(
                x, Cells(first, rows, left + column), shift, Strided(at(panel, panel_column + column), pitch)
            )
        for s in range(0, n_strips, TILE_STRIPS):
            strip = at(strips, (s * n_features + left) * width)
            second = second_strip(n_strips - s, n_features * width)
            bias = Strided(at(scores, panel_rows * scores_pitch + s * width), np.intp(0))
            for r in range(0, rows, TILE_ROWS):
                for _ in range(lines_per_tile):
                    prefetch(x, next_byte)
                    next_byte += VECTOR_BYTES
                deviations = Factor(at(panel, r * pitch + panel_column), pitch, step=1)
                tile = Strided(at(scores, r * scores_pitch + s * width), scores_pitch)
                # The first run of columns starts from the bias, and later runs add on.
                store_tile(Product(deviations, strip, depth, second), base=tile if left else bias, out=tile)


@inlined
def add_back(scores: np.ndarray, n_rows: int, strips: np.ndarray, panel: np.ndarray) -> None:
    """Add the first rows of `scores`, times the matrix that `strips` holds, to a panel as wide as that."""
    n_strips, n_scores, width = strips.shape
    pitch = panel.shape[1]
    scores_pitch = scores.shape[1]
    for s in range(0, n_strips, TILE_STRIPS):
        strip = at(strips, s * n_scores * width)
        second = second_strip(n_strips - s, n_scores * width)
        for r in range(0, n_rows, TILE_ROWS):
            row_scores = Factor(at(scores, r * scores_pitch), scores_pitch, step=1)
            tile = Strided(at(panel, r * pitch + s * width), pitch)
            store_tile(Product(row_scores, strip, n_scores, second), base=tile, out=tile)


@rows_kernel
def _project(
    x: np.ndarray, shift: np.ndarray, strips: np.ndarray, panel: np.ndarray, scores: np.ndarray, out: np.ndarray
) -> bool:
    n_strips, _, width = strips.shape
    scores_pitch = scores.shape[1]
    n_out = out.shape[1]
    finite = True
    for first in range(0, len(x), PANEL_ROWS):
        rows = min(PANEL_ROWS, len(x) - first)
        project_panel(x, first, shift, strips, panel=panel, scores=scores)
        # A row's last vector spills into the rows after it, so it is written before they are.
        has_room_to_spill = (first + rows) * n_out + width <= out.size
        if has_room_to_spill:
            for s in range(n_strips - 1, -1, -1):
                results = Strided(at(out, first * n_out + s * width), n_out)
                finite &= store_vectors(Strided(at(scores, s * width), scores_pitch), rows, results)
        else:
            for i in range(rows):
                for j in range(n_out):
                    out[first + i, j] = scores[i, j]
                    finite &= np.isfinite(out[first + i, j])
    return finite


class Deflate:
    """Splits rows into float32 ``[y - t @ backward, t]``, for ``y = x - shift`` and scores t near ``y @ forward``."""

    def __init__(self, shift: np.ndarray, forward: np.ndarray, backward: np.ndarray) -> None:
        self.n_directions = len(backward)
        self.arguments = {"shift": padded(shift), "forward": strips_of(forward), "backward": strips_of(-backward)}

    def __call__(self, values: np.ndarray) -> np.ndarray:
        width = values.shape[1] + self.n_directions
        out = aligned_empty((round_up(len(values), PANEL_ROWS), odd_pitch(width, np.float32)), np.float32)
        out[len(values) :] = 0
        scores = new_scores(PANEL_ROWS, np.zeros(self.n_directions), np.float32)
        _deflate(values, **self.arguments, scores=scores, out=out)
        return out[: len(values), :width]


@rows_kernel
def _deflate(
    x: np.ndarray, shift: np.ndarray, forward: np.ndarray, backward: np.ndarray, scores: np.ndarray, out: np.ndarray
) -> None:
    n_rows, n_features = x.shape
    n_directions = backward.shape[1]
    for first in range(0, n_rows, PANEL_ROWS):
        rows = min(PANEL_ROWS, n_rows - first)
        panel = out[first : first + PANEL_ROWS]
        project_panel(x, first, shift, forward, panel=panel, scores=scores)
        for i in range(rows):
            stretch = np.float32(1 + MOST_STRETCH * ((first + i) * GOLDEN_RATIO % 1))
            for j in range(n_directions):
                score = scores[i, j] * stretch
                scores[i, j] = score if abs(score) < np.float32(MOST_SCORE) else np.float32(0)
        add_back(scores, rows, backward, panel)
        for i in range(rows):
            own_scores = panel[i][n_features:]
            for j in range(n_directions):
                own_scores[j] = scores[i, j]

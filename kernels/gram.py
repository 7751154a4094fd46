"""Column sums and the Gram matrix of shifted rows, in one read."""

import numpy as np

from .deviations import store_deviations
from .launch import aligned_empty, aligned_zeros, lanes, padded, rows_kernel, whole
from .narrow import add_narrow_gram
from .simd import MULTIPLIES_PAIRS, VECTOR_BYTES
from .tiles import DOT_ROWS, add_square, add_sums, is_gapless, pair_up, prefetch, weigh

PANEL_ROWS = 241  # two strips fit the first cache, and an odd count keeps them off each other's lines
WIDE_PANEL_ROWS = 481  # from WIDE columns up, the float64 total is out of cache, so visit it less often
WIDE = 512
NARROW, NARROW_FILL = 24, 0.78  # up to this many columns, and this share of the lanes, the other kernel is quicker
SWEEP_ROWS = 16


def new_gram(n_features: int) -> np.ndarray:
    """A float64 matrix for `add_gram` to add to, with room for either kernel's last tiles."""
    side = whole(n_features, lanes(np.float32))
    return aligned_zeros((side + DOT_ROWS, side + lanes(np.float64)), np.float64)


def add_gram(
    values: np.ndarray, shift: np.ndarray, weights: np.ndarray | None, precision: str, gram: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Add to the lower triangle of `gram`, and return the weighted column sums and sums of squares."""
    n_features = values.shape[1]
    narrow = n_features <= min(NARROW, NARROW_FILL * whole(n_features, lanes(precision)))
    if narrow and weights is None:
        return add_narrow_gram(values, shift, precision, gram)
    rows = PANEL_ROWS if n_features < WIDE else WIDE_PANEL_ROWS
    # Bytes less a whole shift multiply exactly as int16, two rows at a time.
    paired = MULTIPLIES_PAIRS and values.itemsize == 1 and weights is None and (shift == np.rint(shift)).all()
    precision = "float32" if paired else precision
    panel = aligned_empty((-(-n_features // lanes(precision)), rows, lanes(precision)), precision)
    sums, squares = padded(np.zeros(n_features)), padded(np.zeros(n_features))
    roots = np.ones(rows) if weights is None else np.sqrt(weights)
    factors = panel.view(np.int32 if paired else precision)
    _add_gram(values, padded(shift), roots, weights is not None, panel, factors, sums, squares, gram)
    return sums[:n_features], squares[:n_features]


@rows_kernel
def _add_gram(
    x: np.ndarray,
    shift: np.ndarray,
    roots: np.ndarray,
    weighted: bool,
    panel: np.ndarray,
    factors: np.ndarray,
    sums: np.ndarray,
    squares: np.ndarray,
    gram: np.ndarray,
) -> None:
    # The panel holds a few hundred shifted rows as strips, one vector wide. Each tile of products is summed over
    # the panel in registers, then added to the float64 total.
    n_rows, n_features = x.shape
    n_strips, panel_rows, width = panel.shape
    strip, pitch = panel_rows * width, gram.shape[1]
    by_rows = abs(x.strides[1]) <= abs(x.strides[0])
    sweep = SWEEP_ROWS if by_rows else panel_rows
    # While a panel is multiplied, the next is fetched from memory.
    fetches = is_gapless(x)
    for first in range(0, n_rows, panel_rows):
        rows = min(panel_rows, n_rows - first)
        for i in range(0, rows, sweep):
            for s in range(n_strips):
                store_deviations(
                    x, first + i, min(sweep, rows - i), s * width, shift, panel, s * strip + i * width, width
                )
        ahead = (first + rows) * x.strides[0]
        for s in range(n_strips):
            if weighted:
                weigh(panel[s], rows, roots[first:])
            add_sums(panel, s * strip, rows, roots, first if weighted else 0, sums, squares, s * width)
            depth = pair_up(panel, s * strip, rows, factors)
            stride = -(-2 * rows * x.strides[0] // (depth * n_strips * (n_strips + 1))) if fetches else 0
            for t in range(s + 1):
                corner = s * width * pitch + t * width
                for row in range(width if n_features >= WIDE else 0):
                    prefetch(gram, 8 * (corner + row * pitch + width))
                    prefetch(gram, 8 * (corner + row * pitch + width) + VECTOR_BYTES)
                height = n_features - s * width
                add_square(
                    factors,
                    s * strip,
                    1,
                    width,
                    factors,
                    t * strip,
                    depth,
                    gram,
                    corner,
                    pitch,
                    height,
                    x,
                    ahead,
                    stride,
                )
                ahead += depth * stride

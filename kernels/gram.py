"""Column sums and the Gram matrix of shifted rows, in one read.

The panel holds a few hundred shifted rows as strips. Each pair of strips gives a square of the Gram matrix, which is
summed over the panel in registers and then added to the float64 total.
"""

import numpy as np

from .deviations import GROUP, Cells, store_deviations
from .launch import aligned_empty, aligned_zeros, ceil_div, lanes, padded, round_up, rows_kernel
from .operands import Factor, Product, Strided, Upcoming, at, at_byte
from .simd import MULTIPLIES_PAIRS, TILE_STRIPS, VECTOR_BYTES
from .tiles import (
    DOT_COLUMNS,
    DOT_ROWS,
    add_dots,
    add_square,
    add_sums,
    is_gapless,
    is_row_major,
    pair_up,
    prefetch_tile,
    products_in_triangle,
    second_strip,
    weigh,
)

PANEL_ROWS = 241  # two strips fit the first cache, and an odd count keeps them off each other's lines
WIDE_FROM = 512  # columns, from which the float64 total is out of cache
WIDE_PANEL_ROWS = 481  # so that it is visited less often
# The narrow kernel is quicker up to this many columns, if they fill no more than this share of their vectors.
NARROW_COLUMNS = 24
NARROW_FILL = 0.78
ROWS_READ_TOGETHER = 16  # of row-major data, where each is a stream for the prefetcher to follow
NARROW_PANEL_VECTORS = 31  # of each column; an odd count keeps columns off each other's cache lines


def new_gram(n_features: int) -> np.ndarray:
    """A float64 matrix for `add_gram` to add to, with room for either kernel's last tiles."""
    side = round_up(n_features, lanes(np.float32))
    return aligned_zeros((side + DOT_ROWS, side + lanes(np.float64)), np.float64)


def add_gram(
    values: np.ndarray, shift: np.ndarray, weights: np.ndarray | None, precision: str, gram: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Add to the lower triangle of `gram`, and return the weighted column sums and sums of squares."""
    n_features = values.shape[1]
    is_narrow = n_features <= min(NARROW_COLUMNS, NARROW_FILL * round_up(n_features, lanes(precision)))
    if is_narrow and weights is None:
        return _by_columns(values, shift, precision, gram)
    # Bytes less a whole shift multiply exactly as int16, two rows at a time.
    paired = MULTIPLIES_PAIRS and values.itemsize == 1 and weights is None and (shift == np.rint(shift)).all()
    precision = "float32" if paired else precision
    panel_rows = PANEL_ROWS if n_features < WIDE_FROM else WIDE_PANEL_ROWS
    width = lanes(precision)
    panel = aligned_empty((ceil_div(n_features, width), panel_rows, width), precision)
    sums = padded(np.zeros(n_features))
    squares = padded(np.zeros(n_features))
    _add_gram(
        values,
        shift=padded(shift),
        roots=np.ones(panel_rows) if weights is None else np.sqrt(weights),
        weighted=weights is not None,
        panel=panel,
        factors=panel.view(np.int32 if paired else precision),
        sums=sums,
        squares=squares,
        gram=gram,
    )
    return sums[:n_features], squares[:n_features]


@rows_kernel
def _add_gram(
    x: np.ndarray,
    shift: np.ndarray,
    roots: np.ndarray,  # of the weights, or if there are none, ones for one panel
    weighted: bool,
    panel: np.ndarray,
    factors: np.ndarray,  # the panel's memory, in the dtype that is multiplied
    sums: np.ndarray,
    squares: np.ndarray,
    gram: np.ndarray,
) -> None:
    n_rows, n_features = x.shape
    n_strips, panel_rows, width = panel.shape
    strip_size = panel_rows * width
    pitch = gram.shape[1]
    n_products = products_in_triangle(n_strips)
    together = ROWS_READ_TOGETHER if is_row_major(x) else panel_rows
    prefetched_row_bytes = x.strides[0] if is_gapless(x) else 0
    for first in range(0, n_rows, panel_rows):
        rows = min(panel_rows, n_rows - first)
        for top in range(0, rows, together):
            for s in range(n_strips):
                cells = Cells(first + top, min(together, rows - top), s * width)
                store_deviations(x, cells, shift, Strided(at(panel, s * strip_size + top * width), width))

        # While this panel is multiplied, the rows of the next are fetched, a little with each term of each product.
        next_byte = (first + rows) * x.strides[0]
        own_roots = at(roots, first if weighted else 0)
        for s in range(n_strips):
            strip = at(panel, s * strip_size)
            if weighted:
                weigh(panel[s], rows, roots[first:])
            add_sums(strip, rows, own_roots, at(sums, s * width), at(squares, s * width))
            depth = pair_up(strip, rows, at(factors, s * strip_size))
            transposed = Factor(at(factors, s * strip_size), pitch=1, step=width)
            bytes_per_term = ceil_div(rows * prefetched_row_bytes, depth * n_products)
            for t in range(0, s + 1, TILE_STRIPS):
                corner = s * width * pitch + t * width
                if n_features >= WIDE_FROM:
                    prefetch_tile(gram, corner, width)
                product = Product(transposed, at(factors, t * strip_size), depth, second_strip(s + 1 - t, strip_size))
                upcoming = Upcoming(at_byte(x, next_byte), bytes_per_term)
                add_square(product, n_features - s * width, Strided(at(gram, corner), pitch), upcoming)
                next_byte += depth * bytes_per_term


def _by_columns(
    values: np.ndarray, shift: np.ndarray, precision: str, gram: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """`add_gram` for few columns, with vectors that run down the columns, so that no lane is wasted on padding."""
    n_features = len(shift)
    width = lanes(precision)
    sums, squares = by_lane = np.zeros((2, n_features, width))
    _add_narrow_gram(
        values.T,
        shift=padded(shift)[:, None],
        ones=np.ones(NARROW_PANEL_VECTORS),
        panel=aligned_zeros((round_up(n_features, DOT_ROWS * DOT_COLUMNS), NARROW_PANEL_VECTORS * width), precision),
        sums=sums,
        squares=squares,
        gram=gram,
    )
    return tuple(by_lane.sum(axis=2))


@rows_kernel
def _add_narrow_gram(
    columns: np.ndarray,  # the data, transposed
    shift: np.ndarray,
    ones: np.ndarray,  # in place of weights
    panel: np.ndarray,  # a row for each feature
    sums: np.ndarray,
    squares: np.ndarray,
    gram: np.ndarray,
) -> None:
    n_features, n_rows = columns.shape
    width = VECTOR_BYTES // panel.itemsize
    pitch = panel.shape[1]
    gram_pitch = gram.shape[1]
    # Row-major cells are read fastest in whole groups, so a read runs on into the next rows while there are some.
    row_major = columns.strides[0] == columns.itemsize and columns.strides[1] >= columns.itemsize
    in_whole_groups = round_up(n_features, GROUP) if row_major else n_features
    for first in range(0, n_rows, pitch):
        rows = min(pitch, n_rows - first)
        depth = ceil_div(rows, width)
        for row in range(0, rows, width):
            can_run_on = first + row + width + GROUP - 1 <= n_rows
            cells = Cells(0, in_whole_groups if can_run_on else n_features, first + row)
            store_deviations(columns, cells, shift, Strided(at(panel, row), pitch))
        for i in range(n_features):
            for row in range(rows, depth * width):
                panel[i, row] = 0
            add_sums(at(panel, i * pitch), depth, at(ones, 0), at(sums, i * width), at(squares, i * width))
        for i in range(0, n_features, DOT_ROWS):
            left = Factor(at(panel, i * pitch), pitch, step=width)
            for j in range(0, min(i + DOT_ROWS, n_features), DOT_COLUMNS):
                right = Factor(at(panel, j * pitch), pitch, step=width)
                add_dots(left, right, depth, Strided(at(gram, i * gram_pitch + j), gram_pitch))

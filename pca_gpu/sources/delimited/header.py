"""Whether the first row of a table holds names or data."""

from itertools import compress

import numpy as np

from pca_gpu.core.arrays import Array
from pca_gpu.sources.columns import is_identifier
from pca_gpu.sources.numerals import FLAGS, Cells

FAR = 10  # times the spread of the data
FEW_ROWS = 8
LONG_RUN = 8  # values that are in order by chance once in 20,000 rows


def has_names(first: Cells, body: Cells) -> bool:
    """Whether the words in a row show that it is a header."""
    text = first.text.to_list()
    if any(is_identifier(cell) for cell in compress(text, body.numeric & first.is_word[0])):
        return True
    # Over a column of text, a word says nothing.
    telling = body.numeric | body.empty if body.numeric.any() else np.ones(first.width, bool)
    is_flag = first.text.is_in(list(FLAGS)).to_numpy() & body.flags
    is_number = first.is_number[0] & body.numeric | is_flag
    words = {text[column] for column in np.flatnonzero(first.is_word[0] & telling & ~is_flag)}
    if len(words) == is_number.sum() > 0:
        return bool(first.is_integer[0, is_number].all())  # x,2024 but not Offline,3.2
    return len(words) > is_number.sum()


def is_header(first: Cells, body: Cells) -> bool | None:
    """None where the row is unlike the data below it, but not enough like a header either."""
    if has_names(first, body):
        return True
    columns = first.is_number[0] & body.numeric & np.isfinite(body.values).any(axis=0)
    row, below = first.values[0, columns], body.values[:, columns]
    if not len(row) or len(np.unique(row)) < len(row):
        return False
    is_whole = bool(first.is_integer[0, columns].all())
    lacks_decimals = is_whole and not body.is_integer[:, columns].any()
    if is_whole and np.array_equal(row, np.arange(len(row))) and (len(row) > 1 or lacks_decimals):
        # As pandas names the columns of an array, unless such rows are common.
        return None if (below == row).all(axis=1).mean() > 0.01 else True
    if len(row) < 2:
        return False
    is_far = len(below) >= 2 and _beyond(row, below.reshape(-1, 1), FAR)
    is_outside = len(below) >= FEW_ROWS and _beyond(row, below, 1)
    is_even = len(row) >= 3 and bool(_evenly_spaced(row)) and _evenly_spaced(below).mean() < 0.01
    is_long = len(row) >= LONG_RUN and bool(_in_order(row)) and not _in_order(below).any()
    signs = [lacks_decimals and len(row) >= 3, is_outside, is_long, _names_labels(first, body)]
    is_axis = (is_even and (row.min() >= 100 or len(row) >= 5)) or (is_long and len(below) >= FEW_ROWS)
    if _in_order(row) and (is_far or is_axis or sum(signs) >= 2):  # wavelengths, years
        return True
    return None if is_far or any(signs) else False


def _beyond(row: Array, below: Array, spreads: float) -> bool:
    """Whether every value lies outside the range of its column, by so many times that range."""
    finite = np.ma.masked_invalid(below)
    low, high = finite.min(axis=0).data, finite.max(axis=0).data
    margin = spreads * (high - low)
    return bool(((row < low - margin) | (row > high + margin)).all())


def _names_labels(first: Cells, body: Cells) -> bool:
    """Whether a word without digits stands over labels that all have some, as `sample` does over s1, s2, s3."""
    numbered = (body.match(r"\d") & body.is_word).all(axis=0) & ~body.numeric
    return len(body.values) >= FEW_ROWS and bool((numbered & first.is_word[0] & ~first.match(r"\d")[0]).any())


def _in_order(rows: Array) -> Array:
    return (rows[..., 1:] > rows[..., :-1]).all(axis=-1) | (rows[..., 1:] < rows[..., :-1]).all(axis=-1)


def _evenly_spaced(rows: Array) -> Array:
    steps = np.diff(np.nan_to_num(rows, posinf=0, neginf=0), axis=-1)
    return np.isclose(steps, steps[..., :1], rtol=1e-6, atol=0).all(axis=-1)

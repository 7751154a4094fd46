"""Whether the first row of a table holds names or data."""

import numpy as np

from pca_gpu.arrays import Array
from pca_gpu.sources.columns import is_identifier
from pca_gpu.sources.numerals import FLAGS, Cells

FAR = 10  # times the spread of the data
LONG_RUN = 8  # values that are in order by chance once in 20,000 rows


def has_names(first: Cells, body: Cells) -> bool:
    """Whether the words in a row show that it is a header."""
    text = first.text.to_list()
    if any(is_identifier(cell) for cell in text if cell):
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
    columns = first.is_number[0] & body.numeric
    row, below = first.values[0, columns], body.values[:, columns]
    whole = bool(first.is_integer[0, columns].all())
    unlike_in_kind = whole and not body.is_integer[:, columns].any()
    if len(row) and whole and np.array_equal(row, np.arange(len(row))):  # as pandas names the columns of an array
        is_common = (below == row).all(axis=1).mean() > 0.01
        return None if is_common else len(row) > 1 or unlike_in_kind
    if len(row) < 2 or len(np.unique(row)) < len(row) or not np.isfinite(below).any():
        return False
    finite = below[np.isfinite(below)]
    margin = FAR * np.ptp(finite)
    is_far = len(below) > 1 and bool(((row < finite.min() - margin) | (row > finite.max() + margin)).all())
    if not _in_order(row):
        return None if is_far or (unlike_in_kind and len(row) >= LONG_RUN) else False
    if is_far or (len(row) >= LONG_RUN and _in_order(below).mean() < 0.5):
        return True
    if len(row) >= 3 and _evenly_spaced(row) and _evenly_spaced(below).mean() < 0.01:
        is_axis = row.min() >= 100 or len(row) >= 5  # years, wavelengths
        return True if is_axis else None if unlike_in_kind else False
    return False


def _in_order(rows: Array) -> Array:
    return (rows[..., 1:] > rows[..., :-1]).all(axis=-1) | (rows[..., 1:] < rows[..., :-1]).all(axis=-1)


def _evenly_spaced(rows: Array) -> Array:
    steps = np.diff(np.nan_to_num(rows, posinf=0, neginf=0), axis=-1)
    return np.isclose(steps, steps[..., :1], rtol=1e-6, atol=0).all(axis=-1)

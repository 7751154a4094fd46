"""Whether a row at the top of a table holds names, units or data."""

import re
from itertools import compress

import numpy as np

from pca_gpu.core.arrays import Array
from pca_gpu.sources.tables.columns import LONG_RUN, is_identifier
from pca_gpu.sources.tables.numerals import FLAGS, TextCells, is_dressed

FAR = 10  # times the spread of the data, beyond which a value is hardly one more measurement
FEW_ROWS = 8  # fewer show too little of the data's range
SHORT_RUN = 3  # fewer values are in order, or evenly spaced, by chance
EVEN_RUN = 5  # evenly spaced values that make a header whatever their size
SMALLEST_AXIS_VALUE = 100  # years and wavelengths are larger, and most counts and ratings smaller
RARE = 0.01  # the share of the rows below that may look as the header does
UNIT = re.compile(r"[(\[].*[)\]]|%|°.?|deg ?[CF]?|pp[mb]|[kMGmcdµμunp]?(m|g|s|V|A|W|Pa|Hz|N|K|L|l|J|mol|bar)(/.+)?")
STATUS = re.compile(
    r"\b(off(line)?|err(or)?|bad|fault|fail(ed)?|missing|invalid|unknown|timeout|no data|none|n\.?[ad])\b|^#.",
    re.IGNORECASE,
)


def has_names(first: TextCells, body: TextCells) -> bool:
    """Whether the words in a row show that it is a header."""
    text = first.text.to_list()
    if any(is_identifier(cell) for cell in compress(text, body.numeric & first.is_word[0])):
        return True
    # Over a column of text, a word says nothing.
    telling = body.numeric | body.empty if body.numeric.any() else np.ones(first.width, bool)
    is_flag = first.text.is_in(list(FLAGS)).to_numpy() & body.flags
    is_number = first.is_number[0] & body.numeric | is_flag
    words = set(compress(text, first.is_word[0] & telling & ~is_flag))
    if len(words) == is_number.sum() > 0:
        return bool(first.is_integer[0, is_number].all())  # x,2024 but not Offline,3.2
    return len(words) > is_number.sum()


def continues_header(row: TextCells, body: TextCells, is_second: bool) -> bool:
    """Whether a row without numbers, under the names, holds units or more names rather than status words."""
    measured = body.numeric & ~body.flags
    words = set(compress(row.text, row.is_word[0] & measured))
    words_below = set(body.text.filter((body.is_word & measured).ravel()))
    if not measured.any() or words & words_below or any(STATUS.search(word) or is_dressed(word) for word in words):
        return False
    if (row.match(r"^\d\d")[0] & ~measured).any():  # a date or a time, as in any row of data
        return False
    if is_second:
        return len(words) > 1 or any(map(UNIT.fullmatch, words))
    return bool(words)


def is_header(first: TextCells, body: TextCells) -> bool | None:
    """None where the row is unlike the data below it, but not enough like a header either."""
    if has_names(first, body):
        return True
    columns = first.is_number[0] & body.numeric & np.isfinite(body.values).any(axis=0)
    row = first.values[0, columns]
    below = body.values[:, columns]
    if not len(row) or len(np.unique(row)) < len(row):
        return False
    is_whole = bool(first.is_integer[0, columns].all())
    lacks_decimals = is_whole and not body.is_integer[:, columns].any()
    if is_whole and np.array_equal(row, np.arange(len(row))) and (len(row) > 1 or lacks_decimals):
        # As pandas names the columns of an array, unless such rows are common.
        return None if (below == row).all(axis=1).mean() > RARE else True
    if len(row) < 2:
        return False

    is_far = len(below) >= 2 and _beyond(row, below.reshape(-1, 1), FAR)
    is_long = len(row) >= LONG_RUN and bool(_in_order(row)) and not _in_order(below).any()
    is_even = _is_evenly_spaced_alone(row, below) and (row.min() >= SMALLEST_AXIS_VALUE or len(row) >= EVEN_RUN)
    is_certain = is_far or is_even or (is_long and len(below) >= FEW_ROWS)
    hints = [
        lacks_decimals and len(row) >= SHORT_RUN,
        len(below) >= FEW_ROWS and _beyond(row, below, 1),
        is_long,
        _names_labels(first, body),
    ]
    if _in_order(row) and (is_certain or sum(hints) >= 2):  # wavelengths, years
        return True
    return None if is_far or any(hints) else False


def is_axis(rows: TextCells) -> bool:
    """Whether the first of these rows looks like wavelengths or years, beside the others."""
    if len(rows.values) <= FEW_ROWS:
        return False
    columns = rows.is_number[0] & rows.numeric & np.isfinite(rows.values[1:]).any(axis=0)
    row = rows.values[0, columns]
    below = rows.values[1:, columns]
    if len(row) < SHORT_RUN or not _in_order(row):
        return False
    return _beyond(row, below.reshape(-1, 1), FAR) or (len(row) >= LONG_RUN and _is_evenly_spaced_alone(row, below))


def _beyond(row: Array, below: Array, spreads: float) -> bool:
    """Whether every value lies outside the range of its column, by so many times that range."""
    finite = np.ma.masked_invalid(below)
    low = finite.min(axis=0).data
    high = finite.max(axis=0).data
    margin = spreads * (high - low)
    return bool(((row < low - margin) | (row > high + margin)).all())


def _names_labels(first: TextCells, body: TextCells) -> bool:
    """Whether a word without digits stands over labels that all have some, as `sample` does over s1, s2, s3."""
    numbered = (body.match(r"\d") & body.is_word).all(axis=0) & ~body.numeric
    return len(body.values) >= FEW_ROWS and bool((numbered & first.is_word[0] & ~first.match(r"\d")[0]).any())


def _in_order(rows: Array) -> Array:
    return (rows[..., 1:] > rows[..., :-1]).all(axis=-1) | (rows[..., 1:] < rows[..., :-1]).all(axis=-1)


def _is_evenly_spaced_alone(row: Array, below: Array) -> bool:
    return len(row) >= SHORT_RUN and bool(_evenly_spaced(row)) and bool(_evenly_spaced(below).mean() < RARE)


def _evenly_spaced(rows: Array) -> Array:
    steps = np.diff(np.nan_to_num(rows, posinf=0, neginf=0), axis=-1)
    return np.isclose(steps, steps[..., :1], rtol=1e-6, atol=0).all(axis=-1)

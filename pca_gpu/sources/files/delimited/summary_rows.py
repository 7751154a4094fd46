"""Rows of totals, means and the like under a table, which are known by their labels and confirmed by their values."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import SupportsFloat

import numpy as np

from pca_gpu.core.arrays import Array

MOST_ROWS = 16  # of statistics, with any empty ones among them
LABEL_COLUMNS = 4  # at the start of a row, in which its label is looked for
PADDING = ' \t":.\r\n'
TOLERANCE = 1e-3  # a spreadsheet computes with its cells before they are rounded for display
MOST_DECIMALS = 15
_BOTH_WAYS = (0, 1)  # a variance may be that of the population or of a sample

# By a pattern for its label, what a statistic may be for one column. The last ones are taken on the others' word.
STATISTICS: dict[str, list[Callable[..., SupportsFloat]]] = {
    r"(grand )?totals?|sum": [np.sum],
    r"mean|average|avg": [np.mean],
    r"median|50%": [np.median],
    r"s\.?d|std?\.? ?(dev(iation)?|ev)?|standard deviation": [partial(np.std, ddof=ddof) for ddof in _BOTH_WAYS],
    r"var(iance)?": [partial(np.var, ddof=ddof) for ddof in _BOTH_WAYS],
    r"min(imum)?": [np.min],
    r"max(imum)?": [np.max],
    r"count|n": [len],
    r"sem?|standard error|%? ?(cv|rsd) ?%?|range|[27]5%|q[13]|iqr": [],
}
_LABEL = re.compile("|".join(STATISTICS), re.IGNORECASE)


def label_of(line: bytes, separator: str) -> str | None:
    """The cell at either end of a line that names a statistic. It is empty for an empty row, and otherwise None."""
    text = line.decode(errors="replace").strip(separator + PADDING)
    cells = [*text.split(separator, LABEL_COLUMNS)[:LABEL_COLUMNS], text.rpartition(separator)[2]]
    return next(filter(_LABEL.fullmatch, (cell.strip(PADDING) for cell in cells)), None if text else "")


def last_labels(data: bytes, separator: str) -> list[str]:
    """The labels of the last rows of some text, back to the first row that has none."""
    labels: list[str] = []
    end = len(data)
    while end and len(labels) < MOST_ROWS:
        start = data.rfind(b"\n", 0, end - 1) + 1
        if (label := label_of(data[start:end], separator)) is None:
            break
        if data[start:end].strip():  # a blank line is no row
            labels.insert(0, label)
        end = start
    return labels


def count_summary_rows(labels: Sequence[str], values: Array) -> int:
    """How many of the last rows, which have these labels, are statistics of the rows above them."""
    for count in range(len(labels), 0, -1):
        for label, row in zip(labels[-count:], values[-count:], strict=True):
            patterns = (pattern for pattern in STATISTICS if re.fullmatch(pattern, label, re.IGNORECASE))
            functions = STATISTICS.get(next(patterns, ""), [])
            if any(_holds(function, row, values[:-count]) for function in functions):
                return count
            if functions or (not label and np.isfinite(row).any()):
                break  # the row is a sample, such as a person called Max
    return 0


def _holds(function: Callable[..., SupportsFloat], row: Array, above: Array) -> bool:
    """Whether each number in a row is this function of the column above it, to the digits that the row shows."""
    columns = np.flatnonzero(np.isfinite(row) & (np.isfinite(above).sum(axis=0) > 1))
    found = [float(function(column[np.isfinite(column)])) for column in above.T[columns]]
    shown = row[columns]
    decimals = next((count for count in range(MOST_DECIMALS) if (shown.round(count) == shown).all()), MOST_DECIMALS)
    return bool(found) and np.allclose(shown, found, rtol=TOLERANCE, atol=0.5 * 10.0**-decimals)

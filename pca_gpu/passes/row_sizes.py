"""The passes that measure each row's length or total."""

import operator
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from pca_gpu.core.arrays import Array, Block, Floats, to_host
from pca_gpu.core.preprocessing import Preprocessing
from pca_gpu.passes import executors
from pca_gpu.passes.preprocess import FLOAT64, Preprocess, row_sizes, stored_cells
from pca_gpu.passes.rows import Rows
from pca_gpu.passes.steps import Step

Tally = tuple[Array, Array]  # distinct values, rising, and the weight of each. Whole counts have few distinct totals.


def all_sizes(rows: Rows, asked: Preprocessing) -> Floats:
    """One pass over rows that are not normalised yet, for the size of each."""
    return np.concatenate([np.empty(0), *executors.reduce(rows, partial(_listed, asked), operator.add, is_serial=True)])


def median_total(rows: Rows, asked: Preprocessing) -> float:
    """The median total of the rows that count and are not zero. It takes one pass, unless the totals are known."""
    known = asked.learned.row_sizes
    if known is None:
        totals, weights = _merged(executors.reduce(rows, partial(_tallies, asked), operator.add, is_serial=True))
    else:
        totals, weights = _merged([(known, (known > 0) * 1.0)])
    if not len(totals):
        return 1.0  # every row is zero, and stays so
    below = np.cumsum(weights)
    middle = [np.searchsorted(below, below[-1] / 2, side) for side in ("left", "right")]
    return float(totals[middle].mean())


def steps_with_sizes(rows: Rows) -> list[Step]:
    """The steps for the wide solver, whose blocks of columns cannot show the sizes of the rows. It may take a pass."""
    steps = rows.steps
    for place, step in enumerate(steps):
        if isinstance(step, Preprocess) and step.preprocessing.normalize and not step.counts_rows:
            rows.steps = steps[:place]
            sized = step.preprocessing.knowing(row_sizes=all_sizes(rows, step.preprocessing))
            rows.steps = steps
            return [*steps[:place], replace(step, preprocessing=sized), *steps[place + 1 :]]
    return steps


def _measured(asked: Preprocessing, rows: Rows) -> Iterator[tuple[Block, Floats]]:
    step = Preprocess(asked, may_round=False)
    for block in rows.blocks(rows.block_rows(small=True)):
        cells = stored_cells(step.placed(block, rows.backend).values)
        yield block, to_host(row_sizes(cells, FLOAT64, block, rows.source, asked)[0])


def _listed(asked: Preprocessing, rows: Rows) -> list[Floats]:
    return [sizes for _, sizes in _measured(asked, rows)]


def _tallies(asked: Preprocessing, rows: Rows) -> list[Tally]:
    tallies = []
    for block, totals in _measured(asked, rows):
        weights = (totals > 0) * (1.0 if block.weights is None else block.weights)
        tallies.append(_merged([(totals, weights if block.keep is None else weights * block.keep)]))
    return [_merged(tallies)]


def _merged(tallies: list[Tally]) -> Tally:
    values, weights = np.concatenate([np.empty((2, 0)), *map(np.stack, tallies)], axis=1)
    distinct, places = np.unique(values[weights > 0], return_inverse=True)
    return distinct, np.bincount(places, weights[weights > 0], len(distinct))

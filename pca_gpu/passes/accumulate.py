"""The passes of a fit over the rows: to moments in any of their three forms, and to a Krylov product."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial, reduce
from itertools import chain, groupby, islice

import numpy as np

from pca_gpu.backends.base import PRODUCT_BYTES_PER_ENTRY, Backend
from pca_gpu.core.arrays import Array, Block, Mask, float_dtype, namespace, to_dense, to_host
from pca_gpu.core.deflation import Deflation
from pca_gpu.core.gap_rules import DROP, MEAN, PAIRWISE, GapRule
from pca_gpu.core.maps import Centring
from pca_gpu.core.moments import FLOAT64_NOISE, Moments
from pca_gpu.core.pairs import Pairs
from pca_gpu.core.precision import Precision
from pca_gpu.core.totals import Observed, Totals, are_same_columns, empty_in_both, with_all_markers
from pca_gpu.core.variation import NO_SAMPLE
from pca_gpu.passes import executors
from pca_gpu.passes.missing import observed, only_rows
from pca_gpu.passes.rows import Rows, only_kept
from pca_gpu.passes.sentinels import WildScreen
from pca_gpu.passes.steps import DropGaps

Measure = Callable[[Backend, Iterator[Block]], Totals]
BLOCKS_PER_CALL = 256  # a back end keeps a few vectors for each block until its call returns
FILL_SAMPLE_ROWS = 256  # whose mean stands in for the gaps of a piece
# A piece has at least so many rows for each column, so that merging its matrix is cheap beside forming it.
FACTOR_ROWS_PER_FEATURE = 8
MARKED_ROWS_PER_FEATURE = 4


def totals_of(
    rows: Rows, measure: Measure, state_bytes: int = 0, pairwise: bool = False, samples: bool = True
) -> Totals:
    """One pass. On a single machine, the totals' matrix stays on its back end's device.

    If it `samples`, some of the rows are kept for the control limits.
    """
    rule = PAIRWISE if pairwise else MEAN
    if any(isinstance(step, DropGaps) for step in rows.steps):
        rule = DROP
    job = partial(_totals, measure, rule, rows.n_expected if samples else None)
    return executors.reduce(rows, job, Totals.merge, state_bytes)


def observed_columns(rows: Rows, samples: bool = False) -> Observed:
    """One pass, for each column's mean and squares over the cells that are not missing."""
    return executors.reduce(rows, partial(_observed_columns, rows.n_expected if samples else None), Observed.merge)


def complete_rows(rows: Rows) -> tuple[Mask, int]:
    """One pass under ``missing="drop"``, for which rows count, and how many others were dropped."""
    parts = []
    with rows.reading():
        for block in rows.blocks():
            keep = np.ones(len(block), bool) if block.keep is None else block.keep
            parts.append((keep, block.n_dropped, block.empty))
    empty = reduce(empty_in_both, [empty for keep, n_dropped, empty in parts if n_dropped or keep.any()] or [None])
    n_counted = sum(n_dropped + int(keep.sum()) for keep, n_dropped, _ in parts)
    # A column that is empty in a block, but not in the whole input, is a gap in each of the block's rows.
    complete = np.concatenate([keep & are_same_columns(in_block, empty) for keep, _, in_block in parts])
    return complete, n_counted - int(complete.sum())


def normal_product(rows: Rows, centring: Centring, vectors: Array) -> Array:
    """One pass: ``Z.T @ (Z @ vectors)`` for the centred rows ``Z``."""
    state_bytes = PRODUCT_BYTES_PER_ENTRY * vectors.size
    return executors.reduce(rows, partial(_normal_product, centring, vectors), operator.add, state_bytes)


# The measures: each turns the blocks of one pass into totals.


def scatter(precision: Precision, read_once: bool, backend: Backend, blocks: Iterator[Block]) -> Totals:
    """The mean and the scatter matrix."""
    return _in_groups(blocks, lambda group: backend.moments(group, precision, read_once))


def deflated_scatter(precision: Precision, deflation: Deflation, backend: Backend, blocks: Iterator[Block]) -> Totals:
    """The mean and the scatter matrix, with the leading directions taken out before the products."""
    return _in_groups(blocks, lambda group: backend.deflated_moments(group, precision, deflation))


def factor(backend: Backend, blocks: Iterator[Block]) -> Totals:
    """A triangular factor in place of the scatter matrix, which squares nothing."""

    def factor_of(piece: Block) -> Moments:
        piece = replace(piece, values=backend.put(piece.values))
        columns = backend.column_moments(piece)
        centring = Centring(columns.origin, columns.offset, backend.xp.ones(len(columns.origin)))
        triangle = backend.xp.linalg.qr(backend.panel(piece, centring, np.dtype(np.float64)), mode="r")
        return replace(columns, spread=triangle, noise=FLOAT64_NOISE * columns.noise, form="factor")

    def piece_rows(n_features: int) -> int:
        return max(backend.panel_bytes // (8 * n_features), FACTOR_ROWS_PER_FEATURE * n_features)

    return _merged(backend, blocks, factor_of, piece_rows).moved(backend.put)


def diagonal(backend: Backend, blocks: Iterator[Block]) -> Totals:
    """Only each column's mean and variance."""
    return _merged(backend, blocks, backend.column_moments, backend.most_rows).moved(to_host)


def screened(measure: Measure, wild_from: float, backend: Backend, blocks: Iterator[Block]) -> Totals:
    """`measure` for rows that are read once: a block with wild values gets a factor while it is still in hand."""
    screen = WildScreen(backend, wild_from)
    apart = Totals()  # of the blocks that were measured alone

    def ordinary_blocks() -> Iterator[Block]:
        nonlocal apart
        for block in blocks:
            alone = measure(backend, iter([block])) if screen.wants_moments(block) else Totals()
            if screen.finds_any(block, alone.joint):
                apart = apart.merge(replace(factor(backend, iter([block])), has_wild_values=True))
            elif alone.joint:
                apart = apart.merge(alone)
            else:
                yield block

    ordinary = measure(backend, ordinary_blocks())
    return ordinary.merge(apart)


def _in_groups(blocks: Iterator[Block], measure: Callable[[Iterator[Block]], Moments]) -> Totals:
    totals = Totals()
    for first in blocks:
        totals = totals.merge(Totals(measure(chain([first], islice(blocks, BLOCKS_PER_CALL - 1)))))
    return totals


def _merged(
    backend: Backend, blocks: Iterator[Block], measure: Callable[[Block], Moments], piece_rows: Callable[[int], int]
) -> Totals:
    """The totals of `measure` over all pieces. `piece_rows` gives their length from the number of columns."""
    first = next(blocks, None)
    if first is None:
        return Totals()

    def add(totals: Totals, piece: Block) -> Totals:
        return totals.merge(Totals(measure(piece)))

    each_thread = backend.fold(chain([first], blocks), Totals, add, piece_rows(first.values.shape[1]))
    return backend.merged(Totals.merge, each_thread)


# The jobs that an executor runs


def _totals(measure: Measure, rule: GapRule, n_expected: int | None, rows: Rows) -> Totals:
    """The totals of the rows. Each run of blocks that have the same empty columns is measured at once."""
    totals = Totals()
    for _, blocks in groupby(rows.blocks(), _empty_columns_of):
        totals = totals.merge(_totals_of_run(measure, rule, n_expected, rows, blocks))
    return totals if rows.is_whole else totals.moved(to_host)


def _empty_columns_of(block: Block) -> bytes:
    return b"" if block.empty is None else block.empty.tobytes()


def _totals_of_run(
    measure: Measure, rule: GapRule, n_expected: int | None, rows: Rows, blocks: Iterator[Block]
) -> Totals:
    """Complete rows go straight to `measure`. Those with gaps are measured apart, in pairs or with markers."""
    backend = rows.backend
    incomplete = Totals()
    sample = NO_SAMPLE
    n_dropped = 0
    empty = None

    def complete_blocks() -> Iterator[Block]:
        nonlocal incomplete, sample, n_dropped, empty
        for stepped in blocks:
            n_dropped += stepped.n_dropped
            empty = stepped.empty
            block = only_kept(stepped)
            n_features = block.values.shape[1]
            if not len(block):
                continue
            sample = sample.merge(rows.sample_of(stepped, block, n_expected))
            if block.gaps is None or not block.gaps.any():
                yield block
                continue
            piece_rows = max(backend.panel_bytes // (4 * n_features), MARKED_ROWS_PER_FEATURE * n_features)
            for piece in only_rows(block, block.gaps).pieces(piece_rows):
                if rule.keeps_pairs:
                    incomplete = incomplete.merge(_in_pairs(piece, backend))
                else:
                    incomplete = incomplete.merge(_with_gaps_marked(piece, measure, backend))
            if not block.gaps.all():
                yield only_rows(block, ~block.gaps)

    complete = measure(backend, complete_blocks())
    if incomplete.pairs:
        incomplete = Totals(pairs=incomplete.pairs.moved(to_host))
    return replace(complete.merge(incomplete), n_dropped=n_dropped, empty=empty, missing=rule.name, sample=sample)


def _in_pairs(piece: Block, backend: Backend) -> Totals:
    origin = backend.put(_stand_in(piece, backend))
    centring = Centring(origin, 0 * origin, backend.xp.ones(len(origin)))
    deviations = backend.panel(Block(piece.values), centring, np.dtype(np.float64))
    return Totals(pairs=Pairs.of_rows(deviations, origin, piece.weights))


def _with_gaps_marked(piece: Block, measure: Measure, backend: Backend) -> Totals:
    """The totals of rows whose gaps hold a stand-in, with a column of markers for each feature. See `Totals`."""
    piece = replace(piece, values=to_dense(piece.values))
    xp = namespace(piece.values)
    dtype = float_dtype(piece.values.dtype)
    gaps = xp.isnan(piece.values)
    marked = np.flatnonzero(to_host(gaps.any(axis=0)))
    fill = _stand_in(piece, backend).astype(dtype)
    markers = gaps if len(marked) == len(fill) else gaps[:, xp.asarray(marked)]
    values = xp.concatenate([xp.where(gaps, xp.asarray(fill), piece.values), markers.astype(dtype)], axis=1)
    measured = measure(backend, iter([replace(piece, values=values)])).moved(to_host)
    assert measured.joint is not None
    joint = with_all_markers(measured.joint, marked)
    return replace(measured, joint=joint, fill=fill.astype(np.float64), n_filled=int(gaps.sum()))


def _stand_in(piece: Block, backend: Backend) -> Array:
    """A value near each column's mean. A sample serves, unless there are weights or it leaves a column empty."""
    if piece.weights is None:
        stride = 1 + len(piece) // FILL_SAMPLE_ROWS
        sampled = observed(only_rows(piece, np.arange(len(piece)) % stride == 0), backend)
        if sampled.weight.all():
            return sampled.mean
    return observed(piece, backend).mean


def _observed_columns(n_expected: int | None, rows: Rows) -> Observed:
    backend = rows.backend
    total = Observed(np.zeros(rows.source.n_features), np.zeros(rows.source.n_features))
    for block in rows.kept_blocks():
        pieces = block.pieces(backend.most_rows(rows.source.n_features))
        found = reduce(Observed.merge, (observed(piece, backend) for piece in pieces))
        if block.empty is not None:  # their zeros were not observed
            n_missing = found.n_missing + len(block) * int(block.empty.sum())
            found = replace(found, weight=found.weight * ~block.empty, n_missing=n_missing)
        total = total.merge(replace(found, sample=rows.sample_of(block, block, n_expected)))
    return total


def _normal_product(centring: Centring, vectors: Array, rows: Rows) -> Array:
    product = rows.backend.normal_product(rows.kept_blocks(), centring, vectors)
    return product if rows.is_whole else to_host(product)

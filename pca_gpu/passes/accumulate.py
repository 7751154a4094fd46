"""One pass over the rows, to totals in any of the three forms."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial, reduce
from itertools import chain, islice
from typing import TypeAlias

import numpy as np

from pca_gpu.backends.base import Backend, Centring
from pca_gpu.core.arrays import float_dtype, namespace, to_dense, to_host
from pca_gpu.core.blocks import Block
from pca_gpu.core.moments import Moments
from pca_gpu.core.options import Accuracy, Options
from pca_gpu.core.plan import Plan
from pca_gpu.core.precision import Precision
from pca_gpu.core.totals import Totals, with_all_markers
from pca_gpu.passes.data import Data
from pca_gpu.passes.missing import observed, only_rows
from pca_gpu.solvers.problem import Problem, check_size

Measure: TypeAlias = Callable[[Backend, Iterable[Block]], Moments]
BLOCKS_PER_CALL = 256  # a back end keeps a few vectors for each block until its call returns


def gather(data: Data, plan: Plan | None, read_once: bool = False) -> Totals:
    """The totals of all rows, in the form that `plan` solves, or with no plan the diagonal ones.

    From a single machine, their matrix stays on its back end's device.
    """
    measure: Measure
    if plan is None:
        measure = _diagonal
    elif plan.solver == "qr":
        measure = _factor
    else:
        measure = partial(_scatter, plan.precision, read_once)
    return data.reduce(partial(_gather, measure), Totals.merge)


def problem_of(totals: Totals, n_features: int, options: Options, accuracy: Accuracy) -> Problem:
    moments = totals.moments
    if moments is None:
        check_size(0, 0, n_features, options)
    assert moments is not None
    return Problem(moments, options, accuracy)


def within_float32(totals: Totals, options: Options) -> bool:
    """Whether the products neither overflowed nor underflowed. If float32 was demanded, that is an error."""
    if totals.joint is None or totals.precision != Precision.FLOAT32:
        return True
    within = bool(totals.joint.noise.max() <= 0.1 * totals.joint.squares.max() < np.inf)
    if not within and options.matmul_precision == "float32":
        raise ValueError("The values are too large or too small for float32 products. Pass matmul_precision='auto'.")
    return within


def _gather(measure_on: Measure, data: Data) -> Totals:
    backend = data.backend
    measure = partial(measure_on, backend)
    incomplete = Totals()

    def complete_blocks() -> Iterator[Block]:
        nonlocal incomplete
        for block, gaps in data.blocks_with_gaps():
            if gaps is None or not gaps.any():
                yield block
                continue
            for piece in only_rows(block, gaps).pieces(max(backend.panel_bytes // (4 * n_features), 4 * n_features)):
                incomplete = incomplete.merge(_with_gaps_marked(piece, measure))
            if not gaps.all():
                yield only_rows(block, ~gaps)

    blocks, n_features = complete_blocks(), data.source.n_features
    parts = (Totals(measure(chain([first], islice(blocks, BLOCKS_PER_CALL - 1)))) for first in blocks)
    totals = reduce(Totals.merge, parts, Totals()).merge(incomplete).merge(Totals(n_dropped=data.n_dropped))
    return totals if data.is_whole else totals.moved(to_host)


def _with_gaps_marked(piece: Block, measure: Callable[[Iterable[Block]], Moments]) -> Totals:
    piece = replace(piece, values=to_dense(piece.values))
    xp, dtype = namespace(piece.values), float_dtype(piece.values.dtype)
    gaps = xp.isnan(piece.values)
    marked = np.flatnonzero(to_host(gaps.any(axis=0)))
    # The stand-in need only be near the mean.
    found = observed(only_rows(piece, np.arange(len(piece)) % (1 + len(piece) // 256) == 0))
    fill = (found if found.weight.all() and piece.weights is None else observed(piece)).mean.astype(dtype)
    markers = gaps if len(marked) == len(fill) else gaps[:, xp.asarray(marked)]
    values = xp.concatenate([xp.where(gaps, xp.asarray(fill), piece.values), markers.astype(dtype)], axis=1)
    joint = measure([replace(piece, values=values)]).moved(to_host)
    return Totals(with_all_markers(joint, marked), fill.astype(np.float64), n_filled=int(gaps.sum()))


def _scatter(precision: Precision, read_once: bool, backend: Backend, blocks: Iterable[Block]) -> Moments:
    return backend.moments(blocks, precision, read_once)


def _diagonal(backend: Backend, blocks: Iterable[Block]) -> Moments:
    return _merged(
        backend,
        blocks,
        backend.column_moments,
        lambda n_features: 2**31 // n_features if backend.name == "cpu" else 2**62,
    ).moved(to_host)


def _factor(backend: Backend, blocks: Iterable[Block]) -> Moments:
    """The moments with a triangular factor in place of the scatter matrix, which squares nothing."""

    def factor_of(piece: Block) -> Moments:
        piece = replace(piece, values=backend.put(piece.values))
        columns = backend.column_moments(piece)
        panel = backend.panel(
            piece, Centring(columns.origin, columns.offset, 0 * columns.origin + 1), np.dtype(np.float64)
        )
        return replace(columns, spread=backend.triangular_factor(panel), noise=1e-15 * columns.noise, form="factor")

    moments = _merged(backend, blocks, factor_of, lambda d: max(backend.panel_bytes // (8 * d), 8 * d))
    return moments.with_spread(backend.put)


def _merged(
    backend: Backend, blocks: Iterable[Block], measure: Callable[[Block], Moments], rows_for: Callable[[int], int]
) -> Moments:
    blocks = iter(blocks)
    first = next(blocks)
    n_features = first.values.shape[1]
    lanes = backend.fold(
        chain([first], blocks), Totals, lambda totals, piece: totals.merge(Totals(measure(piece))), rows_for(n_features)
    )
    moments = backend.merged(Totals.merge, lanes).joint
    assert moments is not None
    return moments

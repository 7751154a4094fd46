"""One pass over the rows, to totals in any of the three forms."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial, reduce
from itertools import chain, islice
from typing import Literal, TypeAlias

import numpy as np

from pca_gpu.arrays import float_dtype, namespace, to_dense, to_host
from pca_gpu.backends.base import Backend, Centring
from pca_gpu.backends.shifts import assemble
from pca_gpu.blocks import Block
from pca_gpu.data import CLEANED_BLOCK_BYTES, Data
from pca_gpu.missing import observed
from pca_gpu.moments import Moments
from pca_gpu.totals import Totals, with_all_markers

Rung: TypeAlias = Literal["float32", "float64", "qr", "diagonal"]
BLOCKS_PER_CALL = 256  # a back end keeps a few vectors for each block until its call returns


def gather(data: Data, rung: Rung) -> Totals:
    """The totals of all rows. From a single machine they stay on its back end's device."""
    return data.reduce(partial(_gather, rung), Totals.merge)


def _gather(rung: Rung, data: Data) -> Totals:
    backend, blocks = data.backend, data.blocks()
    measure = {"qr": partial(_factor, backend), "diagonal": partial(_diagonal, backend)}.get(rung)
    measure = measure or partial(backend.moments, precision=rung)  # type: ignore[arg-type]
    if data.options.missing == "mean" and data.fill is None:
        parts = _with_gaps_marked(blocks, measure)
    else:
        parts = (Totals(measure(chain([first], islice(blocks, BLOCKS_PER_CALL - 1)))) for first in blocks)
    totals = replace(reduce(Totals.merge, parts, Totals()), n_dropped=data.n_dropped)
    return totals if data.is_whole else totals.moved(to_host)


def _with_gaps_marked(blocks: Iterable[Block], measure: Callable[[Iterable[Block]], Moments]) -> Iterator[Totals]:
    for block in blocks:
        n_features, xp = block.values.shape[1], namespace(block.values)
        for piece in block.pieces(max(CLEANED_BLOCK_BYTES // (4 * n_features), n_features)):
            values = to_dense(piece.values)
            gaps = xp.isnan(values) if values.dtype.kind == "f" else None
            if gaps is None or not bool(gaps.any()):
                yield Totals(measure([piece]).moved(to_host))
                continue
            marked, dtype = np.flatnonzero(to_host(gaps.any(axis=0))), float_dtype(values.dtype)
            found = observed(replace(piece, values=values))
            fill = found.mean.astype(dtype)
            columns = [xp.where(gaps, xp.asarray(fill), values), gaps[:, xp.asarray(marked)].astype(dtype)]
            joint = measure([replace(piece, values=xp.concatenate(columns, axis=1))]).moved(to_host)
            yield Totals(with_all_markers(joint, marked), fill.astype(np.float64), n_filled=found.n_missing)


def column_moments(backend: Backend, piece: Block) -> Moments:
    return assemble([backend.column_sums(piece)], None)


def _diagonal(backend: Backend, blocks: Iterable[Block]) -> Moments:
    return _merged(backend, blocks, partial(column_moments, backend), lambda n_features: 2**31 // n_features - 1)


def _factor(backend: Backend, blocks: Iterable[Block]) -> Moments:
    """The moments with a triangular factor in place of the scatter matrix, which squares nothing."""

    def factor_of(piece: Block) -> Moments:
        piece = replace(piece, values=backend.put(piece.values))
        columns = column_moments(backend, piece)
        panel = backend.panel(piece, Centring(columns.origin, columns.offset, 0 * columns.origin + 1), "float64")
        return replace(columns, spread=backend.triangular_factor(panel), noise=1e-15 * columns.noise, form="factor")

    return _merged(backend, blocks, factor_of, lambda d: max(backend.panel_bytes // (8 * d), 8 * d))


def _merged(
    backend: Backend, blocks: Iterable[Block], measure: Callable[[Block], Moments], rows_for: Callable[[int], int]
) -> Moments:
    blocks = iter(blocks)
    first = next(blocks)
    n_features = first.values.shape[1]
    lanes = backend.fold(
        chain([first], blocks), Totals, lambda totals, piece: totals.merge(Totals(measure(piece))), rows_for(n_features)
    )
    moments = reduce(Totals.merge, lanes).joint
    assert moments is not None
    return moments

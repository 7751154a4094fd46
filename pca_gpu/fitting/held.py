"""`partial_fit` of wide data. Its d x d moments would be far larger than its rows, so the rows are the state."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from math import isfinite

import numpy as np
from scipy.sparse import issparse

from pca_gpu._util.memory import default_host_limit
from pca_gpu.backends import NoGpuError
from pca_gpu.backends.cpu.plain import deviations
from pca_gpu.backends.nvidia import driver_version
from pca_gpu.core.accuracy import accuracy_for
from pca_gpu.core.arrays import Block, Floats, Matrix
from pca_gpu.core.errors import TOO_LARGE
from pca_gpu.core.model import Model
from pca_gpu.core.options import Options, check_width
from pca_gpu.core.plan import Plan
from pca_gpu.core.precision import Precision
from pca_gpu.core.totals import Totals
from pca_gpu.fitting import driver
from pca_gpu.fitting.run import ALWAYS_COVARIANCE, started
from pca_gpu.fitting.state import Fit, generator_keyed_by, orthonormalised
from pca_gpu.passes import accumulate
from pca_gpu.passes.missing import incomplete_rows
from pca_gpu.passes.rows import only_kept
from pca_gpu.sources.base import Source
from pca_gpu.sources.row_store import HeldRows, HeldSource
from pca_gpu.sources.spool import looked_ahead

WIDE_FROM = 4096  # features; with more, solving the moments takes a gigabyte, and longer than a few rows do
SHARE_FOR_ROWS = 0.5  # of the memory limit, at most; the solver has what they leave
LOOK_AHEAD_ROWS = 1024  # that are read at a time, to learn whether a stream is short
CHUNK_BYTES = 128 << 20  # of stand-ins, which take one pass over the rows
CHUNKS_IN_ROOM = 4  # the stand-ins, the rows that are read, their deviations and a product
ROTATION_COPIES = 4  # of an n x n matrix, while it is made
FACTOR_COPIES = 6  # of an n x d factor, while it is merged or solved
ROUNDING_SHARE = 0.01  # of the tolerance, that may go to adding the mean back in float64
UNSOLVED = Plan("cpu", "gram", Precision.FLOAT64, passes=0, memory=0)


@dataclass(frozen=True, eq=False)
class HeldFit(Fit):
    """A fit with no totals, whose `model` is a `fit` of the rows that it holds. They are on the host, as they came."""

    rows: HeldRows
    weights: Floats  # one for each row
    counted_weight: float  # of the rows that were not dropped
    earlier: Fit | None = None  # of rows that were stored as an n x d factor, and are no longer at hand

    @classmethod
    def of(
        cls, rows: HeldRows, weights: Floats, count: float, options: Options, earlier: Fit | None = None
    ) -> "HeldFit":
        accuracy = accuracy_for(HeldSource(rows).dtype)
        rows = _leaving_room(rows, options)
        return cls(None, options, accuracy, UNSOLVED, rows.n_features, rows, weights, count, earlier)

    @classmethod
    def empty(cls, n_features: int, options: Options, earlier: Fit | None = None) -> "HeldFit":
        return cls.of(HeldRows(n_features, room_for(options.memory_limit)), np.empty(0), 0, options, earlier)

    @property
    def count(self) -> float:
        return self.counted_weight + (self.earlier.count if self.earlier else 0)

    @property
    def n_rows(self) -> int:
        return self.rows.n_rows + (self.earlier.totals.n_rows if self.earlier and self.earlier.totals else 0)

    @property
    def can_go_on(self) -> bool:
        return True

    @cached_property
    def model(self) -> Model:
        if self.earlier:
            return self._as_factor().model
        source = HeldSource(self.rows)
        options = _beside(self.rows, self.options)
        try:
            return driver.fit(source, options, self._uneven_weights).model
        except NoGpuError:  # a model from a GPU runs without one
            return driver.fit(source, replace(options, device="cpu"), self._uneven_weights).model

    def continued(self, options: Options) -> "HeldFit":
        options = options.after(self.options)
        if options.missing == self.options.missing:
            return replace(self, options=options, rows=_leaving_room(self.rows, options))
        # Under another rule other rows may count, or be refused.
        emptied = HeldFit.empty(self.n_features, options, self.earlier)
        return emptied.holding(HeldSource(self.rows), self._uneven_weights)

    def as_moments(self) -> Fit:
        if self.earlier:
            return self._as_factor()
        return self.moments_of(HeldSource(self.rows), self._uneven_weights)

    def _as_factor(self) -> Fit:
        """The totals of all the rows, with a factor that is no larger than they are."""
        if self.earlier and not self.rows.n_rows:
            return self.earlier.continued(self.options)
        on_host = replace(self.options, device="cpu")
        with started(HeldSource(self.rows), on_host, self._uneven_weights, is_batch=True) as run:
            totals = accumulate.totals_of(run.rows, accumulate.factor)
        fit = Fit(totals, self.options, self.accuracy, UNSOLVED, self.n_features)
        return self.earlier.merge(fit) if self.earlier else fit

    def moments_of(self, source: Source, weights: Floats | None) -> Fit:
        """They are taken in the memory that the held rows leave."""
        fit = driver.fit_batch(source, _beside(self.rows, self.options), weights)
        return replace(fit, options=replace(fit.options, memory_limit=self.options.memory_limit))

    @cached_property
    def affordable_totals(self) -> Totals | None:
        return self._moments_if_room().totals

    def without_rows(self) -> Fit:
        # Stand-ins are the quickest to go on from. But preprocessed ones could not join later rows, which come raw.
        if not (self.options.preprocessing or self.earlier) and (stand_ins := _stand_ins(self.rows, self.weights)):
            return HeldFit.of(*stand_ins, self.count, self.options)
        if self.earlier or _has_room_for_factor(self.n_rows, self.n_features, self.options):
            return HeldFit.empty(self.n_features, self.options, self._as_factor().without_rows())
        return self._moments_if_room()

    def _moments_if_room(self) -> Fit:
        on_host = replace(self, options=replace(self.options, device="cpu"))  # where they are wanted
        if _has_room(HeldSource(self.rows), on_host.options):
            return on_host.as_moments().without_rows()
        return Fit(None, self.options, self.accuracy, self.plan, self.n_features)

    def merge(self, other: Fit) -> Fit:
        mine = self.continued(other.options)
        if not isinstance(other, HeldFit):
            return mine.as_moments().merge(other)
        rows = mine.rows.extended(other.rows.matrices())
        weights = np.concatenate([mine.weights, other.weights])
        earlier = mine.earlier.merge(other.earlier) if mine.earlier and other.earlier else mine.earlier or other.earlier
        both = HeldFit.of(rows, weights, mine.counted_weight + other.counted_weight, other.options, earlier)
        return both if _should_hold(HeldSource(rows), both.n_rows, both.options) else both.as_moments()

    def holding(self, source: Source, weights: Floats | None) -> "HeldFit":
        """With these rows too. A bad one is refused now, since it could never be taken out again."""
        self.rows.check_room((source.expected_rows or 0) * source.row_bytes)
        counts: list[float] = []
        on_host = replace(self.options, device="cpu")
        with started(source, on_host, weights, is_real=False, is_batch=True) as run, run.rows.reading():
            batch = run.rows

            def checked() -> Iterator[Matrix]:
                for stored in batch.stored_blocks(batch.block_rows(small=True)):
                    block = stored.on_host()
                    counts.append(_checked_weight(batch.stepped(block), batch.source))
                    yield block.values

            rows = self.rows.extended(checked())
            n_added = rows.n_rows - self.rows.n_rows
            batch.finish(n_added)
        all_weights = np.concatenate([self.weights, np.ones(n_added) if weights is None else weights])
        return HeldFit.of(rows, all_weights, self.counted_weight + sum(counts), self.options, self.earlier)

    @property
    def _uneven_weights(self) -> Floats | None:
        return None if (self.weights == 1).all() else self.weights


def room_for(memory_limit: int | None) -> int:
    """The bytes of rows that are held in memory."""
    return int(SHARE_FOR_ROWS * (memory_limit or default_host_limit()))


def _beside(rows: HeldRows, options: Options) -> Options:
    """The options for work that shares the memory limit with these rows."""
    if options.memory_limit is None and options.device != "cpu" and driver_version():
        return options  # a limit that is taken from the host's memory would bind the GPU too
    return replace(options, memory_limit=(options.memory_limit or default_host_limit()) - rows.bytes_in_memory)


def _leaving_room(rows: HeldRows, options: Options) -> HeldRows:
    """The rows, on disk if they are over their share of the memory, or if solving them or their moments needs it."""
    rows = replace(rows, room=room_for(options.memory_limit))
    if rows.bytes_in_memory > rows.room:
        return rows.on_disk()
    if not rows.bytes_in_memory:
        return rows
    source = HeldSource(rows)
    whole = replace(options, device="cpu")  # the rows take only the host's memory
    rest = _beside(rows, whole)
    crowds_out_moments = not _has_room(source, rest) and _has_room(source, whole)
    return rows.on_disk() if crowds_out_moments or not driver.has_room(source, rest, is_batch=False) else rows


def with_rows(fit: Fit | None, source: Source, options: Options, weights: Floats | None) -> Fit:
    """What `partial_fit` makes of `fit`, which is None before the first batch."""
    check_width(source.n_features, options)
    options.gaps.check_batches()
    if options.preprocessing:  # even held rows are refused, since they may yet become moments
        options.preprocessing.check_streamable("partial_fit sees them a batch at a time")
    fit = fit and fit.continued(options)
    is_tall = (source.expected_rows or 0) >= source.n_features  # if its moments do not fit, `fit` needs no copy of it
    if (fit is None or isinstance(fit, HeldFit)) and not is_tall:
        n_held = fit.n_rows if fit else 0
        if source.expected_rows is None and _should_hold(source, n_held, options) and _has_room(source, options):
            source = looked_ahead(source, LOOK_AHEAD_ROWS)  # only reading shows how long a stream is
        n_rows = np.inf if source.expected_rows is None else n_held + source.expected_rows
        outgrows_factor = fit and fit.earlier and not _has_room_for_factor(n_rows, source.n_features, options)
        if _should_hold(source, n_rows, options) and not outgrows_factor:
            return (fit or HeldFit.empty(source.n_features, options)).holding(source, weights)
    if isinstance(fit, HeldFit):
        return fit.merge(fit.moments_of(source, weights))
    added = driver.fit_batch(source, options, weights, fit.totals.n_rows if fit and fit.totals else 0)
    return fit.merge(added) if fit else added


def _should_hold(source: Source, n_rows: float, options: Options) -> bool:
    """Whether so many rows are better kept as they are than as moments."""
    if source.n_features <= ALWAYS_COVARIANCE or options.svd_solver == "covariance_eigh":
        return False
    if options.gaps.keeps_pairs:  # no solver can do without its d x d matrices
        return False
    if source.has_weights:  # which held rows would lose
        return False
    is_short = n_rows < source.n_features
    if source.n_features > WIDE_FROM:
        return not _has_room(source, options) or is_short  # in this order, so that a missing GPU is always reported
    return is_short and not _has_room(source, options)  # a long, narrow input should fail, not fill the disk


def _has_room(source: Source, options: Options) -> bool:
    """Whether the moments of these rows fit in memory."""
    return driver.has_room(source, options, is_batch=True)


def _has_room_for_factor(n_rows: float, n_features: int, options: Options) -> bool:
    width = 2 * n_features if options.gaps.fills_with_means else n_features  # the gaps' markers are columns too
    return 8 * FACTOR_COPIES * n_rows * width <= (options.memory_limit or default_host_limit())


def _checked_weight(block: Block, source: Source) -> float:
    """The weight of the rows that count, once it is sure that their squares can be added up."""
    if block.gaps is None:  # otherwise a step has looked already
        incomplete_rows(block, source, allow_nan=False)
    block = only_kept(block)
    if block.values.dtype.itemsize > 4:  # the squares of narrower values are far within the range of float64
        cells = block.values.data if issparse(block.values) else block.values
        largest = float(np.fmax.reduce(np.abs(cells), axis=None, initial=0))
        if not isfinite(largest * largest * block.total_weight * source.n_features):
            raise ValueError(TOO_LARGE)
    return block.total_weight


def _stand_ins(rows: HeldRows, weights: Floats) -> tuple[HeldRows, Floats] | None:
    """As many other rows, with the same mean and scatter matrix, and their weights.

    They are the centred rows times a random rotation, which is then forgotten. There are none if the rows have gaps,
    are too large, or would lose digits.
    """
    source = HeldSource(rows)
    n_mixed = int(np.count_nonzero(weights))
    dense_bytes = 0 if source.density is None else 8 * n_mixed * rows.n_features
    if max(dense_bytes, 8 * ROTATION_COPIES * rows.n_rows**2) > rows.room:
        return None
    nothing = HeldRows(rows.n_features, rows.room - rows.bytes_in_memory)
    if not n_mixed:
        return nothing, np.empty(0)
    chunk_rows = max(1, min(CHUNK_BYTES, rows.room // CHUNKS_IN_ROOM) // (8 * rows.n_features))
    heaviest = next(islice(source.blocks(1), int(weights.argmax()), None))
    origin = deviations(heaviest.values, np.zeros(rows.n_features))[0]

    def shifted() -> Iterator[tuple[slice, Floats]]:
        return ((block.rows, deviations(block.values, origin)) for block in source.blocks(chunk_rows))

    shares = weights / weights.sum()
    offset = sum(shares[place] @ values for place, values in shifted())
    spread = np.sqrt(sum(shares[place] @ (values - offset) ** 2 for place, values in shifted()))
    rounding = np.finfo(np.float64).eps * np.abs(origin + offset)
    if not ((spread == 0) | (rounding <= ROUNDING_SHARE * accuracy_for(source.dtype).tolerance * spread)).all():
        return None  # which a NaN leads to as well

    new_weights = np.diff(np.linspace(0, weights.sum(), n_mixed + 1))
    random = generator_keyed_by(array for chunk in rows.chunks for array in chunk.arrays)
    mixes = _mixes(weights, new_weights, random)
    chunks = (
        origin + (offset + sum(mixes[start : start + chunk_rows, place] @ values for place, values in shifted()))
        for start in range(0, n_mixed, chunk_rows)
    )
    return nothing.extended(chunks), new_weights


def _mixes(weights: Floats, new_weights: Floats, random: np.random.Generator) -> Floats:
    """The matrix that turns rows into centred ones with the same weighted scatter."""

    def complement(vector: Floats) -> Floats:
        others = random.standard_normal((len(vector), len(vector) - 1))
        return orthonormalised(np.column_stack([vector, others]))[:, 1:]

    counted = weights > 0
    roots = np.sqrt(weights[counted])
    new_roots = np.sqrt(new_weights)
    mixes = np.zeros((len(new_weights), len(weights)))
    mixes[:, counted] = (complement(new_roots) / new_roots[:, None]) @ (complement(roots).T * roots)
    return mixes

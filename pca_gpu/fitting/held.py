"""`partial_fit` of wide data. Its d x d moments would be far larger than its rows, so the rows are the state."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import isfinite

import numpy as np
from scipy.sparse import issparse

from pca_gpu._util.memory import default_host_limit
from pca_gpu.backends import NoGpuError
from pca_gpu.backends.nvidia import driver_version
from pca_gpu.core.accuracy import accuracy_for
from pca_gpu.core.arrays import Floats, Matrix
from pca_gpu.core.blocks import Block
from pca_gpu.core.errors import TOO_LARGE, check_width
from pca_gpu.core.model import Model
from pca_gpu.core.options import Options
from pca_gpu.core.plan import Plan
from pca_gpu.core.precision import Precision
from pca_gpu.core.totals import Totals
from pca_gpu.fitting import driver
from pca_gpu.fitting.mixing import mixed
from pca_gpu.fitting.run import started
from pca_gpu.fitting.solvers import ALWAYS_COVARIANCE, SOLVERS
from pca_gpu.fitting.state import Fit
from pca_gpu.passes.missing import incomplete_rows
from pca_gpu.passes.rows import only_kept
from pca_gpu.sources.base import Source
from pca_gpu.sources.held import HeldRows, HeldSource
from pca_gpu.sources.spool import looked_ahead

WIDE_FROM = 4096  # features; with more, solving the moments takes a gigabyte, and longer than a few rows do
SHARE_FOR_ROWS = 0.5  # of the memory limit, at most; the solver has what they leave
LOOK_AHEAD_ROWS = 1024  # that are read at a time, to learn whether a stream is short
UNSOLVED = Plan("cpu", "gram", Precision.FLOAT64, passes=0, memory=0)


@dataclass(frozen=True, eq=False)
class HeldFit(Fit):
    """A fit with no totals, whose `model` is a `fit` of the rows that it holds. They are on the host, as they came."""

    rows: HeldRows
    weights: Floats  # one for each row
    counted_weight: float  # of the rows that were not dropped

    @classmethod
    def of(cls, rows: HeldRows, weights: Floats, counted_weight: float, options: Options) -> "HeldFit":
        accuracy = accuracy_for(HeldSource(rows).dtype)
        rows = _leaving_room(rows, options)
        return cls(None, options, accuracy, UNSOLVED, rows.n_features, rows, weights, counted_weight)

    @classmethod
    def empty(cls, n_features: int, options: Options) -> "HeldFit":
        return cls.of(HeldRows(n_features, room_for(options.memory_limit)), np.empty(0), 0, options)

    @property
    def count(self) -> float:
        return self.counted_weight

    @property
    def can_go_on(self) -> bool:
        return True

    @cached_property
    def model(self) -> Model:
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
        return HeldFit.empty(self.n_features, options).holding(HeldSource(self.rows), self._uneven_weights)

    def as_moments(self) -> Fit:
        return self.moments_of(HeldSource(self.rows), self._uneven_weights)

    def moments_of(self, source: Source, weights: Floats | None) -> Fit:
        """They are taken in the memory that the held rows leave."""
        fit = driver.fit_batch(source, _beside(self.rows, self.options), weights)
        return replace(fit, options=replace(fit.options, memory_limit=self.options.memory_limit))

    @cached_property
    def affordable_totals(self) -> Totals | None:
        return self._moments_if_room().totals

    def without_rows(self) -> Fit:
        # Preprocessed stand-ins could not join later rows, which are held as they come.
        if not self.options.preprocessing and (stand_ins := mixed(self.rows, self.weights)):
            return HeldFit.of(*stand_ins, self.count, self.options)
        return self._moments_if_room()

    def _moments_if_room(self) -> Fit:
        on_host = replace(self, options=replace(self.options, device="cpu"))  # where they are wanted
        if _has_room(HeldSource(self.rows), on_host.options):
            return on_host.as_moments()
        return Fit(None, self.options, self.accuracy, self.plan, self.n_features)

    def merge(self, other: Fit) -> Fit:
        mine = self.continued(other.options)
        if not isinstance(other, HeldFit):
            return mine.as_moments().merge(other)
        rows = mine.rows.extended(other.rows.matrices())
        weights = np.concatenate([mine.weights, other.weights])
        both = HeldFit.of(rows, weights, mine.count + other.count, other.options)
        return both if _should_hold(HeldSource(rows), rows.n_rows, both.options) else both.as_moments()

    def holding(self, source: Source, weights: Floats | None) -> "HeldFit":
        """With these rows too. A bad one is refused now, since it could never be taken out again."""
        self.rows.check_room((source.expected_rows or 0) * source.row_bytes)
        counts: list[float] = []
        on_host = replace(self.options, device="cpu")
        with started(source, on_host, weights, SOLVERS, is_real=False, is_batch=True) as run, run.rows.reading():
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
        return HeldFit.of(rows, all_weights, self.count + sum(counts), self.options)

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
        n_held = fit.rows.n_rows if fit else 0
        if source.expected_rows is None and _should_hold(source, n_held, options) and _has_room(source, options):
            source = looked_ahead(source, LOOK_AHEAD_ROWS)  # only reading shows how long a stream is
        n_rows = np.inf if source.expected_rows is None else n_held + source.expected_rows
        if _should_hold(source, n_rows, options):
            return (fit or HeldFit.empty(source.n_features, options)).holding(source, weights)
    if isinstance(fit, HeldFit):
        return fit.merge(fit.moments_of(source, weights))
    added = driver.fit_batch(source, options, weights)
    return fit.merge(added) if fit else added


def _should_hold(source: Source, n_rows: float, options: Options) -> bool:
    """Whether so many rows are better kept as they are than as moments."""
    if source.n_features <= ALWAYS_COVARIANCE or options.svd_solver == "covariance_eigh":
        return False
    if options.gaps.keeps_pairs:  # no solver can do without its d x d matrices
        return False
    is_short = n_rows < source.n_features
    if source.n_features > WIDE_FROM:
        return not _has_room(source, options) or is_short  # in this order, so that a missing GPU is always reported
    return is_short and not _has_room(source, options)  # a long, narrow input should fail, not fill the disk


def _has_room(source: Source, options: Options) -> bool:
    """Whether the moments of these rows fit in memory."""
    return driver.has_room(source, options, is_batch=True)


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

"""One fit as its solvers see it: the rows, the plans, and the copies of the rows that a plan needs."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from math import inf
from typing import Any

from pca_gpu.core.accuracy import Accuracy, accuracy_for
from pca_gpu.core.arrays import Floats, Mask, float_dtype
from pca_gpu.core.options import ITERATIVE, Options
from pca_gpu.core.plan import Plan
from pca_gpu.core.preprocessing import Preprocessing
from pca_gpu.core.totals import Totals
from pca_gpu.passes import accumulate
from pca_gpu.passes.columns import Columns
from pca_gpu.passes.preprocess import Preprocess
from pca_gpu.passes.rows import KeptRows, Rows, kept_on_device
from pca_gpu.passes.steps import FillGaps, LeaveOutEmpty, steps_for
from pca_gpu.planning.devices import DeviceChoice, prices_of
from pca_gpu.planning.job import Job, job_for
from pca_gpu.planning.outlook import outlook_for
from pca_gpu.planning.planner import Planner, Solver
from pca_gpu.planning.prices import Prices
from pca_gpu.solvers.covariance import Covariance, Qr
from pca_gpu.solvers.em import Em
from pca_gpu.solvers.gram import Gram
from pca_gpu.solvers.krylov import Krylov
from pca_gpu.solvers.problem import Problem
from pca_gpu.sources.base import ColumnReadable, Rereadable, Source, for_device, for_fitting
from pca_gpu.sources.spool import looked_ahead, spool

ALWAYS_COVARIANCE = 128  # features; up to here the d x d matrix is so cheap that a fit always keeps it
LOOK_AHEAD_FROM = 1024  # features; a narrower stream is cheap to treat as tall, however short it turns out to be


@lru_cache(maxsize=64)  # planning takes longer than a small fit
def planner_for(job: Job, prices: Prices, memory: int) -> Planner:
    """The plans of every solver that a job may start with."""
    options = job.options
    if options.gaps.iterates:
        return Planner(job, [Em()], prices, memory)
    is_full = options.svd_solver == "full"
    is_broad = job.n_features > ALWAYS_COVARIANCE
    asks_to_iterate = options.svd_solver in ITERATIVE and job.can_reread
    applies: dict[Solver, bool] = {
        Covariance(): not is_full,
        Qr(): is_full,
        Gram(): is_broad and job.n_features > job.n_rows and job.can_read_columns and not job.needs_moments,
        Krylov(): (is_broad or asks_to_iterate) and not (is_full or options.keeps_all or job.needs_moments),
    }
    return Planner(job, [solver for solver in applies if applies[solver]], prices, memory)


@contextmanager
def started(
    source: Source, options: Options, weights: Floats | None, is_real: bool = True, **purpose: bool
) -> Iterator["Run"]:
    """Choose the device and make it current.

    A run that is not real is only planned. `purpose` may set the job's `is_batch` and `wants_scores`.
    """
    purpose["is_weighted"] = weights is not None or source.has_weights
    choice = DeviceChoice(options, partial(_seconds, options, purpose), is_real)
    label = "Fitting, pass {}" if options.progress else None
    rows = Rows(for_fitting(for_device(source, options.device)), steps=[], backend_for=choice, progress_label=label)
    with rows.active():
        yield Run(rows, options, weights, purpose)


def _seconds(options: Options, purpose: dict[str, bool], source: Source, prices: Prices, memory: int) -> float:
    planner = planner_for(job_for(source, options, **purpose), prices, memory)
    return planner.first.seconds if planner.plans else inf


def _may_round(job: Job) -> bool:
    """Whether to preprocess in float32: if that is likely to do, and the rows can be read again if it does not."""
    options = job.options
    wants_float64 = options.keeps_all or options.matmul_precision == "float64" or options.svd_solver == "full"
    return float_dtype(job.dtype).itemsize == 4 and not job.read_once and not wants_float64


class Run:
    """One fit's `rows`, `job` and `planner`. All three follow when the source is replaced by a copy.

    What one attempt has read that the next can use is kept.
    """

    def __init__(self, rows: Rows, options: Options, weights: Floats | None, purpose: dict[str, bool]) -> None:
        self.rows = rows
        self.options = options
        self.job = job_for(rows.source, options, **purpose)
        self.has_wild_values = False  # as far as is known
        self.is_strict = False  # whether only what float64 cannot tell from rounding may be called null
        self.may_round = _may_round(self.job)  # preprocessed values, to float32
        self._empty = LeaveOutEmpty() if options.gaps.allows_gaps else None
        self._weights = weights
        self._purpose = purpose
        self.set_steps()

    @property
    def planner(self) -> Planner:
        backend = self.rows.backend
        return planner_for(self.job, prices_of(backend), backend.memory)

    @property
    def accuracy(self) -> Accuracy:
        """The promise for the blocks so far. A stream's later ones may be of a wider dtype."""
        accuracy = accuracy_for(self.rows.dtype)
        return accuracy.strict() if self.has_wild_values else accuracy

    @property
    def solving_accuracy(self) -> Accuracy:
        return self.accuracy.strict() if self.is_strict else self.accuracy

    def problem(self, totals: Totals) -> Problem:
        return Problem.of(totals, self.rows.source.n_features, self.options, self.solving_accuracy)

    @cached_property
    def columns(self) -> Columns:
        """The rows as the solver for wide data reads them, a few columns at a time."""
        self.set_steps()  # they fill their own gaps
        return Columns(self.rows, self.options)

    @cached_property
    def column_totals(self) -> Totals:
        """Each column's moments, for a solver that cannot fill gaps afterwards. From here on, the steps fill them."""
        observed = accumulate.observed_columns(self.rows) if self.options.gaps.fills_with_means else None
        n_filled = observed.n_filled if observed else 0
        if observed and n_filled:
            self.leave_out(observed.empty, observed.mean)
        totals = accumulate.totals_of(self.rows, accumulate.diagonal)
        if not n_filled:
            self.leave_out(totals.empty)
        return replace(totals, n_filled=n_filled)

    def set_steps(self, means: Floats | None = None) -> None:
        """The `means` fill the gaps. With none, gaps that are allowed and not dropped reach the pass."""
        # If every row counts, a bad value shows in the sums, and can be looked for then if the rows can be read again.
        every_row_counts = not self.options.gaps.allows_gaps and (self._weights is None or self._weights.all())
        can_check_later = every_row_counts and isinstance(self.rows.source, Rereadable)
        fill = None if means is None else FillGaps(means)
        preprocess = Preprocess(self.options.preprocessing, self.may_round) if self.options.preprocessing else None
        self.rows.steps = steps_for(self.options, self._weights, fill, not can_check_later, self._empty, preprocess)

    def preprocess(self, preprocessing: Preprocessing | None, may_round: bool = True) -> None:
        """From now on, this is done to the rows."""
        self.may_round = may_round and _may_round(self.job)
        self.change(preprocessing=preprocessing)

    def change(self, **options: Any) -> None:
        """Plan and read under these options from now on."""
        self.options = replace(self.options, **options)
        for name in ("columns", "column_totals"):
            vars(self).pop(name, None)  # where `cached_property` keeps it
        self._read_from(self.rows.source)

    def leave_out(self, empty: Mask | None, means: Floats | None = None) -> None:
        """A pass has shown which columns are empty throughout, so later passes need not look. See `set_steps`."""
        self._empty = LeaveOutEmpty(empty) if empty is not None and empty.any() else None
        self.set_steps(means)

    def learn_length(self) -> None:
        """Only reading shows whether a stream of many features is tall or wide."""
        source = self.rows.source
        if self.job.can_reread or self.job.needs_moments or source.n_features <= LOOK_AHEAD_FROM:
            return
        if self.job.moments_bytes > self.rows.backend.memory / 2:
            self._spool()
        else:
            self._read_from(looked_ahead(source, self.rows.block_rows()))

    def first_plan(self) -> Plan:
        """The best plan, once a sample has shown what it can of the spectrum."""
        source = self.rows.source
        if isinstance(source, Rereadable) and self.planner.wants_sample:
            outlook = outlook_for(self.planner, self.rows.sample, source.sample_seconds)
            self.job = replace(self.job, outlook=outlook or self.job.outlook)
        return self.planner.first

    def ready_for(self, plan: Plan, may_iterate: bool = True) -> Plan:
        """Make the copy that `plan` needs. With it another plan may be better, so this returns the one to run."""
        if not plan.keeps_rows and self._needs_spool(plan):
            self._spool()
            replanned = self.first_plan() if may_iterate else self.planner.first_direct
            plan = replanned or plan
        if plan.keeps_rows and not isinstance(self.rows.source, KeptRows):
            self.keep_on_device()
        if self._needs_spool(plan):
            self._spool()
        return plan

    def _needs_spool(self, plan: Plan) -> bool:
        solver = self.planner.solver_of(plan)
        if solver.reads_columns:
            return not isinstance(self.rows.source, ColumnReadable)
        return solver.iterates and not isinstance(self.rows.source, Rereadable)

    def _spool(self) -> None:
        """Copy the rows to disk, and read them from there."""
        with self.rows.reading():
            self._read_from(spool(self.rows.source, self.rows.block_rows()))

    def keep_on_device(self) -> None:
        """Copy the rows to the GPU, as part of the first pass. If it cannot hold them, each pass streams them."""
        with suppress(MemoryError, OverflowError), self.rows.reading():
            self.rows.source = kept_on_device(self.rows)
        self.rows.n_passes -= 1

    def _read_from(self, source: Source) -> None:
        self.rows.source = source
        self.job = job_for(source, self.options, **self._purpose)
        self.set_steps()

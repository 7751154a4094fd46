"""Running a fit: read, solve and check the result, then try a more accurate plan if the check fails."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from pca_gpu.core.arrays import Floats
from pca_gpu.core.model import Model
from pca_gpu.core.options import ITERATIVE, Options, accuracy_for
from pca_gpu.core.plan import Plan
from pca_gpu.core.precision import Precision
from pca_gpu.core.totals import Totals
from pca_gpu.fitting.planner import Planner, Request, backend_for_fit, planner_for, request_for
from pca_gpu.fitting.probe import probed
from pca_gpu.fitting.state import Fit
from pca_gpu.passes.accumulate import gather, problem_of, within_float32
from pca_gpu.passes.apply import Scores, map_rows
from pca_gpu.passes.columns import Columns
from pca_gpu.passes.data import Data, block_rows, covariance_bytes
from pca_gpu.passes.kept import KeptMatrix, KeptRows
from pca_gpu.solvers import covariance, gram, krylov
from pca_gpu.solvers.budget import Budget, NotConvergedError
from pca_gpu.solvers.problem import Spectrum, check_size, check_width
from pca_gpu.sources.abilities import ColumnReadable, Rereadable, for_fitting
from pca_gpu.sources.base import Source
from pca_gpu.sources.spool import looked_ahead, spooled

MOST_PASSES = 2000
LOOK_AHEAD_FROM = 1024  # features; a narrower stream is cheap to treat as tall, however short it turns out to be


def preview(source: Source, options: Options) -> Plan:
    """The plan that `fit` would start with."""
    _check_shape(source, options, weighted=False)
    source = for_fitting(source)
    request = request_for(source, options, weighted=False)
    planner = planner_for(request, backend_for_fit(source, request))
    with source.owner.active():
        return probed(planner.first, planner, source)


def fit(source: Source, options: Options, weights: Floats | None) -> Fit:
    with _started(source, options, weights, scores=False) as run:
        return run.fit()


def fit_and_score(source: Source, options: Options, weights: Floats | None, whiten: bool) -> tuple[Fit, Any]:
    """The fit and the scores of the same rows, which stay on the GPU in between if there is room."""
    with _started(source, options, weights, scores=True) as run:
        fitted = run.fit()
        kept = run.data.source if isinstance(run.data.source, KeptRows) else None
    return fitted, map_rows(source, Scores(fitted.model, whiten), options, kept)


def fit_batch(source: Source, options: Options, weights: Floats | None) -> Fit:
    """The totals of rows that `partial_fit` adds, which are solved later."""
    check_width(source.n_features, options)
    with _opened(source, options, weights, partial(request_for, options=options, batch=True)) as (data, request):
        plan = planner_for(request, data.backend).first
        totals = gather(data, plan, read_once=True)
        within_float32(totals, options)
    plan = replace(plan, device=data.device, precision=totals.precision)
    return Fit(totals, options, accuracy_for(source.dtype), plan, source.n_features).checked()


@contextmanager
def _started(source: Source, options: Options, weights: Floats | None, scores: bool) -> Iterator["_Run"]:
    _check_shape(source, options, weights is not None)
    describe = partial(request_for, options=options, scores=scores)
    with _opened(source, options, weights, describe) as (data, request), ExitStack() as files:
        yield _Run(data, request, files)


@contextmanager
def _opened(source: Source, options: Options, weights: Floats | None, describe: Any) -> Iterator[tuple[Data, Request]]:
    describe = partial(describe, weighted=weights is not None)
    source = for_fitting(source)
    request = describe(source)
    backend = backend_for_fit(source, request)
    with source.owner.active(), backend.active():
        yield Data(source, options, backend, partial(_backend_for_partition, describe), weights), request


def _backend_for_partition(describe: Any, partition: Source) -> Any:
    return backend_for_fit(partition, describe(partition))


def _check_shape(source: Source, options: Options, weighted: bool) -> None:
    """What can be refused before any row is read."""
    if source.n_rows is not None:
        check_size(source.n_rows, np.inf if weighted else source.n_rows, source.n_features, options)
    check_width(source.n_features, options)


@dataclass(frozen=True)
class _Attempt:
    """What one plan gave."""

    spectrum: Spectrum | None  # None if the values were out of its precision's range
    precision: Precision  # that ran
    totals: Totals  # with no moments, unless more rows could be added to them


class _Run:
    """One fit. What a plan has read that the next can use is kept."""

    def __init__(self, data: Data, request: Request, files: ExitStack) -> None:
        self.data = data
        self._request = request
        self._files = files

    def fit(self) -> Fit:
        self._find_length()
        plan = self._readied(self._planner.first)
        while True:
            try:
                attempt = self._attempt(plan)
            except NotConvergedError as error:
                if (direct := self._planner.first_direct) is None:
                    raise NotConvergedError(f"{error}. Raise memory_limit, or ask for fewer components.") from None
                plan = self._readied(direct)
                continue
            plan = replace(plan, precision=attempt.precision)
            if (finer := self._finer_plan(plan, attempt.spectrum)) is None:
                return self._finished(plan, attempt)
            plan = finer

    def _finer_plan(self, plan: Plan, spectrum: Spectrum | None) -> Plan | None:
        if spectrum is None:
            return self._planner.finer(plan, np.inf)
        is_final = not isinstance(self.data.source, Rereadable) or self.data.options.matmul_precision == "float32"
        if spectrum.accurate or is_final:
            return None
        return self._planner.finer(plan, spectrum.error / spectrum.problem.accuracy.tolerance)

    def _finished(self, plan: Plan, attempt: _Attempt) -> Fit:
        data, spectrum, totals = self.data, attempt.spectrum, attempt.totals
        assert spectrum is not None
        if not spectrum.accurate and isinstance(data.source, Rereadable) and data.options.matmul_precision != "float32":
            warnings.warn(
                f"The smallest components may be off by {spectrum.error:.0e}. Try standardize=True.", stacklevel=5
            )
        plan = replace(plan, device=data.device, passes=data.passes, estimated_error=spectrum.error)
        model = Model.of(spectrum, plan, totals.n_dropped, totals.n_filled)
        return Fit.solved(model, totals if totals.joint else None, data.options, spectrum.problem.accuracy)

    # Getting at the rows

    @property
    def _planner(self) -> Planner:
        return planner_for(self._request, self.data.backend)

    def _find_length(self) -> None:
        """Only reading shows whether a stream of many features is tall or wide."""
        source, options = self.data.source, self.data.options
        if (
            isinstance(source, Rereadable)
            or source.n_features <= LOOK_AHEAD_FROM
            or options.svd_solver == "covariance_eigh"
        ):
            return
        if covariance_bytes(source.n_features, options) > self.data.backend.memory / 2:
            self._spool()
        else:
            self._read_from(looked_ahead(source, block_rows(source, self.data.backend)))

    def _readied(self, plan: Plan) -> Plan:
        """Give the data the access that `plan` needs. With that access another plan may be better, and is returned."""
        source = self.data.source
        needs_columns = plan.solver == "gram" and not isinstance(source, ColumnReadable) and not plan.keeps_rows
        if needs_columns or (plan.solver == "krylov" and not isinstance(source, Rereadable)):
            self._spool()
            best = self._planner.first_direct if "_column_totals" in vars(self) else self._planner.first
            return self._readied(best or plan)
        plan = probed(plan, self._planner, source)
        if plan.keeps_rows and not isinstance(source, KeptRows):
            self._keep()
            if plan.solver == "gram" and not isinstance(self.data.source, ColumnReadable):
                self._spool()
        return plan

    def _spool(self) -> None:
        data = self.data
        with data.reading():
            self._read_from(self._files.enter_context(spooled(data.source, block_rows(data.source, data.backend))))

    def _keep(self) -> None:
        data, source = self.data, self.data.source
        passes = data.passes
        # If someone else has taken the memory, each pass streams the rows.
        with suppress(MemoryError), data.reading():
            blocks = data.opened(source.blocks(block_rows(source, data.backend)), source.n_rows, "rows")
            kind = KeptMatrix if source.density is None else KeptRows
            data.source = kind(source, blocks, data.backend)
        data.passes = passes

    def _read_from(self, source: Source) -> None:
        self.data.source = source
        job = self._request.job
        self._request = request_for(source, job.options, job.data.weighted, job.scores)

    # The solvers

    def _attempt(self, plan: Plan) -> _Attempt:
        if plan.solver == "gram":
            return self._from_row_gram(plan)
        if plan.solver == "krylov":
            return self._by_iteration(plan)
        return self._from_moments(plan)

    def _from_moments(self, plan: Plan) -> _Attempt:
        data, source = self.data, self.data.source
        data.fill = None  # moments mark their gaps, so that later rows can still move the mean that fills them
        totals = gather(data, plan, read_once=not isinstance(source, Rereadable))
        if not within_float32(totals, data.options):
            return _Attempt(None, totals.precision, totals)
        problem = problem_of(totals, source.n_features, data.options, accuracy_for(source.dtype))
        return _Attempt(covariance.solve(problem, data.backend), totals.precision, totals)

    def _from_row_gram(self, plan: Plan) -> _Attempt:
        spectrum = gram.solve(self._columns, plan.precision)
        if spectrum is None and self.data.options.matmul_precision == "float32":
            spectrum = gram.solve(self._columns, Precision.FLOAT64)
        counts = Totals(n_dropped=self.data.n_dropped, n_filled=self.data.n_filled)
        return _Attempt(spectrum, self._columns.precision, counts)

    def _by_iteration(self, plan: Plan) -> _Attempt:
        data, totals = self.data, self._column_totals
        problem = problem_of(totals, data.source.n_features, data.options, accuracy_for(data.source.dtype))
        precision = plan.precision if krylov.suits_float32(problem, data) else Precision.FLOAT64
        direct = self._planner.first_direct
        # Once it has cost as much as a direct solver would, that one takes over.
        can_give_way = direct and data.options.svd_solver not in ITERATIVE
        most_steps = direct.seconds / plan.seconds * plan.passes if direct and can_give_way else MOST_PASSES
        most_vectors = data.backend.memory / (16 * problem.n_live or 1)
        budget = Budget(min(most_steps, MOST_PASSES), plan.seconds / plan.passes, data.backend.costs, most_vectors)
        spectrum = krylov.solve(problem, data, precision, budget, plan.block)
        return _Attempt(spectrum, precision, replace(totals, joint=None))

    @cached_property
    def _columns(self) -> Columns:
        return Columns(self.data)

    @cached_property
    def _column_totals(self) -> Totals:
        self.data.find_fill()
        return replace(gather(self.data, None), n_filled=self.data.n_filled)

"""Running a fit: read, solve and check the result, then try a more accurate plan if the check fails."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, cast

import numpy as np

from pca_gpu.core.arrays import Floats
from pca_gpu.core.errors import NotConvergedError
from pca_gpu.core.options import Options, check_size, check_width
from pca_gpu.core.pairs import UnpairedError
from pca_gpu.core.plan import Plan
from pca_gpu.fitting.preprocessing_statistics import learn_preprocessing
from pca_gpu.fitting.run import Run, started
from pca_gpu.fitting.state import Fit, model_of
from pca_gpu.passes import sentinels
from pca_gpu.passes.apply import Application
from pca_gpu.passes.row_maps import Scores
from pca_gpu.passes.rows import KeptRows
from pca_gpu.solvers.covariance import OnePass
from pca_gpu.solvers.problem import Attempt, Spectrum
from pca_gpu.sources.base import Source

THIN_TAIL = 1e-9  # of the total variance: what is left over is then near the rounding of the scatter matrix
INFLATED = 30  # times a column's ordinary spread; a larger deviation comes from wild values


def preview(source: Source, options: Options) -> Plan:
    """The plan that `fit` would start with."""
    with _started_fit(source, options, None, is_real=False) as run:
        return run.first_plan()


def has_room(source: Source, options: Options, is_batch: bool) -> bool:
    """Whether any plan for these rows fits in memory."""
    with started(source, options, None, is_real=False, is_batch=is_batch) as run:
        return bool(run.planner.plans)


def fit(source: Source, options: Options, weights: Floats | None) -> Fit:
    """The totals and the model of all the rows."""
    with _started_fit(source, options, weights) as run:
        return _solve(run)


def fit_and_score(source: Source, options: Options, weights: Floats | None, whiten: bool) -> tuple[Fit, Any]:
    """The fit and the scores of the same rows, which stay on the GPU in between if there is room."""
    with _started_fit(source, options, weights, wants_scores=True) as run:
        fitted = _solve(run)
        kept = run.rows.source if isinstance(run.rows.source, KeptRows) else None
    return fitted, Application(Scores(fitted.model, whiten), options).to_array(source, kept)


def fit_batch(source: Source, options: Options, weights: Floats | None, n_rows_before: int = 0) -> Fit:
    """The totals of rows that `partial_fit` adds. They are solved later, when they cannot be read again."""
    with started(source, options, weights, is_batch=True) as run:
        run.rows.n_rows_before = n_rows_before
        plan = run.planner.first
        totals = cast(OnePass, run.planner.solver_of(plan)).totals(run, plan)
        plan = _as_it_ran(replace(plan, precision=totals.precision), run)
        added = Fit(totals, options, run.accuracy, plan, source.n_features)
        return added.checked()  # while the GPU that holds the totals is still the current one


@contextmanager
def _started_fit(source: Source, options: Options, weights: Floats | None, **purpose: bool) -> Iterator[Run]:
    check_width(source.n_features, options)
    options.gaps.check_fit(source.n_features, options.center, options.keeps_all)
    if source.n_rows is not None:  # refused before any row is read
        count = source.n_rows if weights is None else np.inf  # the sum of the weights is checked after the pass
        check_size(source.n_rows, count, source.n_features, options)
    try:
        with started(source, options, weights, **purpose) as run:
            yield run
    except UnpairedError as error:
        raise error.named(source.feature_names) from None


def _solve(run: Run) -> Fit:
    asked = run.options.preprocessing
    if asked and asked.n_learning_passes:
        learn_preprocessing(run, asked)
    fitted = _attempted(run)
    is_rounded = asked and run.may_round and run.options.matmul_precision == "auto"
    if is_rounded and not fitted.model.bears_rounding:
        run.preprocess(run.options.preprocessing, may_round=False)
        return _attempted(run)
    return fitted


def _attempted(run: Run) -> Fit:
    """Make attempts until one stands. Each is more accurate than the last, or is direct where that one iterated."""
    run.learn_length()
    plan = run.ready_for(run.first_plan())
    while True:
        try:
            attempt = run.planner.solver_of(plan).run(run, plan)
        except NotConvergedError as error:
            if run.options.gaps.iterates:
                raise
            if run.planner.first_direct is None:
                raise NotConvergedError(f"{error}. Raise memory_limit, or ask for fewer components.") from None
            plan = run.ready_for(run.planner.first_direct, may_iterate=False)
            continue
        if attempt is None:
            plan = run.ready_for(run.first_plan())
            continue
        plan = replace(plan, precision=attempt.precision)
        better = _better_plan(run, plan, attempt)
        if better is None:
            return _fit_of(run, plan, attempt)
        plan = better


def _better_plan(run: Run, plan: Plan, attempt: Attempt) -> Plan | None:
    """What to try next, or None if the attempt stands."""
    spectrum = attempt.spectrum
    if spectrum is None:  # the products overflowed or underflowed
        return run.planner.finer(plan, excess=np.inf)
    if attempt.is_final or not run.job.can_reread or run.options.matmul_precision == "float32":
        return None  # there is no second chance, or the caller has given up the promise
    if not spectrum.accurate:
        if finer := run.planner.finer(plan, excess=spectrum.error / run.accuracy.tolerance):
            return finer
        raise ValueError(
            f"The smallest components asked for would be off by {spectrum.error:.0e}, even in float64. Ask for fewer "
            "with n_components, pass standardize=True if the columns differ in scale, or pass svd_solver='full'."
        )
    if _may_hide_components(run, spectrum):
        run.is_strict = True
        return run.planner.fallback(plan)
    return None


def _may_hide_components(run: Run, spectrum: Spectrum) -> bool:
    """Whether what was called null, or was left over, may be real variance that a stricter solver would find.

    In float32 data it is the values' own rounding, unless wild values have inflated the scale that it is judged by.
    """
    problem = spectrum.problem
    if problem.accuracy.is_strict:
        return False
    has_nulls = np.count_nonzero(spectrum.values) < min(len(spectrum.values), problem.most_rank)
    if has_nulls and not problem.accuracy.is_single:
        return True
    has_thin_tail = len(spectrum.values) < problem.most_rank and spectrum.tail <= THIN_TAIL * problem.total
    if not (has_nulls or has_thin_tail):
        return False
    spread = sentinels.ordinary_spread(run.rows.sample(sentinels.SAMPLE_ROWS))
    run.has_wild_values = sentinels.is_wild(np.sqrt(problem.moments.variance()), INFLATED * spread)
    return run.has_wild_values


def _fit_of(run: Run, plan: Plan, attempt: Attempt) -> Fit:
    assert attempt.spectrum is not None
    model = model_of(attempt.spectrum, _as_it_ran(plan, run), attempt.totals)
    totals = attempt.totals if attempt.totals.n_rows else None
    return Fit.solved(model, totals, run.options, run.accuracy)


def _as_it_ran(plan: Plan, run: Run) -> Plan:
    rows = run.rows
    is_started_stream = rows.source.expected_rows is None and rows.backend.compiled
    return replace(plan, device=rows.device, passes=rows.n_passes, compiled=plan.compiled or is_started_stream)

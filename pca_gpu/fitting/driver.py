"""Running a plan: read, solve, check the result, and read again only if the plan was too hopeful."""

import warnings
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from pca_gpu._util.memory import format_bytes
from pca_gpu.core.arrays import Floats, to_host
from pca_gpu.core.model import Model
from pca_gpu.core.options import ITERATIVE, Options, accuracy_for
from pca_gpu.core.totals import Totals
from pca_gpu.fitting.planner import QR_MEMORY, Plan, opened, plans_for, with_probed_rung
from pca_gpu.fitting.state import Fit
from pca_gpu.passes.accumulate import gather, problem_of, within_float32
from pca_gpu.passes.columns import Columns
from pca_gpu.passes.data import Data, block_rows, covariance_bytes
from pca_gpu.solvers import covariance, gram, krylov
from pca_gpu.solvers.budget import Budget, NotConvergedError
from pca_gpu.solvers.problem import Spectrum, check_size, check_width
from pca_gpu.sources.base import Source
from pca_gpu.sources.spool import LookedAhead, spooled

MOST_PASSES = 2000
LOOK_AHEAD_FROM = 1024  # features


def preview(source: Source, options: Options) -> Plan:
    """The plan that `fit` would start with."""
    _check_shape(source, options)
    with opened(source, options, None) as data:
        return with_probed_rung(plans_for(source, options, data.backend)[0], source, options, data.backend)


def fit(source: Source, options: Options, weights: Floats | None) -> Fit:
    _check_shape(source, options, weights is not None)
    with ExitStack() as stack:
        data = stack.enter_context(opened(source, options, weights))
        plans = _plans_with_access(data, stack)
        plan, exact = plans[0], [plan for plan in plans if plan.solver != "krylov"]
        if plan.solver == "krylov":
            # Once it has cost as much as an exact solver would, that one takes over.
            affordable = exact and options.svd_solver not in ITERATIVE
            budget = exact[0].seconds / plan.seconds * plan.passes if affordable else MOST_PASSES
            try:
                return _fit_krylov(data, plan, min(budget, MOST_PASSES))
            except NotConvergedError as error:
                if not exact:
                    raise NotConvergedError(f"{error}. Raise memory_limit, or ask for fewer components.") from None
            plan = exact[0]
            if plan.solver == "gram" and data.source.matrix is None:
                _spool(data, stack)
        return _fit_wide(data, plan) if plan.solver == "gram" else _fit_tall(data, plan)


def _check_shape(source: Source, options: Options, weighted: bool = False) -> None:
    """What can be refused before any row is read."""
    if source.n_rows is not None:
        check_size(source.n_rows, np.inf if weighted else source.n_rows, source.n_features, options)
    check_width(source.n_features, options)


def _plans_with_access(data: Data, stack: ExitStack) -> list[Plan]:
    """The plans, after giving `data` whatever access to its rows and columns the best one needs."""
    source, options = data.source, data.options
    if not source.rereadable and source.n_features > LOOK_AHEAD_FROM and options.svd_solver != "covariance_eigh":
        # Only reading shows whether a stream is tall or wide.
        if covariance_bytes(source.n_features, options) > data.backend.memory / 2:
            _spool(data, stack)
        else:
            data.source = LookedAhead(source, block_rows(source, data.backend))
    plans = plans_for(data.source, options, data.backend)
    if {"gram": data.source.matrix is None, "krylov": not data.source.rereadable}.get(plans[0].solver):
        _spool(data, stack)
        plans = plans_for(data.source, options, data.backend)
    return plans


def _spool(data: Data, stack: ExitStack) -> None:
    with data.reading():
        data.source = stack.enter_context(spooled(data.source, block_rows(data.source, data.backend)))


def _fit_tall(data: Data, plan: Plan) -> Fit:
    source, options = data.source, data.options
    plan, data.fill = with_probed_rung(plan, source, options, data.backend), None
    while True:
        if (
            plan.solver == "qr"
            and (need := QR_MEMORY * covariance_bytes(source.n_features, options)) > data.backend.memory
        ):
            raise MemoryError(
                f"These columns are nearly collinear, and resolving them needs about {format_bytes(need)} of working "
                "memory. Raise memory_limit, or ask for fewer components."
            )
        totals, accuracy = gather(data, plan.rung).moved(to_host), accuracy_for(source.dtype)
        final = not source.rereadable or plan.solver == "qr" or options.matmul_precision == "float32"
        if plan.precision == "float64" or within_float32(totals, options):
            spectrum = covariance.solve(problem_of(totals, source.n_features, options, accuracy), data.backend)
            if spectrum.accurate or final:
                return _finished(spectrum, data, plan, totals, totals)
        plan = replace(plan, solver="covariance" if plan.precision == "float32" else "qr", precision="float64")


def _fit_wide(data: Data, plan: Plan) -> Fit:
    columns = Columns(data)
    spectrum = gram.solve(columns, plan.precision)
    forced = data.options.matmul_precision == "float32"
    if spectrum is None or (plan.precision == "float32" and not spectrum.accurate and not forced):
        plan, spectrum = replace(plan, precision="float64"), gram.solve(columns, "float64")
    assert spectrum is not None
    return _finished(spectrum, data, plan, Totals(None, None, data.n_dropped, data.n_filled))


def _fit_krylov(data: Data, plan: Plan, max_passes: float) -> Fit:
    data.find_fill()
    totals = replace(gather(data, "diagonal"), n_filled=data.n_filled)
    problem = problem_of(totals, data.source.n_features, data.options, accuracy_for(data.source.dtype))
    squares = problem.moments.squares[problem.moments.squares > 0]
    budget = Budget(max_passes, plan.seconds / plan.passes, data.backend.memory / (16 * problem.n_live or 1))
    if plan.precision == "float32" and ((squares > 1e-25) & (squares < 1e25)).all():
        spectrum = krylov.solve(problem, data, "float32", replace(budget), plan.block)
        if spectrum.accurate or data.options.matmul_precision == "float32":
            return _finished(spectrum, data, plan, totals)
    spectrum = krylov.solve(problem, data, "float64", budget, plan.block)
    return _finished(spectrum, data, replace(plan, precision="float64"), totals)


def _finished(spectrum: Spectrum, data: Data, plan: Plan, counts: Totals, totals: Totals | None = None) -> Fit:
    if not spectrum.accurate and data.source.rereadable and data.options.matmul_precision != "float32":
        warnings.warn(
            f"The smallest components may be off by {spectrum.error:.0e}. Try standardize=True.", stacklevel=5
        )
    plan = replace(plan, device=data.device, passes=data.passes, estimated_error=spectrum.error)
    model = Model.of(spectrum, plan, counts.n_dropped, counts.n_filled)
    return Fit.solved(model, totals, data.options, spectrum.problem.accuracy)

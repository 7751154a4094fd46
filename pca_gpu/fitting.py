"""Running a plan: read, solve, check the result, and read again only if the plan was too hopeful."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from pca_gpu.arrays import Floats, on_device, to_host
from pca_gpu.backends import open_backend
from pca_gpu.data import Data, block_rows
from pca_gpu.model import Model
from pca_gpu.options import Accuracy, Options, accuracy_for
from pca_gpu.planning import Plan, backend_for, covariance_bytes, fit_operations, plans_for, with_probed_rung
from pca_gpu.solvers import covariance, gram, krylov
from pca_gpu.solvers.columns import Columns
from pca_gpu.solvers.lanczos import NotConvergedError
from pca_gpu.solvers.passes import Rung, gather
from pca_gpu.solvers.problem import Problem, Spectrum, check_size, check_width
from pca_gpu.sources.base import Source
from pca_gpu.sources.spool import LookedAhead, spooled
from pca_gpu.totals import Totals

MOST_PASSES = 2000
LOOK_AHEAD_FROM = 1024  # features


@dataclass(frozen=True, eq=False)
class Fit:
    """The state of a fit. It never changes, so a failed update leaves it whole; only `model` is worked out late."""

    totals: Totals | None  # None where the solver formed no d x d state
    options: Options
    accuracy: Accuracy
    plan: Plan
    n_features: int

    @classmethod
    def solved(cls, model: Model, totals: Totals | None, options: Options, accuracy: Accuracy) -> "Fit":
        fit = cls(totals, options, accuracy, model.plan, len(model.mean))
        vars(fit)["model"] = model
        return fit

    @cached_property
    def model(self) -> Model:
        assert self.totals is not None
        resident = self.totals.joint is not None and on_device(self.totals.joint.origin)
        backend = open_backend(self.plan.device if resident else "cpu", self.options.memory_limit)
        with backend.active():
            spectrum = covariance.solve(_problem(self.totals, self.n_features, self.options, self.accuracy), backend)
        if not spectrum.accurate and self.plan.precision == "float32" and self.options.matmul_precision == "auto":
            warnings.warn(
                f"The smallest components may be off by {spectrum.error:.0e}, because earlier rows were multiplied in "
                "float32. Fit those with matmul_precision='float64'.",
                stacklevel=2,
            )
        plan = replace(self.plan, estimated_error=spectrum.error)
        return Model.of(spectrum, plan, self.totals.n_dropped, self.totals.n_filled)

    def continued(self, options: Options) -> "Fit":
        """The same rows, to be solved anew under `options`."""
        return replace(self, totals=self._open_totals(), options=options)

    def _open_totals(self) -> Totals:
        if self.totals is None:
            raise ValueError(
                "This model was fitted without the d x d moments that more rows would be added to. "
                "Fit it with svd_solver='covariance_eigh'."
            )
        return self.totals

    def merge(self, other: "Fit") -> "Fit":
        """The fit of both sets of rows, with the options of `other`."""
        mine, theirs = self._open_totals(), other._open_totals()
        resident = theirs.joint is not None and on_device(theirs.joint.origin)
        backend = open_backend(other.plan.device if resident else "cpu", other.options.memory_limit)
        if not resident or self.plan.device != other.plan.device:
            mine = mine.moved(to_host)
        with backend.active():
            totals = mine.moved(backend.put).merge(theirs)
        plan = replace(
            other.plan,
            solver=other.plan.solver if self.plan.solver == other.plan.solver else "covariance",
            precision=min(self.plan.precision, other.plan.precision),
        )
        accuracy = max(self.accuracy, other.accuracy, key=lambda accuracy: accuracy.tolerance)
        return Fit(totals, other.options, accuracy, plan, self.n_features)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"totals": self.totals and self.totals.moved(to_host)}


def preview(source: Source, options: Options) -> Plan:
    """The plan that `fit` would start with."""
    _check_shape(source, options)
    with _opened(source, options, None) as data:
        return with_probed_rung(plans_for(source, options, data.backend)[0], source, options, data.backend)


def partial_fit(source: Source, options: Options, weights: Floats | None) -> Fit:
    """The unsolved fit of one batch."""
    check_width(source.n_features, options)
    with _opened(source, options, weights) as data:
        plan = plans_for(source, options, data.backend, streaming=True)[0]
        totals = gather(data, _rung(plan))
    if plan.precision == "float32":
        _within_float32(totals, options)
    return Fit(totals, options, accuracy_for(source.dtype), plan, source.n_features)


def fit(source: Source, options: Options, weights: Floats | None) -> Fit:
    _check_shape(source, options, weights is not None)
    with ExitStack() as stack:
        data = stack.enter_context(_opened(source, options, weights))
        plans = _plans_with_access(data, stack)
        plan, exact = plans[0], [plan for plan in plans if plan.solver != "krylov"]
        if plan.solver == "krylov":
            # Once it has cost as much as an exact solver would, that one takes over.
            budget = exact[0].seconds / plan.seconds * plan.passes if exact and plan.seconds else MOST_PASSES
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
    source, options, accuracy = data.source, data.options, accuracy_for(data.source.dtype)
    plan, data.fill = with_probed_rung(plan, source, options, data.backend), None
    while True:
        totals = gather(data, _rung(plan)).moved(to_host)
        final = not source.rereadable or plan.solver == "qr" or options.matmul_precision == "float32"
        if plan.precision == "float64" or _within_float32(totals, options):
            spectrum = covariance.solve(_problem(totals, source.n_features, options, accuracy), data.backend)
            if spectrum.accurate or final:
                return _finished(spectrum, data, plan, totals, totals)
        plan = replace(plan, solver="covariance" if plan.precision == "float32" else "qr", precision="float64")


def _within_float32(totals: Totals, options: Options) -> bool:
    """Whether the products neither overflowed nor underflowed. If float32 was demanded, that is an error."""
    noise, largest = (0.0, 0.0) if totals.joint is None else (totals.joint.noise.max(), totals.joint.squares.max())
    within = bool(noise <= 0.1 * largest < np.inf)
    if not within and options.matmul_precision == "float32":
        raise ValueError("The values are too large or too small for float32 products. Pass matmul_precision='auto'.")
    return within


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
    problem = _problem(totals, data.source.n_features, data.options, accuracy_for(data.source.dtype))
    squares = problem.moments.squares[problem.moments.squares > 0]
    if plan.precision == "float32" and ((squares > 1e-25) & (squares < 1e25)).all():
        spectrum = krylov.solve(problem, data, "float32", max_passes)
        if spectrum.accurate or data.options.matmul_precision == "float32":
            return _finished(spectrum, data, plan, totals)
    return _finished(
        krylov.solve(problem, data, "float64", max_passes), data, replace(plan, precision="float64"), totals
    )


def _finished(spectrum: Spectrum, data: Data, plan: Plan, counts: Totals, totals: Totals | None = None) -> Fit:
    if not spectrum.accurate and data.source.rereadable and data.options.matmul_precision != "float32":
        warnings.warn(
            f"The smallest components may be off by {spectrum.error:.0e}. Try standardize=True.", stacklevel=5
        )
    plan = replace(plan, passes=data.passes, estimated_error=spectrum.error)
    model = Model.of(spectrum, plan, counts.n_dropped, counts.n_filled)
    return Fit.solved(model, totals, data.options, spectrum.problem.accuracy)


def _problem(totals: Totals, n_features: int, options: Options, accuracy: Accuracy) -> Problem:
    moments = totals.moments
    if moments is None:
        check_size(0, 0, n_features, options)
    assert moments is not None
    return Problem(moments, options, accuracy)


def _rung(plan: Plan) -> Rung:
    return "qr" if plan.solver == "qr" else plan.precision


@contextmanager
def _opened(source: Source, options: Options, weights: Floats | None) -> Iterator[Data]:
    choose = partial(backend_for, options, fit_operations(source))
    backend = choose(source)
    with source.active(), backend.active():
        yield Data(source, options, backend, choose, weights)

"""The state of a fit, and adding rows to it."""

import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from math import isfinite
from typing import Any

import numpy as np

from pca_gpu.backends import open_backend
from pca_gpu.backends.base import Backend
from pca_gpu.core.arrays import Floats, on_device, to_host
from pca_gpu.core.model import Model
from pca_gpu.core.options import Accuracy, Options, accuracy_for
from pca_gpu.core.totals import Totals
from pca_gpu.fitting.planner import Plan, opened, plans_for
from pca_gpu.passes.accumulate import gather, problem_of, within_float32
from pca_gpu.solvers import covariance
from pca_gpu.solvers.problem import TOO_LARGE, check_width
from pca_gpu.sources.array import ArraySource
from pca_gpu.sources.base import Source

WAITING_ROWS = 2048  # or as many as there are features


@dataclass(frozen=True, eq=False)
class Fit:
    """It never changes, so a failed update leaves it whole. Only `totals` and `model` are worked out late."""

    counted: Totals | None  # None where the solver formed no d x d state
    options: Options
    accuracy: Accuracy
    plan: Plan
    n_features: int
    waiting: tuple[np.ndarray, ...] = ()  # short batches, saved up because each update touches d x d cells
    n_waiting: int = 0  # their rows

    @classmethod
    def solved(cls, model: Model, totals: Totals | None, options: Options, accuracy: Accuracy) -> "Fit":
        fit = cls(totals, options, accuracy, model.plan, len(model.mean))
        vars(fit)["model"] = model
        return fit

    @classmethod
    def of_batch(cls, source: Source, options: Options, weights: Floats | None) -> "Fit":
        check_width(source.n_features, options)
        with opened(source, options, weights) as data:
            plan = plans_for(source, options, data.backend, streaming=True)[0]
            totals = gather(data, plan.rung)
            if plan.precision == "float32":
                within_float32(totals, options)
            _check_range(totals)
        return cls(totals, options, accuracy_for(source.dtype), replace(plan, device=data.device), source.n_features)

    @cached_property
    def totals(self) -> Totals | None:
        if not self.waiting:
            return self.counted
        batch = Fit.of_batch(ArraySource(np.concatenate(self.waiting)), self.options, None)
        return replace(self, waiting=(), n_waiting=0).merge(batch).counted

    @cached_property
    def model(self) -> Model:
        totals, backend = self._open_totals(), self._home()
        with backend.active():
            spectrum = covariance.solve(problem_of(totals, self.n_features, self.options, self.accuracy), backend)
        if not spectrum.accurate and self.plan.precision == "float32" and self.options.matmul_precision == "auto":
            warnings.warn(
                f"The smallest components may be off by {spectrum.error:.0e}, because earlier rows were multiplied in "
                "float32. Fit those with matmul_precision='float64'.",
                stacklevel=2,
            )
        return Model.of(spectrum, replace(self.plan, estimated_error=spectrum.error), totals.n_dropped, totals.n_filled)

    def with_batch(self, source: Source, options: Options, weights: Floats | None) -> "Fit":
        rows, room = source.matrix, max(WAITING_ROWS, self.n_features)
        if (
            isinstance(rows, np.ndarray)
            and len(rows) <= room // 2
            and (weights is None and options == self.options and self.counted is not None)
            and accuracy_for(rows.dtype) == self.accuracy
            and (not self.waiting or rows.dtype == self.waiting[0].dtype)
            # Nothing may be saved up that would be refused later.
            and float(np.abs(rows).max(initial=0)) < 1e100
            and options.matmul_precision != "float32"
        ):
            fit = replace(self, waiting=(*self.waiting, np.array(rows)), n_waiting=self.n_waiting + len(rows))
            return fit if fit.n_waiting < room else fit.continued(options)
        return self.merge(Fit.of_batch(source, options, weights))

    def continued(self, options: Options) -> "Fit":
        """The same rows, to be solved anew under `options`."""
        return replace(self, counted=self._open_totals(), options=options, waiting=(), n_waiting=0)

    def merge(self, other: "Fit") -> "Fit":
        """The fit of both sets of rows, with the options of `other` and on its device."""
        mine, theirs, backend = self._open_totals(), other._open_totals(), other._home()
        with backend.active(), np.errstate(over="ignore", invalid="ignore"):
            mine = mine if self._home().name == backend.name else mine.moved(to_host)
            totals = mine.moved(backend.put).merge(theirs)
            _check_range(totals)
        plan = replace(
            other.plan,
            solver=other.plan.solver if self.plan.solver == other.plan.solver else "covariance",
            precision=min(self.plan.precision, other.plan.precision),
        )
        accuracy = max(self.accuracy, other.accuracy, key=lambda accuracy: accuracy.tolerance)
        return Fit(totals, other.options, accuracy, plan, self.n_features)

    def _open_totals(self) -> Totals:
        if self.totals is None:
            raise ValueError(
                "This model was fitted without the d x d moments that more rows would be added to. "
                "Fit it with svd_solver='covariance_eigh'."
            )
        return self.totals

    def _home(self) -> Backend:
        """The back end that holds the totals."""
        joint = self._open_totals().joint
        device = f"cuda:{joint.origin.device.id}" if joint and on_device(joint.origin) else "cpu"
        return open_backend(device, self.options.memory_limit)

    def __getstate__(self) -> dict[str, Any]:
        totals = self.totals and self.totals.moved(to_host)
        return vars(self) | {"counted": totals, "totals": totals, "waiting": (), "n_waiting": 0}


@np.errstate(over="ignore", invalid="ignore")
def _check_range(totals: Totals) -> None:
    """An overflow would cost the rows so far too, so it is refused before it is adopted."""
    if totals.joint is not None and not isfinite(float(totals.joint.squares.sum())):
        raise ValueError(TOO_LARGE)

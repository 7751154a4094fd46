"""What a fit knows: the totals of its rows, and the model that follows from them."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import isfinite
from typing import Any

import numpy as np

from pca_gpu.backends import open_backend
from pca_gpu.backends.base import Backend
from pca_gpu.core.arrays import on_device, to_host
from pca_gpu.core.model import Model
from pca_gpu.core.options import Accuracy, Options
from pca_gpu.core.plan import Plan
from pca_gpu.core.precision import Precision
from pca_gpu.core.totals import Totals
from pca_gpu.passes.accumulate import problem_of
from pca_gpu.solvers import covariance
from pca_gpu.solvers.problem import TOO_LARGE


@dataclass(frozen=True, eq=False)
class Fit:
    """It never changes, so a failed update leaves it whole. Only `model` is worked out late."""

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
        totals, backend = self._open_totals(), self._home()
        with backend.active():
            spectrum = covariance.solve(problem_of(totals, self.n_features, self.options, self.accuracy), backend)
        is_coarse = self.plan.precision < Precision.INT8 and self.options.matmul_precision == "auto"
        if is_coarse and not spectrum.accurate_if_read_once:
            raise ValueError(
                f"The rows that `fit` read were multiplied in {self.plan.precision}, which was accurate enough for its "
                f"components, but would leave those wanted now off by {spectrum.error:.0e}. Fit again with "
                "matmul_precision='float64', or ask for fewer components."
            )
        return Model.of(spectrum, replace(self.plan, estimated_error=spectrum.error), totals.n_dropped, totals.n_filled)

    def continued(self, options: Options) -> "Fit":
        """The same rows, to be solved anew under `options`."""
        return replace(self, totals=self._open_totals(), options=options)

    def merge(self, other: "Fit") -> "Fit":
        """The fit of both sets of rows, with the options of `other` and on its device."""
        mine, theirs, backend = self._open_totals(), other._open_totals(), other._home()
        if self._home().name != backend.name:
            mine = mine.moved(to_host)
        plan = replace(
            other.plan,
            solver=other.plan.solver if self.plan.solver == other.plan.solver else "covariance",
            precision=min(self.plan.precision, other.plan.precision),
        )
        accuracy = max(self.accuracy, other.accuracy, key=lambda accuracy: accuracy.tolerance)
        with backend.active(), np.errstate(over="ignore", invalid="ignore"):
            totals = mine.moved(backend.put).merge(theirs)
            return Fit(totals, other.options, accuracy, plan, self.n_features).checked()

    @np.errstate(over="ignore", invalid="ignore")
    def checked(self) -> "Fit":
        """An overflow would cost the rows so far too, so it is refused before it is adopted."""
        joint = self._open_totals().joint
        if joint is not None and not isfinite(float(joint.squares.sum())):
            raise ValueError(TOO_LARGE)
        return self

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
        device = f"cuda:{joint.spread.device.id}" if joint and on_device(joint.spread) else "cpu"
        return open_backend(device, self.options.memory_limit)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"totals": self.totals and self.totals.moved(to_host)}

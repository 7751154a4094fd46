"""What a fit knows: the totals of its rows, and the model that follows from them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from hashlib import blake2b
from math import isfinite
from typing import Self

import numpy as np

from pca_gpu.backends import open_backend
from pca_gpu.backends.base import Backend
from pca_gpu.core.accuracy import Accuracy
from pca_gpu.core.arrays import Array, Floats, device_of, to_host
from pca_gpu.core.errors import TOO_LARGE, TooFewRowsError
from pca_gpu.core.gap_rules import warn_of_dropped_rows
from pca_gpu.core.model import Model
from pca_gpu.core.moments import Moments, column_divisors, split_sum
from pca_gpu.core.options import Options
from pca_gpu.core.plan import Plan
from pca_gpu.core.precision import Precision
from pca_gpu.core.totals import Totals
from pca_gpu.passes.sentinels import SAMPLE_ROWS, is_wild
from pca_gpu.solvers import covariance
from pca_gpu.solvers.problem import Problem, Spectrum

LEAST_PIVOT = 1e-8  # of a column's norm; under it, the column all but depends on those before it


def model_of(spectrum: Spectrum, plan: Plan, totals: Totals) -> Model:
    """The eigenvalues of the scatter matrix become variances here."""
    problem = spectrum.problem
    moments = problem.moments
    options = problem.options
    if not len(spectrum.values) and options.fixed_count != 0:
        raise TooFewRowsError(
            f"No component has a variance of min_eigenvalue={options.min_eigenvalue} or more. Lower it."
        )
    warn_of_dropped_rows(totals.n_dropped, moments.n_rows)
    divisor = moments.count - 1
    mean, mean_remainder = split_sum(moments.origin, moments.offset)
    return Model(
        components=spectrum.vectors,
        explained_variance=spectrum.values / divisor,
        total_variance=problem.total / divisor,
        residual_variance=spectrum.tail / divisor,
        residual_shape=spectrum.tail_shape,
        pairwise_excess=spectrum.excess / divisor,
        mean=mean,
        mean_remainder=mean_remainder,
        variance=moments.variance(),
        scale=column_divisors(moments, options) if options.standardize else None,
        feature_weight=options.feature_weight.values if options.feature_weight else None,
        preprocessing=options.preprocessing,
        centered=bool(options.center),
        n_rows=moments.n_rows,
        count=moments.count,
        n_dropped=totals.n_dropped,
        n_filled=totals.n_filled,
        sample=spectrum.sample or totals.sample,
        empty=None if problem.used.all() else ~problem.used,
        plan=replace(plan, solver="qr" if moments.form == "factor" else plan.solver, estimated_error=spectrum.error),
    )


@dataclass(frozen=True, eq=False)
class Fit:
    """The totals of some rows, and their `model`, which is solved when it is first read.

    A fit never changes, so a failed update leaves it whole.
    """

    totals: Totals | None  # None where the solver formed no d x d state
    options: Options
    accuracy: Accuracy
    plan: Plan
    n_features: int

    @classmethod
    def solved(cls, model: Model, totals: Totals | None, options: Options, accuracy: Accuracy) -> "Fit":
        return cls(totals, options, accuracy, model.plan, len(model.mean)).with_model(model, options)

    def with_model(self, model: Model, options: Options) -> Self:
        """The same rows, with this as their solution under `options`."""
        fit = replace(self, options=options, plan=model.plan)
        vars(fit)["model"] = model  # where `cached_property` keeps it
        return fit

    @property
    def is_solved(self) -> bool:
        return "model" in vars(self)

    @property
    def can_go_on(self) -> bool:
        """Whether it can take more rows, or be solved anew."""
        return self.totals is not None

    @property
    def count(self) -> float:
        """The total weight of the rows, which needs no solving."""
        if self.totals is None:
            return self.model.count
        return sum(part.count for part in (self.totals.joint, self.totals.pairs) if part)

    @cached_property
    def model(self) -> Model:
        spectrum = self._spectrum()
        if self.is_coarse and self.options.matmul_precision == "auto" and not spectrum.accurate_if_read_once:
            raise ValueError(
                f"The rows that `fit` read were multiplied in {self.plan.precision}, which was accurate enough for its "
                f"components, but would leave those wanted now off by {spectrum.error:.0e}. Fit again with "
                "matmul_precision='float64', or solve these rows for fewer components with PCA(fewer).merge(pca)."
            )
        return model_of(spectrum, self.plan, self._open_totals())

    def unchecked_model(self) -> Model:
        """The `model`, even if coarse totals leave it short of the promise. Its plan has the estimated error."""
        return self.model if self.totals is None else model_of(self._spectrum(), self.plan, self.totals)

    @property
    def is_coarse(self) -> bool:
        """Whether the rows were multiplied in a precision that resolves only some spectra."""
        return self.plan.precision < Precision.INT8

    def _spectrum(self) -> Spectrum:
        backend = self._home()
        with backend.active():
            problem = Problem.of(self._open_totals(), self.n_features, self.options, self.accuracy)
            return covariance.solve(problem, backend)

    def continued(self, options: Options) -> "Fit":
        """The same rows, to be solved anew under `options`."""
        return replace(self, totals=self._open_totals(), options=options.after(self.options))

    def as_moments(self) -> "Fit":
        """The same rows as totals, in whatever form they are kept."""
        return self

    @cached_property
    def affordable_totals(self) -> Totals | None:
        """The totals, if there are any or if they can be formed within the memory limit."""
        return self.without_rows().totals

    def without_rows(self) -> "Fit":
        """A fit that tells no more about the rows than their moments do. It can go on if that is possible."""
        if self.totals is None:
            return self
        totals = self._open_totals()
        if totals.joint and totals.joint.form == "factor":
            totals = replace(totals, joint=_with_rows_mixed(totals.joint.moved(to_host)))
        return replace(self, totals=totals)

    def merge(self, other: "Fit") -> "Fit":
        """The fit of both sets of rows, with the options of `other` and on its device."""
        if preprocessing := other.options.after(self.options).preprocessing:
            preprocessing.check_streamable("each of the merged models has seen only its own")
        mine = self._open_totals()
        other = other.as_moments()
        theirs = other._open_totals()
        backend = other._home()
        if self._device != backend.name:
            mine = mine.moved(to_host)
        plan = replace(other.plan, precision=min(self.plan.precision, other.plan.precision))
        accuracy = self.accuracy.joined(other.accuracy)
        with backend.active(), np.errstate(all="ignore"):
            if mine.joint and _would_drown(mine, theirs, self.n_features, accuracy):
                mine = replace(mine, joint=mine.joint.as_factor())
                accuracy = accuracy.strict()
            totals = mine.moved(backend.put).merge(theirs)
            return Fit(totals, other.options, accuracy, plan, self.n_features).checked()

    @np.errstate(over="ignore", invalid="ignore")
    def checked(self) -> "Fit":
        """An overflow would cost the rows so far too, so it is refused before it is adopted."""
        totals = self.totals or Totals()
        if not all(isfinite(float(part.squares.sum())) for part in (totals.joint, totals.pairs) if part):
            raise ValueError(TOO_LARGE)
        return self

    def _open_totals(self) -> Totals:
        """The totals, if more rows can be added to them. Their origin is the mean, where a pass may have used a row."""
        if self.totals is None and self.options.gaps.iterates:
            raise ValueError("A model from missing='em' cannot take more rows. Fit all of them at once.")
        if self.totals is None:
            raise ValueError(
                "This model was fitted or saved without the d x d moments that more rows would be added to. Start a "
                "new PCA and give the first rows to partial_fit too, which keeps what it needs at any width. Or, if a "
                "d x d matrix fits in memory, fit with svd_solver='covariance_eigh'. If saving the model gave a "
                "warning, save it with rows=True."
            )
        if (joint := self.totals.joint) is None:
            return self.totals
        origin, offset = split_sum(joint.origin, joint.offset)
        return replace(self.totals, joint=replace(joint, origin=origin, offset=offset))

    @property
    def _device(self) -> str:
        """Where the totals are."""
        joint = self.totals and self.totals.joint
        return device_of(joint.spread) if joint else "cpu"

    def _home(self) -> Backend:
        return open_backend(self._device, self.options.memory_limit)


def _with_rows_mixed(moments: Moments) -> Moments:
    """The same moments, with a factor that shows none of the rows.

    A triangular factor of full rank follows from the scatter matrix. But a QR decomposition passes over a column that
    is constant, or that depends on others, and then leaves a row as it came.
    """
    factor = moments.spread
    pivots = np.abs(factor.diagonal())
    if (pivots > LEAST_PIVOT * np.sqrt(moments.squares[: len(pivots)])).all():
        return moments
    random = generator_keyed_by([factor]).standard_normal((len(factor), len(factor)))
    return replace(moments, spread=orthonormalised(random) @ factor)


def generator_keyed_by(arrays: Iterable[Array]) -> np.random.Generator:
    """Random numbers that repeat for the same arrays, and that nobody can draw again without having those."""
    digest = blake2b()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).view(np.uint8).data)
    return np.random.default_rng(int.from_bytes(digest.digest()))


def orthonormalised(columns: Floats) -> Floats:
    """Gram-Schmidt's result, which for normal random columns is uniformly distributed (Mezzadri, 2007)."""
    basis, triangle = np.linalg.qr(columns)
    return basis * np.sign(triangle.diagonal())


def _would_drown(first: Totals, second: Totals, n_features: int, accuracy: Accuracy) -> bool:
    """Whether one set of rows is wild beside the other, so that their sum needs a factor."""
    if first.joint is None or second.joint is None:
        return False
    parts = first.joint, second.joint
    spreads = np.array([np.sqrt(part.squares[:n_features] / part.count) for part in parts])
    between = np.abs(first.joint.mean[:n_features] - second.joint.mean[:n_features])
    # A constant column has nothing to lose, and a few rows among many can be close together by chance.
    enough_rows = min(SAMPLE_ROWS, max(part.n_rows for part in parts))
    is_telling = (spreads > 0) & np.array([[part.n_rows >= enough_rows] for part in parts])
    narrowest = np.where(is_telling, spreads, np.inf).min(axis=0)
    return is_wild(np.maximum(spreads.max(axis=0), between), accuracy.wild_from * narrowest)

"""The state of a `PCA`, the fitted attributes that are read from it, and the view of it that front ends get."""

import os
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass, replace
from threading import RLock
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np

from pca_gpu.analysis.tables import component_names, shares
from pca_gpu.core.accuracy import Accuracy
from pca_gpu.core.arrays import Floats, to_host
from pca_gpu.core.errors import TooFewRowsError
from pca_gpu.core.grid import component_grid
from pca_gpu.core.model import Model
from pca_gpu.core.moments import Moments
from pca_gpu.core.options import Options, checked_options
from pca_gpu.core.pairs import UnpairedError
from pca_gpu.core.plan import Plan
from pca_gpu.estimator.schema import Schema, with_scaling
from pca_gpu.fitting.batches import BatchedFit
from pca_gpu.fitting.state import Fit
from pca_gpu.sources import as_source, named_paths
from pca_gpu.sources.base import Rereadable, Source, selected

TRIED_CELLS = 64  # which show whether a matrix holds counts
# The locks are kept beside the models, so that a model can be pickled and copied, and a copy has its own.
_LOCKS: "WeakKeyDictionary[FittedState, RLock]" = WeakKeyDictionary()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_LOCKS.clear)  # a thread that holds one does not exist in the child


def _not_fitted(message: str) -> Exception:
    from sklearn.exceptions import NotFittedError

    return NotFittedError(message)


def _read_only(array: Floats) -> Floats:
    return np.broadcast_to(to_host(array), array.shape)


def _as_count(weight: float) -> int | float:
    return int(weight) if float(weight).is_integer() else float(weight)


class FittedState:
    """The rows that a `PCA` has counted and their features, which every group of its methods builds on."""

    whiten: bool
    progress: bool
    _batches: BatchedFit
    _schema: Schema
    _skips_components = False
    _reduction: str | None = None  # names the `all_reduce` whose rows this model shares with other ranks
    n_features_in_: int

    @property
    def _lock(self) -> RLock:
        """The lock to hold from reading the state to replacing it, so that no thread's rows are lost to another's."""
        return _LOCKS.setdefault(self, RLock())

    @property
    def _state(self) -> Fit:
        if not hasattr(self, "_batches"):
            raise _not_fitted("This PCA instance is not fitted yet. Call 'fit' or 'partial_fit' first.")
        return self._batches.fit

    @property
    def _model(self) -> Model:
        try:
            return self._state.model
        except TooFewRowsError as error:
            cause = error.named(self._schema.feature_names) if isinstance(error, UnpairedError) else error
            raise _not_fitted(f"This PCA instance has no model for the rows so far. {cause}") from None

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_model")

    @property
    def components_(self) -> Floats:
        """The principal axes, in rows, by falling variance unless `align_to` has reordered them."""
        return self._model.components

    @property
    def explained_variance_(self) -> Floats:
        """The variance along each component."""
        return self._model.explained_variance

    @property
    def explained_variance_ratio_(self) -> Floats:
        """Each component's share of the total variance."""
        return shares(self._model)

    @property
    def singular_values_(self) -> Floats:
        """The singular values of the centred and scaled data."""
        return np.sqrt(self._model.explained_variance * (self._model.count - 1))

    @property
    def noise_variance_(self) -> float:
        """The mean variance of the components not kept."""
        return self._model.noise_variance

    @property
    def mean_(self) -> Floats:
        """What is subtracted from each row: the column means, or zeros with ``center=False``."""
        return self._model.mean if self._model.centered else np.zeros(len(self._model.mean))

    @property
    def var_(self) -> Floats:
        """The variance of each column, with divisor n - 1."""
        return self._model.variance

    @property
    def scale_(self) -> Floats | None:
        """What each column is divided by, or None unless standardising."""
        return self._model.scale

    @property
    def n_components_(self) -> int:
        """How many components were kept."""
        return len(self._model.components)

    @property
    def n_samples_(self) -> int | float:
        """How many rows were used, or with `sample_weight` their total weight."""
        return _as_count(self._model.count)

    @property
    def n_samples_seen_(self) -> int | float:
        """`n_samples_` under IncrementalPCA's name. It solves nothing, and counts even too few rows for a model."""
        return _as_count(self._state.count)

    @property
    def n_rows_dropped_(self) -> int:
        """How many rows ``missing="drop"`` left out."""
        return self._model.n_dropped

    @property
    def n_cells_filled_(self) -> int:
        """How many cells ``missing="mean"`` filled."""
        return self._model.n_filled

    @property
    def moments_(self) -> Moments | None:
        """The count, mean and scatter matrix, or None if the solver formed no d x d matrix."""
        totals = self._state.affordable_totals
        moments = totals.moments if totals else None
        return moments.moved(_read_only) if moments else None

    @property
    def plan_(self) -> Plan:
        """The device, solver, precision and passes that ran, and the estimated error."""
        return self._model.plan

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The names of the features, if the input had any."""
        if not hasattr(self, "_schema") or self._schema.feature_names is None:
            raise AttributeError("This PCA instance was not fitted with feature names.")
        return np.array(self._schema.feature_names, object)

    @property
    def unused_columns_(self) -> list[str]:
        """The columns of a table that were not taken as features."""
        _ = self._state  # raises unless fitted
        return list(self._schema.unused_columns)

    @property
    def empty_columns_(self) -> list[str] | list[int]:
        """The features that had no value at all and were left out: their names, or for an array their numbers."""
        columns: list[int] = np.flatnonzero(~self._model.used).tolist()
        names = self._schema.feature_names
        return [names[column] for column in columns] if names else columns

    @property
    def _n_features_out(self) -> int:
        return self.n_components_

    def _options(self) -> Options:
        return checked_options(vars(self))

    def _fit_options(self, schema: Schema) -> Options:
        """The options for fitting these features."""
        return with_scaling(self._options(), vars(self), schema)

    def _options_for(self, source: Source) -> Options:
        """The options for a new fit of this input."""
        self._check_not_logged(source)
        return self._fit_options(Schema.of(source))

    def _adopt(self, fit: Fit, schema: Schema) -> Self:
        """Take on a new state, all at once and only after the work has succeeded."""
        with self._lock:
            vars(self).update(_batches=BatchedFit(fit), _schema=schema, n_features_in_=schema.n_features)
            self._skips_components = fit.is_solved and fit.model.skipped_variance is not None
        return self

    def _start_anew(self, fit: Fit, source: Source) -> Self:
        """Forget all earlier rows, and take on the fit of this input."""
        vars(self).pop("_reduction", None)
        return self._adopt(fit, Schema.of(source))

    def _check_takes_rows(self) -> None:
        if self._skips_components:
            raise ValueError(
                "This model leaves out leading components, which more rows would bring back. "
                "Add the rows to the model that it was selected from, and select again."
            )

    def _rows(self, X: Any) -> Source:
        """The input to a fitted model."""
        _ = self._model  # raises unless fitted
        return self._matched(X)

    def _matched(self, X: Any, adds_rows: bool = False) -> Source:
        source = self._schema.matched(X, adds_rows)
        self._check_not_logged(source)
        return source

    def _check_not_logged(self, source: Source) -> None:
        """Refuse cells that scanpy has logged, if the steps take counts. Whole numbers are counts after all."""
        if not (source.origin.is_logged and (steps := self._options().preprocessing) and steps.takes_counts):
            return
        if (
            isinstance(source, Rereadable)
            and (values := source.sample(TRIED_CELLS)).any()
            and not (values % 1 > 0).any()
        ):
            return
        dataset = self._schema.dataset if hasattr(self, "_schema") else None
        counts = f"the counts in {dataset!r}, which the input lacks, and its" if dataset else "counts, but the input's"
        raise ValueError(
            f"This model's normalize or log1p takes {counts} X has been logged, as uns['log1p'] shows. Pass the "
            "counts, or fit without those steps. If X has not been logged, delete uns['log1p']."
        )

    def _score_source(self, X: Any) -> Source:
        """Scores opened as a matrix. Those of an N-D input have its axes for the samples, and one for components."""
        count = self.n_components_
        if self._schema.grid is None:
            return as_source(X)
        from pca_gpu.sources.cubes.opening import read_on_grid

        source = as_source(X) if named_paths(X) else X
        n_given = _axis_lengths(source).get("component", count)
        if n_given != count:
            raise ValueError(
                f"These scores have {n_given} components, but this PCA has {count}. Use a model with as many, which "
                "`select` gives."
            )
        components = replace(component_grid(count), name=None)  # scores may go by any name
        return read_on_grid(source, components, "the model's scores")

    def _scores(self, X: Any) -> Source:
        """The input to `inverse_transform`. Of a table with columns PC1, PC2, ..., only those count."""
        source = self._score_source(X)
        count = self.n_components_
        if source.feature_names:
            source = selected(source, component_names(count))
            _check_order(source.feature_names or (), count)
        if source.n_features != count:
            raise ValueError(f"X has {source.n_features} columns, but this PCA has {count} components.")
        return source


@dataclass(frozen=True, eq=False)
class FittedView:
    """All that a front end may read of a fitted `PCA`, beyond its public attributes. A later fit leaves it as it is."""

    model: Model
    schema: Schema  # the features
    accuracy: Accuracy
    fit_options: Options  # as they were in the fit, whatever has been set since
    options: Options  # as they stand, for a pass over new rows
    whiten: bool
    rows: Callable[[Any], Source]  # opens an input, and matches its columns to the features


def view_of(pca: FittedState) -> FittedView:
    """The view of a `PCA`. It raises `NotFittedError` if there is no model, and `ValueError` for a bad parameter."""
    pca = copy(pca)
    fit = pca._state
    return FittedView(pca._model, pca._schema, fit.accuracy, fit.options, pca._options(), pca.whiten, pca._rows)


def _axis_lengths(scores: Any) -> Mapping[str, int]:
    """The length of each named axis of an xarray object, or of a file's features."""
    if isinstance(scores, Source):
        return dict(zip(scores.grid.dims, scores.grid.shape, strict=True)) if scores.grid else {}
    return getattr(scores, "sizes", {})


def _check_order(names: tuple[str, ...], count: int) -> None:
    """Refuse score columns that are out of order. A bare frame's are taken by position, which would swap them."""
    for expected in list(component_names(count)), [f"pca{place}" for place in range(count)]:
        if set(names) == set(expected) and list(names) != expected:
            raise ValueError(f"The columns of the scores are out of order. Sort them, with {expected[0]} first.")

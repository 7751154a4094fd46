"""Models without a fit: choosing and aligning components, calibrating limits, and importing arrays."""

import warnings
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pca_gpu.analysis.diagnostics import calibrated, variation_of
from pca_gpu.analysis.selection import aligned, rearranged
from pca_gpu.analysis.tables import component_names, shares
from pca_gpu.core.accuracy import DOUBLE
from pca_gpu.core.arrays import Floats, to_host
from pca_gpu.core.model import ImportedModel, Model
from pca_gpu.core.options import checked_options
from pca_gpu.core.variation import RowSample
from pca_gpu.estimator.fitted import FittedState, view_of
from pca_gpu.estimator.schema import Schema
from pca_gpu.estimator.storage.model_file import check_axes, require
from pca_gpu.fitting.state import Fit
from pca_gpu.sources.read_options import listing

COARSE_SLACK = 100  # times the tolerance, for components beyond those that a fit chose its precision for
SAME_COMPONENT = 0.9  # the least cosine at which a new component can stand in for an old one


class DerivingMethods(FittedState):
    """The methods of `PCA` that change a model, or make one from another or from arrays."""

    def select(
        self, which: int | float | str | slice | None = None, whiten: bool | None = None, flip: int | Sequence[int] = ()
    ) -> Self:
        """A new model with some of the components. It reads no data, and leaves this model as it is.

        Parameters
        ----------
        which : int, float, "mle", slice or None
            A count, a share of the variance to exceed, Minka's estimate, a slice such as ``slice(2, 10)``, or all of
            this model's components. More than it has can be found only if it has `moments_`.
        whiten : bool, optional
            Whether the new model scales its scores to unit variance. By default, as this one does.
        flip : int or sequence of int
            The components of the new model, counted from 0, whose signs to reverse.

        Returns
        -------
        PCA
            Its components are numbered from PC1 again. The variance of those left out is part of its residual.

        Examples
        --------
        >>> from pca_gpu import PCA
        >>> pca = PCA().fit([[3, 0, 0], [-3, 0, 0], [0, 2, 0], [0, -2, 0], [0, 0, 1], [0, 0, -1]])
        >>> pca.select(0.9).explained_variance_
        array([3.6, 1.6])
        >>> pca.select(slice(1, None)).explained_variance_
        array([1.6, 0.4])
        """
        with self._lock:  # so that the components and the moments are those of the same rows
            model, places = self._chosen(which)
            selection = rearranged(model, places, _signs(flip, len(places)))
            changes: dict[str, Any] = {}
            if which is not None:
                changes = {"n_components": len(places) if isinstance(which, slice) else which, "min_eigenvalue": None}
            new = self._with_model(selection, **changes)
        new.whiten = self.whiten if whiten is None else whiten
        new._options()  # refuses a `whiten` that is not true or false
        return new

    def align_to(self, old: "DerivingMethods") -> Self:
        """A new model whose components have the signs and the places of their matches in an earlier model.

        Its scores can then be compared with stored ones. Where two components have traded places since `old`, the
        result is not in order of falling variance. A warning names any component that has no close match.

        Parameters
        ----------
        old : PCA
            A fitted model of the same features.

        Returns
        -------
        PCA

        Examples
        --------
        >>> from pca_gpu import PCA
        >>> old = PCA(1).fit([[0, 0], [10, -9]])
        >>> new = PCA(1).fit([[0, 0], [9, -10]])
        >>> new.components_.round(2), new.align_to(old).components_.round(2)
        (array([[-0.67,  0.74]]), array([[ 0.67, -0.74]]))
        """
        if not isinstance(old, FittedState):
            raise TypeError(f"Can only align to a pca_gpu.PCA, not a {type(old).__name__}. See PCA.from_arrays.")
        new = self.select()  # which no other thread adds rows to
        target = old._model
        if old.n_features_in_ != self.n_features_in_:
            raise ValueError(
                f"This model has {self.n_features_in_} features, but the old one has {old.n_features_in_}."
            )
        if (self._schema.feature_names and old._schema.feature_names) or (self._schema.axes and old._schema.axes):
            old._schema.check(self._schema.features, self._schema.mapped_from)
        model, cosines = aligned(new._model, target)
        if changed := np.array(component_names(len(cosines)))[cosines < SAME_COMPONENT].tolist():
            warnings.warn(
                f"The earlier model's {listing(changed)} changed by more than a sign (the lowest cosine is "
                f"{cosines.min():.2f}). Transform the stored rows again before comparing their scores with new ones.",
                stacklevel=2,
            )
        return new._with_model(model)

    def calibrate(self, X: Any) -> Self:
        """Take the control limits from these normal rows, which the fit has not seen.

        The limits are saved with the model and follow `select`, until it gains rows or components.

        Parameters
        ----------
        X : anything that `transform` takes
            Rows with no fault in them, best a thousand or more. None is kept.

        Returns
        -------
        PCA
            This same model.

        Examples
        --------
        >>> from sklearn.datasets import load_digits
        >>> from pca_gpu import PCA
        >>> X = load_digits().data
        >>> pca = PCA(20).fit(X[::3]).calibrate(X[1::3])
        >>> round(pca.diagnose(X[2::3])["t2_alarm"].mean(), 2)
        0.01
        """
        with self._lock:
            fit = self._state
            return self._adopt(fit.with_model(calibrated(view_of(self), self._rows(X)), fit.options), self._schema)

    def drop_moments(self) -> Self:
        """Forget the d x d moments, or any rows held in their place, so that the model and its pickle are small.

        It scores and diagnoses as before, but `partial_fit`, `merge` and whatever else needs `moments_` are refused.

        Returns
        -------
        PCA
            This same model.

        Examples
        --------
        >>> from pca_gpu import PCA
        >>> PCA(1).fit([[0, 0], [3, 4], [6, 8]]).drop_moments().moments_ is None
        True
        """
        with self._lock:
            fit = self._state
            model = self._model
            if model.sample.parts:
                variation = variation_of(model, fit.options, fit.accuracy)
                model = replace(model, sample=RowSample(measured=(variation,) if variation else ()))
            return self._adopt(Fit.solved(model, None, fit.options, fit.accuracy), self._schema)

    @classmethod
    def from_arrays(
        cls,
        components: ArrayLike,
        mean: ArrayLike,
        explained_variance: ArrayLike,
        scale: ArrayLike | None = None,
        *,
        feature_names: Sequence[str] | None = None,
    ) -> Self:
        """A model from the arrays of one fitted elsewhere. Its scores are ``(X - mean) / scale @ components.T``.

        The arrays do not tell the total variance or the number of rows, so shares of the variance, diagnostics and
        likelihoods raise `ValueError`.

        Parameters
        ----------
        components : array of shape (n_components, n_features)
            Orthonormal rows. Their order and signs are kept.
        mean : array of shape (n_features,)
        explained_variance : array of shape (n_components,)
            The variance of each score, which whitening divides by.
        scale : array of shape (n_features,), optional
        feature_names : sequence of str, optional
            With them, a file's columns are matched by name.

        Returns
        -------
        PCA

        Examples
        --------
        >>> from pca_gpu import PCA
        >>> PCA.from_arrays([[0.6, 0.8]], mean=[3, 4], explained_variance=[25]).transform([[9, 12]])
        array([[10.]])
        """
        axes = _finite_copy(components, "components")
        require(axes.ndim == 2 and axes.size > 0, "components", "be a matrix with one component in each row")
        n_components, n_features = axes.shape
        model = ImportedModel(
            axes,
            _vector(explained_variance, "explained_variance", n_components, "row"),
            _vector(mean, "mean", n_features, "column"),
            None if scale is None else _vector(scale, "scale", n_features, "column"),
        )
        check_axes(model)
        schema = Schema(n_features, None)
        if feature_names is not None:
            labels = tuple(map(str, feature_names))
            require(len(set(labels)) == len(labels) == n_features, "feature_names", f"be {n_features} different names")
            schema = replace(schema, feature_names=labels)
        pca = cls(n_components=n_components, standardize=scale is not None)  # type: ignore[call-arg]
        return pca._adopt(Fit.solved(model, None, pca._options(), DOUBLE), schema)

    def _chosen(self, which: Any) -> tuple[Model, NDArray[np.intp]]:
        """A model that has the wanted components, and their places in it."""
        model = self._model
        n_held = len(model.components)
        if which is None:
            return model, np.arange(n_held)
        if isinstance(which, slice):
            _check_slice(which)
            if which.stop is not None and which.stop > n_held:
                model = self._solved_for(int(which.stop))
            places = np.arange(len(model.components))[which]
            if not len(places):
                raise ValueError(f"{which} holds none of this model's {n_held} components.")
            return model, places
        wanted = self._checked_count(which)
        count = _count_among(model, wanted)
        if count is None:
            model = self._solved_for(wanted)
            count = len(model.components)
        return model, np.arange(count)

    def _checked_count(self, which: Any) -> Any:
        self._options()  # so that no other parameter is to blame
        try:
            return checked_options(vars(self) | {"n_components": which}).n_components
        except ValueError:
            raise ValueError(
                f"select takes a count, a share of the variance between 0 and 1, 'mle' or a slice, not {which!r}."
            ) from None

    def _solved_for(self, wanted: int | float | str) -> Model:
        """A new solution of the moments, in which the components that this model has keep their signs and places."""
        fit = self._state
        held = f"This model has {self.n_components_} components"
        remedy = f"Fit again with n_components={wanted!r}"
        if isinstance(wanted, int) and wanted > fit.n_features:
            raise ValueError(f"There cannot be {wanted} components of {fit.n_features} features. Ask for fewer.")
        if self._skips_components:
            raise ValueError(f"{held}, and leaves out leading ones. Select from the model that it came from.")
        if not fit.can_go_on:
            raise ValueError(f"{held}, and no moments to find others from. {remedy}.")
        model = fit.continued(replace(fit.options, n_components=wanted, min_eigenvalue=None)).unchecked_model()
        error = model.plan.estimated_error or 0
        allowed = fit.accuracy.tolerance * (COARSE_SLACK if fit.is_coarse else 1)
        is_squared = fit.totals and not (fit.totals.joint and fit.totals.joint.form == "factor")
        if (fit.is_coarse or is_squared) and error > allowed:
            raise ValueError(f"{held}, and its moments would leave the others off by {error:.0e}. {remedy}.")
        return aligned(model, self._model)[0]

    def _with_model(self, model: Model, **parameters: Any) -> Self:
        """A copy with this model and these parameters. The moments, which never change, are shared."""
        fit = self._state
        new = copy(self)
        vars(new).update({name: copy(value) for name, value in vars(self).items() if isinstance(value, dict)})
        vars(new).update(parameters)
        asked = new._options()
        options = replace(fit.options, **{name: getattr(asked, name) for name in parameters})
        return new._adopt(fit.with_model(model, options), self._schema)


def _check_slice(which: slice) -> None:
    if which.step not in (None, 1) or not all(isinstance(end, Integral | None) for end in (which.start, which.stop)):
        raise ValueError(f"select takes a slice of consecutive components, such as slice(2, 10), not {which}.")


def _count_among(model: Model, wanted: int | float | str) -> int | None:
    """How many of the model's components are wanted, or None if they are not enough to tell."""
    if isinstance(wanted, str):
        return None
    if isinstance(wanted, int):
        return wanted if wanted <= len(model.components) else None
    reaches = np.cumsum(shares(model)) > wanted
    if reaches.any():
        return 1 + int(np.argmax(reaches))
    return None if model.residual_variance else max(1, int(np.count_nonzero(model.explained_variance)))


def _signs(flip: int | Sequence[int], n_components: int) -> Floats:
    places = np.atleast_1d(np.asarray(flip))
    if places.size and (places.dtype.kind not in "iu" or places.min() < 0 or places.max() >= n_components):
        raise ValueError(f"flip takes components of the new model, counted from 0 to {n_components - 1}, not {flip!r}.")
    return np.where(np.isin(np.arange(n_components), places), -1.0, 1.0)


def _finite_copy(values: Any, name: str) -> Floats:
    array = np.array(to_host(values.cpu() if hasattr(values, "cpu") else values), np.float64, order="C")
    require(np.isfinite(array), name, "be finite")
    return array


def _vector(values: Any, name: str, length: int, part: str) -> Floats:
    vector = _finite_copy(values, name)
    rule = f"have shape ({length},), a value for each {part} of 'components', but has {vector.shape}"
    require(vector.shape == (length,), name, rule)
    return vector

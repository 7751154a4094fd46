"""The result of a fit: host arrays that never change, and the maps that follow from them."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, NoReturn

import numpy as np

from pca_gpu.core.accuracy import FLOAT32_LIMIT, in_float32_range
from pca_gpu.core.arrays import Floats, Mask
from pca_gpu.core.maps import Affine, Centring
from pca_gpu.core.plan import Plan
from pca_gpu.core.precision import Precision
from pca_gpu.core.preprocessing import Preprocessing
from pca_gpu.core.variation import NO_SAMPLE, RowSample

# Scores are formed in float32 only if each component has this share of its columns' variance.
FLOAT32_SHARE = 1e-4
EDGE_DEVIATIONS = 3  # by which an eigenvalue must exceed those of noise
NOISE_ROUNDS = 30  # of estimating the noise, which settles in a few
LEAST_NOISE_SHARE = 1e-16  # of the total variance
MOST_FROM_MEAN = 1 - 1e-9  # of a unit of variance, so that some of it is always left to vary


@dataclass(frozen=True, eq=False, kw_only=True)
class Model:
    """The components of a fit, and the statistics that scoring and diagnosing rows need.

    Variances are in the units of the scaled columns; `mean`, `variance` and `scale` are in the data's own.
    """

    components: Floats  # orthonormal rows
    explained_variance: Floats  # exactly 0 for a null component
    total_variance: float
    residual_variance: float  # the sum of the eigenvalues not kept
    residual_shape: Floats  # the sums of their squares and of their cubes, each taken as a share of that
    mean: Floats
    mean_remainder: Floats  # what rounding the mean to float64 lost
    variance: Floats
    scale: Floats | None
    centered: bool
    n_rows: int
    count: float  # their total weight
    n_dropped: int
    n_filled: int
    plan: Plan
    feature_weight: Floats | None = None  # each scaled column is multiplied by its root
    empty: Mask | None = None  # the columns that had no value, and count as constant zeros; None if none
    skipped_variance: Floats | None = None  # the eigenvalues not kept that exceed a kept one, after `PCA.select`
    preprocessing: Preprocessing | None = None  # all else here describes the rows as this leaves them
    pairwise_excess: float = 0.0  # what an eigenvalue loses on joining the residual, if some were negative
    sample: RowSample = NO_SAMPLE  # what the control limits come from

    def __new__(cls, *pickled_fields: object, **_: object) -> Any:
        # Only the pickles of earlier releases give fields by position. `old_pickles.py` reads them as they are.
        return pickled_fields if pickled_fields and cls is Model else super().__new__(cls)

    def __post_init__(self) -> None:
        for value in vars(self).values():
            if isinstance(value, np.ndarray):
                value.flags.writeable = False

    def __getstate__(self) -> dict[str, Any]:
        """The fields that a worker needs to apply the model. The sample is left behind, since it may hold rows."""
        names = {item.name for item in fields(self)} - {"sample"}
        return {name: value for name, value in vars(self).items() if name in names}

    @cached_property
    def _affines(self) -> dict[tuple[object, ...], Affine]:
        """The maps that `projection` and `reconstruction` have made so far."""
        return {}

    @property
    def is_falling(self) -> bool:
        """Whether the components are in order of falling variance, as they are until `align_to` reorders them."""
        return bool((self.explained_variance[:-1] >= self.explained_variance[1:]).all())

    @property
    def used(self) -> Mask:
        """The columns that are not empty."""
        return np.ones(len(self.mean), bool) if self.empty is None else ~self.empty

    @property
    def live(self) -> Mask:
        """The columns that can have a part in a component with variance."""
        return (self.centring.gain > 0) & ((self.variance > 0) | ((self.mean != 0) & (not self.centered)))

    @property
    def rank(self) -> int:
        """How many components have variance. A null one belongs to the residual."""
        return int(np.count_nonzero(self.explained_variance))

    @property
    def is_complete(self) -> bool:
        """Whether the components span all live columns, so that no residual is left in them."""
        return self.rank >= int(self.live.sum())

    @property
    def t2_of_mean(self) -> Floats:
        """The part of a fitted row's T² that is really the mean, with 0, 1, 2... components. It is 0 if centred."""
        scores = self.components[: self.rank] @ ((self.mean - self.centring.origin) * self.centring.gain)
        parts = np.append(0, scores**2 / self.explained_variance[: self.rank])
        return np.minimum(np.cumsum(parts) * self.count / (self.count - 1), MOST_FROM_MEAN)

    @property
    def n_used(self) -> int:
        """How many columns are not empty, and have any weight."""
        return int(np.count_nonzero(self.centring.gain * self.used))

    @property
    def diagonal(self) -> Floats:
        """The diagonal of the matrix whose eigenvectors the components are."""
        from_mean = 0.0 if self.centered else self.mean**2 * self.count / (self.count - 1)
        return (self.variance + from_mean) * self.centring.gain**2

    @property
    def noise_variance(self) -> float:
        """The mean of the eigenvalues not kept."""
        others = min(self.n_used, max(self.n_rows, self.count)) - len(self.components)
        return self.residual_variance / others if others > 0 else 0.0

    @cached_property
    def centring(self) -> Centring:
        """The map from the data's units to the components'."""
        gain = np.ones(len(self.mean)) if self.scale is None else 1 / self.scale
        if self.feature_weight is not None:
            gain *= np.sqrt(self.feature_weight)
        return Centring(self.mean * self.centered, self.mean_remainder * self.centered, gain)

    @cached_property
    def shrinkage(self) -> Floats:
        """For each component, the spread of new rows' scores over that of the fitted rows' (Lee, Zou and Wright, 2010).

        It is 1 for a component that does not stand out from the noise, of which nothing can be said.
        """
        n_rows = self.count - self.centered
        weights = self.live * (1.0 if self.feature_weight is None else self.feature_weight)
        n_features = weights.sum() ** 2 / (weights @ weights) if weights.any() else 1  # as many of equal weight
        ratio = n_features / n_rows
        # The largest eigenvalue of noise, in units of its variance, and how much that varies (Johnstone, 2001).
        edge = (1 + ratio**0.5) ** 2
        edge += EDGE_DEVIATIONS * (1 + ratio**0.5) * (1 + ratio**-0.5) ** (1 / 3) / n_rows ** (2 / 3)
        skipped = () if self.skipped_variance is None else self.skipped_variance
        shares = np.append(self.explained_variance, skipped) / (self.total_variance or 1)
        noise = 1 / n_features
        for _ in range(NOISE_ROUNDS):  # the noise is what the true eigenvalues leave, and they are in its units
            is_clear = shares > edge * noise
            seen = shares[is_clear] / noise
            true = (seen + 1 - ratio + np.sqrt((seen + 1 - ratio) ** 2 - 4 * seen)) / 2
            noise = max((1 - noise * true.sum()) / max(1, n_features - len(true)), LEAST_NOISE_SHARE)
        factors = np.ones(len(shares))
        factors[is_clear] = (true - 1) / (true + ratio - 1)
        return factors[: len(self.components)]

    def score_scale(self, whiten: bool) -> Floats:
        """What each component's score is multiplied by."""
        if not whiten:
            return np.ones(len(self.components))
        deviation = np.sqrt(self.explained_variance)
        return np.divide(1, deviation, out=np.zeros_like(deviation), where=deviation > 0)

    def projection(self, whiten: bool, dtype: np.dtype) -> Affine:
        """The map from rows to scores, in `dtype` if that is precise enough, and otherwise in float64."""
        key = ("projection", whiten, dtype)
        if key not in self._affines:
            matrix = (self.components * self.centring.gain).T * self.score_scale(whiten)
            dtype = dtype if self._float32_suffices else np.dtype(np.float64)
            # The mean goes before the product even when the model is not centred, and comes back in the bias.
            shift = self.mean.astype(dtype)
            bias = ((shift - self.centring.origin) - self.centring.offset) @ matrix
            self._affines[key] = Affine(shift, np.ascontiguousarray(matrix, dtype), bias.astype(dtype))
        return self._affines[key]

    def reconstruction(self, whiten: bool, dtype: np.dtype) -> Affine:
        """The map from scores back to rows."""
        key = ("reconstruction", whiten, dtype)
        if key not in self._affines:
            matrix = self.components * self.centring.inverse_gain
            if whiten:
                matrix *= np.sqrt(self.explained_variance)[:, None]
            dtype = dtype if self._in_float32_range else np.dtype(np.float64)
            self._affines[key] = Affine(
                np.zeros(len(matrix), dtype), matrix.astype(dtype), self.centring.origin.astype(dtype)
            )
        return self._affines[key]

    @property
    def _column_variance(self) -> Floats:
        """The variance of each column, as far as the choice of a precision needs it."""
        return self.variance

    @cached_property
    def _in_float32_range(self) -> bool:
        variances = np.concatenate([self._column_variance, self._column_variance * self.centring.gain**2])
        return in_float32_range(np.sqrt(variances)) and bool((np.abs(self.mean) < FLOAT32_LIMIT).all())

    @cached_property
    def bears_rounding(self) -> bool:
        """Whether preprocessed values may be rounded to float32, whose errors grow with a column's mean too."""
        return self._in_float32_range and bool(self._are_resolved(self.variance + self.mean**2).all())

    @cached_property
    def _float32_suffices(self) -> bool:
        """Whether scores may be formed in float32, from centred values."""
        is_null = self.explained_variance == 0
        return self._in_float32_range and bool((is_null | self._are_resolved(self._column_variance)).all())

    def _are_resolved(self, squares: Floats) -> Mask:
        """The components that float32 resolves, in columns that have these mean squares."""
        # What each component's variance would be if its columns were uncorrelated. Far less means cancellation.
        typical = np.einsum("ij,ij,j->i", self.components, self.components, squares * self.centring.gain**2)
        return self.explained_variance >= FLOAT32_SHARE * typical

    def covariance(self, power: float = 1) -> Floats:
        """A power of the probabilistic PCA model's covariance. Directions with no variance are left at zero."""
        variances = np.append(self.explained_variance, 0)
        variances[variances == 0] = self.noise_variance
        powers = np.power(variances, power, out=np.zeros_like(variances), where=variances > 0)
        noise = powers[-1]
        matrix = (self.components.T * (powers[:-1] - noise)) @ self.components
        matrix[np.diag_indices_from(matrix)] += noise * (self.used & (self.centring.gain > 0))
        return matrix


class NotKnownError(ValueError, AttributeError):
    """A statistic is missing from an imported model. As an `AttributeError`, it lets `hasattr` tell which are."""


def _unknown(what: str) -> Any:
    def refuse(_: Model) -> NoReturn:
        raise NotKnownError(
            f"This model was made by PCA.from_arrays, so it does not know {what}. It can transform rows and turn "
            "scores back into rows, but shares of the variance, diagnostics and likelihoods need a fit to the data."
        )

    return property(refuse)


class ImportedModel(Model):
    """A model that was fitted elsewhere, of which only the arrays that score rows are known.

    Reading any other statistic is an error, so that nothing can be computed from a guess.
    """

    total_variance = _unknown("the data's total variance")
    residual_variance = residual_shape = _unknown("the variance outside its components")
    variance = _unknown("the variance of each column")
    n_rows = count = n_dropped = n_filled = _unknown("how many rows were fitted")
    centered = True
    plan = Plan(device="cpu", solver="none", precision=Precision.FLOAT64, passes=0, memory=0)

    def __init__(self, components: Floats, explained_variance: Floats, mean: Floats, scale: Floats | None) -> None:
        vars(self).update(components=components, explained_variance=explained_variance, scale=scale)
        vars(self).update(mean=mean, mean_remainder=np.zeros(len(mean)))
        self.__post_init__()

    def __repr__(self) -> str:
        return f"ImportedModel{self.components.shape}"

    @cached_property
    def _column_variance(self) -> Floats:
        """The part of each column's variance that the components explain, which is enough to choose a precision by."""
        return self.explained_variance @ self.components**2 / self.centring.gain**2

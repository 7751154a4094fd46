"""The parameters of a fit, checked by themselves and against the size of the data."""

import re
from collections.abc import Callable, Sized
from dataclasses import dataclass, fields, replace
from functools import cached_property
from numbers import Integral, Real
from operator import is_, itemgetter
from typing import Any

import numpy as np

from pca_gpu._util.memory import parse_bytes
from pca_gpu.core.arrays import Floats
from pca_gpu.core.errors import TooFewRowsError
from pca_gpu.core.gap_rules import GAP_RULES, MEAN, MEAN_OF_GENOTYPES, GapRule
from pca_gpu.core.preprocessing import Preprocessing

NORMALIZATIONS = ("l2", "total", "pearson")
ITERATIVE = ("randomized", "arpack")  # the values of `svd_solver` that ask for the Krylov solver
LEAST_COUNT = 2 - 1e-9  # two rows, less what rounding may take from a sum of weights


@dataclass(frozen=True, eq=False)
class PerFeature:
    """A number for each feature. It is compared and hashed by its values, which nothing may change."""

    values: Floats
    stated_as: object = None  # the parameter as a model file keeps it, with any names or axes that it had

    def __post_init__(self) -> None:
        self.values.flags.writeable = False

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PerFeature) and (other is self or np.array_equal(self.values, other.values))

    def __hash__(self) -> int:
        return hash(self._sum)

    @cached_property
    def _sum(self) -> float:
        return float(self.values.sum())


@dataclass(frozen=True)
class Options:
    """What the engine needs of `PCA`'s parameters.

    Those with a number for each feature are set only for a fit, by `estimator/schema.py`, once the features are known.
    """

    n_components: int | float | str | None
    min_eigenvalue: float | None
    standardize: bool | str | PerFeature
    scale_ddof: int
    center: bool
    missing: str
    svd_solver: str
    matmul_precision: str
    device: str
    memory_limit: int | None
    progress: bool
    seed: int
    tol: float
    feature_weight: PerFeature | None = None
    preprocessing: Preprocessing | None = None

    @property
    def gaps(self) -> GapRule:
        """The rule that `missing` names."""
        if self.missing == MEAN.name and self.standardize == "binomial":
            return MEAN_OF_GENOTYPES
        return GAP_RULES[self.missing]

    @property
    def rescales(self) -> bool:
        """Whether any column is multiplied or divided by something."""
        return bool(self.standardize) or self.feature_weight is not None

    @property
    def fixed_count(self) -> int | None:
        """The most components that can be kept, if `n_components` is a count."""
        return self.n_components if isinstance(self.n_components, int) else None

    @property
    def keeps_all(self) -> bool:
        """Whether the whole spectrum is needed."""
        return self.n_components == "mle" or (self.n_components is None and self.min_eigenvalue is None)

    def after(self, earlier: "Options") -> "Options":
        """These options, for moments that were taken under `earlier` ones, whose preprocessing cannot be changed."""
        mine = self._shaping_the_rows
        theirs = earlier._shaping_the_rows
        if changed := [name for name in mine if name in theirs and mine[name] != theirs[name]]:
            raise ValueError(
                f"The rows so far were preprocessed with another value of {changed[0]}, so their moments cannot be "
                "used. Set it as it was, or fit all the rows again."
            )
        return replace(self, preprocessing=earlier.preprocessing)

    @property
    def _shaping_the_rows(self) -> dict[str, object]:
        parameters = (self.preprocessing or Preprocessing()).parameters
        if parameters["clip"] is None:
            return parameters
        return parameters | {"standardize": self.standardize, "scale_ddof": self.scale_ddof, "center": self.center}


def _is_count(value: object, least: int = 0) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and bool(value >= least)


def _is_amount(value: Any) -> bool:
    return isinstance(value, float | int | Real) and not isinstance(value, bool) and 0 <= float(value) < np.inf


def _is_positive(value: Any) -> bool:
    return _is_amount(value) and bool(value > 0)


def _is_n_components(value: Any) -> bool:
    if value is None or _is_count(value):
        return True
    return bool(0 < value < 1 if _is_amount(value) else value == "mle")


def is_per_feature(value: object) -> bool:
    """Whether a parameter is an array, a list or a mapping."""
    return isinstance(value, Sized) and not isinstance(value, str | bytes)


def _one_of(*choices: str) -> tuple[Callable[[Any], bool], str]:
    return lambda value: isinstance(value, str) and value in choices, "one of " + ", ".join(map(repr, choices))


_FLAG = (lambda value: isinstance(value, bool | np.bool_), "True or False")
_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "n_components": (_is_n_components, "a count, a share of the variance strictly between 0 and 1, 'mle' or None"),
    "min_eigenvalue": (lambda value: value is None or _is_amount(value), "a number from 0 up, or None"),
    "normalize": (
        lambda value: value is None or _is_positive(value) or (isinstance(value, str) and value in NORMALIZATIONS),
        "'l2', 'total', 'pearson', a total over 0, or None",
    ),
    "log1p": _FLAG,
    "clip": (lambda value: value is None or _is_positive(value), "a number over 0, or None"),
    "standardize": (
        lambda value: isinstance(value, bool | np.bool_) or is_per_feature(value) or value in ("pareto", "binomial"),
        "True, False, 'pareto', 'binomial' or an array to divide by",
    ),
    "feature_weight": (
        lambda value: value is None or is_per_feature(value) or value == "coslat",
        "an array, a mapping from names to weights, 'coslat' or None",
    ),
    "scale_ddof": (lambda value: _is_count(value) and value <= 1, "0 or 1"),
    "center": _FLAG,
    "whiten": _FLAG,
    "missing": _one_of(*GAP_RULES),
    "svd_solver": _one_of("auto", "covariance_eigh", "full", "randomized", "arpack"),
    "matmul_precision": _one_of("auto", "float32", "float64"),
    "device": (
        lambda value: isinstance(value, str) and re.fullmatch(r"auto|cpu|cuda(:\d+)?", value) is not None,
        "'auto', 'cpu', 'cuda' or a GPU's number, as in 'cuda:1'",
    ),
    "progress": _FLAG,
    "random_state": (
        lambda value: (
            value is None or _is_count(value) or isinstance(value, np.random.RandomState | np.random.Generator)
        ),
        "an integer from 0 up, a NumPy generator or None",
    ),
    "copy": _FLAG,
    "tol": (_is_amount, "a number from 0 up"),
    "iterated_power": (lambda value: _is_count(value) or value == "auto", "a count or 'auto'"),
    "n_oversamples": (lambda value: _is_count(value, 1), "a count from 1 up"),
    "power_iteration_normalizer": _one_of("auto", "QR", "LU", "none"),
}
_CONVERTED = ("n_components", "standardize", "feature_weight", "preprocessing", "memory_limit", "seed")
_COPIED = [field.name for field in fields(Options) if field.name not in _CONVERTED]
_values_of = itemgetter(*_RULES, "memory_limit")
_latest: list[tuple[tuple[Any, ...], Options]] = []  # the values that were checked last, and their options


def checked_options(params: dict[str, Any]) -> Options:
    """Options from `PCA`'s parameters, or an error that names the bad one."""
    values = _values_of(params)
    for seen, options in _latest:  # the checks take as long as a small transform
        if all(map(is_, values, seen)):
            return options
    options = _checked(params)
    _latest[:] = [(values, options)]
    return options


def _checked(params: dict[str, Any]) -> Options:
    for name, (allows, expected) in _RULES.items():
        if not allows(params[name]):
            raise ValueError(f"The {name!r} parameter of PCA must be {expected}. Got {params[name]!r} instead.")
    if params["normalize"] is not None:
        GAP_RULES[params["missing"]].check_normalize()
    limit = params["memory_limit"]
    state = params["random_state"]
    return Options(
        n_components=_as_builtin(params["n_components"]),
        standardize=False if is_per_feature(params["standardize"]) else params["standardize"],
        preprocessing=_preprocessing(params["normalize"], bool(params["log1p"]), params["clip"]),
        memory_limit=None if limit is None else parse_bytes(limit),
        # The start of an iterative solver does not change its answer, so a generator is left untouched.
        seed=int(state) if _is_count(state) else 0,
        **{name: params[name] for name in _COPIED},
    )


def _preprocessing(normalize: Any, log1p: bool, clip: Any) -> Preprocessing | None:
    if normalize is None and not log1p and clip is None:
        return None
    if normalize == "pearson" and log1p:
        raise ValueError("Pearson residuals can be negative, and take the place of a logarithm. Leave out log1p=True.")
    normalize = float(normalize) if _is_amount(normalize) else normalize
    return Preprocessing(normalize, log1p, None if clip is None else float(clip))


def _as_builtin(n_components: Any) -> int | float | str | None:
    """A NumPy number as Python's own, since the engine tells a count from a share by its type."""
    if isinstance(n_components, Integral):
        return int(n_components)
    return float(n_components) if isinstance(n_components, Real) else n_components


def check_width(n_features: int, options: Options) -> None:
    if (options.fixed_count or 0) > n_features:
        raise ValueError(
            f"n_components={options.fixed_count} must be between 0 and min(n_samples, n_features), but "
            f"n_features={n_features}. Ask for fewer components, or check which columns were taken as features."
        )


def check_size(n_rows: int, count: float, n_features: int, options: Options, n_dropped: int = 0) -> None:
    """Refuse rows that are too few for a variance, or for the components asked for. `count` is their total weight."""
    if n_rows < 2 and n_dropped:
        raise TooFewRowsError(
            f"PCA needs at least 2 rows, but missing='drop' left out {n_dropped:,} that have a missing value, and "
            f"kept {n_rows}. Leave out the columns that are mostly empty, or pass missing='pairwise' or 'em'."
        )
    if count < LEAST_COUNT:
        if count == n_rows:
            raise TooFewRowsError(
                f"PCA needs at least 2 rows that are complete and of non-zero weight, but got {n_rows} sample(s)."
            )
        raise TooFewRowsError(
            f"sample_weight sums to {count:.3g}, and must sum to at least 2. Weights are frequencies: rescale them, "
            "as in w * w.sum() / (w @ w), so that they add up to the effective sample size."
        )
    check_width(n_features, options)
    if (options.fixed_count or 0) > n_rows:
        raise TooFewRowsError(
            f"n_components={options.fixed_count} must be between 0 and min(n_samples, n_features), but "
            f"n_samples={n_rows}. Ask for fewer components."
        )
    if options.n_components == "mle" and count < n_features:
        raise TooFewRowsError(
            "n_components='mle' is only supported if n_samples >= n_features. Pass a count or a share."
        )

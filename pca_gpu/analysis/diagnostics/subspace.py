"""A model as the subspace that rows are measured against, for diagnostics and likelihoods alike."""

from collections.abc import Callable
from functools import wraps
from typing import TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from pca_gpu.core.accuracy import in_float32_range
from pca_gpu.core.maps import Subspace
from pca_gpu.core.model import Model

THIN_SHARE = 1e-6  # of the variance; a residual under it would lose its digits in float32
Result = TypeVar("Result")


def per_model(function: Callable[..., Result]) -> Callable[..., Result]:
    """Remember results for as long as their model lives, so that a loop over batches works each out once."""
    results: WeakKeyDictionary[Model, dict[tuple[object, ...], Result]] = WeakKeyDictionary()

    @wraps(function)
    def remembered(model: Model, *arguments: object) -> Result:
        known = results.setdefault(model, {})
        if arguments not in known:
            known[arguments] = function(model, *arguments)
        return known[arguments]

    return remembered


@per_model
def subspace_of(model: Model, dtype: np.dtype, resolution: float | None = None) -> Subspace:
    """The span of the components that have variance, measured in `dtype` if that is precise enough.

    With a relative `resolution`, a constant column's moves beyond it are measured apart, as drift.
    """
    n_axes = model.rank
    complete = model.is_complete
    components = model.components[:n_axes]
    deviations = np.sqrt(model.explained_variance[:n_axes, None])
    constant = np.flatnonzero((model.variance == 0) & model.used & (model.centring.gain > 0) & (resolution is not None))

    counted = np.ones(len(model.mean))  # 1 for each column that has a part in the residual
    if complete:
        counted[model.live] = 0
    if model.centered:
        counted[constant] = 0

    thin = not complete and model.residual_variance < THIN_SHARE * model.total_variance
    in_range = in_float32_range(np.sqrt(model.total_variance), allows_zero=False)
    float32_will_do = (
        dtype == np.float32 and in_range and not thin and model.projection(True, dtype).matrix.dtype == np.float32
    )
    return Subspace(
        model.mean,
        model.variance,
        model.centring,
        whitening=(components / deviations).T if n_axes else np.zeros((len(model.mean), 1)),
        axes=(components * deviations)[: 0 if complete else n_axes],
        counted=counted,
        constant=constant,
        tolerance=np.abs(model.mean[constant]) * (resolution or 0),
        precision="float32" if float32_will_do else "float64",
        thin=thin,
    )

"""Models of some of the genes, whose cells are still normalised by their totals over all genes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pca_gpu.core.arrays import Floats
from pca_gpu.core.model import Model
from pca_gpu.core.options import Options, PerFeature
from pca_gpu.core.preprocessing import Preprocessing
from pca_gpu.estimator.schema import Schema
from pca_gpu.estimator.scikit import PCA
from pca_gpu.fitting import driver
from pca_gpu.fitting.state import Fit
from pca_gpu.passes.apply import Application
from pca_gpu.passes.measure_rows import all_sizes
from pca_gpu.passes.row_maps import Scores
from pca_gpu.passes.rows import Rows
from pca_gpu.planning.devices import DeviceChoice
from pca_gpu.sources.base import Source

Places = NDArray[np.intp]


def fit_some_genes(pca: PCA, chosen: Source, genes: Places, whole: Source) -> Any:
    """Fit the `chosen` columns of the `whole`, and return the scores.

    New cells need their totals too, so `pca` becomes a model of all genes, in which the others have no weight.
    """
    options = pca._fit_options(Schema.of(chosen))
    assert options.preprocessing is not None
    options = replace(options, preprocessing=_sized(options.preprocessing, whole, options))
    fit, scores = driver.fit_and_score(chosen, options, None, pca.whiten)

    widen = partial(for_all_genes, genes=genes, n_genes=whole.n_features)
    weights = np.ones(len(genes)) if fit.model.feature_weight is None else fit.model.feature_weight
    model = _with_features(replace(fit.model, feature_weight=weights), widen)
    pca.feature_weight = widen(weights)
    if isinstance(options.standardize, PerFeature):
        pca.standardize = widen(options.standardize.values, others=1.0)
    schema = Schema.of(whole)
    options = replace(pca._fit_options(schema), preprocessing=model.preprocessing)
    pca._adopt(Fit.solved(model, None, options, fit.accuracy), schema)
    return scores


def scores_of_some_genes(pca: PCA, chosen: Source, genes: Places, whole: Source) -> Any:
    """The scores from the model's `genes` alone, which `chosen` holds. `whole` has all that count in a total."""
    options = pca._options()
    model = _with_features(pca._model, lambda values, others=0: values[genes])
    if model.preprocessing and model.preprocessing.normalize:
        model = replace(model, preprocessing=_sized(model.preprocessing, whole, options))
    return Application(Scores(model, pca.whiten), options).to_array(chosen)


def for_all_genes(values: Any, genes: Places, n_genes: int, others: float = 0.0) -> Floats:
    """A row for every gene, from rows for the chosen ones."""
    result = np.full((n_genes, *values.shape[1:]), others, values.dtype)
    result[genes] = values
    return result


def _sized(preprocessing: Preprocessing, whole: Source, options: Options) -> Preprocessing:
    """With the totals of these cells. Summing them is quicker where they lie than any upload."""
    backend_for = DeviceChoice(replace(options, device="auto"), _no_time)
    rows = Rows(whole, [], backend_for, "Summing the cells" if options.progress else None)
    return preprocessing.knowing(row_sizes=all_sizes(rows, preprocessing))


def _no_time(*_: object) -> float:
    return 0.0


def _with_features(model: Model, take: Callable[..., Any]) -> Model:
    """The model with `take` applied to all that it has for each feature, and without any cells' totals."""

    def taken(holder: object, zero_by_default: list[str], one_by_default: str) -> dict[str, Any]:
        defaults = dict.fromkeys(zero_by_default, 0.0) | {one_by_default: 1.0}
        held = {name: getattr(holder, name) for name in defaults}
        return {name: take(values, others=defaults[name]) for name, values in held.items() if values is not None}

    steps = model.preprocessing
    if steps is not None:
        steps = steps.knowing(**taken(steps.learned, ["shares", "low", "high"], "divisors"), row_sizes=None)
    vectors = taken(model, ["mean", "mean_remainder", "variance", "feature_weight", "empty"], "scale")
    return replace(model, **vectors, components=np.ascontiguousarray(take(model.components.T).T), preprocessing=steps)

"""Scoring cells with only some of the genes, while each is still normalised by its total over all of them."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from scipy.sparse import csr_array

from pca_gpu.anndata.references import cells_at, input_place
from pca_gpu.core.arrays import Block, Floats, Mask
from pca_gpu.core.features import ABSENT, Absence, Places, places_of
from pca_gpu.core.model import Model
from pca_gpu.core.options import Options, PerFeature
from pca_gpu.core.preprocessing import Preprocessing
from pca_gpu.estimator.schema import Schema
from pca_gpu.estimator.scikit import PCA
from pca_gpu.fitting import driver
from pca_gpu.fitting.state import Fit
from pca_gpu.passes.apply import Application
from pca_gpu.passes.row_maps import Scores
from pca_gpu.passes.row_sizes import all_sizes
from pca_gpu.passes.rows import Rows
from pca_gpu.planning.devices import DeviceChoice
from pca_gpu.sources.base import Partitioned, Rereadable, Source
from pca_gpu.sources.gene_matrix import GeneMatrix, gene_matrix_of
from pca_gpu.sources.mapped import with_na_as_nan
from pca_gpu.sources.wrappers import Selected

UNSCORED = Absence(
    kind="genes that the model uses",
    effect="They add nothing to the scores.",
    remedy="Pass all of its genes, with the same kind of names as the reference had, or fit the reference on the "
    "genes that the two share.",
    most_share=0.5,  # with more, the two sets of names are probably of different kinds
)
UNSUMMED = replace(UNSCORED, kind="genes that a cell's total is taken over", effect="The totals are over the others.")


def project(
    query: Any,
    model: PCA,
    *,
    use: Any = None,
    layer: str | None = None,
    key_added: str = "X_pca",
    dtype: DTypeLike = "float32",
) -> Any:
    """Score new cells with a fitted model, matching genes by name, and write ``query.obsm["X_pca"]``.

    The model does its own preprocessing, so give it the kind of values that it was fitted on, such as raw counts.
    Genes that it does not know are ignored, in each cell's total too. A gene that `query` lacks adds nothing to any
    score, as if every cell had the reference's mean there. That gives a warning, or an error if over half are absent.
    Under `normalize`, that goes for the genes outside the mask too, since each cell's total needs them.

    Parameters
    ----------
    query : AnnData
        Dense or sparse, in memory, backed by a file, or holding a Dask array.
    model : PCA
        From ``pca(adata, return_model=True)``, from `pca_gpu.load`, or from `PCA.fit` on an AnnData.
    use, layer : str, optional
        The matrix, as for `pca`. By default the layer of the fit if `query` has it, and otherwise ``query.X``.
    key_added : str
        The key of the scores in ``query.obsm``.
    dtype : dtype
        Of the scores.

    Returns
    -------
    array of shape (n_cells, n_components)
        The scores that were written.

    Examples
    --------
    >>> import anndata, numpy as np, pandas as pd, pca_gpu.anndata
    >>> counts = np.random.default_rng(0).poisson(3, (50, 4))
    >>> cells = anndata.AnnData(counts, var=pd.DataFrame(index=["Actb", "Cd4", "Cd8a", "Lyz2"]))
    >>> model = pca_gpu.anndata.pca(cells, 2, normalize=1e4, log1p=True, return_model=True)
    >>> pca_gpu.anndata.project(cells[:5, ::-1].copy(), model).shape
    (5, 2)
    """
    if not hasattr(query, "obsm"):
        raise TypeError(f"Expected an AnnData, got {type(query).__name__}. For a bare matrix, use model.transform.")
    _ = model.components_  # raises unless fitted
    is_default = use is None and layer is None
    cells = (
        gene_matrix_of(query, model._schema.dataset) if is_default else cells_at(query, input_place(use, layer, None))
    )
    if model._schema.feature_names and cells.names:
        scores = _matched_scores(model, cells)
    else:  # the columns are taken in order, and their number must agree
        scores = _scores(model, model._rows(cells._replace(names=None).source()))
    query.obsm[key_added] = scores.astype(dtype, copy=False)
    return query.obsm[key_added]


def _scores(model: PCA, rows: Source) -> Any:
    """The scores as `transform` gives them, but as an array whatever `set_output` has been told."""
    return Application(Scores(model._model, model.whiten), model._options()).to_array(rows)


def _matched_scores(pca: PCA, cells: GeneMatrix) -> Any:
    """The scores from those of the model's genes that the cells have."""
    model = pca._model
    known = pca._schema.feature_names or ()
    columns = places_of(known, cells.names or (), "genes")
    is_shared = (columns != ABSENT) & model.used
    is_used = model.used & (model.centring.gain > 0)

    def finding(absence: Absence, is_needed: Mask) -> str | None:
        return absence.finding("The query", list(compress(known, is_needed)), ~is_shared[is_needed])

    findings = [finding(UNSCORED, is_used), pca.normalize and finding(UNSUMMED, model.used)]
    if message := next(filter(None, findings), None):
        warnings.warn(message, stacklevel=3)

    genes = np.flatnonzero(is_used & is_shared)
    chosen = cells.source(columns[genes])
    pca._check_not_logged(chosen)
    chosen = with_na_as_nan(chosen, pca._schema.na_values)
    if len(genes) == len(known):
        return _scores(pca, chosen)
    options = pca._options()
    model = _with_features(model, lambda values, others=0: values[genes])
    if model.preprocessing and model.preprocessing.normalize:
        shared = with_na_as_nan(_streamed(cells, np.sort(columns[is_shared])), pca._schema.na_values)
        model = replace(model, preprocessing=_sized(model.preprocessing, shared, options))
    return Application(Scores(model, pca.whiten), options).to_array(chosen)


def _streamed(cells: GeneMatrix, columns: Places) -> Source:
    """These columns, with no copy of them all."""
    source = cells.source()
    if len(columns) == source.n_features:
        return source
    if isinstance(source, Rereadable) and not isinstance(source, Partitioned) and source.device == "cpu":
        return Selected(source, columns)
    return cells.source(columns)


def fit_some_genes(pca: PCA, cells: GeneMatrix, genes: Places) -> Any:
    """Fit these genes, and return the scores.

    New cells need their totals too, so `pca` becomes a model of all genes, in which the others have no weight.
    """
    chosen = cells.source(genes)
    whole = cells.source()
    options = pca._options_for(chosen)
    assert options.preprocessing is not None
    options = replace(options, preprocessing=_sized(options.preprocessing, whole, options))
    fit, scores = driver.fit_and_score(chosen, options, None, pca.whiten)

    widen = partial(for_all_genes, genes=genes, n_genes=whole.n_features)
    weights = np.ones(len(genes)) if fit.model.feature_weight is None else fit.model.feature_weight
    model = _with_features(replace(fit.model, feature_weight=weights), widen)
    if model.sample.parts:  # the rows that control limits come from
        rows, row_weights = model.sample.joined()
        rows = csr_array(rows)
        rows = csr_array((rows.data, genes[rows.indices], rows.indptr), (len(row_weights), whole.n_features))
        model = replace(model, sample=replace(model.sample, parts=(Block(rows, weights=row_weights),)))
    pca.feature_weight = widen(weights)
    if isinstance(options.standardize, PerFeature):
        pca.standardize = widen(options.standardize.values, others=1.0)
    schema = Schema.of(whole)
    options = replace(pca._fit_options(schema), preprocessing=model.preprocessing)
    pca._adopt(Fit.solved(model, None, options, fit.accuracy), schema)
    return scores


def for_all_genes(values: Any, genes: Places, n_genes: int, others: float = 0.0) -> Floats:
    """A row for every gene, from rows for the chosen ones."""
    result = np.full((n_genes, *values.shape[1:]), others, values.dtype)
    result[genes] = values
    return result


def _sized(preprocessing: Preprocessing, whole: Source, options: Options) -> Preprocessing:
    """The steps, with the totals of these cells. Summing them is quicker where they lie than any upload."""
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

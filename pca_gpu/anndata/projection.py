"""Placing new cells in the components of others."""

import warnings
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from pca_gpu.anndata.genes import scores_of_some_genes
from pca_gpu.anndata.places import input_place, matrix_at
from pca_gpu.core.arrays import Mask
from pca_gpu.estimator.scikit import PCA
from pca_gpu.passes.apply import Application
from pca_gpu.passes.row_maps import Scores
from pca_gpu.sources import as_source
from pca_gpu.sources.base import Partitioned, Rereadable, Source
from pca_gpu.sources.cells import cells_of, gene_names, genes_source
from pca_gpu.sources.mapped import with_na_as_nan
from pca_gpu.sources.wrappers import Selected

MOST_ABSENT = 0.5  # of the genes that a model uses; with more, the two sets of names are probably of different kinds
SHOWN_NAMES = 3


class _Genes(NamedTuple):
    """Some of a model's genes, with words for a message about those that are absent."""

    mask: Mask
    role: str
    effect: str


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
    if use is None and layer is None:
        matrix, names, is_logged = cells_of(query, model._schema.dataset)
        if is_logged:
            model._check_takes_logged()
    else:
        place = input_place(use, layer, None)
        matrix = matrix_at(query, place)
        names = None if place.attribute == "obsm" else gene_names(query)
    known = model._schema.feature_names
    if known is None or names is None:  # the columns are taken in order, and their number must agree
        scores = _scores(model, model._rows(matrix))
    else:
        scores = _matched_scores(model, matrix, names)
    query.obsm[key_added] = scores.astype(dtype, copy=False)
    return query.obsm[key_added]


def _scores(model: PCA, rows: Source) -> Any:
    """As `transform` gives them, but as an array whatever `set_output` has been told."""
    return Application(Scores(model._model, model.whiten), model._options()).to_array(rows)


def _matched_scores(model: PCA, matrix: Any, names: Any) -> Any:
    fitted = model._model
    known = np.array(model._schema.feature_names, object)
    columns = names.get_indexer(known)
    is_shared = (columns >= 0) & fitted.used
    is_used = fitted.used & (fitted.centring.gain > 0)
    checks = [_Genes(is_used, "that the model uses", "They add nothing to the scores.")]
    if model.normalize is not None:
        checks.append(_Genes(fitted.used, "that a cell's total is taken over", "The totals are over the others."))
    _check_absent(checks, known, is_shared, names)

    genes = np.flatnonzero(is_used & is_shared)
    chosen = genes_source(matrix, columns[genes], as_source)
    chosen.feature_names = tuple(known[genes])
    chosen = with_na_as_nan(chosen, model._schema.na_values)
    if len(genes) == len(known):
        return _scores(model, chosen)
    shared = with_na_as_nan(_streamed(matrix, np.sort(columns[is_shared]), names), model._schema.na_values)
    return scores_of_some_genes(model, chosen, genes, shared)


def _streamed(matrix: Any, columns: Any, names: Any) -> Source:
    """These columns, with no copy of them all."""
    source = as_source(matrix)
    if len(columns) < len(names):
        can_select = isinstance(source, Rereadable) and not isinstance(source, Partitioned) and source.device == "cpu"
        source = Selected(source, columns) if can_select else genes_source(matrix, columns, as_source)  # type: ignore[arg-type]
    source.feature_names = tuple(names[columns])
    return source


def _check_absent(checks: list[_Genes], known: Any, is_shared: Mask, names: Any) -> None:
    findings = []
    for genes in checks:
        absent = known[genes.mask & ~is_shared]
        if not len(absent):
            continue
        n_genes = np.count_nonzero(genes.mask)
        examples = list(absent[:SHOWN_NAMES])
        lacks = f"The query lacks {len(absent):,} of the {n_genes:,} genes {genes.role}, such as {examples}."
        if len(absent) > MOST_ABSENT * n_genes:
            raise ValueError(
                f"{lacks} Its own begin with {list(names[:SHOWN_NAMES])}. Pass all of its genes, with the same kind "
                "of names as the reference had, or fit the reference on the genes that the two share."
            )
        findings.append(f"{lacks} {genes.effect}")
    if findings:
        warnings.warn(findings[0], stacklevel=4)

"""PCA of single-cell data, in place of ``scanpy.pp.pca``."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from pca_gpu.anndata.projection import fit_some_genes, for_all_genes, project
from pca_gpu.anndata.references import Keys, Place, cells_at, input_place, is_reference, output_keys, place_of
from pca_gpu.core.arrays import Floats, to_host
from pca_gpu.estimator.fitted import view_of
from pca_gpu.estimator.scikit import PCA
from pca_gpu.sources.read_options import ReadOptions

__all__ = ["PcaResult", "pca", "project"]

N_COMPS = 50
HIGHLY_VARIABLE = "highly_variable"
SCANPY_SHORTCUTS = (None, "arpack", "randomized", "lobpcg", "tsqr")  # all give the one answer, so the plan chooses


class PcaResult(NamedTuple):
    """What ``out=True`` returns."""

    embedding: Any  # the scores
    loadings: Floats  # a row for each gene, of zeros if it was left out


def pca(
    adata: Any,
    n_comps: int | None = None,
    *,
    use: Any = None,
    mask: Any = ...,
    out: Any = False,
    zero_center: bool = True,
    normalize: str | float | None = None,
    log1p: bool = False,
    standardize: bool | str = False,
    clip: float | None = None,
    return_model: bool = False,
    dtype: DTypeLike = "float32",
    copy: bool = False,
    layer: str | None = None,
    obsm: str | None = None,
    mask_var: Any = ...,
    key_added: str | None = None,
    svd_solver: str | None = None,
    chunked: bool = False,
    chunk_size: int | None = None,
    rng: Any = None,
    return_info: bool = False,
    **params: Any,
) -> Any:
    """Write ``obsm["X_pca"]``, ``varm["PCs"]`` and ``uns["pca"]``, as ``scanpy.pp.pca`` does.

    Parameters
    ----------
    adata : AnnData
        Dense or sparse, in memory, backed by a file, or holding a Dask array.
    n_comps : int, optional
        By default 50, or one less than the number of cells or of genes if that is fewer.
    use : str or accessor, optional
        The matrix: "X", which is the default, "layers.NAME" or "obsm.NAME".
    mask : str, accessor, boolean array or None
        The genes to use, as in "var.NAME". By default ``var["highly_variable"]`` if there is one; None means all.
    out : bool, str, accessor or mapping
        "obsm.NAME" writes all three results under NAME, and a mapping gives places for "embedding" and "loadings".
        True returns those two, and writes nothing.
    zero_center : bool
        If False, a truncated SVD. Sparse data stays sparse either way.
    normalize : float, "total", "pearson" or None
        Scale each cell to this total or to the median total, as ``scanpy.pp.normalize_total`` would, or take Pearson
        residuals. The totals are over all genes, before the mask. No step changes the data.
    log1p : bool
        Then take ``log(1 + x)``, as ``scanpy.pp.log1p`` would.
    standardize : bool
        Then scale each gene to unit variance, as ``scanpy.pp.scale`` would. Each gene's centre and divisor go to
        ``var["pca_mean"]`` and ``var["pca_scale"]``.
    clip : float, optional
        Then limit the scaled values to plus or minus this, which is scanpy's `max_value`.
    return_model : bool
        Return the fitted `PCA`, for `project` or to save.
    dtype : dtype
        Of the scores.
    copy : bool
        Return a copy with the results, and leave `adata` as it is.
    layer, obsm, mask_var, key_added
        The older forms of `use`, `mask` and `out`, which take a bare NAME.
    svd_solver, chunked, chunk_size, rng, return_info
        Accepted as in scanpy. The result is always exact, and a backed matrix is always streamed.
    **params
        For `PCA`, such as `device`, `memory_limit` and `progress`.

    Returns
    -------
    None, AnnData, PcaResult, PCA or tuple
        The copy with `copy`, or the result with ``out=True``. With `return_model`, the model, or one of those and then
        the model.

    Examples
    --------
    >>> import anndata, numpy as np, pca_gpu.anndata
    >>> cells = anndata.AnnData(np.random.default_rng(0).poisson(3, (50, 20)))
    >>> pca_gpu.anndata.pca(cells, 5, normalize="total", log1p=True, standardize=True, clip=10)
    >>> cells.obsm["X_pca"].shape
    (50, 5)
    """
    if not hasattr(adata, "obsm"):
        raise TypeError(f"Expected an AnnData, got {type(adata).__name__}. For a bare matrix, use pca_gpu.PCA.")
    place = input_place(use, layer, obsm)
    keys = output_keys(out, key_added)
    mask = _chosen_mask(adata, place, mask, mask_var)
    adata = adata.copy() if copy else adata
    cells = cells_at(adata, place)
    n_columns = cells.matrix.shape[1]
    of_genes = place.attribute != "obsm"
    genes = _chosen_genes(adata, mask) if of_genes else np.arange(n_columns)
    if n_comps is None:
        n_comps = min(N_COMPS, adata.n_obs - 1, len(genes) - 1)
    solver = "auto" if svd_solver in SCANPY_SHORTCUTS else str(svd_solver)
    steps: dict[str, Any] = {"normalize": normalize, "log1p": log1p, "standardize": standardize, "clip": clip}
    model = PCA(n_comps, center=zero_center, svd_solver=solver, **steps, **params)
    if normalize is None or len(genes) == n_columns:
        scores = model.set_output(transform="default").fit_transform(cells.source(genes))
    else:
        scores = fit_some_genes(model, cells, genes)
    if place.attribute == "layers":
        model._schema = replace(model._schema, read_options=ReadOptions(dataset=f"layers/{place.key}"))

    # A model that normalises has every gene as a feature.
    features = np.arange(n_columns) if model.n_features_in_ == n_columns else genes
    loadings = for_all_genes(model.components_.T, features, n_columns)
    result = PcaResult(scores.astype(dtype, copy=False), loadings)
    if out is True:
        return (result, model) if return_model else result
    variance, ratio = _variances(model, scores)
    summary = {"params": _params(model, place, mask), "variance": variance, "variance_ratio": ratio}
    adata.obsm[keys.scores] = result.embedding
    if of_genes:
        if keys.loadings is not None:
            adata.varm[keys.loadings] = loadings
        _write_scaling(adata, keys, model, features)
    else:  # the columns are not genes, so what describes them cannot go beside the genes
        summary["components"] = loadings
        if model.scale_ is not None:
            summary |= {"mean": model.mean_.copy(), "scale": model.scale_.copy()}
    adata.uns[keys.summary] = summary
    if return_model:
        return (adata, model) if copy else model
    return adata if copy else None


def _chosen_mask(adata: Any, place: Place, mask: Any, mask_var: Any) -> str | np.ndarray | None:
    """The name of a column of `var`, an array, or None for all genes. An argument that was not given is ``...``."""
    if mask is ...:
        mask = mask_var
    elif mask_var is not ...:
        raise TypeError("Pass either `mask` or `mask_var`, not both.")
    elif isinstance(mask, str):
        mask = place_of(mask, "mask", ("var",)).key

    if mask is ...:
        return HIGHLY_VARIABLE if HIGHLY_VARIABLE in adata.var and place.attribute != "obsm" else None
    if mask is not None and place.attribute == "obsm":
        raise ValueError("A mask chooses genes, which the columns of an `obsm` array are not. Leave the mask out.")
    if mask is None or isinstance(mask, str):
        return mask
    return place_of(mask, "mask", ("var",)).key if is_reference(mask) else np.array(mask)


def _chosen_genes(adata: Any, mask: str | np.ndarray | None) -> NDArray[np.intp]:
    if mask is None:
        return np.arange(adata.n_vars)
    if isinstance(mask, str) and mask not in adata.var:
        raise ValueError(f"adata.var has no column {mask!r}. Add it, or pass mask=None to use all genes.")
    chosen = np.asarray(adata.var[mask] if isinstance(mask, str) else mask)
    if chosen.dtype != bool or chosen.shape != (adata.n_vars,):
        raise ValueError(
            f"The mask must hold True or False for each of the {adata.n_vars} genes, "
            f"but has dtype {chosen.dtype} and shape {chosen.shape}."
        )
    if not chosen.any():
        raise ValueError("The mask selects no genes. Pass mask=None to use them all.")
    return np.flatnonzero(chosen)


def _write_scaling(adata: Any, keys: Keys, model: PCA, genes: NDArray[np.intp]) -> None:
    """Put the means and divisors in `var`, where they stay with their genes when those are chosen or sorted."""
    mean_column = f"{keys.summary}_mean"
    scale_column = f"{keys.summary}_scale"
    if model.scale_ is not None:
        adata.var[mean_column] = for_all_genes(model.mean_, genes, adata.n_vars)
        adata.var[scale_column] = for_all_genes(model.scale_, genes, adata.n_vars, others=1.0)
    elif adata.uns.get(keys.summary, {}).get("params", {}).get("standardize"):
        # Those of the run that this one replaces do not belong to the new loadings.
        adata.var = adata.var.drop(columns=[mean_column, scale_column], errors="ignore")


def _params(model: PCA, place: Place, mask: str | np.ndarray | None) -> dict[str, Any]:
    """The record of the arguments, under scanpy's names."""
    params = {
        "zero_center": model.center,
        "use_highly_variable": isinstance(mask, str) and mask == HIGHLY_VARIABLE,
        "mask_var": mask,
    }
    if place.key:
        params["layer" if place.attribute == "layers" else "obsm"] = place.key
    if model.scale_ is not None:
        params["standardize"] = model.standardize if isinstance(model.standardize, str) else True
    return params | {name: value for name in ("normalize", "log1p", "clip") if (value := getattr(model, name))}


def _variances(model: PCA, scores: Any) -> tuple[Floats, Floats]:
    """Each component's variance and its share of the total."""
    if model.center:
        return model.explained_variance_.copy(), model.explained_variance_ratio_
    # For a truncated SVD scanpy gives the variance of the scores about their own mean, with divisor n.
    variance = np.asarray(to_host(scores.var(axis=0, dtype=np.float64)))
    gene_variances = model.var_ * view_of(model).model.centring.gain ** 2
    total = gene_variances.sum() * (1 - 1 / model.n_samples_)
    return variance, variance / total

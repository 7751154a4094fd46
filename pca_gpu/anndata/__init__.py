"""PCA of single-cell data, in place of ``scanpy.pp.pca``."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from pca_gpu.anndata.places import Keys, Place, input_place, is_reference, output_keys, place_of
from pca_gpu.core.arrays import Floats, to_host
from pca_gpu.estimator.scikit import PCA
from pca_gpu.sources import as_source
from pca_gpu.sources.base import Source
from pca_gpu.sources.cells import genes_source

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
    standardize: bool = False,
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
    standardize : bool
        Scale each gene to unit variance, as ``scanpy.pp.scale`` would first, without changing the data. Each gene's
        centre and divisor go to ``var["pca_mean"]`` and ``var["pca_scale"]``, by which new cells can be scaled.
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
    """
    if not hasattr(adata, "obsm"):
        raise TypeError(f"Expected an AnnData, got {type(adata).__name__}. For a bare matrix, use pca_gpu.PCA.")
    place = input_place(use, layer, obsm)
    keys = output_keys(out, key_added)
    mask = _chosen_mask(adata, place, mask, mask_var)
    genes = _chosen_genes(adata, mask)
    adata = adata.copy() if copy else adata
    rows = _rows(adata, place, genes)
    if n_comps is None:
        n_comps = min(N_COMPS, adata.n_obs - 1, rows.n_features - 1)
    solver = "auto" if svd_solver in SCANPY_SHORTCUTS else str(svd_solver)
    model = PCA(n_comps, center=zero_center, standardize=standardize, svd_solver=solver, **params)
    scores = model.set_output(transform="default").fit_transform(rows)

    of_genes = place.attribute != "obsm"
    loadings = _for_all_genes(model.components_.T, genes, adata.n_vars) if of_genes else model.components_.T.copy()
    result = PcaResult(scores.astype(dtype, copy=False), loadings)
    if out is True:
        return result
    variance, ratio = _variances(model, scores)
    summary = {"params": _params(model, place, mask), "variance": variance, "variance_ratio": ratio}
    adata.obsm[keys.scores] = result.embedding
    if of_genes:
        if keys.loadings is not None:
            adata.varm[keys.loadings] = loadings
        _write_scaling(adata, keys, model, genes)
    else:  # the columns are not genes, so what describes them cannot go beside the genes
        summary["components"] = loadings
        if model.scale_ is not None:
            summary |= {"mean": model.mean_.copy(), "scale": model.scale_.copy()}
    adata.uns[keys.summary] = summary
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


def _rows(adata: Any, place: Place, genes: NDArray[np.intp]) -> Source:
    if place.attribute == "obsm":
        if place.key not in adata.obsm:
            raise ValueError(f"adata.obsm has no array {place.key!r}. It has {list(adata.obsm)}.")
        return as_source(adata.obsm[place.key])
    layers = list(filter(None, adata.layers))
    if place.attribute == "layers" and place.key not in layers:
        raise ValueError(f"adata has no layer {place.key!r}. Its layers are {layers}.")
    matrix = adata.layers[place.key] if place.key else adata.X
    if matrix is None:
        raise ValueError(f"adata.X is empty. Pass one of the layers {layers} as `layer`.")
    source = genes_source(matrix, genes, as_source)
    source.feature_names = tuple(adata.var_names[genes])  # so that an error names the gene
    return source


def _for_all_genes(values: Floats, genes: NDArray[np.intp], n_genes: int, others: float = 0.0) -> Floats:
    """A row for every gene, from rows for the chosen ones."""
    result = np.full((n_genes, *values.shape[1:]), others)
    result[genes] = values
    return result


def _write_scaling(adata: Any, keys: Keys, model: PCA, genes: NDArray[np.intp]) -> None:
    """These go in `var`, so that they stay with their genes, as the loadings do, when genes are chosen or sorted."""
    mean_column = f"{keys.summary}_mean"
    scale_column = f"{keys.summary}_scale"
    if model.scale_ is not None:
        adata.var[mean_column] = _for_all_genes(model.mean_, genes, adata.n_vars)
        adata.var[scale_column] = _for_all_genes(model.scale_, genes, adata.n_vars, others=1.0)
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
    if model.standardize:
        params["standardize"] = True
    return params


def _variances(model: PCA, scores: Any) -> tuple[Floats, Floats]:
    """Each component's variance and its share of the total."""
    if model.center:
        return model.explained_variance_.copy(), model.explained_variance_ratio_
    # For a truncated SVD scanpy gives the variance of the scores about their own mean, with divisor n.
    variance = np.asarray(to_host(scores.var(axis=0, dtype=np.float64)))
    gene_variances = model.var_ if model.scale_ is None else model.var_ / model.scale_**2
    total = gene_variances.sum() * (1 - 1 / model.n_samples_)
    return variance, variance / total

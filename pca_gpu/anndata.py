"""PCA of single-cell data, in place of ``scanpy.pp.pca``."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from pca_gpu.core.arrays import Floats, to_host
from pca_gpu.estimator.scikit import PCA
from pca_gpu.sources import as_source
from pca_gpu.sources.sliced import OpenArray
from pca_gpu.sources.wrapped import Selected

N_COMPS = 50
HIGHLY_VARIABLE = "highly_variable"
SCANPY_SHORTCUTS = (None, "arpack", "randomized", "lobpcg", "tsqr")  # all give the one answer, so the plan chooses


def pca(
    adata: Any,
    n_comps: int | None = None,
    *,
    layer: str | None = None,
    mask_var: Any = ...,
    zero_center: bool = True,
    standardize: bool = False,
    key_added: str | None = None,
    dtype: DTypeLike = "float32",
    copy: bool = False,
    svd_solver: str | None = None,
    chunked: bool = False,
    chunk_size: int | None = None,
    **params: Any,
) -> Any:
    """Write ``obsm["X_pca"]``, ``varm["PCs"]`` and ``uns["pca"]``, as ``scanpy.pp.pca`` does.

    Parameters
    ----------
    adata : AnnData
        Dense or sparse, in memory, backed by a file, or holding a Dask array.
    n_comps : int, optional
        By default 50, or one less than the number of cells or of genes if that is fewer.
    layer : str, optional
        The layer to use in place of ``X``.
    mask_var : str, boolean array or None
        The genes to use. By default ``var["highly_variable"]`` if there is one; None means all.
    zero_center : bool
        If False, a truncated SVD. Sparse data stays sparse either way.
    standardize : bool
        Scale each gene to unit variance, as ``scanpy.pp.scale`` would first, without changing the data.
    key_added : str, optional
        The key for all three results.
    dtype : dtype
        Of the scores.
    copy : bool
        Return a copy with the results, and leave `adata` as it is.
    svd_solver, chunked, chunk_size
        Accepted as in scanpy. The result is always exact, and a backed matrix is always streamed.
    **params
        For `PCA`, such as `device`, `memory_limit` and `progress`.
    """
    if not hasattr(adata, "obsm"):
        raise TypeError(f"Expected an AnnData, got {type(adata).__name__}. For a bare matrix, use pca_gpu.PCA.")
    if mask_var is ...:
        mask_var = HIGHLY_VARIABLE if HIGHLY_VARIABLE in adata.var else None
    genes = _chosen_genes(adata, mask_var)
    adata = adata.copy() if copy else adata
    rows = _rows(adata, layer, genes)
    if n_comps is None:
        n_comps = min(N_COMPS, adata.n_obs - 1, len(genes) - 1)
    solver = "auto" if svd_solver in SCANPY_SHORTCUTS else str(svd_solver)
    model = PCA(n_comps, center=zero_center, standardize=standardize, svd_solver=solver, **params)
    scores = model.set_output(transform="default").fit_transform(rows)

    loadings = np.zeros((adata.n_vars, model.n_components_))
    loadings[genes] = model.components_.T
    variance, ratio = _variances(model, scores)
    used = {
        "zero_center": zero_center,
        "use_highly_variable": isinstance(mask_var, str) and mask_var == HIGHLY_VARIABLE,
        "mask_var": mask_var if mask_var is None or isinstance(mask_var, str) else np.array(mask_var, bool),
    }
    used |= {name: value for name, value in (("layer", layer), ("standardize", standardize)) if value}
    adata.obsm[key_added or "X_pca"] = scores.astype(dtype, copy=False)
    adata.varm[key_added or "PCs"] = loadings
    adata.uns[key_added or "pca"] = {"params": used, "variance": variance, "variance_ratio": ratio}
    return adata if copy else None


def _chosen_genes(adata: Any, mask_var: Any) -> NDArray[np.intp]:
    if mask_var is None:
        return np.arange(adata.n_vars)
    if isinstance(mask_var, str) and mask_var not in adata.var:
        raise ValueError(f"adata.var has no column {mask_var!r}. Add it, or pass mask_var=None to use all genes.")
    mask = np.asarray(adata.var[mask_var] if isinstance(mask_var, str) else mask_var)
    if mask.dtype != bool or mask.shape != (adata.n_vars,):
        raise ValueError(
            f"mask_var must hold True or False for each of the {adata.n_vars} genes, "
            f"but has dtype {mask.dtype} and shape {mask.shape}."
        )
    if not mask.any():
        raise ValueError("mask_var selects no genes. Pass mask_var=None to use them all.")
    return np.flatnonzero(mask)


def _rows(adata: Any, layer: str | None, genes: NDArray[np.intp]) -> Any:
    """The chosen genes: copied out once from a matrix in memory, and block by block from one in a file."""
    if layer is not None and layer not in adata.layers:
        raise ValueError(f"adata has no layer {layer!r}. Its layers are {list(filter(None, adata.layers))}.")
    matrix = adata.X if layer is None else adata.layers[layer]
    if matrix is None:
        raise ValueError(f"adata.X is empty. Pass one of the layers {list(filter(None, adata.layers))} as `layer`.")
    source = as_source(matrix)
    if len(genes) < adata.n_vars and isinstance(source, OpenArray):
        source = Selected(source, genes)
    elif len(genes) < adata.n_vars:
        source = as_source(matrix.take(genes, axis=1) if type(matrix) is np.ndarray else matrix[:, genes])
    source.feature_names = tuple(adata.var_names[genes])  # so that an error names the gene
    return source


def _variances(model: PCA, scores: Any) -> tuple[Floats, Floats]:
    """Each component's variance and its share of the total."""
    if model.center:
        return model.explained_variance_.copy(), model.explained_variance_ratio_
    # For a truncated SVD scanpy gives the variance of the scores about their own mean, with divisor n.
    variance = np.asarray(to_host(scores.var(axis=0, dtype=np.float64)))
    total = (model.var_ / (1 if model.scale_ is None else model.scale_**2)).sum() * (1 - 1 / model.n_samples_)
    return variance, variance / total

"""An AnnData object: cells by genes, with the genes' names as the feature names."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pca_gpu.sources.base import Opener, Source
from pca_gpu.sources.files.open_arrays import BackedRows, OpenArray
from pca_gpu.sources.wrappers import Selected


class GeneMatrix(NamedTuple):
    matrix: Any
    names: Any  # of its genes, as from `gene_names`
    is_logged: bool = False  # as in `Origin`


def cells_of(adata: Any, dataset: str | None) -> GeneMatrix:
    """The matrix that an .h5ad file has under this name or, if there is none, ``adata.X``."""
    group, _, key = (dataset or "").strip("/").partition("/")
    if group == "layers" and key in adata.layers:
        return GeneMatrix(adata.layers[key], gene_names(adata))
    if group == "raw" and adata.raw is not None:
        return GeneMatrix(adata.raw.X, gene_names(adata.raw))
    if adata.X is None:
        raise ValueError("This AnnData's X is empty. Pass one of its layers, as in adata.layers['counts'].")
    return GeneMatrix(adata.X, gene_names(adata), is_logged=group != "X" and "log1p" in adata.uns)


def cells_source(
    adata: Any, as_source: Opener, wanted: Sequence[str] | None = None, dataset: str | None = None
) -> Source:
    """The matrix of `cells_of`. If it has all the `wanted` genes, then only those, in that order."""
    matrix, names, is_logged = cells_of(adata, dataset)
    genes = np.arange(matrix.shape[1])
    if wanted and names is not None:
        found = names.get_indexer(list(wanted))
        if (found >= 0).all():
            genes = found
    source = genes_source(matrix, genes, as_source)
    source.origin = replace(source.origin, is_logged=is_logged, index=adata.obs_names)
    source.feature_names = None if names is None else tuple(names[genes])
    return source


def genes_source(matrix: Any, genes: NDArray[np.intp], as_source: Opener) -> Source:
    """These columns: copied out once from a matrix in memory, and block by block from one in a file."""
    source = as_source(matrix)
    if np.array_equal(genes, np.arange(source.n_features)):
        return source
    if isinstance(source, OpenArray | BackedRows):
        return Selected(source, genes)
    return as_source(matrix.take(genes, axis=1) if type(matrix) is np.ndarray else matrix[:, genes])


def gene_names(adata: Any) -> Any:
    """A pandas index, made unique as for an .h5ad file. None if AnnData only numbered the genes, for want of names."""
    from anndata.utils import make_index_unique

    if all(name == str(number) for number, name in enumerate(adata.var_names)):
        return None
    return make_index_unique(adata.var_names.astype(str))

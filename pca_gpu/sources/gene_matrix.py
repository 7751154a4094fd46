"""An AnnData object: cells by genes, with the genes' names as the feature names."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from pca_gpu.core.features import ABSENT, Places, places_of
from pca_gpu.sources import as_source
from pca_gpu.sources.base import Source
from pca_gpu.sources.files.open_arrays import BackedRows, OpenArray
from pca_gpu.sources.wrappers import Selected


class GeneMatrix(NamedTuple):
    """One of an AnnData's matrices of cells by genes."""

    matrix: Any
    names: tuple[str, ...] | None  # of its genes
    is_logged: bool = False  # whether it is `X`, taken by default, and scanpy has noted `log1p` in `uns`

    def source(self, genes: Places | None = None) -> Source:
        """A source of the columns in `genes`, or of all. They are copied once from memory, or by blocks from a file."""
        matrix = self.matrix
        source = as_source(matrix)
        if genes is None or np.array_equal(genes, np.arange(source.n_features)):
            genes = np.arange(source.n_features)
        elif isinstance(source, OpenArray | BackedRows):
            source = Selected(source, genes)
        else:
            source = as_source(matrix.take(genes, axis=1) if type(matrix) is np.ndarray else matrix[:, genes])
        source.origin = replace(source.origin, is_logged=self.is_logged)
        source.feature_names = self.names and tuple(self.names[gene] for gene in genes)
        return source


def gene_matrix_of(adata: Any, dataset: str | None) -> GeneMatrix:
    """The matrix that `dataset` names, as "layers/NAME" or "raw/X". If there is no such matrix, it is ``adata.X``."""
    group, _, key = (dataset or "").strip("/").partition("/")
    if group == "layers" and key in adata.layers:
        return GeneMatrix(adata.layers[key], gene_names(adata))
    if group == "raw" and adata.raw is not None:
        return GeneMatrix(adata.raw.X, gene_names(adata.raw))
    if adata.X is None:
        raise ValueError("This AnnData's X is empty. Pass one of its layers, as in adata.layers['counts'].")
    return GeneMatrix(adata.X, gene_names(adata), is_logged=group != "X" and "log1p" in adata.uns)


def anndata_source(adata: Any, wanted: Sequence[str] | None = None, dataset: str | None = None) -> Source:
    """The matrix of `gene_matrix_of`. If it has all the `wanted` genes, then only those, in that order."""
    cells = gene_matrix_of(adata, dataset)
    genes = places_of(wanted, cells.names, "genes") if wanted and cells.names else None
    source = cells.source(None if genes is None or ABSENT in genes else genes)
    source.origin = replace(source.origin, index=adata.obs_names)
    return source


def gene_names(adata: Any) -> tuple[str, ...] | None:
    """The genes' names, made unique as for an .h5ad file. None if AnnData only numbered them, for want of names."""
    from anndata.utils import make_index_unique

    if all(name == str(number) for number, name in enumerate(adata.var_names)):
        return None
    return tuple(make_index_unique(adata.var_names.astype(str)))

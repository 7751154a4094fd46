"""The former name of `gene_matrix`, until its importer has moved."""

from typing import Any

from pca_gpu.sources.base import Source
from pca_gpu.sources.gene_matrix import anndata_source


def cells_source(adata: Any, as_source: Any, wanted: Any = None, dataset: str | None = None) -> Source:
    return anndata_source(adata, wanted, dataset)

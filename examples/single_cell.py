"""PCA of a sparse cells-by-genes matrix that stays in its .h5ad file. Needs the anndata extra."""

import tempfile
from pathlib import Path

import anndata
import numpy as np
from scipy.sparse import csr_matrix

import pca_gpu.anndata

rng = np.random.default_rng(0)
cell_types = rng.integers(4, size=1000)
expression = np.log1p(rng.poisson(rng.gamma(0.2, 1, (4, 1000))[cell_types]), dtype=np.float32)
cells = anndata.AnnData(csr_matrix(expression))
cells.var["highly_variable"] = expression.var(axis=0) > np.median(expression.var(axis=0))

with tempfile.TemporaryDirectory() as folder:
    cells.write_h5ad(Path(folder, "cells.h5ad"))
    adata = anndata.read_h5ad(Path(folder, "cells.h5ad"), backed="r")
    pca_gpu.anndata.pca(adata, n_comps=10, standardize=True)
    adata.file.close()

print("Scores:", adata.obsm["X_pca"].shape, "loadings:", adata.varm["PCs"].shape)
print("Four cell types stand out in three components:", adata.uns["pca"]["variance_ratio"][:5].round(3))

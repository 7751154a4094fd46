import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from pca_gpu import PCA, read
from pca_gpu.anndata import pca
from pca_gpu.sources import sliced
from tests.reference import assert_exact, assert_same_model

anndata = pytest.importorskip("anndata")
FORMS = {"dense": np.asarray, "csr": sparse.csr_matrix, "csc": sparse.csc_matrix}


def cells(form="csr", n=300, d=80):
    """Log counts of five kinds of cell, with every third gene left out of the highly variable ones."""
    rng = np.random.default_rng(0)
    counts = rng.poisson(rng.gamma(0.3, 1, (5, d))[rng.integers(5, size=n)] + 0.05).astype("f4")
    adata = anndata.AnnData(FORMS[form](np.log1p(counts)), layers={"counts": FORMS[form](counts)})
    adata.obs_names, adata.var_names = [f"00{row}" for row in range(n)], [f"gene{column}" for column in range(d)]
    adata.var["highly_variable"], adata.var["even"] = np.arange(d) % 3 > 0, np.arange(d) % 2 == 0
    return adata


def saved(adata, path):
    adata.write_h5ad(path)
    return path


def assert_same_results(found, wanted, key=None):
    scores, loadings, summary = key or "X_pca", key or "PCs", key or "pca"
    assert found.obsm[scores].dtype == wanted.obsm[scores].dtype
    assert_allclose(found.obsm[scores], wanted.obsm[scores], atol=1e-4)
    assert_allclose(found.varm[loadings], wanted.varm[loadings], atol=1e-5)
    assert found.uns[summary].keys() == wanted.uns[summary].keys()
    for name in ("variance", "variance_ratio"):
        assert_allclose(found.uns[summary][name], wanted.uns[summary][name], rtol=1e-5)


@pytest.fixture(scope="module")
def scanpy():
    return pytest.importorskip("scanpy")


@pytest.fixture(autouse=True)
def short_slices(monkeypatch):
    monkeypatch.setattr(sliced, "BLOCK_BYTES", 10_000)


def in_float64(adata):
    adata.X, adata.layers["counts"] = adata.X.astype("f8"), adata.layers["counts"].astype("f8")
    return adata


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"n_comps": 7, "mask_var": None, "dtype": "float64"},
        {"n_comps": 7, "mask_var": "even", "layer": "counts", "key_added": "mine"},
        {"n_comps": 7, "zero_center": False, "svd_solver": "arpack"},
    ],
    ids=str,
)
def test_the_results_are_scanpys(scanpy, form, options):
    ours, theirs = in_float64(cells(form)), in_float64(cells(form))
    assert pca(ours, **options) is None
    scanpy.pp.pca(theirs, **options)
    assert_same_results(ours, theirs, options.get("key_added"))
    key = options.get("key_added", "pca")
    assert ours.uns[key]["params"] == theirs.uns[key]["params"]


def test_standardize_is_scale_then_pca(scanpy, device):
    ours, theirs = cells(), in_float64(cells("dense"))
    pca(ours, 4, standardize=True, device=device)
    scanpy.pp.scale(theirs)
    scanpy.pp.pca(theirs, 4)
    assert_same_results(ours, theirs)
    assert (ours.X != cells().X).nnz == 0


def test_a_small_matrix_gets_scanpys_count(scanpy):
    ours, theirs = cells(n=20), cells(n=20)
    pca(ours)
    scanpy.pp.pca(theirs)
    assert ours.obsm["X_pca"].shape == theirs.obsm["X_pca"].shape


def test_a_copy_is_returned_and_can_be_saved(tmp_path):
    adata = cells()
    result = pca(adata, 5, mask_var=adata.var["even"], copy=True)
    assert not adata.obsm and not adata.uns
    assert not result.varm["PCs"][1::2].any()
    assert_same_results(anndata.read_h5ad(saved(result, tmp_path / "cells.h5ad")), result)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("shape", [(300, 80), (25, 600)], ids=str)
@pytest.mark.parametrize("mask_var", ["even", None])
def test_a_backed_file_gives_the_same(tmp_path, form, shape, mask_var):
    adata = cells(form, *shape)
    backed = anndata.read_h5ad(saved(adata, tmp_path / "cells.h5ad"), backed="r")
    for each in (adata, backed):
        pca(each, 4, mask_var=mask_var)
    assert_same_results(backed, adata)


@pytest.mark.parametrize("form", FORMS)
def test_a_backed_matrix_is_never_held_whole(tmp_path, monkeypatch, form):
    monkeypatch.setattr(sliced, "BLOCK_BYTES", 500_000)
    values = np.random.default_rng(0).random((60_000, 100), "f4")
    backed = anndata.read_h5ad(saved(anndata.AnnData(FORMS[form](values)), tmp_path / "cells.h5ad"), backed="r")
    PCA(2).fit(backed)  # loads the kernels
    tracemalloc.start()
    model = PCA(2).fit(backed.X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < values.nbytes / 2
    assert_exact(model, values)


def test_a_dask_matrix_gives_lazy_scores():
    da = pytest.importorskip("dask.array")
    adata, lazy = cells(), cells()
    lazy.X = da.from_array(lazy.X, chunks=(70, -1), asarray=False)
    for each in (adata, lazy):
        pca(each, 4)
    lazy.obsm["X_pca"] = lazy.obsm["X_pca"].compute()
    assert_same_results(lazy, adata)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask_var": "absent"}, "no column 'absent'"),
        ({"mask_var": np.arange(80)}, "True or False"),
        ({"mask_var": np.ones(79, bool)}, "each of the 80 genes"),
        ({"mask_var": np.zeros(80, bool)}, "no genes"),
        ({"layer": "absent"}, r"layers are \['counts'\]"),
        ({"n_comps": 70}, "fewer components"),
        ({}, "NaN.*row 7, column 'gene5'"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(options, message):
    adata = cells("dense")
    adata.X[7, 5] = np.nan
    with pytest.raises(ValueError, match=message):
        pca(adata, **options)
    assert not adata.obsm and not adata.varm and not adata.uns


@pytest.mark.parametrize("form", FORMS)
def test_a_path_is_read_with_its_names(tmp_path, form):
    adata = cells(form)
    path = saved(adata, tmp_path / "cells.h5ad")
    model = PCA(4).fit(path)
    assert_exact(model, adata.X)
    assert_array_equal(model.feature_names_in_, adata.var_names)
    source = read(path, dataset="layers/counts", columns=["gene9", "gene2", "gene4"])
    assert_exact(PCA(2).fit(source), adata.layers["counts"][:, [9, 2, 4]])
    assert_exact(PCA(2).fit(pickle.loads(pickle.dumps(source))), adata.layers["counts"][:, [9, 2, 4]])
    saved(adata, path)  # the file was closed


def test_files_are_matched_by_gene(tmp_path):
    adata = in_float64(cells())
    paths = [saved(adata[:100].copy(), tmp_path / "1.h5ad"), saved(adata[100:, ::-1].copy(), tmp_path / "2.h5ad")]
    assert_same_model(PCA(4).fit(paths), PCA(4).fit(adata))


def test_the_command_line_carries_the_cell_names(tmp_path):
    import polars as pl

    from pca_gpu.cli import main

    adata, out = cells(), tmp_path / "scores.parquet"
    with pytest.raises(SystemExit, match="0"):
        main(["fit", str(saved(adata, tmp_path / "cells.h5ad")), "-k", "3", "--scores", str(out)])
    scores = pl.read_parquet(out)
    assert scores["obs_names"].to_list() == list(adata.obs_names)
    assert_allclose(scores.select("PC1", "PC2", "PC3"), PCA(3).fit_transform(adata.X), atol=1e-4)


def test_a_bad_file_is_named(tmp_path):
    import h5py

    path = saved(cells(), tmp_path / "cells.h5ad")
    with pytest.raises(ValueError, match=r"no matrix 'counts'\. It has 'X', 'layers/counts'"):
        read(path, dataset="counts")
    with h5py.File(path, "r+") as file:
        file["X/indices"][-1] = 10**6
    with pytest.raises(ValueError, match=r"cells\.h5ad cannot be read"):
        PCA(2).fit(path)
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(ValueError, match=r"cells\.h5ad cannot be read"):
        PCA(2).fit(path)

"""From raw counts to scores, and new cells, against scanpy."""

import dask
import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from pca_gpu import PCA, load
from pca_gpu.anndata import pca, project
from tests.test_anndata import anndata, assert_same_results, cells, saved, scanpy, short_slices  # noqa: F401

SCALED = {"normalize": "total", "log1p": True, "standardize": True, "clip": 3}
pytestmark = pytest.mark.filterwarnings("ignore:zero-centering a sparse")


def raw(form="csr", n=300, d=80):
    adata = cells(form, n, d)
    adata.X = adata.layers.pop("counts")
    return adata


def by_scanpy(scanpy, adata, normalize, log1p=False, standardize=False, clip=None, zero_center=True):
    adata = adata.copy()
    adata.X = sparse.csr_array(adata.X).toarray().astype("f8")
    if normalize == "pearson":
        scanpy.experimental.pp.normalize_pearson_residuals(adata, clip=clip)
    else:
        scanpy.pp.normalize_total(adata, target_sum=None if normalize == "total" else normalize)
    if log1p:
        scanpy.pp.log1p(adata)
    if standardize:
        scanpy.pp.scale(adata, max_value=clip, zero_center=zero_center)
    scanpy.pp.pca(adata, 4, zero_center=zero_center, svd_solver="arpack")
    return adata


@pytest.mark.parametrize("shape", [(300, 80), (40, 600)])
@pytest.mark.parametrize(
    ("form", "recipe"),
    [
        ("csr", SCALED),
        ("dense", SCALED | {"zero_center": False}),
        ("csc", {"normalize": 1e4, "log1p": True}),
        ("csr", {"normalize": "pearson"}),
        ("dense", {"normalize": "pearson", "clip": 2}),
    ],
    ids=str,
)
def test_raw_counts_give_what_scanpy_gives(scanpy, device, shape, form, recipe):
    adata = raw(form, *shape)
    adata = adata[:, np.asarray(adata.X.sum(axis=0)).ravel() > 0].copy()  # scanpy's residuals would be NaN there
    before = adata.X.copy()
    expected = by_scanpy(scanpy, adata, **recipe)
    pca(adata, 4, device=device, **recipe)
    assert_same_results(adata, expected)
    assert (before != adata.X).sum() == 0


@pytest.mark.parametrize("recipe", [SCALED, {"normalize": "pearson"}], ids=str)
def test_backed_and_lazy_counts(recipe, tmp_path):
    adata = raw()
    path = saved(adata, tmp_path / "cells.h5ad")
    model = pca(adata, 4, return_model=True, **recipe)
    backed = anndata.read_h5ad(path, backed="r")
    lazy = anndata.AnnData(da.from_array(adata.X.toarray(), (70, -1)), var=adata.var)
    with dask.config.set(scheduler="synchronous"):
        for other in backed, lazy:
            assert_allclose(np.asarray(pca(other, 4, out=True, **recipe).embedding), adata.obsm["X_pca"], atol=1e-4)
            assert_allclose(np.asarray(project(other, model)), adata.obsm["X_pca"], atol=1e-4)
    backed.file.close()
    adata.write_h5ad(path)  # so the record of the arguments can be stored
    assert anndata.read_h5ad(path).uns["pca"]["params"]["normalize"] == recipe["normalize"]


@pytest.mark.parametrize("recipe", [SCALED, {"normalize": "pearson"}, {"log1p": True}], ids=str)
def test_a_saved_model_places_cells_by_gene_name(device, recipe, tmp_path):
    adata = raw()
    pca(adata, 4, return_model=True, device=device, **recipe).save(tmp_path / "model.npz")
    model = load(tmp_path / "model.npz")
    extra = raw(d=3)
    extra.var_names = ["Xist", "Malat1", "Actb"]
    query = anndata.concat([extra, adata[:, ::-1]], axis=1)[:50].copy()
    project(query, model)
    for scores in query.obsm["X_pca"], model.transform(query), model.transform(saved(query, tmp_path / "new.h5ad")):
        assert_allclose(scores, adata.obsm["X_pca"][:50], atol=1e-4)


def test_the_model_is_that_of_all_genes_with_no_weight_outside_the_mask():
    adata = raw()
    copy, model = pca(adata, 4, copy=True, return_model=True, **SCALED)
    direct = PCA(4, feature_weight=adata.var["highly_variable"], **SCALED).fit(adata)
    assert_array_equal(model.feature_weight, adata.var["highly_variable"])
    assert_allclose(model.components_, direct.components_, atol=1e-5)
    assert_allclose(model.diagnose(adata)["spe"], direct.diagnose(adata)["spe"], rtol=1e-4)
    assert_allclose(model.score_samples(adata), direct.score_samples(adata), rtol=1e-4)
    assert_array_equal(copy.varm["PCs"], model.components_.T)


def test_an_absent_gene_adds_nothing():
    adata = raw("dense")
    model = pca(adata, 4, normalize=100, log1p=True, standardize=True, return_model=True)
    query = adata[:, 5:].copy()
    logs = np.log1p(100 * query.X / query.X.sum(axis=1, keepdims=True))
    expected = (logs - query.var["pca_mean"].to_numpy()) / query.var["pca_scale"].to_numpy() @ query.varm["PCs"]
    with pytest.warns(UserWarning, match=r"lacks 3 of the 53 genes .*'gene1', 'gene2', 'gene4'"):
        assert_allclose(project(query, model, key_added="X_ref"), expected, atol=1e-4)
    query.var_names = query.var_names.str.upper()
    with pytest.raises(ValueError, match=r"lacks 53 of the 53 .* same kind of names"):
        project(query, model)


def test_the_totals_need_the_genes_outside_the_mask():
    adata = raw("dense")
    adata.var["highly_variable"] = np.arange(80) < 20
    model = pca(adata, 4, return_model=True, **SCALED)
    with pytest.warns(UserWarning, match="lacks 10 of the 80 genes that a cell's total"):
        project(adata[:, :70].copy(), model)
    with pytest.raises(ValueError, match=r"lacks 60 of the 80 genes that a cell's total.* Pass all of its genes"):
        project(adata[:, :20].copy(), model)


def test_a_negative_count_outside_the_mask_is_named_too():
    adata = raw("dense")
    adata.X[7, 3] = -1
    with pytest.raises(ValueError, match="negative count, -1, at row 7, column 'gene3'"):
        pca(adata, **SCALED)


def test_a_model_remembers_its_layer(tmp_path):
    adata = raw()
    adata.layers["counts"] = adata.X.copy()
    adata.X = adata.X.log1p()
    adata.uns["log1p"] = {"base": 2}
    pca(adata, 3, layer="counts", return_model=True, **SCALED).save(tmp_path / "model.npz")
    model = load(tmp_path / "model.npz")
    expected = adata.obsm["X_pca"].copy()

    def scored(query):
        query.write_h5ad(path := tmp_path / "query.h5ad")
        return [lambda: project(query, model), lambda: model.transform(query), lambda: model.transform(path)]

    for scores in scored(adata):
        assert_allclose(scores(), expected, atol=1e-4)
    counts = adata.layers.pop("counts")
    for scores in scored(adata):
        with pytest.raises(ValueError, match="counts in 'layers/counts', which the input lacks"):
            scores()
    adata.X = counts
    assert_allclose(project(adata, model, use="X"), expected, atol=1e-4)
    del adata.uns["log1p"]
    for scores in scored(adata):
        assert_allclose(scores(), expected, atol=1e-4)


@pytest.mark.parametrize("has_names", [True, False])
def test_logged_cells_are_not_logged_again(tmp_path, has_names):
    counts = raw()
    if not has_names:
        counts.var_names = list(map(str, range(counts.n_vars)))
    logged = counts.copy()
    logged.X = counts.X.log1p()
    logged.uns["log1p"] = {"base": None}
    logged.write_h5ad(path := tmp_path / "logged.h5ad")
    model = pca(counts, 3, normalize="total", log1p=True, return_model=True)
    for call in (
        lambda: pca(logged, 3, normalize="total", log1p=True),
        lambda: pca(logged, 3, log1p=True, mask=None),
        lambda: project(logged, model),
        lambda: project(logged, model, use="X"),
        lambda: model.transform(logged),
        lambda: PCA(3, log1p=True).fit(path),
        lambda: PCA(3, log1p=True).fit([logged, logged]),
        lambda: PCA(3, log1p=True).fit(iter([logged])),
        lambda: PCA(3, normalize="pearson").partial_fit(logged),
    ):
        with pytest.raises(ValueError, match="X has been logged"):
            call()
    project(logged, pca(logged, 3, standardize=True, mask=None, return_model=True))  # which takes them as they are

    logged.X = counts.X  # the mark stays when the counts are put back
    assert_allclose(project(logged, model), counts.obsm["X_pca"], atol=1e-4)

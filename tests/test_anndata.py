import pickle
import tracemalloc
from importlib.util import find_spec
from inspect import signature

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from pca_gpu import PCA, load, read
from pca_gpu.anndata import pca
from pca_gpu.sources.memory import sliced
from tests.reference import assert_exact, assert_same_model, planted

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
    if options.get("mask_var", ...) is None:
        del theirs.var["highly_variable"]  # scanpy 1.13 takes this None for its default
    scanpy.pp.pca(theirs, **options)
    assert_same_results(ours, theirs, options.get("key_added"))
    key = options.get("key_added", "pca")
    # Later releases of scanpy leave out the first of these.
    assert ours.uns[key]["params"] == {"use_highly_variable": "mask_var" not in options, **theirs.uns[key]["params"]}


def accessors():
    return pytest.importorskip("anndata.acc").A


@pytest.mark.parametrize(
    ("new", "old"),
    [
        (lambda: {"use": "X", "rng": np.random.default_rng(1), "return_info": True}, {}),
        (lambda: {"use": "layers.counts", "mask": "var.even"}, {"layer": "counts", "mask_var": "even"}),
        (lambda: {"mask": None, "out": "obsm.mine"}, {"mask_var": None, "key_added": "mine"}),
        (lambda: {"mask": np.arange(80) % 2 == 0}, {"mask_var": "even"}),
        (lambda: {"out": {"embedding": "obsm.X_pca", "loadings": "varm.PCs"}}, {}),
        (lambda: {"use": accessors().X, "mask": accessors().var["even"]}, {"mask_var": "even"}),
        (
            lambda: {"use": accessors().layers["counts"], "out": accessors().obsm["mine"]},
            {"layer": "counts", "key_added": "mine"},
        ),
    ],
)
def test_the_arguments_of_scanpy_1_13(scanpy, new, old):
    ours, theirs = in_float64(cells()), in_float64(cells())
    pca(ours, 4, **new())
    takes_new = "use" in signature(scanpy.pp.pca).parameters and find_spec("anndata.acc")
    scanpy.pp.pca(theirs, 4, **(new() if takes_new else old))
    assert_same_results(ours, theirs, old.get("key_added"))
    assert (set(ours.obsm), set(ours.varm), set(ours.uns)) == (set(theirs.obsm), set(theirs.varm), set(theirs.uns))


def test_results_can_be_returned_or_only_partly_written():
    adata, expected = cells(), pca(cells(), 4, copy=True)
    result = pca(adata, 4, out=True)
    assert not adata.obsm and not adata.varm and not adata.uns
    assert_array_equal(result.embedding, expected.obsm["X_pca"])
    assert_array_equal(result.loadings, expected.varm["PCs"])
    pca(adata, 4, out={"embedding": "obsm.mine"})
    assert (list(adata.obsm), list(adata.varm), list(adata.uns)) == (["mine"], [], ["mine"])


@pytest.mark.parametrize("options", [{"obsm": "protein"}, {"use": "obsm.protein", "standardize": True}], ids=str)
def test_an_obsm_array(options):
    adata = cells()
    values = adata.obsm["protein"] = planted(300, 7, offset=5)
    pca(adata, dtype="float64", **options)
    summary = adata.uns["pca"]
    scaled = (values - values.mean(axis=0)) / (values.std(axis=0, ddof=1) if "standardize" in options else 1)
    assert_allclose(summary["variance"], np.linalg.eigvalsh(np.cov(scaled.T))[:0:-1])
    assert_allclose(adata.obsm["X_pca"], scaled @ summary["components"], atol=1e-9)
    assert_allclose((values - summary.get("mean", values.mean(axis=0))) / summary.get("scale", 1), scaled, atol=1e-9)
    assert summary["params"]["obsm"] == "protein" and not adata.varm


@pytest.mark.parametrize("zero_center", [True, False])
def test_new_cells_can_be_scaled_as_the_fitted_ones_were(tmp_path, zero_center):
    adata = in_float64(cells("dense"))
    adata.X[:, 1] = 2
    pca(adata, 4, standardize=True, zero_center=zero_center, dtype="float64")
    new = anndata.read_h5ad(saved(adata, tmp_path / "cells.h5ad"))[:20, ::-1]
    scaled = (np.asarray(new.X) - new.var["pca_mean"].to_numpy()) / new.var["pca_scale"].to_numpy()
    assert_allclose(scaled @ new.varm["PCs"], adata.obsm["X_pca"][:20], atol=1e-9)
    pca(adata, 4)
    assert list(adata.var) == list(cells().var)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("held", ["in memory", "as a view", "backed"])
def test_an_object_is_matched_by_gene(tmp_path, form, held):
    adata = in_float64(cells(form))
    fitted = adata[:, :60].copy()
    query = adata[:, np.random.default_rng(0).permutation(80)]
    if held == "in memory":
        query = query.copy()
    elif held == "backed":
        query = anndata.read_h5ad(saved(query.copy(), tmp_path / "cells.h5ad"), backed="r")
    model = PCA(4).fit(fitted)
    assert_array_equal(model.feature_names_in_, fitted.var_names)
    assert_allclose(model.transform(query), PCA(4).fit_transform(fitted.X), atol=1e-9)
    assert_exact(model.partial_fit(query), np.tile(sparse.csr_array(fitted.X).toarray(), (2, 1)))


def test_other_genes_are_refused():
    adata = cells()
    model = PCA(2).fit(adata)
    with pytest.raises(ValueError, match="now missing:\n- gene0"):
        model.transform(adata[:, 1:])
    with pytest.raises(ValueError, match="names differ"):
        PCA(2).fit(iter([adata, adata[:, ::-1]]))


@pytest.mark.filterwarnings("ignore:Variable names are not unique")
def test_repeated_genes_are_named_as_in_a_file(tmp_path):
    adata = cells()
    adata.var_names = ["twice", "twice", *adata.var_names[2:]]
    from_file = PCA(2).fit(saved(adata, tmp_path / "cells.h5ad"))
    assert_array_equal(PCA(2).fit(adata).feature_names_in_, from_file.feature_names_in_)


def test_without_names_genes_are_taken_in_order(tmp_path):
    adata = cells()
    model = PCA(2).fit(anndata.AnnData(adata.X))
    assert not hasattr(model, "feature_names_in_")
    model.save(tmp_path / "model.npz")
    with pytest.warns(UserWarning, match="fitted without feature names"):
        assert_array_equal(load(tmp_path / "model.npz").transform(adata), model.transform(adata.X))


@pytest.mark.parametrize(
    "options",
    [{"use": "X", "layer": "counts"}, {"mask": None, "mask_var": "even"}, {"out": "obsm.a", "key_added": "a"}],
)
def test_two_forms_of_one_argument_are_refused(options):
    with pytest.raises(TypeError, match=f"`{next(iter(options))}`"):
        pca(cells(), **options)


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
    model = PCA(2).fit(adata[:, ::-1])
    assert_allclose(model.transform(lazy).compute(), model.transform(adata), atol=1e-5)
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
        ({"use": "counts"}, "`use` takes 'X' or 'layers.NAME' or 'obsm.NAME'"),
        ({"mask": "even"}, "`mask` takes 'var.NAME'"),
        ({"out": "varm.mine"}, "`out` takes 'obsm.NAME'"),
        ({"obsm": "absent"}, "no array 'absent'"),
        ({"obsm": "absent", "mask": "var.even"}, "Leave the mask out"),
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

"""`normalize`, `log1p` and `clip`, against PCA of rows that were preprocessed by the textbook formulas."""

import pickle
import tracemalloc

import dask
import dask.array as da
import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse

from pca_gpu import PCA, load, plan
from tests.cuda.stand_in import installed
from tests.reference import assert_same_model, planted, reference

SCANPY = {"normalize": "total", "log1p": True, "standardize": True, "clip": 2}
RECIPES = [{"normalize": "l2"}, {"normalize": 50, "log1p": True}, SCANPY, {"normalize": "pearson"}]
ROUTES = [
    ((300, 12), "auto", "covariance"),
    ((300, 12), "full", "qr"),
    ((20, 300), "auto", "gram"),
    ((300, 40), "arpack", "krylov"),
]


def counts(n, d, seed=0):
    """With an empty row, an empty column, and a column whose few zeros are far enough out to be clipped."""
    rng = np.random.default_rng(seed)
    X = rng.poisson(rng.gamma(0.5, 2, (4, d))[np.arange(n) % 4] * rng.uniform(0.5, 2, (n, 1))).astype(float)
    X[:, 2] = X.sum(axis=1) // 2 + 3
    X[5] = X[:, 1] = X[7, 2] = 0
    return X


@np.errstate(all="ignore")
def by_hand(X, normalize=None, log1p=False, standardize=False, clip=None):
    X = X.astype(float)
    totals = np.nansum(X, axis=1, keepdims=True)
    if normalize == "pearson":
        expected = totals * np.nanmean(X, axis=0) / np.nanmean(X, axis=0).sum()
        residuals = np.where(expected > 0, (X - expected) / np.sqrt(expected + expected**2 / 100), X)
        X = residuals.clip(-(len(X) ** 0.5), len(X) ** 0.5)
    elif normalize:
        sizes = np.sqrt(np.nansum(X**2, axis=1, keepdims=True)) if normalize == "l2" else totals
        target = {"l2": 1, "total": np.median(totals[totals > 0])}.get(normalize, normalize)
        X = X * target / np.where(sizes > 0, sizes, 1)
    X = np.log1p(X) if log1p else X
    if standardize:
        deviations = filled(X).std(axis=0, ddof=1)
        X = (X - np.nanmean(X, axis=0)) / np.where(deviations > 0, deviations, 1)
    return filled(X.clip(-clip, clip) if clip else X)


def filled(X):
    return np.where(np.isnan(X), np.nanmean(X, axis=0), X)


def assert_is_pca_of(pca, rows, scores=None, tolerance=1e-8):
    exact = reference(rows)
    k = pca.n_components_
    assert_allclose(pca.explained_variance_, exact.variances[:k], rtol=tolerance)
    if scores is not None:
        expected = exact.rows @ exact.components[:k].T
        assert_allclose(np.abs(scores), np.abs(expected), atol=100 * tolerance * np.abs(expected).max())


@pytest.mark.parametrize(("shape", "solver", "ran"), ROUTES)
@pytest.mark.parametrize("recipe", RECIPES, ids=str)
@pytest.mark.parametrize(("kind", "dtype"), [(np.asarray, "f4"), (sparse.csr_array, "i4")])
def test_every_solver(device, shape, solver, ran, recipe, kind, dtype):
    X = counts(*shape)
    pca = PCA(3, svd_solver=solver, device=device, **recipe)
    scores = pca.fit_transform(kind(X.astype(dtype)))
    assert pca.plan_.solver == ran
    assert_is_pca_of(pca, by_hand(X, **recipe), scores, 1e-5 if dtype == "f4" else 1e-8)


@pytest.mark.parametrize(("shape", "solver"), [((300, 12), "auto"), ((24, 300), "auto"), ((300, 40), "arpack")])
@pytest.mark.parametrize("recipe", RECIPES[2:], ids=str)
@pytest.mark.parametrize(("missing", "kind"), [("drop", sparse.csr_array), ("mean", np.asarray)])
def test_gaps_empty_columns_and_weights(device, shape, solver, recipe, missing, kind):
    X = counts(*shape)
    X[2::7, 3] = np.nan
    weights = np.arange(len(X)) % 4
    repeated = X.repeat(weights, axis=0)
    repeated = repeated[~np.isnan(repeated[:, 3])] if missing == "drop" else repeated
    X = np.column_stack([X, np.full(len(X), np.nan)])
    pca = PCA(3, svd_solver=solver, missing=missing, device=device, **recipe).fit(kind(X), sample_weight=weights)
    assert pca.empty_columns_ == [shape[1]]
    new = np.column_stack([repeated, np.full(len(repeated), 9)])  # what an empty column holds later does not count
    assert_is_pca_of(pca, by_hand(repeated, **recipe), pca.transform(kind(new)))


@settings(max_examples=25)
@given(
    st.sampled_from([None, "l2", "total", 7.5]),
    st.booleans(),
    st.sampled_from([None, 0.5, 3]),
    st.sampled_from(["u1", "i8", "f2", ">f8"]),
    st.integers(0, 99),
)
def test_any_recipe_in_any_blocks(normalize, log1p, clip, dtype, seed):
    X = counts(60, 9, seed)
    recipe = {"normalize": normalize, "log1p": log1p, "standardize": clip is not None, "clip": clip}
    blocks = np.split(np.asfortranarray(X, dtype), [1 + seed % 50, 55])
    pca = PCA(2, **recipe).fit(blocks)
    assert_is_pca_of(pca, by_hand(X, **recipe), pca.transform(blocks), 1e-5)


@pytest.mark.parametrize("recipe", [SCANPY, {"normalize": "pearson"}], ids=str)
def test_every_method_and_executor(recipe, tmp_path):
    X = counts(6000, 12)
    rows = by_hand(X, **recipe)
    plain = PCA(3).fit(rows)
    PCA(3, **recipe).fit(sparse.csr_array(X)).save(tmp_path / "model.npz")
    pca = pickle.loads(pickle.dumps(load(tmp_path / "model.npz"))).set_params(normalize=None, memory_limit="1MB")

    def results(model, X):
        model.transform_to(X[:500], tmp_path / "scores.parquet", diagnostics=True)
        lazy = da.from_array(X, (2500, -1))
        frames = model.diagnose(X), pl.read_parquet(tmp_path / "scores.parquet"), model.contributions(X, [3, 4, 9])
        arrays = model.transform(lazy).compute(), model.transform(iter([X])), model.score_samples(X), model.score(lazy)
        return [*(frame.select(pl.col(pl.Float64)).to_numpy() for frame in frames), *arrays]

    with dask.config.set(scheduler="synchronous"):
        for found, expected in zip(results(pca, X), results(plain, rows), strict=True):
            assert_allclose(found, expected, rtol=1e-7, atol=1e-8)
        assert_is_pca_of(PCA(3, **recipe).fit(da.from_array(X, (2500, -1))), rows)
    with pytest.raises(ValueError, match="no linear map"):
        pca.as_linear()


def test_batches_streams_and_merging(device):
    X = counts(300, 12)
    for recipe in RECIPES[:2]:
        new = lambda recipe=recipe: PCA(3, device=device, **recipe)  # noqa: E731
        whole = new().fit(X)
        assert_same_model(new().partial_fit(X[:9]).partial_fit(X[9:99]).partial_fit(X[99:]), whole)
        assert_same_model(new().fit(iter(np.split(X, 3))), whole)
        assert_same_model(new().fit(X[:99]).merge(new().fit(X[99:])), whole)
    with pytest.raises(ValueError, match="negative count"):
        whole.partial_fit(-X[:9])
    with pytest.raises(ValueError, match="another value of normalize"):
        PCA(3).merge(whole)
    with pytest.raises(ValueError, match="another value of log1p"):
        whole.set_params(log1p=False).partial_fit(X)
    assert whole.n_samples_ == 300


@pytest.mark.parametrize("recipe", [{"normalize": "total"}, {"normalize": "pearson"}, {"standardize": True, "clip": 2}])
def test_what_needs_all_the_rows_refuses_to_do_without(recipe):
    X = counts(99, 6)
    pca = PCA(3, **recipe).fit(X)
    assert plan(X, 3, **recipe).passes == pca.plan_.passes == 2
    for attempt in (
        lambda: PCA(**recipe).fit(iter([X])),
        lambda: PCA(**recipe).partial_fit(X),
        lambda: pca.merge(PCA(3, **recipe).fit(X)),
    ):
        with pytest.raises(ValueError, match="of all the rows"):
            attempt()
    assert_allclose(PCA(2, **recipe).merge(pca).transform(X), pca.transform(X)[:, :2], atol=1e-12)


@pytest.mark.parametrize("kind", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("shape", [(99, 9), (12, 300)])
@pytest.mark.parametrize(
    ("recipe", "value", "message"),
    [
        ({"log1p": True}, -0.5, "negative count, -0.5,"),
        ({"normalize": "total"}, -1, "negative count, -1,"),
        ({"normalize": "pearson"}, -999, "negative count, -999,"),
        ({"normalize": "l2"}, np.inf, "infinity"),
        ({"normalize": "l2"}, np.nan, "NaN, a missing value,"),
        ({"standardize": True, "clip": 3}, np.inf, "infinity"),
    ],
)
def test_a_bad_cell_is_named(device, kind, shape, recipe, value, message):
    X = counts(*shape)
    pca = PCA(2, device=device, **recipe).fit(X)
    X[8, 4] = value
    for method in pca.transform, pca.fit:
        with pytest.raises(ValueError, match=f"{message} at row 8, column 4"):
            method(kind(X))


def test_inverse_transform_undoes_all_but_normalising_and_clipping(device):
    X = counts(99, 6)
    pca = PCA(log1p=True, standardize="pareto", feature_weight=np.arange(1, 7), device=device)
    assert_allclose(pca.inverse_transform(pca.fit_transform(X)), X, atol=1e-9)
    pca.set_params(normalize=50)
    assert_allclose(pca.inverse_transform(pca.fit_transform(X)), by_hand(X, normalize=50), atol=1e-9)


def test_rows_of_any_length_are_normalised(device):
    X = planted(200, 8, dtype="f4")
    pca = PCA(3, normalize="l2", device=device)
    scores = pca.fit_transform(X * np.float32(2) ** np.arange(-100, 100, dtype="f4")[:, None])
    assert_is_pca_of(pca, by_hand(X, "l2"), scores, 1e-5)


def test_float32_rounding_does_not_drown_a_small_spread(device):
    X = planted(3000, 8, dtype="f4", offset=1e6)
    pca = PCA(3, normalize="l2", device=device)
    scores = pca.fit_transform(X)
    assert_is_pca_of(pca, by_hand(X, "l2"), scores, 1e-5)


@pytest.mark.parametrize("recipe", [SCANPY, {"normalize": "pearson"}], ids=str)
def test_counts_go_to_the_gpu_once_as_they_are_stored(recipe):
    X = sparse.random_array((5000, 100), density=0.2, format="csr", dtype="f4", rng=0)  # five times the sample
    stored_bytes = X.data.nbytes + X.indices.nbytes
    with installed() as machine:
        PCA(2, device="cuda", matmul_precision="float32", **recipe).fit(X)
        assert stored_bytes < machine.counts["bytes up"] < 1.3 * stored_bytes
        assert machine.counts["bytes down"] < stored_bytes / 2


def test_clip_without_standardising():
    X = counts(99, 6)
    assert_is_pca_of(PCA(2, clip=1).fit(X), (X - X.mean(axis=0)).clip(-1, 1))
    assert_is_pca_of(PCA(2, normalize="pearson", clip=1).fit(X), by_hand(X, "pearson", clip=1))


def test_sparse_rows_stay_sparse_and_dense_ones_are_not_copied():
    thin = sparse.random_array((40_000, 300), density=0.002, format="csr", rng=0)
    for X, recipe in (thin, SCANPY), (np.random.default_rng(0).random((100_000, 32)), {"normalize": "l2"}):
        pca = PCA(1, memory_limit="16MB", device="cpu", **recipe)
        pca.fit_transform(X[:20_000])  # which loads the kernels
        tracemalloc.start()
        pca.fit_transform(X)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 16e6


@pytest.mark.parametrize(
    "params",
    [{"normalize": "l1"}, {"normalize": 0}, {"normalize": True}, {"clip": -1}, {"normalize": "pearson", "log1p": True}],
)
def test_bad_parameters_are_refused(params):
    with pytest.raises(ValueError, match=list(params)[-1]):
        PCA(**params).fit(counts(9, 4))

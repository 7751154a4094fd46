"""`read(x).map(function)`."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.decomposition import PCA as ReferencePCA
from sklearn.feature_extraction.text import TfidfTransformer

from pca_gpu import PCA, load, read
from pca_gpu.core.arrays import to_dense, to_host

X = np.random.default_rng(0).poisson([9, 5, 3, 1, 0.5, 0.2], (400, 6)).astype(float)
FRAME = pl.DataFrame(X, list("abcdef")).with_columns(id=pl.format("00{}", pl.int_range(len(X))))
TFIDF = TfidfTransformer().fit(X)


def wider(rows):
    return np.hstack([rows, np.sqrt(rows[:, :3])])


def assert_fits(pca, rows):
    reference = ReferencePCA(pca.n_components_, svd_solver="full").fit(to_dense(rows))
    assert_allclose(pca.explained_variance_, reference.explained_variance_, rtol=1e-7)
    assert_allclose(np.abs(pca.components_), np.abs(reference.components_), atol=1e-6)


@pytest.fixture
def shards(tmp_path):
    (folder := tmp_path / "in").mkdir()
    for number, part in enumerate(FRAME.iter_slices(150)):
        part.write_parquet(folder / f"{number}.parquet")
    return folder


@pytest.mark.parametrize("solver", ["auto", "covariance_eigh", "full", "randomized"])
@pytest.mark.parametrize(
    "data, function",
    [
        (X, wider),
        (X, TFIDF.transform),
        (sparse.csr_array(X), TFIDF.transform),
        (sparse.csr_array(X), lambda rows: rows[:, :4].toarray()),
        (X[:20], lambda rows: np.sin(rows @ np.arange(6 * 900.0).reshape(6, -1) ** 0.5)),
    ],
    ids=["wider", "to sparse", "sparse", "to dense", "wide"],
)
def test_every_solver_fits_what_the_function_returns(data, function, solver):
    pca = PCA(2, svd_solver=solver, device="cpu")
    scores = pca.fit_transform(read(data).map(function))
    assert_fits(pca, function(data))
    assert_allclose(scores, (to_dense(function(data)) - pca.mean_) @ pca.components_.T, atol=1e-9)


def test_rows_on_a_gpu_stay_there(device):
    data = X if device == "cpu" else __import__("cupy").asarray(X)
    kinds = set()
    source = read(data).map(lambda rows: (kinds.add(type(rows)), rows * rows)[1])
    pca = PCA(2, device=device).fit(source)
    assert_fits(pca, X * X)
    scores = pca.transform(source)
    assert kinds == {type(data)} == {type(scores)}
    assert_allclose(to_host(scores), (X * X - pca.mean_) @ pca.components_.T, atol=1e-9)
    assert_fits(PCA(2, device=device).fit(read(X).map(wider)), wider(X))


@settings(max_examples=25)
@given(st.lists(st.integers(1, 399), max_size=4, unique=True), st.integers(1, 500))
def test_blocks_of_any_size_give_the_same_rows(cuts, max_rows):
    def refilled():
        buffer = np.empty_like(X)
        for part in np.split(X, sorted(cuts)):
            buffer[: len(part)] = part
            yield buffer[: len(part)]

    n_rows = 0
    for block in read(refilled()).map(np.sqrt).map(wider).blocks(max_rows):
        assert block.start == n_rows and len(block) <= max_rows
        assert_array_equal(block.values, wider(np.sqrt(X))[block.rows])
        n_rows += len(block)
    assert n_rows == len(X)


def test_ids_and_shards_are_kept(shards, tmp_path):
    source = read(shards).map(wider)
    pca = PCA(2).fit(source)
    scores = pl.concat(map(pl.read_parquet, pca.transform_to(source, f"{tmp_path}/out/")))
    assert scores["id"].equals(FRAME["id"]) and len(list((tmp_path / "out").iterdir())) == 3
    assert_allclose(scores.drop("id"), (wider(X) - pca.mean_) @ pca.components_.T, atol=1e-9)
    with pytest.raises(ValueError, match="would replace the input"):
        pca.transform_to(source, shards)
    with pytest.raises(ValueError, match="part of the input"):
        pca.transform_to(source, shards / "new.parquet")
    reader = pa.Table.from_batches(FRAME.to_arrow().to_batches(50)).to_reader()
    pca.transform_to(read(reader).map(wider), tmp_path / "once.parquet")
    assert pl.read_parquet(tmp_path / "once.parquet")["id"].equals(FRAME["id"])


def test_names_are_kept_or_come_from_a_frame(shards):
    assert list(PCA(1).fit(read(shards).map(np.log1p)).feature_names_in_) == list("abcdef")
    assert not hasattr(PCA(1).fit(read(shards).map(wider)), "feature_names_in_")
    named = read(shards).map(lambda rows: pd.DataFrame({"sum": rows.sum(1), "first": rows[:, 0]}))
    pca = PCA(1).fit(named)
    assert list(pca.feature_names_in_) == ["sum", "first"]
    ready = pd.DataFrame({"sum": X.sum(1), "first": X[:, 0]})
    assert_allclose(pca.transform(read(ready).map(lambda x: x)), pca.transform(named))


def test_the_model_remembers_the_map_and_its_columns(shards, tmp_path):
    fitted = PCA(2).fit(read(shards, na_values=-1).map(np.sqrt).map(wider))
    fitted.save(tmp_path / "model.npz")
    expected = (wider(np.sqrt(X)) - fitted.mean_) @ fitted.components_.T
    for pca in fitted, load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(fitted)):
        for method in pca.transform, pca.partial_fit, pca.score, pca.diagnose:
            with pytest.raises(ValueError, match=r"fitted on read\(...\).map"):
                method(wider(np.sqrt(X)))
        reordered = FRAME.select(*"fedcba", z=1.0)
        assert_allclose(pca.transform(read(reordered).map(np.sqrt).map(wider)), expected, atol=1e-9)
        with pytest.raises(ValueError, match="yet now missing:\n- a"):
            pca.transform(read(FRAME.rename({"a": "z"})).map(np.sqrt).map(wider))
    with pytest.raises(ValueError, match="fitted on read"):
        fitted.merge(PCA(2).fit(wider(X)))


def test_a_function_may_work_in_place():
    data = X.copy()
    assert_fits(PCA(2).fit(read(data).map(lambda rows: np.sqrt(rows, out=rows))), np.sqrt(X))
    assert_array_equal(data, X)


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda rows: rows[1:], "a row for each row"),
        (lambda rows: rows.sum(1), r"returned shape \(64,\)"),
        (lambda rows: None, "returned NoneType"),
        (lambda rows: rows @ rows.T, "the same columns"),
        (lambda rows: rows - rows.mean(0), "when they came alone"),
        (lambda rows: TfidfTransformer().fit_transform(rows), "when they came alone"),
        (lambda rows: np.where(rows > 15, np.inf, rows), r"column 0 \(after `map`\)"),
    ],
)
def test_a_wrong_function_is_an_error(function, message):
    with pytest.raises(ValueError, match=message):
        PCA(2).fit(read(X).map(function))


def test_dask_runs_the_function_in_its_tasks(tmp_path):
    import dask.array as da

    source = read(da.from_array(X, (150, 6))).map(wider)
    weights = np.arange(len(X)) % 3
    assert_fits(pca := PCA(2).fit(source, sample_weight=weights), np.repeat(wider(X), weights, axis=0))
    expected = (wider(X) - pca.mean_) @ pca.components_.T
    scores = pca.transform(source)
    assert isinstance(scores, da.Array)
    assert_allclose(scores.compute(), expected, atol=1e-9)
    assert_allclose(np.load(*pca.transform_to(source, tmp_path / "scores.npy")), expected, atol=1e-9)


def test_files_on_a_cluster(shards):
    from distributed import LocalCluster

    from pca_gpu.distributed import on_cluster

    with LocalCluster(n_workers=1, processes=False, protocol="inproc://", dashboard_address=None) as cluster:
        with on_cluster(read(shards).map(lambda rows: wider(rows)), cluster) as source:
            assert_fits(pca := PCA(2).fit(source), wider(X))
            assert_allclose(pca.transform(source), pca.transform(read(shards).map(wider)))
        with on_cluster(shards, cluster) as source:
            assert_fits(PCA(2).fit(source.map(wider)), wider(X))

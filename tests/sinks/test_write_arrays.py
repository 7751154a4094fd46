"""Writing scores and reconstructions as .npy, which needs no table library."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse import csr_array
from sklearn import decomposition
from sklearn.exceptions import NotFittedError

from pca_gpu import PCA

X = np.random.default_rng(0).standard_normal((600, 6)) * np.arange(1, 7) + 3


@pytest.fixture
def pca():
    return PCA(3).fit(X)


def test_scores_and_reconstructions_match_scikit_learn(tmp_path, device):
    reference = decomposition.PCA(3, whiten=True).fit(X)
    pca = PCA(3, whiten=True, device=device).fit(X)
    assert pca.transform_to(X, tmp_path / "scores.npy") == [tmp_path / "scores.npy"]
    np.testing.assert_allclose(np.load(tmp_path / "scores.npy"), reference.transform(X), atol=1e-10)
    pca.inverse_transform_to(tmp_path / "scores.npy", tmp_path / "rows.npy")
    expected = reference.inverse_transform(reference.transform(X))
    np.testing.assert_allclose(np.load(tmp_path / "rows.npy"), expected, atol=1e-10)


@settings(max_examples=25)
@given(st.lists(st.integers(0, len(X)), max_size=5), st.sampled_from([None, "float16", np.float32, float]))
def test_a_stream_of_any_blocks_gives_one_array(tmp_path, pca, cuts, dtype):
    pca.set_params(memory_limit=20_000).transform_to(
        iter(np.split(X, sorted(cuts))), tmp_path / "s.npy", dtype=dtype, overwrite=True
    )
    found = np.load(tmp_path / "s.npy")
    assert found.dtype == np.dtype(dtype)
    np.testing.assert_allclose(found, (X - X.mean(0)) @ pca.components_.T, np.finfo(found.dtype).eps, 1e-7)


def test_sparse_input_and_no_rows(tmp_path, pca):
    pca.transform_to(csr_array(X), tmp_path / "s.npy")
    np.testing.assert_allclose(np.load(tmp_path / "s.npy"), pca.transform(X), atol=1e-10)
    pca.transform_to(X[:0].astype(np.float32), tmp_path / "s.npy")
    assert np.load(tmp_path / "s.npy").shape == (0, 3) and np.load(tmp_path / "s.npy").dtype == np.float32


@pytest.mark.parametrize(("scale", "message"), [(1e5, "'PC1' in row 0 is too large"), (1e-8, "too small")])
def test_a_dtype_that_cannot_hold_the_scores_is_an_error(tmp_path, scale, message):
    with pytest.raises(ValueError, match=f"{message} for float16"):
        PCA(3).fit(X * scale).transform_to(X * scale, tmp_path / "s.npy", dtype="float16")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("s.xlsx", {}, "End its name with .npy"),
        ("s.npy", {"dtype": "int8"}, "must be one of float16"),
        ("s.npy", {"dtype": "bfloat16"}, "must be one of float16"),
        ("s.npy", {"diagnostics": True}, "no room for diagnostics"),
        ("absent/s.npy", {}, "no folder"),
        ("{name}.npy", {}, "the input is no file"),
    ],
)
def test_a_bad_request_is_refused_before_the_rows_are_read(tmp_path, pca, name, options, message):
    blocks = iter([X, X])
    with pytest.raises((ValueError, OSError), match=message):
        pca.transform_to(blocks, tmp_path / name, **options)
    assert next(blocks) is X and not list(tmp_path.iterdir())


def test_an_unfitted_model_writes_nothing(tmp_path):
    with pytest.raises(NotFittedError):
        PCA().transform_to(X, tmp_path / "s.npy")


def test_an_input_is_never_replaced(tmp_path, pca):
    np.save(path := tmp_path / "x.npy", X)
    for data, out in ((path, path), (np.load(path, mmap_mode="r"), path), (path, tmp_path)):
        with pytest.raises(ValueError, match="would replace the input"):
            pca.transform_to(data, out)
    np.testing.assert_array_equal(np.load(path), X)


@pytest.fixture
def shards(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in").mkdir()
    for name, rows in (("1", X[:100]), ("2", X[:0]), ("10", X[100:])):
        np.save(f"in/{name}.npy", rows)


@pytest.mark.parametrize(
    ("data", "out"),
    [
        ("in", "in/s.npy"),
        ("in/*.npy", "in/s.npy"),
        ("**/*.npy", "s.npy"),
        ("i*", "in/{name}-s.npy"),
        (["in"], "in/s.csv"),
    ],
)
def test_an_output_may_not_become_an_input(shards, pca, data, out):
    with pytest.raises(ValueError, match="would become part of the input"):
        pca.transform_to(data, out)


@pytest.mark.parametrize(
    ("data", "out"), [("in/[0-9]*.npy", "in/s.npy"), ("in", "in/scores/"), ("in/1.npy", "in/s.npy")]
)
def test_an_output_may_stand_beside_an_input(shards, pca, data, out):
    for _ in range(2):
        written = pca.transform_to(data, out)
    np.testing.assert_allclose(np.load(written[0])[:100], pca.transform(X[:100]), atol=1e-12)


@pytest.mark.parametrize(("out", "names"), [("out/", "out/{}.npy"), ("a/b/{name}-s.npy", "a/b/{}-s.npy")])
def test_one_output_for_each_shard(shards, pca, out, names):
    written = pca.transform_to("in", out)
    assert list(map(str, written)) == [names.format(name) for name in (1, 2, 10)]
    assert [len(np.load(path)) for path in written] == [100, 0, 500]
    np.testing.assert_allclose(np.concatenate([np.load(path) for path in written]), pca.transform(X), atol=1e-12)


def test_a_bad_last_shard_leaves_every_earlier_output(shards, tmp_path, pca):
    earlier = {path: path.read_bytes() for path in pca.transform_to("in", "out/")}
    np.save("in/10.npy", X * np.nan)
    for out in ("out/", "new/folder/"):
        with pytest.raises(ValueError, match=r"10\.npy"):
            pca.set_params(whiten=True).transform_to("in", out)
    assert {path.relative_to(tmp_path): path.read_bytes() for path in (tmp_path / "out").iterdir()} == earlier
    assert not (tmp_path / "new").exists()

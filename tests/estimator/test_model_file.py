import json
import pickle
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.exceptions import NotFittedError

from pca_gpu import PCA, load

X = np.random.default_rng(0).standard_normal((200, 5)) * np.arange(1, 6) + 100
GAPPY = np.where(np.random.default_rng(1).random(X.shape) < 0.05, np.nan, X)
VERSION_1 = Path(__file__).parents[1] / "fixtures" / "model-v1.npz"
TEN_POINTS = np.array(
    [[2.5, 0.5, 2.2, 1.9, 3.1, 2.3, 2, 1, 1.5, 1.1], [2.4, 0.7, 2.9, 2.2, 3.0, 2.7, 1.6, 1.1, 1.6, 0.9]]
).T
FITS = {
    "plain": ({}, X),
    "float32": ({"n_components": np.int64(2), "memory_limit": "1GB"}, X.astype(np.float32)),
    "scaled": ({"n_components": 0.9, "standardize": np.True_, "scale_ddof": 0, "whiten": True}, X),
    "uncentred": ({"n_components": 2, "center": False, "random_state": 3}, X),
    "factor": ({"n_components": "mle", "svd_solver": "full"}, X),
    "filled": ({"n_components": 2, "missing": "mean"}, GAPPY),
    "dropped": ({"min_eigenvalue": 2.0, "missing": "drop"}, GAPPY),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.npz"


def edited(path, **changes):
    with np.load(path) as file:
        arrays = dict(file) | changes
    np.savez(path, **{name: array for name, array in arrays.items() if array is not None})
    return path


def assert_same_model(found, expected):
    for field in fields(expected._model):
        if field.init and field.name != "sample":
            np.testing.assert_equal(getattr(found._model, field.name), getattr(expected._model, field.name))
    assert found.control_limits() == expected.control_limits()
    assert found._schema == expected._schema and found.get_params() == expected.get_params()


@pytest.mark.parametrize("name", FITS)
def test_a_loaded_model_is_the_same_and_goes_on(path, name):
    params, data = FITS[name]
    pca = PCA(**params).fit(data[:120])
    pca.save(path)
    loaded = load(path)
    assert_same_model(loaded, pca)
    np.testing.assert_array_equal(loaded.transform(data), pca.transform(data))
    whole = PCA(**params).fit(data)
    np.testing.assert_allclose(loaded.partial_fit(data[120:]).explained_variance_, whole.explained_variance_, rtol=1e-9)
    assert (loaded.n_rows_dropped_, loaded.n_cells_filled_) == (whole.n_rows_dropped_, whole.n_cells_filled_)


def test_a_model_from_any_device_runs_on_the_cpu(path, device):
    PCA(2, device=device).partial_fit(X[:100]).save(path)
    loaded = load(path).set_params(device="cpu").partial_fit(X[100:])
    np.testing.assert_allclose(loaded.explained_variance_, np.linalg.eigvalsh(np.cov(X.T))[:-3:-1])


@pytest.mark.parametrize("first", [X[:1], X[:1] * np.nan])
def test_too_few_rows_can_be_saved_and_added_to(path, first):
    PCA(3, missing="drop").partial_fit(first).save(path)
    assert not hasattr(load(path), "components_")
    expected = PCA(3, missing="drop").fit(np.vstack([first, X]))
    np.testing.assert_allclose(load(path).partial_fit(X).components_, expected.components_, atol=1e-10)


def test_without_moments_a_model_scores_but_does_not_go_on(path):
    wide = PCA(2, svd_solver="arpack").fit(X)
    for pca, options in ((wide, {}), (PCA(2).fit(X), {"moments": False})):
        pca.save(path, **options)
        assert_same_model(load(path), pca)
        with pytest.raises(ValueError, match="without the d x d moments"):
            load(path).partial_fit(X)


def test_names_are_kept(path):
    pl, names = pytest.importorskip("polars"), ["温度", "a\nb", "[red]", "x" * 300, " "]
    from pca_gpu import read

    for frame in (pl.from_numpy(X, names), pl.DataFrame({"embedding": X})):
        pca = PCA(2).fit(read(frame.with_columns(id=1)))
        pca.save(path)
        assert_same_model(load(path), pca)


def test_numpy_alone_can_score(path):
    pca = PCA(2, standardize=True, whiten=True, random_state=np.random.default_rng()).fit(X)
    pca.save(path)
    with np.load(path, allow_pickle=False) as file:
        model = dict(file)
    assert json.loads(str(model["parameters"]))["whiten"] is True
    scores = (X - model["mean"]) / model["scale"] @ model["components"].T / np.sqrt(model["explained_variance"])
    np.testing.assert_allclose(scores, pca.transform(X), atol=1e-10)


def test_the_version_1_file_still_opens():
    """It holds PCA(1) of the ten points, from a table with columns id, x and y. It must never be written again."""
    pca = load(VERSION_1)
    assert list(pca.feature_names_in_) == ["x", "y"] and pca.unused_columns_ == ["id"] and pca.n_samples_ == 10
    np.testing.assert_allclose(pca.components_, [[0.6778734, 0.73517866]], rtol=1e-7)
    np.testing.assert_allclose([*pca.explained_variance_, pca.noise_variance_], [1.28402771, 0.0490834], rtol=1e-6)
    with pytest.warns(UserWarning, match="feature names"):
        pca.partial_fit(TEN_POINTS)
    np.testing.assert_allclose(pca.explained_variance_, 1.28402771 * 18 / 19)


def test_the_version_2_files_still_open():
    """They were fitted on these counts, and must never be written again."""
    counts = np.array([[4, 0, 1], [1, 3, 9], [0, 0, 0], [7, 2, 2], [2, 8, 1], [30, 1, 4]])
    totals = counts.sum(axis=1, keepdims=True)

    def standardised(rows):
        return (rows - rows.mean(axis=0)) / rows.std(axis=0, ddof=1) ** 0.5

    expected = totals * counts.sum(axis=0) / counts.sum()
    residuals = (counts - expected) / np.sqrt(np.maximum(expected + expected**2 / 100, 1e-99))
    preprocessed = {
        # PCA(2, normalize="total", log1p=True, standardize="pareto", clip=1, feature_weight={"x1": 4})
        "model-v2.npz": standardised(np.log1p(11 * counts / np.maximum(totals, 1))).clip(-1, 1) * [1, 2, 1],
        # PCA(2, normalize="pearson")
        "model-v2-pearson.npz": residuals.clip(-(6**0.5), 6**0.5),
    }
    for name, rows in preprocessed.items():
        pca = load(VERSION_1.with_name(name))
        left, sizes, _ = np.linalg.svd(rows - rows.mean(axis=0), full_matrices=False)
        np.testing.assert_allclose(np.abs(pca.transform(counts)), np.abs(left * sizes)[:, :2], atol=1e-12)
        np.testing.assert_allclose(pca.select(3).explained_variance_, sizes**2 / 5)


@pytest.mark.parametrize("lost", ["steps_total", "steps_low", "steps_high", "steps_shares", "steps_limit"])
def test_a_step_without_its_statistics_is_damage(lost, path):
    name = "model-v2-pearson.npz" if lost in ("steps_shares", "steps_limit") else "model-v2.npz"
    with np.load(VERSION_1.with_name(name)) as file:
        np.savez(path, **{entry: file[entry] for entry in file if entry != lost})
    with pytest.raises(ValueError, match=r"damaged .*steps_"):
        load(path)


def test_a_foreign_file_is_named_as_such(path):
    for write in (
        lambda: path.write_text("a,b\n1,2\n"),
        lambda: path.write_bytes(b""),
        lambda: path.write_bytes(pickle.dumps(PCA())),
        lambda: np.savez(path, components=X),
        lambda: np.savez(path, format="csr", data=X),
    ):
        write()
        with pytest.raises(ValueError, match="is not a pca_gpu model"):
            load(path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 99, "components": None}, "version 99 .* Upgrade pca_gpu"),
        ({"mean": None}, "damaged .*lacks 'mean'"),
        ({"mean": np.zeros(4)}, r"damaged .*'mean' has dtype float64 and shape \(4,\)"),
        ({"components": np.full((2, 5), np.nan)}, "damaged .*NaN"),
        ({"mean": np.array([None] * 5)}, "damaged .*allow_pickle"),
        ({"parameters": '{"whiten": 3}'}, "damaged .*'whiten'"),
    ],
)
def test_a_newer_or_edited_file_is_refused(path, changes, message):
    PCA(2).fit(X).save(path)
    with pytest.raises(ValueError, match=message):
        load(edited(path, **changes))


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("scale", np.zeros_like),
        ("scale", np.negative),
        ("scale", lambda scale: scale * np.inf),
        ("mean", lambda mean: mean * np.inf),
        ("mean_remainder", np.ones_like),
        ("variance", np.negative),
        ("explained_variance", np.negative),
        ("explained_variance", np.flip),
        ("total_variance", np.zeros_like),
        ("residual_variance", np.negative),
        ("residual_variance", lambda variance: 100 * variance),
        ("residual_shape", np.negative),
        ("components", lambda rows: 2 * rows),
        ("components", lambda rows: rows[[0, 0]]),
        ("components", np.zeros_like),
        ("count", np.ones_like),
        ("n_rows", np.ones_like),
        ("n_dropped", lambda count: count - 1),
        ("tolerance", np.zeros_like),
        ("null_ratio", np.ones_like),
        ("moments_count", np.zeros_like),
        ("moments_n_rows", np.zeros_like),
        ("moments_spread", np.negative),
        ("moments_origin", lambda origin: origin * np.inf),
        ("plan", lambda plan: json.dumps(json.loads(str(plan)) | {"device": 3})),
    ],
)
def test_an_impossible_value_is_named(path, name, spoil):
    PCA(2, standardize=True).fit(X).save(path)
    with np.load(path) as file:
        value = spoil(file[name])
    with pytest.raises(ValueError, match=f"damaged .*'{name}' must"):
        load(edited(path, **{name: value}))


@settings(max_examples=150)
@given(
    shape=st.tuples(st.integers(2, 40), st.sampled_from([1, 2, 9, 200])),
    dtype=st.sampled_from(["f4", "f8"]),
    flaw=st.sampled_from(["constant", "copies", "outlier", "offset", "scales"]),
    params=st.fixed_dictionaries(
        {
            "n_components": st.sampled_from([None, 0, 1, 0.9]),
            "standardize": st.booleans(),
            "center": st.booleans(),
            "svd_solver": st.sampled_from(["auto", "full", "covariance_eigh"]),
            "matmul_precision": st.sampled_from(["auto", "float32"]),
        }
    ),
)
@pytest.mark.filterwarnings("ignore:The smallest components")
def test_whatever_a_fit_gives_loads(path, shape, dtype, flaw, params):
    data = np.random.default_rng(shape).standard_normal(shape)
    flawed = {
        "constant": np.where(np.arange(shape[1]) % 2, data, 0.1),
        "copies": data[:, np.arange(shape[1]) // 3],
        "outlier": np.vstack([data[1:], np.full(shape[1], 999_999.0)]),
        "offset": data + 1e6,
        "scales": data * np.logspace(-6, 6, shape[1]),
    }
    if params["svd_solver"] == "full":
        params["matmul_precision"] = "auto"
    pca = PCA(**params).fit(flawed[flaw].astype(dtype))
    pca.save(path)
    np.testing.assert_array_equal(load(path).components_, pca.components_)


LATER_PARAMETERS = [{"n_components": 4}, {"n_components": 1}, {"standardize": True}, {"center": False}]


@pytest.mark.parametrize("start", ["fit", "partial_fit"])
@pytest.mark.parametrize("later", [*LATER_PARAMETERS, {"min_eigenvalue": 99.0}, {"scale_ddof": 0}], ids=str)
def test_the_parameters_saved_are_those_of_the_components(path, start, later):
    pca = getattr(PCA(2), start)(X).set_params(whiten=True, **later)
    pca.save(path)
    assert load(path).get_params() == PCA(2, whiten=True).get_params()
    np.testing.assert_array_equal(load(path).transform(X), pca.transform(X))
    assert later.items() <= pca.get_params().items()


@pytest.mark.parametrize("later", LATER_PARAMETERS, ids=str)
def test_an_earlier_file_whose_parameters_disagree_opens_whole(path, later):
    pca = PCA(2).fit(X)
    pca.save(path)
    loaded = load(edited(path, parameters=json.dumps(pca.get_params() | later)))
    assert loaded.get_params() == pca.get_params() | later
    np.testing.assert_array_equal(loaded.transform(X), pca.transform(X))
    loaded.save(path)
    assert_same_model(load(path), pca)


def test_damage_anywhere_is_an_error_or_harmless(path):
    pca = PCA(2, standardize=True).fit(X)
    pca.save(path)
    whole, refused = path.read_bytes(), 0
    places = range(0, len(whole), 37)
    for at in places:
        for data in (whole[:at], whole[:at] + bytes([whole[at] ^ 0x10]) + whole[at + 1 :]):
            path.write_bytes(data)
            try:
                loaded = load(path)
            except ValueError as error:
                assert str(path) in str(error)
                refused += 1
            else:
                assert_same_model(loaded, pca)
    assert refused > len(places)


def test_a_failed_save_leaves_what_was_there(tmp_path):
    (data := tmp_path / "data.csv").write_text("rows")
    with pytest.raises(ValueError, match="named like a data file"):
        PCA(2).fit(X).save(data)
    with pytest.raises(NotFittedError):
        PCA().save(tmp_path / "model.npz")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["rows"]

"""The kinds of `standardize`, and `feature_weight`, against PCA of data that was scaled beforehand."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.base import clone
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

from pca_gpu import PCA, load
from tests.reference import reference

ROUTES = [
    ((300, 12), "auto", "covariance"),
    ((300, 12), "full", "qr"),
    ((20, 300), "auto", "gram"),
    ((300, 40), "arpack", "krylov"),
]


def genotypes(n, d):
    rng = np.random.default_rng(0)
    X = rng.binomial(2, rng.uniform(0.1, 0.9, (3, d))[np.arange(n) % 3]).astype(float)
    X[:, 1] = 2
    return X


def divisors(X, kind):
    p = X.mean(axis=0) / 2
    deviation = X.std(axis=0, ddof=1)
    found = {
        "pareto": deviation**0.5,
        "binomial": np.sqrt(2 * p * (1 - p)),
        "array": 1 + p,
        True: deviation,
        False: 0 * p,
    }
    return np.where(found[kind] > 0, found[kind], 1)


@pytest.mark.parametrize(("shape", "solver", "ran"), ROUTES)
@pytest.mark.parametrize(("kind", "center"), [("pareto", True), ("binomial", True), ("array", False), (False, True)])
def test_every_solver(device, shape, solver, ran, kind, center):
    X = genotypes(*shape)
    weights = np.arange(shape[1]) % 4
    scale = divisors(X, kind)
    standardize = scale if kind == "array" else kind
    pca = PCA(3, standardize=standardize, feature_weight=weights, center=center, svd_solver=solver, device=device)
    scores = pca.fit_transform(X)
    exact = reference(X / scale * np.sqrt(weights), center=center)
    assert pca.plan_.solver == ran
    assert_allclose(pca.explained_variance_, exact.variances[:3], rtol=1e-8)
    assert_allclose(np.abs(scores), np.abs(exact.rows @ exact.components[:3].T), atol=1e-6)
    assert pca.scale_ is None if not kind else np.allclose(pca.scale_, scale)


@pytest.mark.parametrize("kind", [np.asarray, sparse.csr_array])
def test_every_method_treats_a_weight_as_a_multiplied_column(device, kind):
    X = genotypes(300, 12)
    weights = np.array([2, 0, 0, *range(1, 10)])
    roots = np.sqrt(weights)
    pca = PCA(3, feature_weight=weights, device=device).fit(kind(X))
    plain = PCA(3, device="cpu").fit(X * roots)
    weighted = PCA(3, device="cpu").fit((X * roots)[:, weights > 0])
    new = np.tile(X[::-1] + np.arange(12), (200 if device == "cpu" else 1, 1))  # enough for the compiled kernels
    assert_allclose(pca.diagnose(kind(new)).to_numpy(), plain.diagnose(new * roots).to_numpy(), rtol=1e-8)
    assert_allclose(pca.score_samples(kind(X)), weighted.score_samples((X * roots)[:, weights > 0]))
    assert_allclose(pca.control_limits().spe, plain.control_limits().spe)
    assert_allclose(pca.loadings("correlations")[:, 1:], plain.loadings("correlations")[:, 1:], atol=1e-12)
    assert_allclose(pca.contributions(new, [3])[:, 2:], plain.contributions(new * roots, [3])[:, 2:], atol=1e-9)
    back = pca.inverse_transform(pca.transform(X))
    assert_allclose(back * roots, plain.inverse_transform(plain.transform(X * roots)), atol=1e-9)
    assert_allclose(back[:, 2], X[:, 2].mean())


def test_weights_by_name_in_batches_and_in_a_file(tmp_path):
    frame = pd.DataFrame(genotypes(90, 4), columns=list("abcd"))
    expected = PCA(2, standardize="pareto", feature_weight=[1, 1, 9, 0]).fit(frame)
    for weights in {"d": 0, "c": 9}, pd.Series({"d": 0, "c": 9}):
        PCA(2, standardize="pareto", feature_weight=weights).partial_fit(frame[:40]).save(tmp_path / "model.npz")
        pca = load(tmp_path / "model.npz")
        assert pca.feature_weight == {"d": 0, "c": 9}
        assert_allclose(pca.partial_fit(frame[40:]).transform(frame), expected.transform(frame), atol=1e-12)


def test_an_array_that_is_changed_in_place_reaches_only_the_next_fit(tmp_path):
    X = genotypes(90, 4)
    weights = np.ones(4)
    pca = PCA(2, feature_weight=weights).fit(X)
    before = pca.transform(X)
    weights *= 4
    pca.save(tmp_path / "model.npz")
    assert_allclose(pca.transform(X), before)
    assert load(tmp_path / "model.npz").feature_weight == [1, 1, 1, 1]
    assert_allclose(pca.fit(X).transform(X), 2 * before)
    assert_allclose(clone(pca).fit_transform(X), 2 * before)


def test_a_grid_search_finds_the_weights():
    X = np.random.default_rng(0).standard_normal((200, 3))
    grid = {"pca__feature_weight": [np.array([9, 1, 1]), {"x2": 9}], "pca__standardize": ["pareto", np.ones(3)]}
    search = GridSearchCV(make_pipeline(PCA(1), Ridge()), grid, cv=2, error_score="raise").fit(X, X[:, 2])
    assert search.best_params_["pca__feature_weight"] == {"x2": 9}


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"feature_weight": [1, 2]}, "one number for each of the 3 features"),
        ({"feature_weight": [1, -2, 1]}, "from 0 up .* -2.0 for 'x1'"),
        ({"feature_weight": [0, 0, 0]}, "0 for every feature"),
        ({"feature_weight": {"height": 2}}, "'height', which is not a feature"),
        ({"feature_weight": ["a", "b", "c"]}, "only numbers"),
        ({"feature_weight": "coslat"}, "latitude"),
        ({"standardize": [1, np.nan, 1]}, "over 0 .* nan for 'x1'"),
        ({"standardize": "unit"}, "'pareto', 'binomial'"),
        ({"standardize": "binomial"}, "from 0 to 2, but feature 2"),
    ],
)
def test_bad_scalings_are_refused(params, message):
    with pytest.raises(ValueError, match=message):
        PCA(**params).fit([[0, 1, 2], [2, 1, -9], [0, 0, 1]])


@pytest.mark.parametrize("params", [{}, {"standardize": "pareto"}, {"feature_weight": [1, 2, 3]}])
def test_a_file_names_feature_weight_only_if_it_is_set(params, tmp_path):
    PCA(**params).fit(genotypes(9, 3)).save(tmp_path / "model.npz")
    with np.load(tmp_path / "model.npz") as file:
        assert file["version"] == 3
        assert ("feature_weight" in str(file["parameters"])) == ("feature_weight" in params)


def test_a_loaded_model_matches_its_weights_by_their_coordinates(tmp_path):
    xr = pytest.importorskip("xarray")
    cube = xr.DataArray(genotypes(90, 6).reshape(-1, 2, 3), {"lat": [10, 50], "lon": [0, 1, 2]}, ("time", "lat", "lon"))
    weights = xr.DataArray([1, 4, 9], {"lon": [2, 0, 1]})
    pca = PCA(2, feature_weight=weights).fit(cube)
    pca.save(tmp_path / "model.npz")
    loaded = load(tmp_path / "model.npz")
    for model in clone(loaded), loaded:
        assert_allclose(model.fit(cube[..., ::-1]).explained_variance_, pca.explained_variance_)

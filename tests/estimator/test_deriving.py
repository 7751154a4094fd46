import copy
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import multivariate_normal
from sklearn import decomposition
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.preprocessing import StandardScaler

from pca_gpu import PCA, load, read
from tests.reference import assert_exact, assert_same_model, planted

X = planted(300, 8, decay=0.7, offset=3.0)


def copies(pca, folder):
    pca.save(folder / "model.npz")
    return load(folder / "model.npz"), pickle.loads(pickle.dumps(pca))


def with_variances(variances):
    """A fit whose components are the same axes whatever their variances."""
    rows = np.random.default_rng(0).standard_normal((50, len(variances)))
    rows = np.linalg.qr(rows - rows.mean(axis=0))[0] * np.sqrt(49 * np.array(variances))
    return PCA().fit(rows @ np.linalg.qr(np.random.default_rng(1).standard_normal((len(variances),) * 2))[0])


@settings(max_examples=40)
@given(
    fitted=st.integers(1, 8),
    which=st.integers(0, 8) | st.floats(0.05, 0.999) | st.just("mle"),
    standardize=st.booleans(),
    center=st.booleans(),
)
def test_a_selection_equals_a_fit(fitted, which, standardize, center):
    chosen = PCA(fitted, standardize=standardize, center=center).fit(X).select(which)
    fresh = PCA(which, standardize=standardize, center=center).fit(X)
    assert chosen.get_params() == fresh.get_params()
    assert_same_model(chosen, fresh)
    assert_allclose(chosen.score_samples(X), fresh.score_samples(X), rtol=1e-7)
    assert_allclose(chosen.diagnose(X).to_numpy(), fresh.diagnose(X).to_numpy(), rtol=1e-6, atol=1e-12)
    assert_allclose(chosen.control_limits().spe, fresh.control_limits().spe, rtol=1e-6)


def test_select_on_each_device(device):
    pca = PCA(3, device=device).fit(X.astype("f4"))
    assert_exact(pca.select(6), X.astype("f4"))
    assert_allclose(pca.select(slice(1, 3)).transform(X), pca.transform(X)[:, 1:], atol=1e-12)


def test_whiten_and_flip_leave_the_original_alone():
    pca = PCA(3).fit(X).set_output(transform="default")
    before = pca.transform(X)
    chosen = pca.select(whiten=True, flip=[0, 2])
    assert_allclose(chosen.transform(X), before / before.std(axis=0, ddof=1) * [-1, 1, -1], atol=1e-10)
    assert_allclose(chosen.select(5).components_[:3], chosen.components_, atol=1e-10)
    chosen.set_output(transform="pandas").partial_fit(X[:50])
    assert isinstance(pca.transform(X), np.ndarray)
    assert_array_equal(pca.transform(X), before)


def test_without_the_top_components_the_residual_holds_them(tmp_path):
    whole = PCA().fit(X)
    chosen = PCA(3).fit(X).select(slice(1, 5)).select(slice(1, None))
    axes = whole.components_[2:5]
    assert_allclose(chosen.components_, axes, atol=1e-9)
    noise = np.delete(whole.explained_variance_, [2, 3, 4]).mean()
    assert chosen.noise_variance_ == pytest.approx(noise) and noise > chosen.explained_variance_[0]
    covariance = axes.T * whole.explained_variance_[2:5] @ axes + noise * (np.eye(8) - axes.T @ axes)
    for model in (chosen, *copies(chosen, tmp_path)):
        assert_allclose(model.get_covariance(), covariance, atol=1e-9)
        assert_allclose(model.get_precision(), np.linalg.inv(covariance), atol=1e-7)
        assert_allclose(model.score_samples(X), multivariate_normal(X.mean(axis=0), covariance).logpdf(X))
        assert_allclose(model.diagnose(X)["spe"], ((X - model.inverse_transform(model.transform(X))) ** 2).sum(axis=1))
        assert_allclose(model.summary()["share"], whole.explained_variance_ratio_[2:5])
        assert model.control_limits() == chosen.control_limits()
        for refused in (lambda m: m.partial_fit(X), lambda m: m.merge(whole), lambda m: m.select(5)):
            with pytest.raises(ValueError, match="leaves out leading"):
                refused(model)
    assert_same_model(clone(chosen).fit(X), whole.select(3))


@pytest.mark.parametrize("n, d, which", [(500, 10, slice(1, 4)), (500, 10, slice(2, None)), (60, 150, slice(2, 4))])
def test_limits_hold_without_the_top_components(n, d, which):
    rng = np.random.default_rng(0)
    deviations = np.sqrt([1000, 600, 400, 300, *[1] * (d - 4)])
    rates = []
    for _ in range(25):
        pca = PCA(which.stop).fit(rng.standard_normal((n, d)) * deviations).select(which)
        rates.append(pca.diagnose(rng.standard_normal((500, d)) * deviations, 0.05).to_numpy()[:, 2:].mean(axis=0))
    assert_allclose(np.mean(rates, axis=0), 0.05, atol=0.015)


def test_a_selection_goes_on_as_its_parameters_say(tmp_path):
    chosen = PCA(min_eigenvalue=0.4).fit(X[:200]).select(4, flip=1)
    saved = copies(chosen, tmp_path)
    assert_same_model(clone(chosen).fit(X), PCA(4).fit(X))
    for model in (*saved, chosen):
        assert_array_equal(model.components_, chosen.components_)
        assert_same_model(model.partial_fit(X[200:]), PCA(4).fit(X))


def test_float32_moments_give_most_of_the_variance(device, tmp_path):
    digits = np.tile(load_digits().data / 15, (40, 1)).astype("f4")
    exact = np.linalg.eigvalsh(np.cov(digits.T, dtype="f8"))[::-1]
    chosen = PCA(10, device=device).fit(digits).select(0.999)
    for model in (chosen, *copies(chosen, tmp_path)):
        assert model.n_components_ == 49
        assert np.abs(model.explained_variance_ / exact[:49] - 1).max() <= chosen.plan_.estimated_error <= 1e-3


def test_float32_moments_refuse_components_that_they_have_lost():
    steep = planted(80_000, 8, [1, 0.5, 0.2, 0.1, 0.05, 0.01, 1e-4, 1e-4], "f4")
    pca = PCA(2, device="cpu").fit(steep)
    assert pca.plan_.precision == "float32"
    with pytest.raises(ValueError, match=r"off by.*n_components=8"):
        pca.select(8)


def test_more_components_need_moments_that_are_accurate_enough():
    with pytest.raises(ValueError, match=r"no moments.*n_components=5"):
        PCA(2).fit(X).drop_moments().select(5)
    steep = planted(300, 8, decay=[1, 0.5, 0.2, 0.1, 0.05, 0.01, 1e-5, 1e-6])
    pca = PCA(2).fit(steep)
    assert_exact(pca.select(5), steep)
    with pytest.raises(ValueError, match=r"off by.*n_components=8"):
        pca.select(8)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"which": -1}, "select takes"),
        ({"which": 1.5}, "select takes"),
        ({"which": [0, 1]}, "select takes"),
        ({"which": 9}, "9 components of 8"),
        ({"which": slice(0, 3, 2)}, "consecutive"),
        ({"which": slice(3, None)}, "none of"),
        ({"flip": [3]}, "from 0 to 2"),
        ({"flip": ["PC1"]}, "from 0 to 2"),
        ({"whiten": "yes"}, "whiten"),
    ],
)
def test_bad_selections(arguments, message):
    with pytest.raises(ValueError, match=message):
        PCA(3).fit(X).select(**arguments)


def test_align_to_restores_signs_and_places(tmp_path):
    old = with_variances([9, 4.1, 4, 1, 0.5]).select(4, flip=[0, 2])
    new = with_variances([9, 4, 4.1, 1, 0.5])
    assert abs(new.components_[1] @ old.components_[1]) < 1e-6
    aligned = new.align_to(old)
    for model in (aligned, *copies(aligned, tmp_path)):
        assert_allclose(model.components_[:4], old.components_, atol=1e-9)
        assert_allclose(model.explained_variance_, [9, 4, 4.1, 1, 0.5])
        assert_allclose(model.score_samples(X[:, :5]), new.score_samples(X[:, :5]))
    assert_allclose(new.select(3).align_to(old).components_, old.components_[:3], atol=1e-9)


def test_align_to_after_one_more_shard():
    old = PCA(5).fit(X[:290]).select(flip=[1, 4])
    new = copy.copy(old).partial_fit(X[290:]).align_to(old)
    assert (np.diag(new.components_ @ old.components_.T) > 0.99).all()


def test_align_to_tells_of_what_it_cannot_align():
    with pytest.warns(UserWarning, match=r"'PC1'.*more than a sign"):
        PCA(2).fit(X).align_to(PCA(2).fit(X[:, ::-1]))
    with pytest.raises(ValueError, match=r"8 features.*has 3"):
        PCA(2).fit(X).align_to(PCA(2).fit(X[:, :3]))
    with pytest.raises(TypeError, match="from_arrays"):
        PCA(2).fit(X).align_to(decomposition.PCA(2).fit(X))


def test_from_arrays_scores_as_the_original_does(device, tmp_path):
    scaler = StandardScaler().fit(X)
    theirs = decomposition.PCA(3, whiten=True).fit(scaler.transform(X))
    wanted = theirs.transform(scaler.transform(X))
    components = theirs.components_.copy()
    pca = PCA.from_arrays(components, scaler.mean_, theirs.explained_variance_, scaler.scale_)
    components[:] = 0
    pca.set_params(whiten=True, device=device)
    for model in (pca, *copies(pca, tmp_path)):
        assert_allclose(model.transform(X), wanted, atol=1e-10)
        assert_allclose(model.select(slice(1, 3), flip=0).transform(X.astype("f4")), wanted[:, 1:] * [-1, 1], atol=1e-4)
        assert_allclose(model.inverse_transform(wanted), scaler.inverse_transform(theirs.inverse_transform(wanted)))
        assert not hasattr(model, "noise_variance_")
    assert "PCA" in pca._repr_html_()
    assert_allclose(clone(pca).fit(X).align_to(pca).components_, theirs.components_, atol=1e-9)


def test_from_arrays_makes_nothing_up():
    fitted = PCA(3).fit(X)
    pca = PCA.from_arrays(fitted.components_, fitted.mean_, fitted.explained_variance_)
    for name in ("noise_variance_", "explained_variance_ratio_", "singular_values_", "var_", "n_samples_seen_"):
        with pytest.raises(ValueError, match="from_arrays"):
            getattr(pca, name)
    for name, *arguments in [
        *[(name, X) for name in ("diagnose", "score", "score_samples", "contributions")],
        *[(name,) for name in ("summary", "control_limits", "get_covariance")],
        ("loadings", "correlations"),
        ("select", 0.5),
    ]:
        with pytest.raises(ValueError, match="from_arrays"):
            getattr(pca, name)(*arguments)
    with pytest.raises(ValueError, match="moments"):
        pca.partial_fit(X)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"components": [[3, 4]]}, "orthonormal"),
        ({"components": [0.6, 0.8]}, "matrix"),
        ({"mean": [0, 0, 0]}, r"'mean' must have shape \(2,\)"),
        ({"mean": [0, np.nan]}, "finite"),
        ({"explained_variance": [-1]}, "negative"),
        ({"scale": [1, 0]}, "positive"),
        ({"feature_names": ["a", "a"]}, "2 different"),
    ],
)
def test_bad_arrays(change, message):
    with pytest.raises(ValueError, match=message):
        PCA.from_arrays(**{"components": [[0.6, 0.8]], "mean": [0, 0], "explained_variance": [1]} | change)


def test_a_pickle_without_moments_is_as_small_as_scikit_learns():
    rows = planted(600, 200)
    pca = PCA(10, svd_solver="covariance_eigh").fit(rows[:500]).partial_fit(rows[500:])
    before = pca.diagnose(rows)
    small = pickle.dumps(pca.drop_moments())
    assert len(small) < 1.5 * len(pickle.dumps(decomposition.PCA(10).fit(rows)))
    assert pickle.loads(small).diagnose(rows).equals(before)
    assert pca.n_samples_seen_ == 600


def test_n_samples_seen_counts_before_there_is_a_model():
    pca = PCA(3)
    assert not hasattr(pca, "n_samples_seen_")
    assert [pca.partial_fit(X[:size]).n_samples_seen_ for size in (1, 1, 50)] == [1, 2, 52]


COUNTS = np.random.default_rng(0).poisson(np.exp(2 + planted(200, 8, decay=0.7))).astype(float)
GAPS = np.where(np.random.default_rng(1).random(COUNTS.shape) < 0.05, np.nan, COUNTS)
RECIPES = {
    "steps": (COUNTS, {"normalize": "total", "log1p": True, "standardize": True, "clip": 2}),
    "pearson": (COUNTS, {"normalize": "pearson"}),
    "feature weights": (COUNTS, {"feature_weight": np.arange(8), "standardize": "pareto"}),
    "grid": (read(COUNTS.reshape(-1, 2, 4)), {}),
    "empty column": (np.c_[GAPS, np.full(200, np.nan)], {"missing": "mean", "standardize": True}),
    "pairwise": (GAPS, {"missing": "pairwise"}),
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_new_models_keep_the_recipe_of_their_fit(recipe, tmp_path):
    data, parameters = RECIPES[recipe]
    pca = PCA(3, **parameters).fit(data)
    for count in (2, 5):
        fresh = PCA(count, **parameters).fit(data)
        for model in copies(pca.select(count, flip=0).align_to(fresh), tmp_path):
            assert_allclose(model.transform(data), fresh.transform(data), atol=1e-8)
            assert_allclose(model.diagnose(data).to_numpy(), fresh.diagnose(data).to_numpy(), rtol=1e-6)
    rotated = pca.varimax()
    assert_allclose(rotated.transform(data), pca.select(whiten=True).transform(data) @ rotated.rotation, atol=1e-8)

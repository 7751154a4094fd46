"""Standing in for scikit-learn's PCA."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import decomposition
from sklearn.datasets import load_digits, load_iris
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks

from pca_gpu import PCA
from tests.reference import planted

ATTRIBUTES = "components_ explained_variance_ explained_variance_ratio_ singular_values_ mean_ noise_variance_"


def shapes_differ(pca):
    checks = [f"check_sample_weight_equivalence_on_{kind}_data" for kind in ("dense", "sparse")]
    reason = "with all components kept, repeated rows give more of them than weighted rows do"
    return dict.fromkeys(checks, reason) if pca.n_components is None else {}


@estimator_checks.parametrize_with_checks(
    [PCA(), PCA(2), PCA(2, standardize=True, whiten=True, missing="mean")], expected_failed_checks=shapes_differ
)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("ignore:X (has|does not have valid) feature names")
@pytest.mark.parametrize(
    "name",
    [
        "check_dataframe_column_names_consistency",
        "check_transformer_get_feature_names_out_pandas",
        "check_set_output_transform_pandas",
        "check_global_output_transform_pandas",
        "check_set_output_transform_polars",
        "check_get_feature_names_out_error",
    ],
)
def test_frame_checks(name):
    pytest.importorskip("pandas")
    getattr(estimator_checks, name)("PCA", PCA(2))


@pytest.mark.parametrize("shape", [(400, 12), (25, 300)])
@pytest.mark.parametrize("wanted", [4, 0.8])
@pytest.mark.parametrize("solver", ["auto", "covariance_eigh", "full", "randomized"])
def test_same_results(device, shape, wanted, solver):
    X = planted(*shape, offset=2)
    ours = PCA(wanted, svd_solver=solver, device=device, random_state=np.random.RandomState(0)).fit(X)
    theirs = decomposition.PCA(wanted, svd_solver="full").fit(X)
    for name in [*ATTRIBUTES.split(), "n_components_", "n_samples_", "n_features_in_"]:
        assert_allclose(getattr(ours, name), getattr(theirs, name), rtol=1e-8, atol=1e-8, err_msg=name)
    for name in "transform", "score_samples", "score":
        assert_allclose(getattr(ours, name)(X), getattr(theirs, name)(X), rtol=1e-8, atol=1e-7, err_msg=name)
    scores = theirs.transform(X)
    assert_allclose(ours.inverse_transform(scores), theirs.inverse_transform(scores), atol=1e-7)
    assert_allclose(ours.get_covariance(), theirs.get_covariance(), atol=1e-8)
    assert_allclose(ours.get_precision(), theirs.get_precision(), atol=1e-7)
    assert list(ours.get_feature_names_out()) == list(theirs.get_feature_names_out())


@pytest.mark.parametrize("seed", range(8))
def test_mle_agrees(seed):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((60 + 40 * seed, 12)) * np.where(np.arange(12) <= seed, 1.2 + rng.random(12), 1)
    assert PCA("mle").fit(X).n_components_ == decomposition.PCA("mle").fit(X).n_components_


def test_standardize_matches_a_scaler(device):
    X = load_digits().data
    theirs = make_pipeline(StandardScaler(), decomposition.PCA(8, whiten=True, svd_solver="full"))
    ours = PCA(8, standardize=True, scale_ddof=0, whiten=True, device=device)
    assert_allclose(ours.fit_transform(X), theirs.fit_transform(X), atol=1e-8)


def test_grid_search():
    X, y = load_iris(return_X_y=True)
    grid = {"pca__n_components": [1, 3]}
    ours, theirs = (
        GridSearchCV(make_pipeline(pca, LogisticRegression()), grid).fit(X, y) for pca in (PCA(), decomposition.PCA())
    )
    assert_allclose(ours.cv_results_["mean_test_score"], theirs.cv_results_["mean_test_score"])


@pytest.mark.parametrize(
    "params",
    [
        {"n_components": 1.0},
        {"n_components": -1},
        {"n_components": "all"},
        {"missing": "zero"},
        {"device": "gpu"},
        {"memory_limit": "lots"},
        {"whiten": "yes"},
    ],
    ids=str,
)
def test_bad_parameters_are_named(params):
    with pytest.raises(ValueError, match=next(iter(params))):
        PCA(**params).fit(np.eye(3))

"""A column with no value at all is left out: the fit equals that of the other columns."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array

from pca_gpu import PCA, load
from tests.reference import planted

EMPTY = [0, 3, 4]
ROUTES = {
    "covariance": ((300, 9), "auto"),
    "qr": ((300, 9), "full"),
    "gram": ((30, 400), "auto"),
    "krylov": ((200, 40), "arpack"),
}


def with_empty(X):
    return np.insert(X, [0, 2, 2], np.nan, axis=1)


def assert_same_but_for_empty(pca, expected, empty=EMPTY):
    assert pca.empty_columns_ == list(empty)
    assert not pca.components_[:, empty].any()
    assert_allclose(np.delete(pca.components_, empty, axis=1), expected.components_, atol=1e-6)
    assert_allclose(pca.explained_variance_, expected.explained_variance_, rtol=1e-8)
    assert_allclose(pca.noise_variance_, expected.noise_variance_, rtol=1e-6)
    for name in ("n_samples_", "n_rows_dropped_", "n_cells_filled_"):
        assert getattr(pca, name) == getattr(expected, name)


@pytest.mark.parametrize("solver", ROUTES)
@pytest.mark.parametrize("missing", ["drop", "mean"])
@pytest.mark.parametrize(("stored", "has_gaps"), [(np.asarray, False), (np.asarray, True), (csr_array, True)])
def test_every_solver(device, monkeypatch, solver, missing, stored, has_gaps):
    monkeypatch.setattr("pca_gpu.passes.rows.COPIED_BLOCK_BYTES", 7_000)
    shape, svd_solver = ROUTES[solver]
    X = planted(*shape, offset=50)
    weights = 1 + np.arange(len(X)) % 3
    weights[20] = 0
    if has_gaps:
        X[: len(X) // 3, 5] = X[::7, 1] = np.nan  # the first is empty in some blocks only
    whole = with_empty(X)
    whole[20, 3] = 1  # in a row that does not count
    make = lambda: PCA(3, standardize=True, missing=missing, svd_solver=svd_solver, device=device)  # noqa: E731
    pca = make().fit(stored(whole), sample_weight=weights)
    assert pca.plan_.solver == solver or stored is csr_array
    assert_same_but_for_empty(pca, make().fit(X, sample_weight=weights))


@pytest.mark.parametrize("missing", ["raise", "drop", "mean"])
def test_later_input_may_hold_anything_there(device, missing, tmp_path):
    X = planted(100, 6, offset=3)
    expected = PCA(2, missing="drop").fit(X).set_params(missing=missing)
    PCA(2, missing="drop", device=device).fit(with_empty(X)).save(tmp_path / "model.npz")
    pca = load(tmp_path / "model.npz").set_params(missing=missing)
    if missing != "raise":
        X[5, 1] = X[6] = np.nan
    later = with_empty(X)
    later[:, 3], later[::2, 4] = np.inf, 1e9
    assert_allclose(pca.transform(later), expected.transform(X), atol=1e-9)
    assert_allclose(pca.score_samples(later), expected.score_samples(X))
    rows = pca.inverse_transform(X[:4, :2])
    assert_allclose(rows, with_empty(expected.inverse_transform(X[:4, :2])))
    pytest.importorskip("polars")
    assert_allclose(pca.diagnose(later).to_numpy().astype(float), expected.diagnose(X).to_numpy().astype(float))


@pytest.mark.parametrize("n_components", [None, "mle", 0.9])
def test_they_are_not_counted_as_features(n_components):
    X = planted(100, 6, decay=np.array([9, 7, 1, 1, 1, 0.9]))
    assert_same_but_for_empty(PCA(n_components, missing="mean").fit(with_empty(X)), PCA(n_components).fit(X))


@settings(max_examples=40)
@given(st.sampled_from(["drop", "mean"]), st.lists(st.integers(1, 39), unique=True), st.integers(0, 99))
def test_batches_give_the_fit_of_all_their_rows(missing, cuts, seed):
    rng = np.random.default_rng(seed)
    X = planted(40, 5, offset=10)
    X[: rng.integers(20), 1] = X[rng.integers(30, 40) :, 4] = X[rng.integers(40)] = np.nan
    pca = PCA(2, missing=missing)
    for batch in np.split(with_empty(X), sorted(cuts)):
        pca.partial_fit(batch)
    filled = np.where(np.isnan(X), np.nanmean(X, axis=0), X)
    expected = PCA(2).fit(X[~np.isnan(X).any(axis=1)] if missing == "drop" else filled)
    assert_allclose(pca.explained_variance_, expected.explained_variance_)
    assert_same_but_for_empty(pca, PCA(2, missing=missing).fit(X))


@pytest.mark.parametrize("missing", ["drop", "mean"])
def test_a_saved_model_goes_on_once_a_column_has_values(missing, tmp_path):
    X = planted(60, 5)
    X[:20, 2] = np.nan
    first = PCA(2, missing=missing).partial_fit(X[:20])
    assert first.empty_columns_ == [2]
    first.save(tmp_path / "model.npz")
    assert_same_but_for_empty(load(tmp_path / "model.npz").partial_fit(X[20:]), PCA(2, missing=missing).fit(X), [])


def test_a_table_lists_them_by_name():
    pl = pytest.importorskip("polars")
    frame = pl.DataFrame({"flow": [1.0, 2, 4], "spare": [np.nan] * 3, "heat": [2.0, 1, 9]})
    pca = PCA(missing="drop").fit(frame)
    assert pca.empty_columns_ == ["spare"]
    assert_array_equal(pca.get_covariance()[1], 0)
    with pytest.raises(ValueError, match="Only 2 of the 3 columns have any value"):
        PCA(3, missing="mean").fit(frame)
    with pytest.raises(ValueError, match="Only 0 of the 1 columns"):
        PCA(missing="mean").fit(frame.select("spare"))


@pytest.mark.parametrize(
    ("shape", "gaps", "advice"),
    [
        ((100, 5), np.s_[:, 2], "only whole columns are empty.*'drop' suits"),
        ((100, 5), np.s_[:3, 2], "Few of these rows have a gap, so 'drop' suits"),
        ((100, 5), np.s_[:40, 2], "40% of these rows have a gap, so 'pairwise' suits"),
        ((10, 50), np.s_[:4, 2], "40% of these rows have a gap, so 'em' suits"),
    ],
)
def test_the_error_says_which_choice_suits(device, shape, gaps, advice):
    X = planted(*shape)
    X[gaps] = np.nan
    with pytest.raises(ValueError, match=f"row 0, column 2.*'drop'.*'mean'.*'pairwise'.*'em'.*{advice}"):
        PCA(2, device=device).fit(X)

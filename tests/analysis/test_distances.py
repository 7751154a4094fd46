"""T², SPE, limits and likelihoods on every back end. No frames here, so that it runs where polars is missing."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse, stats

from pca_gpu import PCA
from pca_gpu.analysis.diagnostics import distances, monitor_for
from pca_gpu.estimator.fitted import view_of
from tests.cuda.stand_in import installed
from tests.devices import device  # noqa: F401


def measured(pca, X, alpha=0.01):
    source = pca._rows(X)
    monitor = monitor_for(view_of(pca), source.dtype, alpha)
    return monitor.judge(distances(view_of(pca), source, monitor))


def textbook(train, rows, k, standardize=False, center=True):
    train, rows = np.asarray(train, float), np.asarray(rows, float)
    scale = np.where(np.ptp(train, axis=0) > 0, train.std(axis=0, ddof=1), 1) if standardize else 1
    mean = train.mean(axis=0) * center
    _, singular, axes = np.linalg.svd((train - mean) / scale, full_matrices=False)
    centred = (rows - mean) / scale
    scores = centred @ axes[:k].T
    t2 = (scores**2 / singular[:k] ** 2).sum(axis=1) * (len(train) - 1)
    return t2, ((centred - scores @ axes[:k]) ** 2).sum(axis=1)


def planted(n_rows, eigenvalues, seed=0):
    rng = np.random.default_rng(seed)
    rotation = np.linalg.qr(rng.normal(size=(len(eigenvalues),) * 2))[0]
    return rng.normal(size=(n_rows, len(eigenvalues))) * np.sqrt(eigenvalues) @ rotation


def spiked(n_rows, n_features, k, noise=1.0, seed=0):
    return planted(n_rows, np.r_[np.linspace(100, 40, k), np.full(n_features - k, noise)], seed)


def use_kernels(patch):
    patch.setattr("pca_gpu.backends.cpu.plain.SMALL_CELLS", 0)
    patch.setattr("pca_gpu.backends.cpu.team.SHARE_OPERATIONS", 1)


@pytest.fixture(params=["numpy", "kernels", "stand-in", pytest.param("gpu", marks=pytest.mark.gpu)])
def on(request, monkeypatch):
    """Moves a fitted PCA to each way of computing, whatever the size of the input."""

    def move(pca):
        if request.param == "kernels":
            use_kernels(monkeypatch)
        return pca.set_params(device="cpu" if request.param in ("numpy", "kernels") else "cuda")

    if request.param == "stand-in":
        with installed():
            yield move
        return
    if request.param == "gpu":
        from pca_gpu.backends import NoGpuError, open_backend

        try:
            open_backend("cuda")
        except NoGpuError as error:
            pytest.skip(str(error))
    yield move


@pytest.mark.parametrize("dtype, tolerance", [(np.float32, 1e-4), (np.float64, 1e-9)])
@pytest.mark.parametrize("options", [{}, {"standardize": True}, {"center": False}], ids=str)
def test_distances_are_the_textbook_ones(on, dtype, tolerance, options):
    X = (spiked(300, 21, 4) + 30).astype(dtype)
    found = measured(on(PCA(4, whiten=True, **options).fit(X[:200])), X)
    t2, spe = textbook(X[:200], X, 4, **options)
    np.testing.assert_allclose(found["t2"], t2, rtol=tolerance)
    np.testing.assert_allclose(found["spe"], spe, rtol=tolerance)


@settings(max_examples=40)
@given(st.integers(1, 150), st.integers(2, 600), st.integers(0, 40), st.sampled_from("fd"), st.sampled_from("CFS"))
def test_the_kernel_takes_any_shape_and_layout(n_rows, n_features, k, dtype, layout):
    k, rng = min(k, n_features - 1), np.random.default_rng(n_features)
    pca, X = PCA(k).fit(rng.normal(size=(60, n_features))), rng.normal(size=(n_rows, n_features)).astype(dtype)
    X = X.repeat(2, axis=1)[:, ::2] if layout == "S" else np.asarray(X, order=layout)
    with pytest.MonkeyPatch.context() as patch:
        use_kernels(patch)
        found = measured(pca, X)
    scores = (X - pca.mean_) @ pca.components_.T
    spe = ((X - pca.mean_ - scores @ pca.components_) ** 2).sum(axis=1)
    tolerance = 1e-4 if dtype == "f" else 1e-10
    np.testing.assert_allclose(found["t2"], scores**2 @ (1 / pca.explained_variance_), tolerance, tolerance)
    np.testing.assert_allclose(found["spe"], spe, tolerance, tolerance)


@pytest.mark.parametrize("noise, offset, unit", [(1e-3, 0, 1), (1e-8, 0, 1), (1, 1e5, 1), (1, 0, 1e25), (1, 0, 1e-25)])
def test_float32_does_not_cancel_or_overflow(on, noise, offset, unit):
    X = (spiked(400, 20, 3, noise) * unit + offset).astype(np.float32)
    found, (t2, spe) = measured(on(PCA(3).fit(X)), X), textbook(X, X, 3)
    np.testing.assert_allclose(found["t2"], t2, rtol=1e-4)
    np.testing.assert_allclose(found["spe"], spe, rtol=1e-3)
    assert found["spe_alarm"].mean() < 0.03


def test_wide_integers_keep_their_digits(on):
    X = (100 * spiked(200, 5, 2)).astype(np.int64)
    found = measured(on(PCA(2).fit(X + 2**60)), X + 2**60)
    np.testing.assert_allclose([found["t2"], found["spe"]], textbook(X, X, 2), rtol=1e-8)


@pytest.mark.parametrize("k", [3, 30])
@pytest.mark.parametrize("options", [{}, {"standardize": True}, {"center": False}], ids=str)
def test_sparse_rows_equal_dense_ones(on, k, options):
    X = sparse.random_array((200, 30), density=0.2, rng=0).toarray()
    X[:, 0], X[:, 1], X[:, 2] = X[:, 0] + 1e6 * options.get("center", 1), 0, 7
    pca = on(PCA(k, **options).fit(X))
    X[5, 1], X[6, 2] = 1e-3, 0
    expected, found = measured(pca, X), measured(pca, sparse.csr_array(X))
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-7, atol=1e-12)
    assert found["spe_alarm"][[5, 6]].all()


@pytest.mark.parametrize("alpha", [0.05, 0.01])
@pytest.mark.parametrize(
    "eigenvalues, options",
    [
        (np.r_[50, 20, 10, np.ones(9)], {}),
        (np.r_[50, 20, 10, 1], {"standardize": True}),
        (0.6 ** np.arange(15), {"svd_solver": "full"}),
        (np.r_[300, 100, 50, 10, np.full(60, 0.15)], {}),
        (np.r_[300, 100, 50, 10, np.full(60, 0.15)], {"svd_solver": "randomized"}),
        (np.r_[50, 20, 10, np.ones(9)], {"center": False}),
    ],
)
def test_gaussian_rows_alarm_at_the_chosen_rate(eigenvalues, options, alpha):
    X = planted(120_000, eigenvalues) + 40 * np.arange(len(eigenvalues))
    found = measured(PCA(3, **options).fit(X[:40_000]), X[40_000:], alpha)
    assert found["t2_alarm"].mean() == pytest.approx(alpha, rel=0.2)
    assert found["spe_alarm"].mean() == pytest.approx(alpha, rel=0.2)


@pytest.mark.parametrize("n_rows, n_features, least", [(12, 4, 0.035), (20, 10, 0.02), (20, 30, 0.001)])
def test_a_small_fit_does_not_flood_new_rows_with_alarms(n_rows, n_features, least):
    rates = []
    for seed in range(60):
        X = spiked(n_rows + 200, n_features, 3, noise=0.05, seed=seed)
        found = measured(PCA(3).fit(X[:n_rows]), X[n_rows:], 0.05)
        rates.append([found["t2_alarm"].mean(), found["spe_alarm"].mean()])
    assert least < np.mean(rates, axis=0).min() <= np.mean(rates, axis=0).max() < 0.07


@pytest.mark.parametrize(
    "n_rows, k, eigenvalues, options",
    [
        (40, 3, np.r_[900, 500, 300, np.ones(200)], {}),
        (40, 3, np.r_[900, 500, 300, np.ones(200)], {"standardize": True}),
        (60, 10, 1 / np.arange(1, 151), {}),
        (100, 20, np.ones(50), {}),
        (100, 10, np.r_[np.full(12, 25), np.ones(38)], {}),
    ],
    ids=["wide", "wide and standardised", "no elbow", "noise", "too few components"],
)
def test_the_spe_limit_holds_its_rate_with_few_rows_for_each_feature(n_rows, k, eigenvalues, options):
    X = planted(12 * n_rows + 2000, eigenvalues)
    fits = [PCA(k, **options).fit(rows) for rows in np.split(X[2000:], 12)]
    assert 0.035 < np.mean([measured(pca, X[:2000], 0.05)["spe_alarm"].mean() for pca in fits]) < 0.075
    assert measured(fits[0], X[2000 : 2000 + n_rows], 0.05)["spe_alarm"].mean() <= 0.05


@settings(max_examples=60)
@given(
    st.lists(st.sampled_from([0, 1e-9, 1e-3, 1, 1 + 1e-12, 2, 1e6]), min_size=2, max_size=9),
    st.integers(0, 8),
    st.sampled_from([1, 3, 1e9]),
)
def test_any_spectrum_has_an_spe_limit_that_grows_as_alpha_falls(deviations, k, weight):
    X = np.vstack([np.diag(deviations), -np.diag(deviations)])  # whose eigenvalues tie exactly
    pca = PCA(min(k, len(deviations))).fit(X, sample_weight=weight)
    loose, usual, strict = (pca.control_limits(alpha).spe for alpha in (0.5, 0.01, 1e-12))
    assert 0 <= loose <= usual <= strict < np.inf
    assert usual >= pca._model.residual_variance


def test_the_t2_limit_is_hotellings():
    limit = PCA(3).fit(spiked(25, 6, 3)).control_limits(0.05).t2
    assert limit == pytest.approx(3 * (25**2 - 1) / (25 * 22) * stats.f.ppf(0.95, 3, 22))


def test_weights_count_as_repeated_rows():
    X, weights = spiked(40, 6, 2), np.arange(40) % 4
    weighted, repeated = PCA(2).fit(X, sample_weight=weights), PCA(2).fit(X.repeat(weights, axis=0))
    assert vars(weighted.control_limits()) == pytest.approx(vars(repeated.control_limits()))


@pytest.mark.parametrize("solver", ["auto", "full", "randomized"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("k", [4, 12])
def test_rounding_never_alarms_but_a_broken_relation_does(on, solver, dtype, k):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 4)) @ rng.normal(size=(4, 12))
    X[400:] *= 1e4
    X = X.astype(dtype)
    pca = on(PCA(k, svd_solver=solver).fit(X[:200]))
    X[300, 2] += 0.01
    found = measured(pca, X)
    assert np.flatnonzero(found["spe_alarm"]).tolist() == [300]
    np.testing.assert_allclose(found["t2"], textbook(X[:200], X, 4)[0], rtol=1e-4)


def test_all_components_of_full_rank_leave_no_residual(on):
    X = spiked(200, 8, 2).astype(np.float32)
    found = measured(on(PCA().fit(X)), X * 100)
    assert not found["spe"].any() and not found["spe_alarm"].any()


def test_a_fit_through_every_row_sets_no_spe_limit():
    X = spiked(30, 50, 2)
    pca = PCA().fit(X[:10])
    assert pca.control_limits().spe == np.inf
    assert not measured(pca, X)["spe_alarm"].any()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("k", [0, 3, None])
@pytest.mark.parametrize("options", [{}, {"standardize": True}, {"center": False}], ids=str)
def test_a_constant_sensor_alarms_as_soon_as_it_moves(on, dtype, k, options):
    X = (1e6 * spiked(300, 60, 3)).astype(dtype)
    X[:, 7], X[:, 59] = 0.1, 0
    pca = on(PCA(k, **options).fit(X))
    expected = measured(pca, X, 1e-6)["spe_alarm"]
    assert not expected.any()
    X[10, 7], X[20, 59] = 0.1001, 1e-9
    assert np.flatnonzero(measured(pca, X, 1e-6)["spe_alarm"]).tolist() == [10, 20]


@pytest.mark.parametrize("fitted, given", [(np.float64, np.float32), (np.float32, np.float64)])
def test_another_dtype_is_no_movement(on, fitted, given):
    X = np.column_stack([spiked(200, 3, 1), np.full(200, 0.1)])
    X = np.column_stack([X, X[:, 0] + X[:, 1]])
    assert not measured(on(PCA().fit(X.astype(fitted))), X.astype(given))["spe_alarm"].any()


def test_all_columns_constant(on):
    X = np.full((10, 3), 2.5)
    pca = on(PCA().fit(X))
    X[4, 1] = 3
    found = measured(pca, X)
    assert not found["t2"].any() and not found["t2_alarm"].any()
    assert found["spe"].tolist() == [0.25 * (row == 4) for row in range(10)] == (0.25 * found["spe_alarm"]).tolist()


@pytest.mark.parametrize("k", [0, 2, 5])
def test_missing_values_touch_only_their_own_rows(on, k):
    X = np.column_stack([spiked(100, 4, 2), np.full(100, 0.1)]).astype(np.float32)
    pca, holed = on(PCA(k).fit(X)), X.copy()
    holed[[8, 30], [0, 4]], X[[8, 30], [0, 4]] = np.nan, pca.mean_[[0, 4]]
    expected = measured(pca, X)
    with pytest.raises(ValueError, match="row 8, column 0"):
        measured(pca, holed)
    for missing in ("mean", "drop"):
        found = measured(pca.set_params(missing=missing), holed)
        for name in ("t2", "spe"):
            expected[name][[8, 30]] *= np.nan if missing == "drop" else 1
            if (missing, name, k < 5) == ("mean", "spe", True):  # measured without the gap, in a live column
                assert found[name][8] > 0
                expected[name][8] = found[name][8]
            np.testing.assert_allclose(found[name], expected[name], rtol=1e-4)


@pytest.mark.parametrize("far", [1e20, 9.97e36, -3e38])
@pytest.mark.parametrize("missing", ["drop", "mean"])
def test_a_gap_does_not_hide_a_neighbour_that_overflows_float32(on, missing, far):
    X = (spiked(100, 4, 2) / 100).astype(np.float32)
    pca, rows = on(PCA(2, missing=missing).fit(X)), X.copy()
    rows[5] = far
    t2, spe = textbook(X, rows, 2)
    rows[8] = np.nan
    t2[8] = spe[8] = np.nan
    found = measured(pca, rows)
    np.testing.assert_allclose(found["t2"], t2, rtol=1e-3)
    np.testing.assert_allclose(found["spe"], spe, rtol=1e-3)


@pytest.mark.parametrize("k", [0, 3, 9])
@pytest.mark.parametrize("dtype, tolerance", [(np.float32, 1e-5), (np.float64, 1e-10)])
def test_the_likelihood_is_that_of_the_models_gaussian(on, k, dtype, tolerance):
    X = spiked(150, 9, 3).astype(dtype)
    pca = on(PCA(k).fit(X))
    expected = stats.multivariate_normal(pca.mean_, pca.get_covariance()).logpdf(X)
    np.testing.assert_allclose(pca.score_samples(X), expected, rtol=tolerance)


def test_the_gpu_is_not_waited_for_between_pieces():
    X = spiked(4000, 16, 3).astype(np.float32)
    pca = PCA(3).fit(X).set_params(device="cuda", memory_limit="256KB")
    counts = []
    with installed() as machine:
        import cupy

        measured(pca, cupy.asarray(X[:200]))  # the first call sets the device up
        for rows in (X[:200], X):
            resident = cupy.asarray(rows)
            machine.counts.clear()
            found = measured(pca, resident)
            counts.append(dict(machine.counts))
    np.testing.assert_allclose(found["spe"], textbook(X, X, 3)[1], rtol=1e-4)
    assert counts[1]["launches"] > 5 * counts[0]["launches"]
    assert counts[1]["synchronisations"] == counts[0]["synchronisations"]

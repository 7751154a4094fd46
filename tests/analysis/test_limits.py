"""The control limits keep their false-alarm rate on rows that are not Gaussian."""

import io
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse, stats
from sklearn.datasets import load_digits

from pca_gpu import PCA, load
from tests.devices import device  # noqa: F401
from tests.reference import with_holes

pytest.importorskip("polars")


def loud_and_quiet(n_rows, n_features=60, seed=0, unevenness=0.3):
    """Five components and noise. Each part is scaled by a factor that differs from row to row."""
    axes = np.linalg.qr(np.random.default_rng(n_features).normal(size=(n_features, 5)))[0].T
    rng = np.random.default_rng(seed)
    signal = rng.normal(size=(n_rows, 5)) * np.sqrt(n_features) * [3, 2.5, 2, 1.5, 1] @ axes
    levels = rng.lognormal(0, unevenness, (2, n_rows, 1))
    return 7 + levels[0] * signal + levels[1] * rng.normal(size=(n_rows, n_features))


FITTED = loud_and_quiet(6000)
NEW = loud_and_quiet(8000, seed=1)


def rates(pca, rows):
    return np.array(pca.diagnose(rows).select("t2_alarm", "spe_alarm").mean().row(0))


def assert_holds(pca, rows=NEW):
    found = rates(pca, rows)
    assert ((found > 0.005) & (found < 0.03)).all(), found


def saved(pca):
    file = io.BytesIO()
    pca.save(file)
    return file.getvalue()


def reopened(pca):
    return load(io.BytesIO(saved(pca)))


def pickled(pca):
    return pickle.loads(pickle.dumps(pca))


def in_batches(pca, rows, n_batches):
    for batch in np.array_split(rows, n_batches):
        pca.partial_fit(batch)
    return pca


WAYS = {
    "fit": lambda pca: pca.fit(FITTED),
    "float32 by columns": lambda pca: pca.fit(np.asfortranarray(FITTED, np.float32)),
    "sparse": lambda pca: pca.fit(sparse.csr_array(FITTED)),
    "iterated": lambda pca: pca.set_params(svd_solver="randomized").fit(FITTED),
    "standardised": lambda pca: pca.set_params(standardize=True).fit(FITTED),
    "weighted": lambda pca: pca.fit(np.vstack([FITTED, 9 * FITTED]), sample_weight=np.repeat([2, 0], 6000)),
    "stream": lambda pca: pca.fit(iter(np.array_split(FITTED, 150))),
    "dask": lambda pca: pca.fit(pytest.importorskip("dask.array").from_array(FITTED, (700, 60))),
    "partial_fit": lambda pca: in_batches(pca, FITTED, 30),
    "saved": lambda pca: reopened(pca.fit(FITTED)),
    "pickled unsolved": lambda pca: pickled(in_batches(pca, FITTED, 3)),
    "continued": lambda pca: reopened(pca.fit(FITTED[:5000])).partial_fit(FITTED[5000:]),
    "merged": lambda pca: pickled(pca.fit(FITTED[:3000])).merge(pickled(pca.fit(FITTED[3000:]))),
    "fewer of a saved model": lambda pca: reopened(pca.set_params(n_components=None).fit(FITTED)).select(5),
    "more of a fit": lambda pca: pca.set_params(n_components=1).fit(FITTED).select(5),
    "a slice of a saved model": lambda pca: reopened(pca.fit(FITTED)).select(slice(1, 5)),
    "without moments": lambda pca: pca.fit(FITTED).drop_moments(),
}


@pytest.mark.parametrize("way", WAYS)
def test_uneven_rows_alarm_at_about_alpha(way, device):
    assert_holds(WAYS[way](PCA(5, device=device)))


@pytest.mark.parametrize("layout", ["rows", "columns", "some columns", "sparse"])
@pytest.mark.parametrize("start", [PCA.fit, PCA.partial_fit])
def test_rows_that_are_on_the_gpu(device, layout, start):
    if device in ("numpy", "cpu"):
        pytest.skip("needs CuPy")
    import cupy
    from cupyx.scipy.sparse import csr_matrix

    rows = cupy.asarray(np.hstack([FITTED, FITTED]).astype(np.float32))[:, :60]
    arranged = {"rows": cupy.ascontiguousarray, "columns": lambda rows: rows.T.copy().T, "some columns": cupy.asarray}
    given = csr_matrix(sparse.csr_matrix(FITTED)) if layout == "sparse" else arranged[layout](rows)
    pca = start(PCA(5, device=device), given)
    rows[...] = 0
    assert_holds(pca)


def test_a_model_without_the_entries_has_the_gaussian_limits():
    entries = np.load(io.BytesIO(saved(PCA(5).fit(FITTED))))
    file = io.BytesIO()
    np.savez(file, **{name: entries[name] for name in entries if not name.startswith("variation_")})
    pca = load(io.BytesIO(file.getvalue()))
    assert_allclose(pca.control_limits().t2, stats.chi2.ppf(0.99, 5), rtol=0.01)
    assert rates(pca, NEW)[1] > 0.15


@pytest.mark.parametrize("weights", [None, np.arange(250) % 3 + 0.01])
def test_wide_data(weights, device):
    pca = PCA(5, device=device).fit(loud_and_quiet(250, 1500), sample_weight=weights)
    assert pca.plan_.solver == "gram"
    assert 0.003 < rates(reopened(pca), loud_and_quiet(2000, 1500, seed=1))[1] < 0.04


def test_wide_batches_that_were_pickled_unsolved():
    pca = pickled(in_batches(PCA(5), loud_and_quiet(200, 4200), 2))
    assert 0.003 < rates(pca, loud_and_quiet(1000, 4200, seed=1))[1] < 0.04


@pytest.mark.parametrize("k", [10, 30])
def test_held_out_digits(k):
    X = np.random.default_rng(0).permutation(load_digits().data)
    folds = np.arange(len(X)) % 3
    found = np.mean([rates(PCA(k).fit(X[folds != fold]), X[folds == fold]) for fold in range(3)], axis=0)
    assert ((found > 0.003) & (found < 0.03)).all(), found


@pytest.mark.parametrize("missing", ["raise", "mean", "pairwise", "em"])
def test_rows_with_gaps(missing):
    pca = PCA(5, missing=missing).fit(FITTED if missing == "raise" else with_holes(FITTED, 0.05))
    assert_holds(pca.set_params(missing="pairwise"), with_holes(NEW, 0.3, seed=5))


def test_steps_are_done_once():
    rng = np.random.default_rng(0)
    counts = rng.poisson(np.exp(loud_and_quiet(8000) / 8))
    assert_holds(PCA(5, log1p=True).fit(counts[:4000]), counts[4000:])


def test_a_cycle_in_the_rows_does_not_bias_the_sample():
    rows = loud_and_quiet(8 * 1024, unevenness=0)
    rows[1::2] *= 1.5
    assert rates(PCA(5).fit(rows), rows)[1] < 0.03


def test_faults_among_the_fitted_rows_do_not_hide_themselves():
    rows = loud_and_quiet(1000, unevenness=0)
    faults = np.arange(0, 1000, 50)
    rows[faults] += np.random.default_rng(0).normal(0, 3, (20, 60))
    assert PCA(5).fit(rows).diagnose(rows)["spe_alarm"][faults].all()


def test_the_limits_do_not_follow_later_changes_to_the_input():
    rows = FITTED[:500].copy()
    pca = PCA(5).fit(rows)
    rows[::7] *= 3
    assert pca.control_limits() == PCA(5).fit(FITTED[:500]).control_limits()


@pytest.mark.parametrize("store", [saved, pickle.dumps])
@pytest.mark.parametrize("start", [PCA.fit, PCA.partial_fit])
def test_no_row_is_stored(store, start):
    rows = FITTED[:300]
    stored = store(start(PCA(5), rows))
    assert len(stored) < rows.nbytes / 3
    assert not any(cell.tobytes() in stored for cell in rows[:, 0])


@settings(max_examples=15)
@given(st.integers(1, 12), st.integers(1, 9), st.sampled_from([0.2, 0.01]))
def test_calibrated_limits_are_boxs_for_any_count_and_any_blocks(k, n_blocks, alpha):
    normal = NEW[:3000] * 1.1
    pca = PCA(12).fit(FITTED[:200]).calibrate(iter(np.array_split(normal, n_blocks)))
    chosen = reopened(pca).select(k)
    for name, values in chosen.diagnose(normal).select("t2", "spe").to_dict().items():
        g, h = values.var() / (2 * values.mean()), 2 * values.mean() ** 2 / values.var()
        assert_allclose(getattr(chosen.control_limits(alpha), name), g * stats.chi2.ppf(1 - alpha, h), rtol=0.01)


def test_calibrate_suits_a_fit_of_few_rows(device):
    pca = PCA(19, device=device).fit(FITTED[:20])
    assert pca.control_limits().spe == np.inf
    assert pca.calibrate(FITTED[20:]) is pca
    assert_holds(pickled(pca))
    assert_holds(pca.select(slice(2, 9)))


def test_more_rows_end_a_calibration():
    pca = PCA(5).fit(FITTED[:3000]).calibrate(3 * NEW)
    assert not rates(pca, NEW).any()
    for model in reopened(pca), pca:
        assert rates(model.partial_fit(FITTED[3000:]), NEW).sum() > 0.005


def test_a_slice_of_all_the_components_has_finite_limits():
    for seed in range(20):
        rows = np.random.default_rng(seed).lognormal(0, 4, (30, 2))
        assert np.isfinite(reopened(PCA(standardize=True).fit(rows)).select(slice(1, 2)).control_limits().spe)


def test_a_refused_calibration_changes_nothing():
    pca = PCA(5).fit(FITTED)
    limits = pca.control_limits()
    with pytest.raises(ValueError, match="at least 10 normal rows"):
        pca.calibrate(NEW[:3])
    assert pca.control_limits() == limits
    with pytest.raises(ValueError, match="from_arrays"):
        PCA.from_arrays(pca.components_, pca.mean_, pca.explained_variance_).calibrate(NEW)

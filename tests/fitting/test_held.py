"""`partial_fit` of wide data, which holds the rows themselves."""

import copy
import gc
import os
import pickle
import shutil
import tempfile
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy.sparse import csr_array
from sklearn.exceptions import NotFittedError

from pca_gpu import PCA, load
from pca_gpu.backends import open_backend
from pca_gpu.fitting import held
from tests.reference import assert_exact, assert_same_model, planted

X = planted(160, 130, offset=1e3)  # its first 129 rows are wide


@pytest.fixture(autouse=True)
def wide_from(monkeypatch):
    monkeypatch.setattr(held, "WIDE_FROM", 128)


@pytest.fixture(params=["memory", "disk"])
def place(request, monkeypatch):
    if request.param == "disk":
        monkeypatch.setattr(held, "SHARE_FOR_ROWS", 0)


def added(batches, *arguments, **params):
    pca = PCA(*arguments, **params)
    for batch in batches:
        pca.partial_fit(batch)
    return pca


def test_fifty_thousand_columns_stay_within_the_limit():
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((200, 4), "f4") @ rng.standard_normal((4, 50_000), "f4")
    rows += rng.standard_normal(rows.shape, "f4")
    expected = added([rows], 2, device="cpu").explained_variance_  # which also loads all that is needed
    tracemalloc.start()
    pca = added(np.split(rows, 20), 2, memory_limit="30MB", device="cpu")
    held_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held_bytes < 16e6 < rows.nbytes
    centred = rows - rows.mean(axis=0, dtype="f8")
    exact = np.linalg.eigvalsh(centred @ centred.T)[:-3:-1] / 199
    np.testing.assert_allclose([pca.explained_variance_, expected], [exact, exact], rtol=1e-5)


@pytest.mark.parametrize(("n_components", "in_memory"), [(2, True), (14, False)])
def test_the_rows_and_the_solver_share_the_limit(n_components, in_memory):
    rows = planted(200, 20_000).astype("f4")
    pca = added(np.split(rows, 10), n_components, memory_limit=30_000_000, device="cpu")
    held_bytes = pca._state.rows.bytes_in_memory
    assert held_bytes + pca.plan_.memory <= 30_000_000
    assert bool(held_bytes) == in_memory


def test_a_lower_limit_moves_the_rows_to_disk():
    pca = added([planted(100, 20_000)], 2, device="cpu").set_params(memory_limit="20MB")
    assert pca.partial_fit(planted(2, 20_000))._state.rows.bytes_in_memory <= 10e6


@settings(max_examples=6)
@given(cuts=st.lists(st.integers(0, 160), max_size=4), n_rows=st.sampled_from([40, 129, 130, 160]))
def test_any_split_gives_the_model_of_one_fit(device, cuts, n_rows):
    batches = np.split(X[:n_rows], sorted(cuts))
    merged = PCA(3, standardize=True, device=device)
    for batch in batches:
        merged.merge(PCA().partial_fit(batch))
    streamed = added([iter(batches)], 3, standardize=True, device=device)
    for pca in added(batches, 3, standardize=True, device=device), merged, streamed:
        assert_exact(pca, X[:n_rows])
        assert isinstance(pca._state, held.HeldFit) == (n_rows < 130)
        np.testing.assert_allclose(pca.moments_.covariance(), np.cov(X[:n_rows].T), atol=1e-10)


@pytest.mark.parametrize("solver", ["full", "arpack"])
@pytest.mark.parametrize("kinds", [(csr_array, csr_array), (np.float32, csr_array), (np.asfortranarray, np.int8)])
def test_batches_of_any_kind(place, solver, kinds):
    rows = np.maximum(np.rint(5 * planted(60, 130)), 0)
    assert_exact(added([kinds[0](rows[:25]), kinds[1](rows[25:])], 3, svd_solver=solver), rows)


def test_rows_from_the_gpu_are_copied(device):
    pca = PCA(3, device=device)
    for batch in np.split(X[:60], 3):
        buffer = open_backend(device).put(batch.copy())
        pca.partial_fit(buffer)
        buffer[:] = 0
    assert_exact(pca, X[:60])
    assert pca.plan_.device.startswith(device)


@pytest.mark.parametrize("missing", ["mean", "drop"])
@pytest.mark.parametrize("n_rows", [90, 160])
def test_weights_and_gaps(missing, n_rows):
    rows = X[:n_rows].copy()
    rows[::7, 3] = rows[:20, 5] = np.nan  # the second is empty in the first batch
    weights = np.concatenate([np.random.default_rng(0).integers(0, 3, 50), np.ones(n_rows - 50)])
    pca = PCA(3, missing=missing).partial_fit(rows[:20], sample_weight=weights[:20])
    pca.partial_fit(rows[20:50], sample_weight=weights[20:50]).partial_fit(rows[50:])
    whole = PCA(3, missing=missing, svd_solver="covariance_eigh").fit(rows, sample_weight=weights)
    assert_same_model(pca, whole, 1e-8)
    assert (pca.n_rows_dropped_, pca.n_cells_filled_) == (whole.n_rows_dropped_, whole.n_cells_filled_)


def test_batches_are_preprocessed_and_checked(device):
    counts = np.abs(X[:60] - 1e3)
    pca = added(np.split(counts, 3), 3, normalize=100, log1p=True, device=device)
    with pytest.raises(ValueError, match="negative"):
        pca.partial_fit(-counts)
    assert_exact(pca, np.log1p(100 * counts / counts.sum(axis=1, keepdims=True)))
    with pytest.raises(ValueError, match="a batch at a time"):
        PCA(normalize="total").partial_fit(counts)


def test_merging_with_moments_either_way():
    def moments():
        return PCA(3, svd_solver="covariance_eigh").fit(X[30:60])

    assert_exact(added([X[:30]], 3).merge(moments()), X[:60])
    assert_exact(moments().merge(added([X[:30]])), X[:60])


def test_a_failed_batch_changes_nothing(place):
    def interrupted():
        yield X[:5]
        raise KeyboardInterrupt

    pca = added([X[:30]], 3)
    spoiled = X[30:40].copy()
    spoiled[7, 9] = np.nan
    for batch, message in (spoiled, "NaN.* row 7, column 9"), (1e200 * X[:2], "too large"), (X[:, :5], "5 features"):
        with pytest.raises(ValueError, match=message):
            pca.partial_fit(batch)
    with pytest.raises(ValueError, match="one weight for each"):
        pca.partial_fit(iter([X[:5]]), sample_weight=[1] * 6)
    with pytest.raises(ValueError, match="NaN"):
        pca.merge(added([spoiled], missing="mean"))
    with pytest.raises(KeyboardInterrupt):
        pca.partial_fit(interrupted())
    assert_exact(pca.partial_fit(X[30:50]), X[:50])


@pytest.mark.parametrize("rows", [False, True])
@pytest.mark.parametrize("stored", [np.asarray, csr_array])
def test_copies_and_saved_models_go_on_by_themselves(place, stored, rows, tmp_path):
    pca = PCA(3).partial_fit(stored(X[:2]))
    pca.save(tmp_path / "early.npz", rows=rows)
    with pytest.raises(NotFittedError):
        _ = load(tmp_path / "early.npz").components_
    assert_exact(load(tmp_path / "early.npz").partial_fit(X[2:20]), X[:20])

    pca.partial_fit(stored(X[2:20]), sample_weight=np.full(18, 2)).save(tmp_path / "model.npz", rows=rows)
    so_far = np.vstack([X[:20], X[2:20]])
    copies = load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(pca)), copy.copy(pca), copy.deepcopy(pca), pca
    for number, each in enumerate(copies, start=2):
        assert_array_equal(each.components_, pca.components_)
        each.partial_fit(stored(X[10 * number :][:10]))
    for number, each in enumerate(copies, start=2):
        assert_exact(each, np.vstack([so_far, X[10 * number :][:10]]))


def test_selecting_keeps_the_rows_and_dropping_forgets_them():
    pca = added([X[:2]], 3)
    assert pca.n_samples_seen_ == 2
    selected = pca.partial_fit(X[2:20]).select(5)
    assert_exact(selected.partial_fit(X[20:30]), X[:30])
    assert selected.n_components_ == 5
    assert len(pickle.dumps(pca.drop_moments())) < X[:20].nbytes


@pytest.mark.parametrize("center", [True, False])
def test_a_saved_model_holds_stand_ins_for_the_rows(tmp_path, center):
    rows = planted(70, 2_000, decay=0.95, offset=5)
    rows[:, 0] = 0.1
    weights = np.arange(60) % 4
    pca = PCA(3, center=center, standardize=True, memory_limit="3MB", device="cpu")
    pca.partial_fit(rows[:60], sample_weight=weights).save(tmp_path / "model.npz")
    saved = np.load(tmp_path / "model.npz")
    stand_ins = np.vstack([saved[f"chunk_{number}_values"] for number in range(len(saved["held_sparse"]))])
    assert np.corrcoef(stand_ins[:, 1:], rows[:, 1:])[:45, 45:].max() < 0.95
    loaded = load(tmp_path / "model.npz").partial_fit(rows[60:])
    assert_exact(loaded, np.vstack([np.repeat(rows[:60], weights, axis=0), rows[60:]]))
    assert loaded.n_samples_ == 100


@pytest.mark.parametrize(
    ("rows", "params"),
    [
        (np.where(np.eye(100, 130), np.nan, X[:100]), {"missing": "mean"}),
        (X[:100], {"log1p": True}),
        (X[:100] + 1e9, {}),
    ],
)
def test_rows_that_cannot_be_mixed_are_saved_as_a_factor_or_not_at_all(tmp_path, rows, params):
    pca = added([rows[:20]], 3, **params)
    pca.save(tmp_path / "model.npz")
    assert len(np.load(tmp_path / "model.npz")["moments_spread"]) <= 21
    assert_same_model(load(tmp_path / "model.npz").partial_fit(rows[20:]), PCA(3, **params).fit(rows), 1e-8)

    with pytest.warns(UserWarning, match="rows=True"):
        added([rows[:100]], 3, memory_limit="600KB", device="cpu", **params).save(tmp_path / "model.npz")
    assert (tmp_path / "model.npz").stat().st_size < rows[:30].nbytes
    with pytest.raises(ValueError, match="rows=True"):
        load(tmp_path / "model.npz").partial_fit(rows[20:])


def test_a_model_saved_without_moments_holds_no_rows(tmp_path):
    added([X[:20]], 3).save(tmp_path / "model.npz", moments=False)
    assert (tmp_path / "model.npz").stat().st_size < X[:20].nbytes
    with pytest.raises(ValueError, match="first rows to partial_fit"):
        load(tmp_path / "model.npz").partial_fit(X[20:40])


@pytest.mark.parametrize("damage", [{"chunk_0_indices": np.full(2600, 130)}, {"held_weights": np.ones(3)}])
def test_damaged_rows_are_refused(tmp_path, damage):
    added([csr_array(X[:20])], 3).save(tmp_path / "model.npz", rows=True)
    np.savez(tmp_path / "damaged.npz", **dict(np.load(tmp_path / "model.npz")) | damage)
    with pytest.raises(ValueError, match="damaged"):
        load(tmp_path / "damaged.npz")


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs a list of open files")
def test_one_temporary_file_that_goes_with_the_model(monkeypatch, tmp_path):
    def n_open():
        return sum(str(tmp_path) in os.path.realpath(entry) for entry in os.scandir("/proc/self/fd"))

    monkeypatch.setattr(held, "SHARE_FOR_ROWS", 0)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    pca = added(np.split(X[:100], 100), 3, svd_solver="arpack")
    assert_exact(pca, X[:100])
    gc.collect()
    assert n_open() == 1
    assert not os.listdir(tmp_path)
    del pca
    assert n_open() == 0


def test_rows_that_the_disk_cannot_take_are_refused(monkeypatch):
    pca = added([X[:20]], 3)
    usage = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(held, "SHARE_FOR_ROWS", 0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(OSError, match=r"1 KB is free.*TMPDIR"):
        pca.partial_fit(X[20:40])
    assert_exact(pca, X[:20])


def test_rows_are_held_for_as_long_as_moments_do_not_fit():
    rows = planted(700, 600, decay=0.7)
    pca = added(np.split(rows, 7), 2, memory_limit="8MB", device="cpu")
    assert_exact(pca, rows)
    assert pca.moments_ is None

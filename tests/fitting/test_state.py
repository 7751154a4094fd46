"""Batches, merges, failures and concurrency."""

import pickle
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import NotFittedError
from sklearn.utils.parallel import Parallel, delayed
from threadpoolctl import threadpool_info, threadpool_limits

from pca_gpu import PCA
from pca_gpu._util.threads import serial_blas
from pca_gpu.backends import open_backend
from pca_gpu.backends.cpu.team import Team
from tests.reference import assert_exact, assert_same_model, planted

X = planted(120, 6, offset=1e9)
LARGE = planted(40_000, 32, dtype="f4")


@settings(max_examples=15)
@given(cuts=st.lists(st.integers(0, len(X)), max_size=8), solver=st.sampled_from(["auto", "full"]))
def test_any_split_gives_the_model_of_one_fit(device, cuts, solver):
    def make():
        return PCA(4, standardize=True, svd_solver=solver, device=device)

    batches, added, merged = np.split(X, sorted(cuts)), make(), make()
    for batch in batches:
        added.partial_fit(batch)
        merged.merge(make().partial_fit(batch))
    for pca in added, merged, make().fit(batches), make().fit(iter(batches)):
        assert_same_model(pca, make().fit(X))


def test_one_row_at_a_time(device):
    pca = PCA(4, device=device)
    for number, row in enumerate(X):
        if number < 4:
            with pytest.raises(NotFittedError):
                _ = pca.components_
        pca.partial_fit(row[None])
    assert_exact(pca, X)


def test_short_batches_are_copied(device):
    pca, buffer = PCA(4, device=device), np.empty((10, 32), "f4")
    for batch in np.split(LARGE[:700], 70):
        buffer[:] = batch
        pca.partial_fit(buffer)
    buffer[:] = 0
    assert_exact(pickle.loads(pickle.dumps(pca)), LARGE[:700])


def test_partial_fit_and_merge_go_on_from_fit(device):
    other = PCA(device=device).fit(X[80:])
    pca = PCA(3, device=device).fit(X[:50]).partial_fit(X[50:80]).merge(other)
    assert_exact(pca, X)
    assert other.n_samples_ == 40
    assert_allclose(pca.moments_.covariance(), np.cov((X - 1e9).T), atol=1e-12)
    assert_allclose(pca.moments_.correlation(), np.corrcoef((X - 1e9).T), atol=1e-12)


def test_a_model_without_moments_cannot_go_on():
    wide = planted(10, 2_000)
    pca = PCA(2).fit(wide)
    assert pca.moments_ is None
    for call in lambda: pca.partial_fit(wide), lambda: PCA().merge(pca):
        with pytest.raises(ValueError, match="covariance_eigh"):
            call()


@pytest.mark.parametrize("rows", [100, 20_000])
def test_an_iterator_that_refills_one_buffer(device, rows):
    def refilled(buffer):
        for start in range(0, len(LARGE), rows):
            buffer[:] = LARGE[start : start + rows]
            yield buffer

    pca = PCA(5, device=device, memory_limit="30MB").fit(refilled(np.empty((rows, 32), "f4")))
    assert_exact(pca, LARGE)
    assert_allclose(pca.transform(refilled(np.empty((rows, 32), "f4"))), pca.transform(LARGE), atol=1e-5)


def test_a_failed_batch_changes_nothing(device):
    def interrupted():
        yield LARGE
        yield LARGE
        raise KeyboardInterrupt

    pca, threads = PCA(3, device=device, memory_limit="40MB").partial_fit(LARGE[:500]), threading.active_count()
    spoiled = np.vstack([LARGE, np.full((1, 32), np.inf, "f4")])
    for batch, error in (spoiled, ValueError), (LARGE[:, :5], ValueError), (interrupted(), KeyboardInterrupt):
        with pytest.raises(error):
            pca.partial_fit(batch)
        assert threading.active_count() == threads
    assert_exact(pca.partial_fit(LARGE[500:900]), LARGE[:900])


@pytest.mark.parametrize("n_rows", [1, 5, 3_000])
def test_a_batch_that_overflows_is_refused(device, n_rows):
    rows = planted(3_000, 4)
    pca = PCA(2, device=device).partial_fit(rows)
    with pytest.raises(ValueError, match="too large"):
        pca.partial_fit(1e200 * rows[:n_rows])
    assert_exact(pca, rows)


def test_an_interrupt_while_a_thread_starts_leaves_none(monkeypatch):
    def start(thread, start=threading.Thread.start):
        start(thread)
        raise KeyboardInterrupt

    before, team = threading.active_count(), Team()
    monkeypatch.setattr(threading.Thread, "start", start)
    with pytest.raises(KeyboardInterrupt), team:
        team.map(abs, [1, 2])
    assert threading.active_count() == before


def test_fit_starts_afresh_and_repeats_its_bits(device):
    pca = PCA(0.9, device=device)
    params = pca.get_params()
    assert_array_equal(pca.fit(X).fit(LARGE).components_, PCA(0.9, device=device).fit(LARGE).components_)
    assert pca.get_params() == params
    first, second = (PCA(3, svd_solver="randomized", device=device).fit(planted(300, 200)) for _ in range(2))
    assert_array_equal(first.components_, second.components_)


def test_transforms_agree_and_leave_the_model_alone(device):
    pca = PCA(4, whiten=True, standardize=True, device=device)
    scores, saved = pca.fit_transform(LARGE), pickle.dumps(pca)
    assert_array_equal(pca.transform(LARGE), scores)
    assert_allclose(pca.transform(LARGE[7:8]), scores[7:8], atol=1e-5)
    assert_array_equal(pickle.loads(saved).components_, pca.components_)
    with pytest.raises(ValueError, match="read-only"):
        pca.components_[0] *= -1
    with pytest.raises(ValueError, match="read-only"):
        pca.moments_.scatter[0] = 0


@pytest.mark.parametrize("params", [{}, {"whiten": True, "standardize": True}, {"center": False}])
def test_round_trip(device, params):
    data = LARGE + 3
    pca = PCA(device=device, **params)
    assert_allclose(pca.inverse_transform(pca.fit_transform(data)), data, atol=2e-5)
    weight, bias = pca.as_linear()
    assert_allclose(data[:50] @ weight.T + bias, pca.transform(data[:50]), atol=2e-5)


def test_fit_transform_refuses_an_iterator():
    blocks = iter([X, X])
    with pytest.raises(ValueError, match="read once"):
        PCA().fit_transform(blocks)
    assert len(list(blocks)) == 2


def test_a_model_from_a_gpu_runs_without_one():
    from tests.cuda.stand_in import installed

    with installed():
        saved = pickle.dumps(PCA(2, device="cuda").partial_fit(X))
    pca = pickle.loads(saved)
    assert_allclose(pca.transform(X), PCA(2).fit_transform(X), atol=1e-9)


def test_reordered_frame_columns_are_refused():
    frame = pytest.importorskip("pandas").DataFrame(X, columns=list("abcdef"))
    pca = PCA(2).fit(frame)
    for call in pca.transform, pca.partial_fit, lambda frame: pca.merge(PCA().fit(frame)):
        with pytest.raises(ValueError, match="same order"):
            call(frame[list("bacdef")])
    assert not hasattr(pca.fit(X), "feature_names_in_")


def test_fits_from_several_threads_restore_blas():
    def fit(shift):
        return PCA(3, device="cpu").fit(LARGE + shift).explained_variance_

    expected = fit(0)
    before = [library["num_threads"] for library in threadpool_info()]
    with ThreadPoolExecutor(4) as pool:
        assert_allclose(list(pool.map(fit, range(16))), [expected] * 16, rtol=1e-5)
    assert [library["num_threads"] for library in threadpool_info()] == before
    assert_allclose(Parallel(n_jobs=2)(delayed(fit)(shift) for shift in range(2)), [expected] * 2, rtol=1e-5)


def test_blas_is_restored_when_the_first_thread_in_is_the_first_out():
    before, first, second = threadpool_info(), serial_blas(), serial_blas()
    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
        one.submit(first.__enter__).result()
        other.submit(second.__enter__).result()
        one.submit(first.__exit__, None, None, None).result()
        other.submit(second.__exit__, None, None, None).result()
        assert threadpool_info() == before


def test_thread_limits_are_respected():
    with threadpool_limits(1):
        assert open_backend("cpu").threads == 1
        assert_exact(PCA(3, device="cpu").fit(LARGE), LARGE)


def test_memory_is_flat_over_many_fits():
    def held_after(n_fits):
        for _ in range(n_fits):
            PCA(3, device="cpu").fit(LARGE[:2_000]).transform(LARGE[:100])
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        assert -held_after(20) + held_after(200) < 200_000
    finally:
        tracemalloc.stop()

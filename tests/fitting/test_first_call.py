"""The kernels and the GPU start once they have paid, at the same call on every run."""

import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from threadpoolctl import threadpool_limits

import pca_gpu
from pca_gpu import PCA, plan
from pca_gpu.planning import devices
from pca_gpu.sources import as_source
from tests.cuda.stand_in import installed
from tests.reference import assert_exact, planted

MID_SIZED_JOBS = """
import sys
import numpy as np
from scipy import sparse
from pca_gpu import PCA

rng = np.random.default_rng(0)
tall = rng.random((12_000, 100), "f4")
gappy = np.where(tall < 0.01, np.nan, tall)
counts = sparse.random_array((6_000, 200), density=0.02, rng=rng, format="csr")
for X, params in [
    (tall, {}),
    (tall.T, {}),
    (tall, {"svd_solver": "arpack"}),
    (tall, {"svd_solver": "full"}),
    (gappy, {"missing": "mean"}),
    (gappy.T, {"missing": "mean"}),
    (counts, {}),
    (counts, {"svd_solver": "arpack"}),
]:
    pca = PCA(3, **params)
    pca.inverse_transform(pca.fit_transform(X))
    pca.diagnose(X)
PCA(3).partial_fit(tall).partial_fit(tall).transform(tall)
PCA(3).fit(iter([tall, tall]))
print(*sorted({"numba", "cupy"} & set(sys.modules)))
"""

LOOP = """
import zlib
import numpy as np
from pca_gpu import PCA

X = np.random.default_rng(0).random((1_000_000, 14), "f4")
for _ in range(60):
    pca = PCA(3, device="cpu").fit(X)
    print(f"{pca.plan_.compiled}:{zlib.crc32(pca.components_.tobytes())}")
"""
CALLS_AFTER_WARM_UP = """
import gc
import numpy as np
from numba.core.dispatcher import Dispatcher
from scipy import sparse
import pca_gpu

def count_kernels():
    print(sum(len(each.overloads) for each in gc.get_objects() if type(each).__base__ is Dispatcher))

pca_gpu.warm_up()
count_kernels()
rng = np.random.default_rng(1)
for dtype in "f4", "f8":
    inputs = [rng.random(shape, dtype) for shape in [(70_000, 9), (20_000, 56), (17_000, 300), (200, 17_000)]]
    for X in *inputs, sparse.random_array((20_000, 500), density=0.02, rng=rng, format="csr", dtype=dtype):
        pca = pca_gpu.PCA(5, standardize=True, device="cpu")
        pca.inverse_transform(pca.fit_transform(X))
        pca.diagnose(X)
        pca_gpu.PCA(5, device="cpu").partial_fit(X).transform(X)
    inputs[2][::7, 3] = np.nan
    pca_gpu.PCA(5, missing="mean", device="cpu").fit_transform(inputs[2])
count_kernels()
"""


@pytest.fixture
def cold(monkeypatch):
    monkeypatch.setenv("PCA_GPU_WARM", "0")


@pytest.fixture
def new_process(monkeypatch):
    """Default settings, with no job done yet."""
    monkeypatch.delenv("PCA_GPU_WARM", raising=False)
    for start in devices.KERNELS, devices.GPU:
        monkeypatch.setattr(start, "lost_seconds", 0.0)
        monkeypatch.setattr(start, "n_jobs", 0)


def repeated_row(n_rows, n_features):
    """A long input that takes no memory."""
    return np.broadcast_to(np.arange(n_features, dtype="f4"), (n_rows, n_features))


def run_by_default(program):
    environment = {name: value for name, value in os.environ.items() if name != "PCA_GPU_WARM"}
    return subprocess.check_output([sys.executable, "-c", program], env=environment, text=True).split()


def test_mid_sized_jobs_import_neither_numba_nor_cupy():
    assert run_by_default(MID_SIZED_JOBS) == []


def test_a_long_job_earns_the_kernels(cold):
    assert not plan(repeated_row(70_000, 784), 50, device="cpu").compiled
    assert plan(repeated_row(10**9, 64), 8, device="cpu").compiled


def test_a_long_job_earns_the_gpu(cold):
    with installed(float64_slowdown=2), threadpool_limits(1):  # one multiprocessor of an H100 beats one core of any CPU
        assert plan(repeated_row(70_000, 784), 50).device == "cpu"
        assert plan(repeated_row(10**8, 2_048), 50, memory_limit="1GB").device == "cuda:0"


def test_loaded_kernels_change_no_bits_until_warm_up(cold):
    X = planted(20_000, 40).astype("f4")
    first = PCA(4, device="cpu").fit(X)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PCA_GPU_WARM", "0")
        pca_gpu.warm_up("f4")
        warm = PCA(4, device="cpu").fit(X)
    again = PCA(4, device="cpu").fit(X)
    assert warm.plan_.compiled and not first.plan_.compiled
    assert again.plan_ == first.plan_
    assert_array_equal(again.transform(X), first.transform(X))
    assert_allclose(warm.explained_variance_, first.explained_variance_, rtol=1e-5)


def test_a_plain_loop_ends_warm_and_gives_the_same_bits_on_every_run():
    first = run_by_default(LOOP)
    used = [line.startswith("True") for line in first]
    assert used == sorted(used) and used[-1] and not used[0]
    assert run_by_default(LOOP) == first


def fits_in_a_loop(X, n_fits, **params):
    return [PCA(4, **params).fit(X).plan_ for _ in range(n_fits)]


@pytest.fixture
def quick_start(new_process, monkeypatch):
    """Starts that a test's small jobs can earn."""
    for start in devices.KERNELS, devices.GPU:
        monkeypatch.setattr(start, "loading_seconds", 1e-3)


def test_a_loop_of_batches_earns_the_kernels(quick_start):
    X = planted(40_000, 32).astype("f4")
    pca = PCA(4, device="cpu")
    used = [pca.partial_fit(X).plan_.compiled for _ in range(12)]
    assert used == sorted(used) and used[-1] and not used[0]
    assert_exact(pca, np.tile(X, (12, 1)))


def test_a_stream_earns_the_kernels_as_it_is_read(quick_start):
    X = planted(40_000, 32).astype("f4")
    assert not PCA(4, device="cpu", memory_limit="40MB").fit(iter([X])).plan_.compiled
    pca = PCA(4, device="cpu", memory_limit="40MB").fit(iter(12 * [X]))
    assert pca.plan_.compiled
    assert_exact(pca, np.tile(X, (12, 1)))


def test_transforms_count_towards_the_kernels(quick_start):
    X = planted(40_000, 32).astype("f4")
    pca = PCA(4, device="cpu").fit(X)
    for _ in range(10):
        pca.transform(X)
    assert not pca.plan_.compiled and plan(X, 4, device="cpu").compiled


def test_a_loop_earns_the_gpu(quick_start, monkeypatch):
    monkeypatch.setattr(devices, "GPU_WORTH_SECONDS", 0)
    X = planted(3_000, 300).astype("f4")
    with installed(float64_slowdown=2), threadpool_limits(1):
        used = [ran.device for ran in fits_in_a_loop(X, 7, svd_solver="covariance_eigh")]
    assert used == 5 * ["cpu"] + 2 * ["cuda:0"]


def test_the_choice_can_be_pinned(quick_start, monkeypatch):
    X = planted(40_000, 32).astype("f4")
    monkeypatch.setenv("PCA_GPU_WARM", "0")
    assert not any(ran.compiled for ran in fits_in_a_loop(X, 12, device="cpu"))
    monkeypatch.setenv("PCA_GPU_WARM", "1")
    assert all(ran.compiled for ran in fits_in_a_loop(X, 2, device="cpu"))


def test_a_plan_that_is_not_run_counts_for_nothing(new_process):
    assert not any(plan(repeated_row(10**7, 14), 4, device="cpu").compiled for _ in range(50))


def test_no_common_call_compiles_after_warm_up():
    before, after = map(int, run_by_default(CALLS_AFTER_WARM_UP))
    assert 0 < before == after


@settings(max_examples=40)
@given(
    float64_slowdown=st.sampled_from([2, 64]),
    n=st.sampled_from([10**3, 10**5, 10**6]),
    d=st.sampled_from([8, 300, 2_000, 30_000]),
    density=st.sampled_from([None, 1e-4, 1e-2]),
)
def test_auto_takes_the_device_whose_plan_is_quicker(float64_slowdown, n, d, density):
    X = as_source(repeated_row(n, d) if density is None else sparse.eye_array(n, d, format="csr"))
    X.density = density
    X.sample_seconds = np.inf
    with installed(memory=16 << 30, float64_slowdown=float64_slowdown), pytest.MonkeyPatch.context() as patch:
        patch.setenv("PCA_GPU_WARM", "1")
        patch.setattr(devices, "GPU_WORTH_SECONDS", 0)
        patch.setattr(devices, "BRIEF_CELLS", 0)
        seconds = {device: plan(X, 5, device=device).seconds for device in ("auto", "cpu", "cuda")}
    assert seconds["auto"] == min(seconds["cpu"], seconds["cuda"])


def test_a_tiny_job_is_not_priced_for_each_device(monkeypatch):
    X = np.random.default_rng(0).standard_normal((2_000, 40))
    monkeypatch.setenv("PCA_GPU_WARM", "0")
    monkeypatch.delattr(devices.DeviceChoice, "_seconds_on")
    pca = PCA(3).fit(X)
    np.testing.assert_allclose(pca.transform(X[:1]), (X[:1] - X.mean(axis=0)) @ pca.components_.T)

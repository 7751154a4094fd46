"""Which solver and rung run, and in how much memory."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from pca_gpu import PCA, plan
from pca_gpu._util import progress
from pca_gpu._util.memory import parse_bytes
from pca_gpu.solvers import krylov
from tests.reference import assert_exact, planted, reference


def shaped(n, d):
    """An array that takes no memory."""
    return np.broadcast_to(np.float32(1), (n, d))


@pytest.mark.parametrize(
    ("X", "k", "solver"),
    [
        (shaped(10**7, 64), 10, "covariance"),
        (shaped(100, 200_000), None, "gram"),
        (shaped(1_000, 500_000), 50, "gram"),
        (shaped(10**6, 10**5), 10, "krylov"),
        (sparse.eye_array(100_000, 30_000, format="csr"), 50, "krylov"),
    ],
)
def test_the_solver_suits_the_shape(X, k, solver):
    chosen = plan(X, k, device="cpu", memory_limit="2GB")
    assert (chosen.solver, chosen.estimated_error) == (solver, None)
    assert chosen.memory <= 2e9


@pytest.mark.parametrize("call", [PCA(memory_limit="1GB").fit, PCA(5, memory_limit="1GB").partial_fit])
def test_what_cannot_fit_is_refused(call):
    with pytest.raises(MemoryError, match=r"needs about [\d.]+ [GT]B.*limit is 1 GB.*memory_limit"):
        call(shaped(10**6, 10**5))


def test_sizes():
    assert [parse_bytes(size) for size in (1_000, 2e9, "2GB", "1.5 MiB", "3k")] == [1_000, 2e9, 2e9, 1.5 * 2**20, 3_000]


@pytest.mark.parametrize(
    ("digits", "dtype", "solver", "precision"),
    [(1, "f4", "covariance", "float32"), (3, "f4", "covariance", "float64"), (5, "f8", "qr", "float64")],
)
@pytest.mark.parametrize("n", [20_000, 600_000], ids=["checked after", "probed before"])
def test_the_cheapest_rung_that_is_accurate(digits, dtype, solver, precision, n):
    X = planted(20_000, 32, np.logspace(0, -digits * 4, 32), dtype)
    X = np.tile(X, (n // len(X), 1))
    pca = PCA(8, device="cpu").fit(X)
    assert (pca.plan_.solver, pca.plan_.precision) == (solver, precision)
    assert digits > 1 or pca.plan_.passes == 1
    error = np.abs(pca.explained_variance_ * (n - 1) / n / (reference(X[:20_000]).variances[:8] * 0.99995) - 1).max()
    assert error <= max(pca.plan_.estimated_error, 1e-10) <= (1e-5 if dtype == "f4" else 1e-8)


def test_precision_can_be_forced():
    X = planted(20_000, 32, 0.5, "f4")
    for precision in "float32", "float64":
        assert PCA(matmul_precision=precision, device="cpu").fit(X).plan_.precision == precision


def test_full_is_exact_on_a_stream(device):
    X = planted(3_000, 10, np.logspace(0, -6, 10))
    assert_exact(PCA(svd_solver="full", device=device).fit(iter(np.array_split(X, 9))), X)


@pytest.mark.parametrize("kind", [np.asarray, sparse.csr_array])
def test_a_wide_stream(device, kind):
    X = planted(30, 20_000, dtype="f4")
    pca = PCA(4, device=device, memory_limit="200MB").fit(kind(block) for block in np.array_split(X, 4))
    assert_exact(pca, X)


def test_very_wide_data_needs_little_memory(tmp_path):
    X = planted(100, 200_000, dtype="f4")
    np.save(tmp_path / "wide.npy", X)
    PCA(2, device="cpu").fit(X[:, :20_000])
    tracemalloc.start()
    try:
        pca = PCA(5, device="cpu").fit(tmp_path / "wide.npy")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak <= pca.plan_.memory < 500e6
    assert pca.plan_.passes == 2
    rows = X - X.mean(axis=0, dtype="f8")
    assert_allclose(pca.explained_variance_, np.linalg.eigvalsh(rows @ rows.T)[:-6:-1] / 99, rtol=1e-6)


@pytest.mark.parametrize("solver", ["arpack", "covariance_eigh"])
@pytest.mark.parametrize("copies", [0, 25], ids=["flat", "repeated"])
def test_iteration_on_hard_spectra(solver, copies):
    X = np.random.default_rng(0).standard_normal((1_500, 1_300), "f4")
    if copies:
        X = planted(1_500, 1_300, np.where(np.arange(1_300) < copies, 3, np.linspace(1, 0.1, 1_300) ** 20), "f4")
    pca = PCA(30, svd_solver=solver, device="cpu", center=not copies).fit(X)
    rest = assert_exact(pca, X).variances[30:]
    assert_allclose(pca.noise_variance_, rest.mean(), rtol=1e-5)
    assert_allclose(pca._model.residual_shape[0], ((rest / rest.sum()) ** 2).sum(), rtol=0.1)


def test_stages_of_an_iteration_stay_orthogonal_beside_a_huge_mean():
    X = planted(600, 100, 0.55, "f4", seed=28) * np.float32(1e12)
    X[:, ::7] = X[0, 0]
    assert_exact(PCA(30, center=False, standardize=True, svd_solver="arpack", device="cpu").fit(X), X)


def test_an_exact_solver_takes_over_from_a_slow_iteration(monkeypatch):
    monkeypatch.setattr(krylov, "MOST_PASSES", 3)
    X = np.random.default_rng(0).standard_normal((600, 300))
    pca = PCA(5, svd_solver="randomized", device="cpu").fit(X)
    assert pca.plan_.solver == "covariance"
    assert_exact(pca, X)


def test_gpu_arrays_stay_on_their_device(device):
    if device == "cpu":
        pytest.skip("needs CuPy")
    cupy, X = sys.modules["cupy"], planted(500, 8, dtype="f4")
    for asked in "auto", "cpu":
        pca = PCA(8, device=asked).fit(cupy.asarray(X))
        assert pca.plan_.device == ("cuda:0" if asked == "auto" else "cpu")
        assert_exact(pca, X)
        restored = pca.inverse_transform(pca.transform(cupy.asarray(X)))
        assert isinstance(restored, cupy.ndarray)
        assert_allclose(restored.get(), X, atol=1e-5)


def test_a_missing_gpu_is_an_error():
    with pytest.raises(RuntimeError, match=r"GPU|CuPy"):
        PCA(device="cuda:99").fit(np.eye(3))


def test_a_copy_on_write_map_keeps_its_changes(tmp_path):
    X = planted(5_000, 4)
    np.save(tmp_path / "x.npy", np.zeros_like(X))
    mapped = np.load(tmp_path / "x.npy", mmap_mode="c")
    mapped[:] = X
    assert_exact(PCA().fit(mapped), X)
    assert (mapped == X).all()


def test_progress_goes_to_stderr(monkeypatch, capsys):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    PCA(progress=True).fit(planted(50, 3))
    captured = capsys.readouterr()
    assert "rows/s" in captured.err
    assert not captured.out


def test_a_small_fit_loads_no_compiler_and_no_gpu():
    program = (
        "import sys, numpy, pca_gpu; pca_gpu.PCA(2).fit_transform(numpy.random.rand(2000, 50));"
        "print(*{'numba', 'cupy', 'polars', 'matplotlib'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == ""

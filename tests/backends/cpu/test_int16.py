"""Products of values that are rounded to 16-bit integers."""

import os
import platform
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from pca_gpu import PCA, load, plan
from pca_gpu.backends import open_backend
from pca_gpu.core.accuracy import SINGLE
from pca_gpu.core.arrays import Block
from pca_gpu.core.precision import Precision
from pca_gpu.kernels.round_pairs import CROSS, ERROR_SQUARES, ERROR_SUM, SQUARES, SUM
from pca_gpu.kernels.rounded_gram import add_rounded_gram
from pca_gpu.planning import planner, prices
from pca_gpu.solvers import covariance
from pca_gpu.solvers.problem import Problem
from tests.backends.cpu.test_cpu_kernels import matrices
from tests.cuda.test_cuda_digits import KINDS as GPU_KINDS

KINDS = GPU_KINDS | {
    "pixels": lambda n, d, rng: (rng.random((n, 1)) * rng.random((n, d)) > 0.6) * rng.integers(250, 256, (n, d)) / 255,
    "one-hot": lambda n, d, rng: np.eye(d)[rng.integers(0, d, n)] * 0.3,
    "far offset": lambda n, d, rng: GPU_KINDS["factors"](n, d, rng) + 1e5,
    "huge": lambda n, d, rng: GPU_KINDS["factors"](n, d, rng) * 1e25,
    "tiny": lambda n, d, rng: GPU_KINDS["factors"](n, d, rng) * 1e-25,
    "graded": lambda n, d, rng: GPU_KINDS["factors"](n, d, rng) * np.logspace(-6, 6, d),
}


@pytest.fixture(autouse=True)
def on_any_processor(monkeypatch):
    """Plans are priced as if the processor multiplied int16 quickly."""
    real = prices.cpu_prices

    def with_int16(threads, compiled):
        found = real(threads, compiled)
        return replace(found, integers=1.8 * found.float32 * compiled)

    monkeypatch.setattr(prices, "cpu_prices", with_int16)


def exact_variances(X, standardize=False):
    rows = X - X.mean(axis=0, dtype="f8")
    rows /= np.where(rows.any(axis=0), rows.std(axis=0, ddof=1), 1) if standardize else 1
    return np.linalg.svd(np.linalg.qr(rows if len(rows) > X.shape[1] else rows.T, "r"))[1] ** 2 / (len(X) - 1)


def factors(n, d, seed=0):
    rng = np.random.default_rng(seed)
    strong = rng.standard_normal((n, 6), "f4") @ rng.standard_normal((6, d), "f4")
    return strong + rng.standard_normal((n, d), "f4")


@settings(max_examples=100)
@given(matrices())
def test_small_whole_numbers_are_not_rounded(values):
    values = values.astype("f4", copy=False)
    d = values.shape[1]
    shift = np.arange(d) % 4.0
    room = np.zeros((d + 2, d))
    sums = add_rounded_gram(values, shift, room[1:-1], seed=0)
    rows = values - shift
    assert_allclose(np.tril(room[1:-1]), np.tril(rows.T @ rows), rtol=0, atol=2e-7 * (rows * rows).sum(axis=0).max())
    assert_allclose(sums[[SUM, SQUARES]], [rows.sum(axis=0), (rows * rows).sum(axis=0)], rtol=1e-14, atol=1e-11)
    assert not sums[[ERROR_SUM, CROSS, ERROR_SQUARES]].any()
    assert not room[[0, -1]].any()


@pytest.mark.parametrize("size", [1e-30, 1e-16, 1.0, 1e14, 1e30])
def test_no_sum_overflows(size):
    """Equal columns make each sum of products as large as it can be, and a lone value is as large as a value can be."""
    rng = np.random.default_rng(0)
    X = np.repeat(rng.choice([-1, 1], (512, 1)), 400, axis=1) * np.linspace(1, 2, 400) * size
    X[1:, ::2] = 0
    X = X.astype("f4")
    gram = np.zeros((400, 400))
    sums = add_rounded_gram(X, np.zeros(400), gram, seed=0)
    exact = X.T.astype("f8") @ X
    assert_allclose(np.tril(gram), np.tril(exact), rtol=6e-4)
    assert_allclose(sums[SQUARES] + 2 * sums[CROSS] + sums[ERROR_SQUARES], exact.diagonal(), rtol=3e-7)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=12)
@given(
    n=st.sampled_from([300, 3_000, 20_000]),
    d=st.integers(2, 40),
    share=st.floats(0, 1),
    standardize=st.booleans(),
    seed=st.integers(0, 999),
)
def test_the_estimate_covers_the_error(kind, n, d, share, standardize, seed):
    X = KINDS[kind](n, d, np.random.default_rng(seed)).astype("f4")
    cpu = open_backend("cpu")
    moments = cpu._compiled_moments([Block(X)], d, Precision.INT16)
    options = PCA(max(1, round(share * d)), standardize=standardize)._options()
    spectrum = covariance.solve(Problem(moments, options, SINGLE), cpu)
    resolved = spectrum.values > 0
    exact = exact_variances(X, standardize)[: len(resolved)] * (n - 1)
    assert np.abs(spectrum.values[resolved] / exact[resolved] - 1).max() <= spectrum.error or spectrum.error == 1
    assert (np.abs(moments.mean - X.mean(axis=0, dtype="f8")) <= 1e-7 * X.std(axis=0, dtype="f8")).all()
    assert_allclose(moments.variance(), X.var(axis=0, ddof=1, dtype="f8"), rtol=5e-7)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("is_wide", [False, True])
def test_a_fit_keeps_the_promise(monkeypatch, kind, is_wide):
    X = KINDS[kind](20_000, 100, np.random.default_rng(1)).astype("f4")
    X = X.T if is_wide else X
    monkeypatch.setattr("pca_gpu.fitting.run.outlook_for", lambda *_: None)
    monkeypatch.setattr(planner.Planner, "first", property(lambda self: min(self.plans, key=lambda p: p.precision)))
    assert_allclose(PCA(8, device="cpu").fit(X).explained_variance_, exact_variances(X)[:8], rtol=1e-5)


@pytest.mark.parametrize("kind", ["log counts", "few distinct rows", "pixels"])
def test_repeated_values_need_no_second_pass(kind):
    X = KINDS[kind](40_000, 128, np.random.default_rng(1)).astype("f4")
    ran = PCA(8, device="cpu").fit(X).plan_
    assert (ran.precision, ran.passes) == ("int16", 1)


@pytest.mark.parametrize("dtype", ["f2", "f4", "i2", ">f4"])
@pytest.mark.parametrize("shape", [(20_000, 150), (150, 20_000)])
def test_leading_components_come_from_integers_and_repeat(dtype, shape):
    X = (factors(*shape) * 100).astype(dtype)
    first, second = (PCA(5, device="cpu").fit(X) for _ in range(2))
    assert first.plan_.precision == "int16"
    assert_allclose(first.explained_variance_, exact_variances(X)[:5], rtol=1e-5)
    assert_array_equal(first.components_, second.components_)


def test_gaps_are_filled_or_refused():
    X = factors(20_000, 150)
    X[-3, 17] = np.nan
    with pytest.raises(ValueError, match=r"19,?997.*17"):
        PCA(5, device="cpu").fit(X)
    X[np.random.default_rng(0).random(X.shape) < 0.05] = np.nan
    pca = PCA(5, missing="mean", device="cpu").fit(X)
    filled = np.where(np.isnan(X), np.nanmean(X, axis=0, dtype="f8"), X)
    assert pca.plan_.precision == "float32"  # the markers of gaps would not bear the rounding
    assert_allclose(pca.explained_variance_, exact_variances(filled)[:5], rtol=1e-5)


def test_rounded_blocks_merge_with_weighted_and_sparse_ones():
    X = factors(18_000, 100)
    X[12_000:] *= np.random.default_rng(0).random((6_000, 100)) < 0.02
    weights = np.ones(len(X))
    weights[:6_000] = 3
    blocks = [Block(X[:6_000], weights=weights[:6_000]), Block(X[6_000:12_000]), Block(sparse.csr_array(X[12_000:]))]
    moments = open_backend("cpu").moments(blocks, Precision.INT16)
    assert_allclose(moments.covariance(), np.cov(X.T, fweights=weights), rtol=0, atol=1e-4)


def test_only_input_that_can_gain_is_rounded():
    X = factors(20_000, 150)
    assert plan(X, 5, device="cpu").precision == "int16"
    for other in X.astype("f8"), X.astype("i1"), X[:8_000], X.reshape(-1, 30):
        assert plan(other, 5, device="cpu").precision != "int16"
    assert plan(X, 100, device="cpu").precision != "int16"
    assert PCA(5, device="cpu").fit(iter([X])).plan_.precision == "float64"


def test_a_model_from_int16_is_saved(tmp_path):
    pca = PCA(5, device="cpu").fit(factors(20_000, 150))
    pca.save(tmp_path / "model.npz")
    loaded = load(tmp_path / "model.npz")
    assert loaded.plan_.precision == "int16"
    assert_array_equal(loaded.moments_.rounding, pca.moments_.rounding)


ON_ANOTHER_TARGET = """
import numpy as np
from pca_gpu.kernels.rounded_gram import add_rounded_gram
X = np.random.default_rng(0).standard_normal((1_000, 37), "f4")
gram = np.zeros((37, 37))
add_rounded_gram(X, np.zeros(37), gram, seed=0)
np.testing.assert_allclose(np.tril(gram), np.tril(X.T.astype("f8") @ X), rtol=0, atol=0.03)
"""


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="These targets are x86's.")
@pytest.mark.parametrize(("name", "features"), [("haswell", "+avx,+avx2,+fma,+f16c"), ("generic", "")])
def test_other_processors(name, features):
    if features and not np._core._multiarray_umath.__cpu_features__["AVX2"]:
        pytest.skip("This processor has no AVX2.")
    target = {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    subprocess.run([sys.executable, "-c", ON_ANOTHER_TARGET], env=os.environ | target, check=True)

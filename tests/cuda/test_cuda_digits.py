"""Integer products. They are exact, so the stand-in gives the bits that a card does."""

from importlib import import_module
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from pca_gpu import PCA, load
from pca_gpu.backends import open_backend
from pca_gpu.core.accuracy import SINGLE
from pca_gpu.core.arrays import Block, to_host
from pca_gpu.core.precision import Precision
from pca_gpu.solvers import covariance
from pca_gpu.solvers.problem import Problem
from tests.cuda.stand_in import installed
from tests.reference import assert_exact, planted, reference

ROUNDED = [Precision.INT8X2, Precision.INT8X3, Precision.INT8X4]


def mixed(factors, rng):
    d = factors.shape[1]
    return factors @ (rng.standard_normal((d, d)) / np.arange(1, d + 1)[:, None]) + 0.05 * rng.standard_normal(
        factors.shape
    )


def with_outlier(X, rng, columns=slice(None)):
    X[rng.integers(len(X)), columns] = 10 ** rng.uniform(2, 8)
    return X


KINDS = {
    "factors": lambda n, d, rng: mixed(rng.standard_normal((n, d)), rng) + 30,
    "heavy tails": lambda n, d, rng: mixed(rng.standard_t(2.5, (n, d)), rng),
    "log counts": lambda n, d, rng: np.log1p(rng.poisson(rng.gamma(0.5, 0.6, (12, d))[rng.integers(0, 12, n)])),
    "steep": lambda n, d, rng: planted(n, d, np.logspace(0, -4, d), seed=rng),
    "white": lambda n, d, rng: planted(n, d, 1, seed=rng),
    "few distinct rows": lambda n, d, rng: rng.standard_normal((2 * d, d))[np.arange(n) % (2 * d)],
    "drifting": lambda n, d, rng: rng.standard_normal((n, d)) + np.linspace(0, 300, n)[:, None],
    "nearly equal columns": lambda n, d, rng: rng.standard_normal((n, 1)) + 1e-3 * rng.standard_normal((n, d)),
    "a wild row": lambda n, d, rng: with_outlier(rng.standard_normal((n, 1)) + 0.1 * rng.standard_normal((n, d)), rng),
    "a wild cell": lambda n, d, rng: with_outlier(mixed(rng.standard_normal((n, d)), rng), rng, 0),
}


def test_the_precisions_are_ordered_and_equal_their_names():
    assert sorted(set(Precision)) == ["int8x2", "int16", "float32", "int8x3", "int8x4", "int8", "float64"]
    assert [precision.typical_error for precision in Precision] == sorted(
        (p.typical_error for p in Precision), reverse=True
    )


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=12)
@given(
    n=st.sampled_from([300, 3_000, 20_000]),
    d=st.integers(2, 40),
    precision=st.sampled_from(ROUNDED),
    share=st.floats(0, 1),
    standardize=st.booleans(),
    seed=st.integers(0, 999),
)
def test_the_estimate_covers_the_error(gpu, kind, n, d, precision, share, standardize, seed):
    X = KINDS[kind](n, d, np.random.default_rng(seed)).astype("f4")
    moments = gpu.moments([Block(X)], precision)
    options = PCA(max(1, round(share * d)), standardize=standardize)._options()
    spectrum = covariance.solve(Problem(moments, options, SINGLE), gpu)
    exact = reference(X, standardize).variances[: len(spectrum.values)] * (n - 1)
    resolved = spectrum.values > 0
    assert moments.precision == precision
    assert np.abs(spectrum.values / exact - 1)[resolved].max() <= max(spectrum.error, 1e-13) or spectrum.error == 1
    assert_allclose(moments.mean, X.mean(axis=0, dtype="f8"), rtol=1e-12, atol=1e-9 * np.abs(X).max())
    assert_allclose(moments.variance(), X.var(axis=0, ddof=1, dtype="f8"), rtol=1e-7)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("k", [5, None])
def test_a_fit_keeps_the_promise(monkeypatch, kind, k):
    X = KINDS[kind](9_000, 136, np.random.default_rng(1)).astype("f4")
    monkeypatch.setattr("pca_gpu.fitting.run.outlook_for", lambda *_: None)
    with installed() as machine:
        pca = PCA(k, svd_solver="covariance_eigh", device="cuda").fit(X)
        assert machine.counts["int8"] > X.size * X.shape[1]
        assert_exact(pca, X)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_rows_that_are_read_once_keep_the_promise(kind, dtype):
    X = KINDS[kind](6_000, 72, np.random.default_rng(2)).clip(-6e4, 6e4).astype(dtype)
    with installed():
        pca = PCA(device="cuda").fit(iter(np.split(X, 2)))
        assert pca.plan_.precision.digits or kind in ("heavy tails", "a wild row", "a wild cell")
        exact = reference(X).variances
        assert_allclose(pca.explained_variance_, exact, rtol=1e-5, atol=1e-14 * exact[0])


def test_a_long_stream_of_heavy_tails_soon_leaves_float64():
    X = KINDS["heavy tails"](120_000, 72, np.random.default_rng(2)).astype("f4")
    with installed() as machine:
        open_backend("cuda").moments(Block(X).pieces(3_000), Precision.INT8X4, read_once=True)
        assert 0 < machine.counts["float64"] < 2 * X.size * X.shape[1] / 4


def test_a_piece_that_is_read_once_gets_the_digits_that_it_needs(gpu):
    coarse = np.random.default_rng(0).integers(-999, 999, (4_000, 20)).astype("f4")
    fine = np.random.default_rng(0).standard_normal((4_000, 20), "f4")
    wild = fine.copy()
    wild[7] = 1e9
    for X, ran in [(coarse, "int8x3"), (fine, "int8x4"), (wild, "float64")]:
        assert gpu.moments([Block(X)], Precision.INT8X3, read_once=True).precision == ran


@pytest.mark.parametrize("dtype", ["u1", "i1", "?"])
def test_8_bit_values_are_multiplied_exactly(gpu, dtype):
    X = np.random.default_rng(0).integers(0, 256, (9_000, 21)).astype(dtype)
    X[:, 3], X[:, 4], X[:, 5] = 0, 1, np.arange(len(X)) == 77
    moments = gpu.moments(Block(X).pieces(8_500), Precision.INT8)
    whole = X.astype(object) * 1
    exact = (len(X) * (whole.T @ whole) - np.outer(whole.sum(0), whole.sum(0))).astype(float) / len(X)
    assert moments.precision == "int8"
    assert_allclose(to_host(moments.scatter), exact, rtol=1e-13, atol=1e-15 * np.abs(exact).max() ** 0.5 * 1e3)
    assert_array_equal(moments.squares[3:5], 0)
    assert_allclose(moments.squares[5], exact[5, 5], rtol=1e-14)


def test_the_longest_slab_of_the_largest_digits_does_not_overflow(gpu, monkeypatch):
    monkeypatch.setattr("pca_gpu.backends.cuda.sizes.LEAST_SLAB_ROWS", 2**20)
    X = np.zeros((2**18, 2), "u1")
    X[0] = 1
    assert_allclose(gpu.moments([Block(gpu.put(X))], Precision.INT8).squares, 1 - 2.0**-18, rtol=1e-14)


@pytest.mark.parametrize("precision", [Precision.INT8, Precision.INT8X2])
def test_no_grid_outgrows_its_second_axis(monkeypatch, precision):
    """On a card that axis holds 65,535 blocks, which are fewer than the chunks of an image of 135 million pixels."""
    monkeypatch.setattr("tests.cuda.stand_in.raw_kernel.MOST_BLOCKS", (2**31 - 1, 12))
    X = np.random.default_rng(0).integers(0, 256, (30_000, 20)).astype("u1" if precision == "int8" else "i2")
    with installed():
        moments = open_backend("cuda").moments([Block(X)], precision)
        assert moments.precision == precision
        assert_allclose(to_host(moments.covariance()), np.cov(X.T), rtol=0, atol=1e-9)


@pytest.mark.parametrize("layout", [np.ascontiguousarray, np.asfortranarray, lambda X: X[::-1, ::2]])
@pytest.mark.parametrize("dtype", ["i2", "f2", "f4", "i8", "f8"])
@pytest.mark.parametrize("precision", ROUNDED)
def test_whole_numbers_lose_nothing_in_any_layout(gpu, precision, dtype, layout):
    small = np.random.default_rng(0).integers(-900, 900, (1_100, 38))
    X = layout((small + {"f4": 10**6, "i8": 2**62, "f8": 10**15}.get(dtype, 0)).astype(dtype))
    moments = gpu.moments([Block(X)], precision)
    assert moments.rounding is None
    assert_allclose(to_host(moments.covariance()), np.cov(layout(small).T), rtol=0, atol=1e-8)


@pytest.mark.parametrize("precision", ROUNDED)
@pytest.mark.parametrize("unit", [1e-30, 1, 1e30])
def test_the_mean_is_exact_where_the_shift_has_finer_bits_than_the_values(gpu, precision, unit):
    """A column that is constant in the sample gets that value as its shift."""
    X = np.tile([[0.1234567, 1e6 + 0.3, 7.3], [1.7654321, 1e6 + 9.7, 7.3], [-3.3333333, 1e6, 7.3]], (100, 1))
    X = (X * unit).astype("f4")
    assert_allclose(gpu.moments([Block(X)], precision).mean, X.mean(axis=0, dtype="f8"), rtol=2e-10)


@pytest.mark.parametrize("scale", [1e-41, 1e-25, 1e25, 1e37])
def test_extreme_magnitudes(device, scale):
    X = (planted(3_000, 136, 0.97) * scale).astype("f4")
    assert_exact(PCA(5, svd_solver="covariance_eigh", device=device).fit(X), X)


def test_only_the_columns_that_the_sample_misjudged_are_rounded_again():
    X = np.random.default_rng(0).standard_normal((17_000, 64), "f4")
    traffic = []
    for peak in (1, 60):
        X[1, 20] = peak
        with installed() as machine:
            gpu = open_backend("cuda")
            moments = gpu.moments([Block(gpu.put(X))], Precision.INT8X3)
            assert_allclose(to_host(moments.covariance()), np.cov(X.T), rtol=0, atol=1e-6)
            traffic.append(machine.counts["device bytes"])
    assert 0 < traffic[1] - traffic[0] < X.nbytes / 5


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("once", [False, True])
def test_a_value_that_is_not_finite_is_named(device, value, once):
    X = planted(9_000, 136, dtype="f4")
    X[8_001, 7] = value
    with pytest.raises(ValueError, match="row 8001, column 7"):
        PCA(5, svd_solver="covariance_eigh", device=device).fit(iter([X]) if once else X)


def test_a_failed_check_leads_to_more_digits(monkeypatch):
    monkeypatch.setattr("pca_gpu.fitting.run.outlook_for", lambda *_: None)  # so that no sample warns the plan
    X = planted(12_000, 260, 0.8, "f4")
    with installed():
        few, more = (PCA(k, svd_solver="covariance_eigh", device="cuda").fit(X) for k in (3, 30))
        assert (few.plan_.precision, few.plan_.passes) == ("int8x2", 1)
        assert more.plan_.precision in ROUNDED[1:]
        assert more.plan_.passes == 2
        assert_exact(more, X)


@pytest.mark.parametrize(("dtype", "precision"), [("f4", "int8x2"), ("f8", "int8x4")])
def test_wide_data(dtype, precision):
    X = planted(150, 20_000, dtype=dtype, offset=3)
    with installed():
        pca = PCA(5, standardize=True, device="cuda").fit(X)
        assert (pca.plan_.solver, pca.plan_.precision) == ("gram", precision)
        assert_exact(pca, X)


def test_a_saved_model_remembers_its_rounding(tmp_path):
    X = planted(12_000, 260, 0.8, "f4")
    with installed():
        pca = PCA(3, svd_solver="covariance_eigh", device="cuda").fit(X)
        pca.save(tmp_path / "model.npz")
    loaded = load(tmp_path / "model.npz").set_params(device="cpu")
    assert loaded.plan_.precision == "int8x2"
    assert_exact(loaded.partial_fit(X[:100]), np.concatenate([X, X[:100]]))
    with pytest.raises(ValueError, match=r"int8x2.*matmul_precision='float64'"):
        _ = loaded.set_params(n_components=30).partial_fit(X[:100]).components_


@pytest.mark.parametrize("fault", ["refuses", "errs", "refuses later"])
def test_floating_point_takes_over_from_a_faulty_cublas(monkeypatch, fault):
    X = planted(12_000, 260, dtype="f4")
    with installed():
        blas = import_module("pca_gpu.backends.cuda.blas")
        refuse = Mock(side_effect=import_module("cupy_backends.cuda.libs.cublas").CUBLASError("NOT_SUPPORTED"))

        def faulty(left, right, out, multiply=blas.multiply, **factors):
            if left.dtype == np.int8 and (fault == "refuses" or (fault == "refuses later" and out.shape[-1] > 500)):
                refuse()
            multiply(left, right, out, **factors)
            if left.dtype == np.int8 and fault == "errs":
                out[...] = out.astype("f4").astype("i4")

        monkeypatch.setattr(blas, "multiply", faulty)
        with pytest.warns(RuntimeWarning, match="Integer products do not work"):
            first = PCA(5, svd_solver="covariance_eigh", device="cuda").fit(X)
        second = PCA(5, svd_solver="covariance_eigh", device="cuda").fit(X)
        for pca in first, second:
            assert not pca.plan_.precision.digits
            assert_exact(pca, X)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda rows: (rows[:, :30], rows[:, :30].T),
        lambda rows: (rows[:, 2:34], rows[:, 2:34].T),
        lambda rows: (rows[:14], rows[:14].T),
        lambda rows: (rows.T, rows),
    ],
    ids=["depth", "address", "size", "layout"],
)
def test_the_stand_in_refuses_what_cublas_may(spoil):
    with installed():
        import cupy

        blas = import_module("pca_gpu.backends.cuda.blas")
        left, right = spoil(cupy.ones((16, 64), "i1"))
        with pytest.raises(RuntimeError, match="NOT_SUPPORTED"):
            blas.multiply(left, right, cupy.empty((len(left), len(left)), "i4"))

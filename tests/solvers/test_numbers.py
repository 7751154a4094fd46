"""Inputs that cost other implementations their accuracy."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from pca_gpu import PCA
from tests.reference import assert_exact, planted, reference

TALL, WIDE = (20_000, 30), (60, 9_000)  # just large enough for float32 products and compiled kernels
ROUTES = {"tall": (TALL, "auto"), "qr": (TALL, "full"), "wide": (WIDE, "auto"), "krylov": ((2_000, 70), "arpack")}


@pytest.fixture(params=ROUTES)
def route(request, device):
    """A shape, and a maker of estimators that take one solver for it."""
    shape, solver = ROUTES[request.param]
    return shape, lambda *args, **params: PCA(*args, svd_solver=solver, device=device, **params)


@pytest.mark.parametrize("offset", [1e2, 1e5])
def test_float32_far_from_zero(route, offset):
    shape, make = route
    X = (planted(*shape, 0.95) * np.sqrt(shape[1] / 10) + offset).astype("f4")
    pca = make(5).fit(X)
    exact = assert_exact(pca, X)
    scores = pca.transform(X)
    assert scores.dtype == np.float32
    assert_allclose(scores, exact.rows @ pca.components_.T, atol=1e-5 * np.sqrt(exact.variances[0]))


def test_tens_of_millions_of_rows():
    period = (np.random.default_rng(0).standard_normal((1_000, 2)) + 50).astype("f4")
    pca = PCA(device="cpu").fit(np.tile(period, (30_000, 1)))
    assert_allclose(pca.mean_, period.mean(axis=0, dtype="f8"), rtol=1e-12)
    assert_allclose(pca.var_, period.var(axis=0, dtype="f8"), rtol=1e-6)


def test_more_than_two_billion_cells():
    # Overlapping rows stand in for memory: row i is line[i : i + 64].
    n, period = 2**25 + 1_024, np.random.default_rng(0).integers(0, 256, 1_024, "u1")
    line = np.tile(period, n // 1_024 + 1)
    X = np.lib.stride_tricks.sliding_window_view(line, 64)[:n]
    assert X.size > 2**31
    pca = PCA(3, device="cpu").fit(X)
    assert_allclose(pca.explained_variance_, reference(X[:1_024]).variances[:3] * 1_023 / 1_024, rtol=1e-6)


@pytest.mark.parametrize("kind", ["one-hot", "pixels", "runs"])
def test_discrete_values(route, kind):
    (n, d), make = route
    rng = np.random.default_rng(1)
    X = {
        "one-hot": lambda: rng.geometric(0.2, (n, 1)) % d == np.arange(d),
        "pixels": lambda: np.clip(planted(n, d) * 60 * np.sqrt(d / 10), 0, 255).round(),
        "runs": lambda: np.repeat(rng.choice([0.1, 0.7, 3.3], (20, d)), n // 20, axis=0),
    }[kind]().astype("f4")
    assert_exact(make(6).fit(X), X)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_uncentred_with_a_large_mean(route, dtype):
    shape, make = route
    X = planted(*shape, dtype=dtype, offset=1e3 if dtype == "f4" else 1e4)
    pca = make(5, center=False).fit(X)
    assert_exact(pca, X, graded=True)
    assert not pca.mean_.any()
    assert_allclose(pca.transform(X)[:, 1:], X @ pca.components_[1:].T, atol=1e-4)


@pytest.mark.parametrize("kind", ["drift", "far start"])
def test_unevenly_ordered_rows(route, kind):
    (n, d), make = route
    X = planted(n, d) + (np.linspace(0, 300, n) if kind == "drift" else 1e3 * (np.arange(n) < 3))[:, None]
    for data in X, X.astype("f4"):
        assert_exact(make(4).fit(data), data)


@pytest.mark.parametrize("size", [1e25, 1e-25])
@pytest.mark.parametrize("standardize", [False, True])
def test_extreme_magnitudes(route, size, standardize):
    shape, make = route
    X = (planted(*shape) * size).astype("f4")
    pca = make(4, whiten=True, standardize=standardize).fit(X)
    assert_exact(pca, X)
    assert_allclose(pca.transform(X).std(axis=0, ddof=1, dtype="f8"), 1, rtol=1e-5)


@pytest.mark.parametrize("size", [1e200, 1e-200])
def test_variances_beyond_float64_are_refused(size):
    with pytest.raises(ValueError, match=r"too (large|small).*by a constant"):
        PCA(standardize=True).fit(planted(50, 3) * size)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_column_scales_far_apart(route, dtype):
    (n, d), make = route
    X = planted(n, d, 0.97)
    X[:, [7, 2, 20, 11]] *= [1e12, 1e9, 1e6, 1e3]
    X = X.astype(dtype)
    pca = make(9).fit(X)
    assert_exact(pca, X, graded=True)
    assert_allclose(pca.transform(X).var(axis=0, ddof=1, dtype="f8"), pca.explained_variance_, rtol=1e-4)


def test_scales_far_apart_need_no_second_pass(device):
    X = planted(500, 13, 0.9) * np.logspace(0, 12, 13)
    pca = PCA(device=device).fit(X)
    assert_exact(pca, X, graded=True)
    assert pca.plan_.passes == 1


LAYOUTS = {
    "timestamps": lambda X: (X * 1e3).astype("i8") + 1_700_000_000_000,
    "nanoseconds": lambda X: (X * 1e3).astype("i8") + 1_700_000_000_000_000_001,
    "uint64": lambda X: (X * 1e3 + 1e5).astype("u8") + np.uint64(2**63),
    "int32": lambda X: (X * 1e3).astype("i4") + 2**30,
    "uint8": lambda X: np.clip(X * 200 + 100, 0, 255).astype("u1"),
    "int16": lambda X: (X * 1e3).astype("i2"),
    "bool": lambda X: X > 0,
    "float16": lambda X: X.astype("f2"),
    "big-endian": lambda X: X.astype(">f4"),
    "strided": lambda X: np.repeat(X.astype("f4"), 2, axis=1)[::-1, ::2],
    "column-major": lambda X: np.asfortranarray(X, "f4"),
}


@pytest.mark.parametrize("shape", [TALL, WIDE], ids=["tall", "wide"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_stored_forms(device, shape, layout):
    X = LAYOUTS[layout](planted(*shape))
    X.flags.writeable = False
    pca = PCA(3, device=device).fit(X)
    exact, scores = assert_exact(pca, X), pca.transform(X)
    narrow = X.dtype.kind == "f"
    assert scores.dtype == (np.float32 if narrow else np.float64)
    assert_allclose(scores, exact.rows @ pca.components_.T, atol=(1e-5 if narrow else 1e-9) * exact.variances[0] ** 0.5)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_steep_spectrum_whitened(route, dtype):
    (n, d), make = route
    X = planted(n, d, np.logspace(0, -9, min(n, d)), dtype)
    pca = make(min(n, d), whiten=True).fit(X)
    assert_exact(pca, X)
    assert_allclose(pca.transform(X).var(axis=0, ddof=1, dtype="f8"), pca.explained_variance_ > 0, atol=1e-4)


@pytest.mark.parametrize("shape", [(300, 12), (8, 40), (20, 700)])
@pytest.mark.parametrize("solver", ["auto", "covariance_eigh", "full", "arpack"])
def test_rank_deficient_data(device, shape, solver):
    X = planted(shape[0], shape[1] // 2)
    X = np.hstack([X, X])
    X[-1] = X[0]
    pca = PCA(min(shape), whiten=True, svd_solver=solver, device=device).fit(X)
    assert_exact(pca, X)
    rank = min(shape[0] - 2, shape[1] // 2)
    assert_allclose(pca.transform(X).var(axis=0, ddof=1), np.arange(min(shape)) < rank, atol=1e-9)


def test_a_constant_column_under_standardize(route):
    shape, make = route
    X = planted(*shape, dtype="f4")
    X[:, 3] = 0.1
    pca = make(5, standardize=True).fit(X)
    assert_exact(pca, X)
    assert (pca.scale_[3], pca.var_[3]) == (1, 0)
    assert not pca.components_[:, 3].any()


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("wanted", [2, 0.9])
def test_all_columns_constant(route, standardize, wanted):
    shape, make = route
    X = np.full(shape, 0.1, "f4")
    pca = make(wanted, standardize=standardize, whiten=True).fit(X)
    zeros = np.zeros(2 if wanted == 2 else 1)
    assert_array_equal(pca.explained_variance_, zeros)
    assert_array_equal(pca.explained_variance_ratio_, zeros)
    assert_allclose(pca.components_ @ pca.components_.T, np.eye(len(zeros)))
    assert not pca.transform(X).any()


@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_a_bad_value_at_the_end(route, value, word):
    (n, d), make = route
    X = planted(n, d, dtype="f4")
    pca = make(2).fit(X)
    before = pca.components_.copy()
    X[n - 2, d - 3] = value
    for call in pca.fit, pca.transform, pca.score, lambda X: pca.fit(iter(np.array_split(X, 7))):
        with pytest.raises(ValueError, match=f"{word}.* row {n - 2}, column {d - 3}"):
            call(X)
    assert_array_equal(pca.components_, before)


@pytest.mark.parametrize(
    ("X", "advice"),
    [
        (np.empty((0, 3)), "at least 2 rows"),
        (np.ones((1, 3)), "at least 2 rows"),
        (np.ones(5), r"reshape\(-1, 1\)"),
        (np.ones((4, 3, 2)), r"reshape\(-1, 2\)"),
        (np.ones((4, 3), complex), "X.real"),
        (np.array([["a", "b"], ["c", "d"]]), "numeric columns"),
        (np.ones((4, 1)), "fewer components"),
        ([], "Reshape"),
    ],
)
def test_unusable_input(device, X, advice):
    with pytest.raises(ValueError, match=advice):
        PCA(2, device=device).fit(X)


@settings(max_examples=80)
@given(
    n=st.integers(2, 400),
    d=st.integers(1, 200),
    digits=st.sampled_from([0, 1, 3, 5, 9]),
    offset=st.sampled_from([0, 1, 1e3]),
    dtype=st.sampled_from(["f4", "f8"]),
    n_blocks=st.integers(1, 9),
    solver=st.sampled_from(["auto", "covariance_eigh", "full", "arpack"]),
    share=st.floats(0, 1),
    standardize=st.booleans(),
    center=st.booleans(),
)
def test_any_shape_and_spectrum(device, n, d, digits, offset, dtype, n_blocks, solver, share, standardize, center):
    X = planted(n, d, np.logspace(0, -digits, min(n, d)), dtype, offset, seed=n)
    k = max(1, round(share * min(n, d)))
    pca = PCA(k, standardize=standardize, center=center, svd_solver=solver, device=device)
    assert_exact(pca.fit(X if n_blocks == 1 else np.array_split(X, n_blocks)), X)


def test_a_few_large_components_over_a_singular_rest():
    steps = np.arange(300)
    X = planted(1_000, 300, np.where(steps < 3, 1, 1e-4 * 0.95**steps))
    assert_exact(PCA(20, device="cpu").fit(X), X)


@pytest.mark.parametrize("first", ["i8", "f4"])
def test_wide_blocks_keep_their_digits(first):
    X = np.random.default_rng(0).integers(0, 200, (40, 300)) + (1_700_000_000_000_000_000 if first == "i8" else 2**30)
    X[:20] = X[:20].astype(first)
    assert_exact(PCA(3).fit([X[:20].astype(first), X[20:]]), X)


@pytest.mark.parametrize("method", ["fit", "fit_transform", "partial_fit"])
@pytest.mark.parametrize("shape", [(150, 2), (20, 300)])
def test_a_table_of_huge_integers_keeps_its_digits(device, method, shape):
    offsets = np.random.default_rng(0).integers(0, 100, shape)
    pca = PCA(2, device=device)
    getattr(pca, method)(pl.DataFrame(17 * 10**17 + offsets))
    assert_allclose(pca.explained_variance_, PCA(2).fit(offsets).explained_variance_, rtol=1e-8)

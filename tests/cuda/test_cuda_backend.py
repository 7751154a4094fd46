"""Each method of the CUDA back end against NumPy, on the stand-in and on a real GPU."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from pca_gpu.backends import open_backend
from pca_gpu.backends.shifts import choose_shift
from pca_gpu.core.arrays import Block, on_device, to_host
from pca_gpu.core.errors import NotFiniteError
from pca_gpu.core.maps import Affine, Centring
from pca_gpu.core.precision import Precision

FLOAT32, FLOAT64 = Precision.FLOAT32, Precision.FLOAT64
TOLERANCE = {"float32": 3e-6, "float64": 1e-13}
DTYPES = ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8", ">f4", ">i8", np.longdouble]
LAYOUTS = {
    "row-major": lambda X: X,
    "column-major": lambda X: X.T.copy().T,
    "every other": lambda X: X[::2, ::2],
    "reversed": lambda X: X[::-1, ::-1],
    "misaligned": lambda X: X[1:, 1:-3],
    "some columns": lambda X: X[:, 4:12],
}


def make_rows(n_rows, n_columns, dtype="f4", seed=0):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n_rows, n_columns)) * rng.uniform(1, 9, n_columns) + rng.uniform(50, 70, n_columns)
    return X > 60 if np.dtype(dtype).kind == "b" else X.astype(dtype)


def check_moments(moments, X, precision, weights=None):
    X = to_host(X).astype(np.float64)
    mean = np.average(X, axis=0, weights=weights)
    scatter = (X - mean).T * (1 if weights is None else weights) @ (X - mean)
    norms = np.sqrt(scatter.diagonal()) + 1e-300
    assert on_device(moments.spread)
    assert moments.n_rows == len(X)
    assert_allclose(moments.mean, mean, rtol=TOLERANCE[precision], atol=TOLERANCE[precision])
    assert_array_equal(moments.spread.get() == 0, moments.spread.get().T == 0)
    assert np.abs((moments.spread.get() - scatter) / norms / norms[:, None]).max() < TOLERANCE[precision]


@pytest.mark.parametrize("precision", [FLOAT32, FLOAT64])
@pytest.mark.parametrize("n_columns", [1, 3, 8, 17, 36, 64, 65, 128, 129, 300])
def test_moments_at_every_width(gpu, n_columns, precision):
    X = make_rows(5003, n_columns)
    check_moments(gpu.moments(Block(X).pieces(4500), precision), X, precision)


@pytest.mark.parametrize("n_columns", [12, 130])
@pytest.mark.parametrize("dtype", DTYPES)
def test_moments_of_every_dtype(gpu, dtype, n_columns):
    X = make_rows(301, n_columns, dtype)
    check_moments(gpu.moments([Block(X)], FLOAT64), X, FLOAT64)
    check_moments(gpu.moments([Block(X)], FLOAT32), X, FLOAT32)


@pytest.mark.parametrize("resident", [False, True])
@pytest.mark.parametrize("n_columns", [24, 280])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_moments_of_every_layout(gpu, layout, n_columns, resident):
    X = make_rows(2500, n_columns)
    X = LAYOUTS[layout](gpu.xp.asarray(X) if resident else X)
    check_moments(gpu.moments([Block(X)], FLOAT32), X, FLOAT32)


@settings(max_examples=40)
@given(
    n_rows=st.integers(2, 1500),
    n_columns=st.integers(1, 140),
    n_blocks=st.integers(1, 4),
    order=st.sampled_from("CF"),
    weighted=st.booleans(),
)
def test_moments_of_any_shape(gpu, n_rows, n_columns, n_blocks, order, weighted):
    X = np.asarray(make_rows(n_rows, n_columns), order=order)
    weights = np.random.default_rng(1).uniform(0.5, 3, n_rows) if weighted else None
    blocks = Block(X, weights=weights).pieces(-(-n_rows // n_blocks))
    check_moments(gpu.moments(blocks, FLOAT64), X, FLOAT64, weights)


@pytest.mark.parametrize("n_columns", [2, 70])
@pytest.mark.parametrize(("dtype", "offset"), [("i8", -(2**63)), ("i8", 2**63 - 1000), ("u8", 2**64 - 1000)])
def test_huge_integers_are_shifted_before_they_are_rounded(gpu, dtype, offset, n_columns):
    small = np.random.default_rng(0).integers(0, 1000, (400, n_columns))
    moments = gpu.moments([Block(small.astype(dtype) + np.array(offset, dtype))], FLOAT32)
    assert_allclose(moments.covariance().get(), np.cov(small.T), rtol=0, atol=1e-8)


@pytest.mark.parametrize("n_columns", [16, 160])
def test_offsets_past_32_bits_on_a_real_gpu(gpu, n_columns):
    """The stand-in, which would take minutes, makes the same calls on less data."""
    n_cells = 2**18 if gpu.xp.__version__ == "stand-in" else 2**31 + 2**24
    if gpu.memory < 3 * n_cells:
        pytest.skip("Needs 8 GB of GPU memory")
    X, last = gpu.xp.zeros((n_cells // n_columns, n_columns), "u1"), make_rows(50, n_columns, "u1")
    X[-50:] = gpu.put(last)
    moments, last = gpu.moments([Block(X)], FLOAT64), last.astype("f8")
    assert_allclose(moments.spread.get(), last.T @ last - np.outer(last.sum(0), last.sum(0)) / len(X), rtol=1e-9)
    out = gpu.xp.empty((len(X), 1), "f4")
    assert gpu.project(X, Affine(np.zeros(n_columns, "f4"), np.ones((n_columns, 1), "f4"), np.zeros(1, "f4")), out)
    assert_array_equal(out[-51:, 0].get(), [0, *last.sum(axis=1)])


@pytest.mark.parametrize("n_columns", [8, 72])
def test_many_pieces_in_flight_both_ways(gpu, n_columns):
    X, small = make_rows(2**21 // n_columns, n_columns), open_backend(gpu.name, 2**23)
    check_moments(small.moments([Block(X)], FLOAT64), X, FLOAT64)
    out, reverse = np.empty_like(X), np.eye(n_columns, dtype="f4")[::-1]
    assert small.project(X, Affine(np.zeros(n_columns, "f4"), reverse, np.zeros(n_columns, "f4")), out)
    assert_array_equal(out, X[:, ::-1])


@pytest.mark.parametrize("scale", [1e-41, 1e-25, 1e25])
def test_float64_products_of_extreme_float32(gpu, scale):
    X = (make_rows(200, 5) - 60) * np.float32(scale)
    check_moments(gpu.moments([Block(X)], FLOAT64), X, FLOAT64)


@pytest.mark.parametrize("scale", [1e-41, 1e-25, 1e-14, 1, 1e18, 1e25])
def test_the_squares_that_check_float32_products_neither_overflow_nor_underflow(gpu, scale):
    from pca_gpu.backends.cuda import launches

    X = (make_rows(700, 5) - 60) * np.float32(scale)
    X[:, 2] = 0
    with gpu.active():
        slabs = launches.narrow_gram(gpu.card, gpu.put(X), gpu.xp.zeros(5), X.dtype)
    sums, squares = slabs.get().sum(axis=0)[-2:]
    assert_allclose(sums, X.sum(axis=0, dtype="f8"), rtol=0, atol=1e-7 * np.abs(X).sum(axis=0, dtype="f8").max())
    assert_allclose(squares, (X.astype("f8") ** 2).sum(axis=0), rtol=1e-7)


@pytest.mark.parametrize("dtype", ["u1", "i8", "f4", "f8"])
def test_the_shift_of_resident_rows_is_that_of_host_rows(gpu, dtype):
    X = make_rows(2048, 300, dtype)
    X[:, 7] = X[0, 7]
    assert_array_equal(gpu.column_moments(Block(gpu.put(X))).origin.get(), choose_shift(Block(X)))


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("n_columns", [20, 200])
def test_sparse_blocks(gpu, n_columns, weighted):
    X = make_rows(900, n_columns) * (np.random.default_rng(1).random((900, n_columns)) < 0.3)
    X[300:600] = 0
    weights = np.arange(900) % 3.0 if weighted else None
    blocks = Block(sparse.csr_array(X), weights=weights).pieces(300)
    check_moments(gpu.moments(blocks, FLOAT64), X, FLOAT64, weights)


@pytest.mark.parametrize("n_columns", [4, 150])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_is_noticed(gpu, value, n_columns):
    X = make_rows(700, n_columns)
    X[-1, -1] = value
    with pytest.raises(NotFiniteError):
        gpu.moments([Block(X)], FLOAT32)


def test_a_block_may_be_overwritten_once_the_next_is_asked_for(gpu):
    X, buffer = make_rows(2000, 10), np.empty((200, 10), "f4")

    def refill():
        for block in Block(X).pieces(200):
            buffer[:] = block.values
            yield Block(buffer)
        buffer[:] = np.nan

    check_moments(gpu.moments(refill(), FLOAT64), X, FLOAT64)


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_an_interrupted_pass_leaves_no_thread_and_a_usable_back_end(gpu, error):
    X, threads = make_rows(70_000, 8), threading.active_count()

    def fail():
        yield Block(X)
        raise error

    with pytest.raises(error):
        gpu.moments(fail(), FLOAT32)
    assert threading.active_count() == threads
    check_moments(gpu.moments([Block(X)], FLOAT32), X, FLOAT32)
    assert threading.active_count() == threads


def test_threads_get_the_same_bits_as_one_alone(gpu):
    def scatter(seed):
        return gpu.moments(Block(make_rows(3000, 60 + 30 * seed, seed=seed)).pieces(500), FLOAT32).spread.get()

    with ThreadPoolExecutor(4) as pool:
        for seed, result in enumerate(pool.map(scatter, range(4))):
            assert_array_equal(result, scatter(seed))


def test_work_follows_the_current_stream_and_is_over_on_return(gpu):
    X = make_rows(3000, 9)
    with gpu.xp.cuda.Stream(non_blocking=True):
        resident = gpu.xp.asarray(X)
        panel = gpu.panel(Block(resident), Centring(*gpu.xp.asarray(np.ones((3, 9)))), FLOAT64.real)
    assert_array_equal(panel.get(), X.astype("f8") - 2)


@pytest.mark.parametrize("form", [np.ascontiguousarray, np.asfortranarray, sparse.csr_array])
@pytest.mark.parametrize("weighted", [False, True])
def test_the_steps_of_a_fold(gpu, form, weighted):
    X, rng = make_rows(700, 150), np.random.default_rng(2)
    weights = rng.uniform(0, 2, 700) if weighted else np.ones(700)
    block = Block(form(X), weights=weights if weighted else None)
    centring, vectors = Centring(*rng.uniform(1, 30, (3, 150))), rng.standard_normal((150, 4))
    Z = (X - centring.origin - centring.offset) * centring.gain * np.sqrt(weights)[:, None]
    assert_allclose(gpu.normal_product(block.pieces(64), centring, vectors).get(), Z.T @ Z @ vectors, rtol=1e-10)
    centring = centring.moved(gpu.put)
    assert_allclose(gpu.panel(block, centring, FLOAT64.real).get(), Z, rtol=1e-15)
    assert_allclose(gpu.panel(block, centring, FLOAT32.real).get(), Z.astype("f4"), rtol=2e-7, strict=True)
    columns = gpu.column_moments(block).moved(to_host)
    shifted = X - columns.origin
    assert_allclose(columns.offset * columns.count, weights @ shifted, atol=1e-9)
    assert_allclose(columns.squares, weights @ (shifted - columns.offset) ** 2, rtol=1e-13)


@pytest.mark.parametrize("dtype", ["?", ">i8", "f4"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_put_keeps_the_values(gpu, layout, dtype):
    X = LAYOUTS[layout](make_rows(9000, 130, dtype))
    assert_array_equal(open_backend(gpu.name, 2**24).put(X).get(), X)


@pytest.mark.parametrize(("real", "result"), [("f4", "f4"), ("f8", "f4"), ("f4", "f8"), ("f8", "f8")])
@pytest.mark.parametrize(
    "shape",
    [
        (1, 1, 1),
        (1, 7, 3),
        (900, 1, 5),
        (900, 16, 1),
        (900, 33, 4),
        (700, 9, 140),
        (500, 270, 37),
        (300, 70, 135),
        (9, 1100, 1),
    ],
)
@pytest.mark.parametrize("place", ["host", "device", "column-major", "sparse"])
def test_project(gpu, place, shape, real, result):
    n_rows, n_columns, n_results = shape
    X, rng = make_rows(n_rows, n_columns), np.random.default_rng(3)
    parts = X.mean(axis=0) + 1, rng.standard_normal((n_results, n_columns)).T, rng.standard_normal(n_results)
    affine = Affine(*(part.astype(real) for part in parts))
    expected = (X.astype("f8") - affine.shift) @ affine.matrix + affine.bias
    forms = {"host": np.asarray, "device": gpu.put, "column-major": np.asfortranarray, "sparse": sparse.csr_array}
    out = (gpu.xp if place == "device" else np).empty((n_rows, n_results), result)
    assert open_backend(gpu.name, 2**19).project(forms[place](X), affine, out)
    tolerance = TOLERANCE["float64" if real == result == "f8" else "float32"]
    assert_allclose(to_host(out), expected, rtol=0, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize("n_columns", [3, 1100])
@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e300])
def test_project_says_when_a_result_is_not_finite(gpu, value, n_columns):
    X = make_rows(500, n_columns, "f8")
    X[-1, 1] = value
    affine = Affine(np.zeros(n_columns), np.ones((n_columns, 2)), np.zeros(2))
    assert not gpu.project(X, affine, np.empty((500, 2), "f4"))


@pytest.mark.parametrize(("size", "scale"), [(1, 1), (20, 1), (200, 1), (200, 1e300), (200, 1e-300), (200, 0)])
def test_eigh(gpu, size, scale):
    basis, planted = np.linalg.qr(make_rows(size, size, "f8"))[0], np.linspace(0, 1, size) * scale
    matrix = basis * planted @ basis.T
    values, vectors = gpu.leading_eigh(gpu.put(matrix), None)
    vectors = to_host(vectors).T
    assert_allclose(values, planted[::-1], rtol=0, atol=1e-13 * scale)
    assert_allclose(vectors * values @ vectors.T, matrix, rtol=0, atol=1e-13 * scale)
    assert_allclose(vectors.T @ vectors, np.eye(size), rtol=0, atol=1e-13)


def test_wrong_eigenpairs_are_caught_and_replaced(gpu, monkeypatch):
    def spoiled(matrix, solve=gpu.xp.linalg.eigh):
        values, vectors = solve(matrix)
        values[77] *= 1 + 1e-6
        return values, vectors

    monkeypatch.setattr(gpu.xp.linalg, "eigh", spoiled)
    planted = np.arange(1.0, 201)
    with pytest.warns(RuntimeWarning, match="cuSOLVER failed"):
        assert_allclose(gpu.leading_eigh(gpu.put(np.diag(planted)), None)[0], planted[::-1], rtol=1e-14)

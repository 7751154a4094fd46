"""What decides a card's speed and can be counted without one: kernels compiled, multiprocessors filled, and passes."""

from importlib import import_module

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse

from pca_gpu import PCA
from pca_gpu.backends import open_backend
from pca_gpu.backends.cuda.sizes import MOST_SLAB_ROWS, Budgets, Slabs
from tests.cuda.stand_in import installed
from tests.reference import assert_exact, planted

H100_PROCESSORS = 132
H100 = Budgets.within(64 << 30)


@pytest.mark.parametrize("is_on_gpu", [True, False])
@pytest.mark.parametrize(("n_columns", "k"), [(768, 50), (256, None), (32, 4)])
def test_a_first_fit_and_transform_compile_few_kernels_and_no_reduction(n_columns, k, is_on_gpu):
    X = planted(5_000, n_columns, np.arange(1, n_columns + 1) ** -0.2, "f4")
    with installed(float64_slowdown=2) as machine:
        rows = import_module("cupy").asarray(X) if is_on_gpu else X
        PCA(k, device="cuda").fit(rows).transform(rows)
        assert len(machine.counts.kernels) <= 12, machine.counts.kernels
        assert not machine.counts.reductions


def test_the_ledger_tells_the_kernels_of_cupy_apart():
    with installed() as machine:
        X = import_module("cupy").zeros((4, 4))
        X[:2] = X[2:] @ X
        assert not machine.counts.kernels
        _ = X + X, X + X, X + X[0], X + 1, X.max()
        assert (len(machine.counts.kernels), len(machine.counts.reductions)) == (4, 1)


# The rows and columns of the piece that each kind of fit multiplies at once.
PIECES = {
    "plain": (2**30 // 768, 768),
    "from the host": (H100.transfer // 4 // 768, 768),
    "preprocessed": (H100.block // 4 // 768, 768),
    "wide": (H100.panel // 4 // 2_500, 2_500),
    "sparse": (H100.transfer // (8 + 8 * 100), 2_000),
    "batches": (H100.panel // 2 // 768, 768),
    "wide batches": (H100.panel // 2 // 4_096, 4_096),
}


def fill(n_rows, n_columns, n_digits):
    slabs = Slabs.of_digits(n_rows, n_columns, n_digits, H100_PROCESSORS, H100.panel)
    return sum(slabs.tiles) / (H100_PROCESSORS * slabs.waves(H100_PROCESSORS))


@pytest.mark.parametrize("n_digits", [1, 2, 3, 4])
@pytest.mark.parametrize("kind", PIECES)
def test_products_fill_an_h100(kind, n_digits):
    assert fill(*PIECES[kind], n_digits) >= 0.8


@settings(max_examples=200)
@given(st.integers(1, 10**8), st.integers(1, 9_000), st.integers(1, 4), st.integers(1, 200), st.integers(0, 2**29))
def test_any_cut_covers_the_rows_and_suits_the_tensor_cores(n_rows, n_columns, n_digits, n_processors, spare):
    slabs = Slabs.of_digits(n_rows, n_columns, n_digits, n_processors, spare)
    fewest = Slabs.of_digits(n_rows, n_columns, n_digits, 1, 0).count
    assert (slabs.count - 1) * slabs.rows < n_rows <= slabs.count * slabs.rows
    assert slabs.rows <= MOST_SLAB_ROWS
    assert slabs.rows % 16 == slabs.strip_rows % 16 == slabs.strip_rows % n_digits == 0
    assert slabs.count <= max(fewest, -(-n_rows // 8_192)) + spare // (4 * slabs.width**2)


@pytest.mark.parametrize(
    ("form", "steps"),
    [(np.asarray, {}), (np.asarray, {"normalize": "l2"}), (sparse.csr_array, {})],
    ids=["plain", "preprocessed", "sparse"],
)
def test_whole_fits_are_cut_for_the_card_at_hand(form, steps):
    X = planted(8_000, 192, 0.97, "f4")
    with installed(n_processors=24, float64_slowdown=2) as machine:
        assert import_module("pca_gpu.backends.cuda.gram").integers_work(open_backend("cuda").card)
        machine.counts.clear()  # of that check's own products
        pca = PCA(5, device="cuda", svd_solver="covariance_eigh", **steps).fit(form(X))
        assert machine.counts.fill >= 0.8
        assert_exact(pca, X / np.linalg.norm(X, axis=1, keepdims=True) if steps else X)


@pytest.mark.parametrize("form", [np.ascontiguousarray, np.asfortranarray, sparse.csr_array])
@pytest.mark.parametrize("normalize", ["l2", 1e4, "pearson"])
def test_the_row_steps_take_one_pass_together(form, normalize):
    X = np.random.default_rng(0).poisson(0.5, (600, 150)).astype("f4")
    pca = PCA(3, normalize=normalize, log1p=normalize != "pearson", clip=3, device="cpu").fit(X)
    expected = pca.transform(X)
    with installed() as machine:
        launched = []
        machine.on_launch = staticmethod(lambda kernel, *_: launched.append(kernel.name))
        assert_allclose(pca.set_params(device="cuda").transform(form(X)), expected, atol=1e-4)
        assert launched.count("preprocess") == 1
        assert form is sparse.csr_array or all(name.endswith(".cu") for name, *_ in machine.counts.kernels)

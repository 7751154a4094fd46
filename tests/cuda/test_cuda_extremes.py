"""The largest and smallest operands, which cuBLAS has got wrong before. The stand-in plays them at a small size."""

from importlib import import_module

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pca_gpu import PCA
from tests.reference import assert_exact, planted

DEPTH = 2**17 - 256  # of the longest slab


@pytest.fixture
def n_cells(gpu):
    """Over 2**31 on a card."""
    if "stand-in" in gpu.description:
        return 2**20
    if gpu.memory < 8 << 30:
        pytest.skip("Needs 8 GiB on the GPU")
    return 2**31 + 2**26


@pytest.mark.parametrize("n_slabs", [1, 3])
def test_an_integer_product_of_over_two_billion_elements(gpu, n_cells, n_slabs):
    height = 16 * (1 + n_cells // n_slabs // DEPTH // 16)
    levels = (np.arange(n_slabs * height) % 251 - 125).reshape(n_slabs, height, 1)
    digits = gpu.xp.empty((n_slabs, height, DEPTH), np.int8)
    digits[...] = gpu.put(levels.astype(np.int8))
    products = gpu.xp.empty((n_slabs, 16, height), np.int32)
    import_module("pca_gpu.backends.cuda.blas").multiply(digits[:, -16:], digits.transpose(0, 2, 1), products)
    assert_array_equal(products.get(), DEPTH * levels[:, -16:] * levels.mT)


def test_a_fit_of_over_two_billion_bytes(gpu, n_cells):
    run = (np.random.default_rng(0).integers(0, 256, (1_001, 256)) * np.linspace(1, 0.1, 256)).astype(np.uint8)
    X = gpu.xp.empty((1 + n_cells // run.size, *run.shape), np.uint8)
    X[...] = gpu.put(run)
    pca = PCA(5).fit(X.reshape(-1, 256))
    assert pca.plan_.precision == "int8"
    assert_allclose(pca.moments_.covariance(ddof=0), np.cov(run.T, ddof=0), rtol=0, atol=1e-8)


def test_batches_of_one_row(gpu):
    X = planted(300, 140, 0.8, "f4")
    pca = PCA(3)
    for row in gpu.put(X):
        pca.partial_fit(row[None])
    exact = assert_exact(pca, X)
    assert_allclose(pca.transform(gpu.put(X[:1])).get(), exact.rows[:1] @ pca.components_.T, atol=1e-5)

"""Products of weighted rows with thin matrices, in NumPy and in the kernels, and a stream that passes between them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.sparse import csr_array

from pca_gpu.backends.cpu import CpuBackend
from pca_gpu.core.arrays import Block
from pca_gpu.core.maps import Centring
from pca_gpu.core.precision import Precision

RNG = np.random.default_rng(0)
X = RNG.standard_normal((2_000, 300)) * (RNG.random((2_000, 300)) < 0.1)
WEIGHTS = RNG.random(len(X))
CENTRING = Centring(*RNG.random((3, X.shape[1])))
Z = CENTRING.apply(X) * np.sqrt(WEIGHTS)[:, None]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("form", [np.asarray, csr_array])
def test_weighted_products(form, compiled):
    cpu, block = CpuBackend(compiled=compiled), Block(form(X), weights=WEIGHTS)
    vectors = np.random.default_rng(1).standard_normal((X.shape[1], 5))
    expected = Z.T @ (Z @ vectors)
    assert_allclose(cpu.normal_product([block], CENTRING, vectors), expected, atol=1e-9)
    assert_allclose(cpu.transposed_product(block, CENTRING, Z @ vectors), expected, atol=1e-9)


def test_a_stream_goes_on_in_the_kernels_once_it_has_earned_them():
    cpu, lengths = CpuBackend(compiled=False), []
    cpu.earns_kernels = lambda n_rows: lengths.append(n_rows) or len(lengths) == 2
    moments = cpu.moments([Block(X + shift) for shift in range(4)], Precision.FLOAT64)
    assert cpu.compiled and lengths == [len(X)] * 2
    assert_allclose(moments.covariance(), np.cov(np.concatenate([X + shift for shift in range(4)]).T), atol=1e-13)

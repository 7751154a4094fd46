"""NumPy's work on columns, on values that take several tiles."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from pca_gpu.backends.cpu import CpuBackend
from pca_gpu.core.arrays import Block
from pca_gpu.core.maps import Centring


@pytest.mark.parametrize("order", ["C", "F"])
def test_sums_centring_and_filling(order):
    rng = np.random.default_rng(0)
    values = np.where(rng.random((500, 401)) < 0.1, np.nan, rng.normal(size=(500, 401))).astype("f4", order=order)
    shift, offset, gain, fill = rng.normal(size=(4, 401))
    weights = rng.random(500)
    backend = CpuBackend(compiled=False)
    gaps = np.isnan(values)
    rest = np.nan_to_num(values - shift)
    expected = [gaps.sum(axis=0), weights @ ~gaps, weights @ rest, weights @ rest**2]
    assert_allclose(backend.observed_sums(Block(values, weights=weights), shift), expected, atol=1e-10)
    panel = backend.panel(Block(values), Centring(shift, offset, gain), np.dtype(float))
    assert_allclose(backend.filled(panel, fill), np.where(gaps, fill, (values - shift - offset) * gain))

"""The CUDA back end's own distances: against their definition, and what they cost beside `project`."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from pca_gpu.backends import open_backend
from pca_gpu.core.arrays import to_host
from pca_gpu.core.maps import Affine, Centring, Subspace
from tests.cuda.stand_in import installed

TOLERANCE = {"float32": 2e-5, "float64": 1e-12}


def planted(n_rows, n_columns, k, precision="float32"):
    """Rows far from zero, and a subspace whose last column is constant, though every third row moves it."""
    rng = np.random.default_rng(n_columns)
    mean, gain = rng.uniform(50, 70, n_columns), rng.uniform(0.5, 2, n_columns)
    basis = np.pad(np.linalg.qr(rng.normal(size=(n_columns - 1, k)))[0], [(0, 1), (0, 0)])
    X = mean + (rng.normal(size=(n_rows, n_columns)) + 3 * rng.normal(size=(n_rows, k)) @ basis.T) / gain
    X[:, -1], gain[-1] = mean[-1] + np.resize([0, 0, 2, 0, 0, -2], n_rows), 1
    whitening = basis / 3 if k else np.zeros((n_columns, 1))
    counted, constant = np.r_[np.ones(n_columns - 1), 0], np.array([n_columns - 1])
    centring = Centring(mean, np.full(n_columns, 1e-15), gain)
    subspace = Subspace(
        mean, gain**-2, centring, whitening, 3 * basis.T, counted, constant, np.ones(1), precision, False
    )
    return X.astype(precision), subspace


def check(found, X, subspace, precision):
    z = (to_host(X) - subspace.mean) * subspace.centring.gain
    scores = z @ subspace.whitening
    residuals = z - scores[:, : len(subspace.axes)] @ subspace.axes
    expected = [(scores**2).sum(axis=1), residuals**2 @ subspace.counted, z[:, -1] ** 2 * (abs(z[:, -1]) > 1)]
    assert_allclose(to_host(found), expected, rtol=TOLERANCE[precision], atol=TOLERANCE[precision])


@pytest.mark.parametrize("precision", ["float32", "float64"])
@pytest.mark.parametrize(("n_columns", "k"), [(2, 0), (16, 4), (64, 10), (257, 31), (768, 64), (90, 70), (4100, 3)])
def test_every_width(gpu, n_columns, k, precision):
    X, subspace = planted(301, n_columns, k, precision)
    out = np.empty((3, len(X)))
    assert gpu.distances(X, subspace, out)
    check(out, X, subspace, precision)


@settings(max_examples=30, derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(1, 300), st.integers(2, 140), st.integers(0, 80), st.sampled_from("CF"), st.sampled_from([1, -1, 2]))
def test_any_shape_and_layout_on_the_device(gpu, n_rows, n_columns, k, order, step):
    X, subspace = planted(n_rows, n_columns, min(k, n_columns - 1))
    X = gpu.xp.asarray(np.asarray(X, order=order))[::step]
    out = gpu.xp.zeros((3, len(X) + 2))
    assert gpu.distances(X, subspace, out[:, 1:-1])
    check(out[:, 1:-1], X, subspace, "float32")
    assert not out.get()[:, [0, -1]].any()


@pytest.mark.parametrize("dtype", ["?", "u1", "i2", "i4", "u8", "f2", ">f4", "f8"])
def test_stored_dtypes(gpu, dtype):
    X, subspace = planted(50, 21, 5)
    X, out = X.astype(dtype), np.empty((3, 50))
    assert gpu.distances(X, subspace, out)
    check(out, X, subspace, "float32")


@pytest.mark.parametrize(("n_columns", "k"), [(16, 4), (90, 70)])
def test_pieces_tf32_and_the_drift_change_nothing(device, monkeypatch, n_columns, k):
    X, subspace = planted(3000, n_columns, k)
    whole, in_pieces = np.empty((3, len(X))), np.empty((2, len(X)))
    assert open_backend(device).distances(X, subspace, whole)
    monkeypatch.setenv("CUPY_TF32", "1")
    no_drift = replace(subspace, constant=np.arange(0), tolerance=np.ones(0))
    assert open_backend(device, 2**20).distances(X, no_drift, in_pieces)
    assert_allclose(in_pieces, whole[:2], rtol=TOLERANCE["float32"])


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
@pytest.mark.parametrize(("n_columns", "k"), [(9, 0), (16, 4), (90, 70)])
def test_a_result_that_is_not_finite_is_reported_and_stays_in_its_row(gpu, n_columns, k, value):
    X, subspace = planted(40, n_columns, k)
    X[39, 3], out = value, np.empty((3, 40))
    assert not gpu.distances(X, subspace, out)
    assert_array_equal(np.isfinite(out).all(axis=0), np.arange(40) != 39)


def cost(n_columns, k, call):
    """What 256 more rows on the device add: the bytes of the arrays that kernels are given, and the counts."""
    (X, subspace), totals = planted(512, n_columns, k), []
    for n_rows in (256, 512):
        with installed() as machine:
            gpu, given_bytes = open_backend("cuda"), []

            def record(kernel, sizes, values, memory, given_bytes=given_bytes):
                given_bytes.extend(array.nbytes for array in memory if array is not None)

            machine.on_launch = staticmethod(record)
            call(gpu, gpu.xp.asarray(X[:n_rows]), subspace)
            totals.append(sum(given_bytes))
            counts = dict(machine.counts)
    return (totals[1] - totals[0]) / 256, counts


@pytest.mark.parametrize(("n_columns", "k"), [(16, 4), (64, 10), (256, 32), (768, 64)])
def test_rows_on_the_device_cost_one_more_launch_and_one_more_read(n_columns, k):
    def project(gpu, X, subspace):
        affine = Affine(subspace.mean.astype("f4"), subspace.whitening.astype("f4"), np.zeros(k, "f4"))
        assert gpu.project(X, affine, gpu.xp.empty((len(X), k), "f4"))

    def measure(gpu, X, subspace):
        assert gpu.distances(X, subspace, gpu.xp.empty((3, len(X))))

    (project_bytes, projecting), (measure_bytes, measuring) = cost(n_columns, k, project), cost(n_columns, k, measure)
    assert project_bytes == 4 * (n_columns + k)
    assert measure_bytes <= 2.5 * project_bytes
    assert (projecting["launches"], measuring["launches"]) == (1, 2)
    assert measuring["array operations"] == 1  # zeroing the flag

"""`partial_fit` of batches that are on the GPU."""

import copy
import pickle
from importlib import import_module

import numpy as np
import pytest
from numpy.testing import assert_allclose

from pca_gpu import PCA
from pca_gpu.sources.memory.array import ArraySource
from tests.cuda.stand_in import installed
from tests.reference import assert_exact, planted

BITS = (planted(6_000, 80, 0.97, "f4", offset=0.5).view("u4") >> 16).astype("u2")
X = (BITS.astype("u4") << 16).view("f4")


def on_gpu(rows, kind="bfloat16"):
    cupy = import_module("cupy")
    if kind == "float32":
        return cupy.asarray(rows)
    bits = cupy.asarray((rows.view("u4") >> 16).astype("u2"))
    return ArraySource(import_module("pca_gpu.backends.cuda.interop").view_bfloat16(bits))


@pytest.mark.parametrize("kind", ["bfloat16", "float32"])
def test_a_batch_costs_one_launch_and_one_wait(kind):
    with installed() as machine:
        batches = [on_gpu(rows, kind) for rows in np.split(X, 60)]
        pca = PCA().partial_fit(batches[0]).partial_fit(batches[1])
        machine.counts.clear()
        for batch in batches[2:]:
            pca.partial_fit(batch)
        ledger = machine.counts
        assert (ledger["launches"], ledger.waits, ledger["array operations"], ledger["allocations"]) == (58, 58, 0, 0)
        assert pca.plan_.precision.digits
        assert_exact(pca, X)


@pytest.mark.parametrize("sizes", [[1] * 5 + [5_995], [40] * 150, [3_000, 7, 2_000, 993]])
def test_any_split_gives_one_model(device, sizes):
    pca = PCA(10)
    for number, rows in enumerate(np.split(X, np.cumsum(sizes)[:-1])):
        pca.partial_fit(on_gpu(rows, "float32" if number % 70 == 3 else "bfloat16"))
    assert_exact(pca, X)


@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (np.inf, "infinity")])
def test_a_bad_batch_leaves_the_state_as_it_was(device, value, word):
    pca, bad = PCA(5), X[:500].copy()
    bad[77, 3] = value
    for rows in np.split(X, 12):
        pca.partial_fit(on_gpu(rows))
        with pytest.raises(ValueError, match=f"{word}.* row 77, column 3"):
            pca.partial_fit(on_gpu(bad))
    assert_exact(pca, X)


@pytest.mark.parametrize("place", [np.asarray, on_gpu])
def test_copies_of_a_model_go_their_own_ways(device, place):
    first = PCA(5).partial_fit(place(X[:500])).partial_fit(place(X[500:1_000]))
    second = copy.copy(first)
    first.partial_fit(place(X[1_000:1_500]))
    second.partial_fit(place(X[-500:]))
    assert_exact(pickle.loads(pickle.dumps(first)), X[:1_500])
    assert_exact(second, np.concatenate([X[:1_000], X[-500:]]))


def test_the_buffer_is_let_go_once_the_model_is_read():
    with installed() as machine:
        pca = PCA(5)
        for rows in np.split(X, 6):
            pca.partial_fit(on_gpu(rows))
        assert machine.usage["now"] > BITS.nbytes
        assert pca.n_samples_ == len(X)
        assert machine.usage["now"] == 8 * 80 * 80


@pytest.mark.parametrize("params", [{}, {"svd_solver": "arpack"}, {"svd_solver": "full"}, {"missing": "drop"}], ids=str)
@pytest.mark.parametrize("rows", [X, X[:600, :20], X[:400].T], ids=["tall", "narrow", "wide"])
def test_every_route_reads_bfloat16(device, rows, params):
    pca = PCA(4, **params)
    scores = pca.fit_transform(on_gpu(rows)).get()
    exact = assert_exact(pca, rows)
    assert_allclose(scores, exact.rows @ pca.components_.T, atol=1e-4)
    assert_allclose(pca.score_samples(on_gpu(rows)).get(), pca.score_samples(rows), rtol=1e-5)

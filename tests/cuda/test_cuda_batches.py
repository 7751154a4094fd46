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
def test_a_batch_costs_one_copy_and_no_wait(kind):
    with installed() as machine:
        batches = [on_gpu(rows, kind) for rows in np.split(X, 60)]
        pca = PCA().partial_fit(batches[0]).partial_fit(batches[1])
        machine.counts.clear()
        for batch in batches[2:]:
            pca.partial_fit(batch)
        ledger = machine.counts
        assert (ledger["launches"], ledger.waits, ledger["array operations"], ledger["allocations"]) == (0, 0, 58, 0)
        assert pca.plan_.precision.digits
        assert_exact(pca, X)


@pytest.mark.parametrize("sizes", [[1] * 5 + [5_995], [40] * 150, [3_000, 7, 2_000, 993]])
def test_any_split_gives_one_model(device, sizes):
    pca = PCA(10)
    for number, rows in enumerate(np.split(X, np.cumsum(sizes)[:-1])):
        pca.partial_fit(on_gpu(rows, "float32" if number % 70 == 3 else "bfloat16"))
    assert_exact(pca, X)


@pytest.mark.parametrize("kind", ["bfloat16", "float32"])
@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (np.inf, "infinity")])
def test_bad_rows_are_reported_once_and_only_they_are_left_out(device, value, word, kind):
    pca, spoiled, bad = PCA(5), X.copy(), [5_077, 5_400, 5_999]
    spoiled[bad, 3] = value
    for rows in np.split(spoiled, 12):
        pca.partial_fit(on_gpu(rows, kind))
    what = r"3 row\(s\), in 2 of the last 11 batches, .* other rows count, so do not give .* repeat it"
    with pytest.raises(ValueError, match=f"{what}.* given 2 before this call: .*{word}.* row 77, column 3"):
        pca.transform(X)
    assert_exact(pca, np.delete(X, bad, axis=0))


def test_a_row_with_a_gap_still_counts_beside_one_with_infinity(device):
    pca, spoiled = PCA(5, missing="mean"), X.copy()
    spoiled[[5_077, 5_078], 3] = np.inf, np.nan
    for rows in np.split(spoiled, 12):
        pca.partial_fit(on_gpu(rows))
    with pytest.raises(ValueError, match=r"^1 row\(s\).*infinity"):
        pca.transform(X)
    assert pca.n_samples_ == len(X) - 1
    assert_allclose(pca.mean_, np.nanmean(np.delete(spoiled, 5_077, axis=0), axis=0, dtype="f8"), rtol=1e-7)


def test_the_batch_that_finds_a_bad_one_before_it_can_be_given_again(device):
    pca = PCA(5)
    batches = np.split(X, 12)
    for rows in (*batches[:-1], np.full_like(batches[0], np.nan)):
        pca.partial_fit(on_gpu(rows))
    last = on_gpu(batches[-1], "float32")  # of another kind, so that those before it are added
    with pytest.raises(ValueError, match=r"^500 row.*repeat it"):
        pca.partial_fit(last)
    pca.partial_fit(last)
    assert_exact(pca, X)


def test_gaps_in_waiting_batches_are_handled_as_in_a_fit(device):
    gappy = X.copy()
    gappy[::700, 3] = np.nan
    pca = PCA(5, missing="drop")
    for rows in np.split(gappy, 12):
        pca.partial_fit(on_gpu(rows))
    assert_exact(pca, np.delete(X, np.s_[::700], axis=0))


def test_batches_may_come_on_several_streams_and_be_read_on_another(device):
    cupy, pca = import_module("cupy"), PCA(5)
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(2)]
    for number, rows in enumerate(np.split(X, 12)):
        with streams[number // 3 % 2]:
            pca.partial_fit(on_gpu(rows, "float32"))
    assert_exact(pca, X)


def test_a_batch_of_another_library_has_been_read_when_the_call_returns():
    class Foreign:
        def __init__(self, rows):
            self.__dlpack__, self.__dlpack_device__ = rows.__dlpack__, lambda: (2, 0)

    with installed() as machine:
        pca = PCA(5).partial_fit(Foreign(X[:500])).partial_fit(Foreign(X[500:1_000]))
        machine.counts.clear()
        pca.partial_fit(Foreign(X[1_000:1_500]))
        assert machine.counts.waits == 1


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
        assert machine.usage["now"] <= 8 * 80 * 80 + 2 * 1024 * BITS[0].nbytes  # the moments and the sample


@pytest.mark.parametrize("params", [{}, {"svd_solver": "arpack"}, {"svd_solver": "full"}, {"missing": "drop"}], ids=str)
@pytest.mark.parametrize("rows", [X, X[:600, :20], X[:400].T], ids=["tall", "narrow", "wide"])
def test_every_route_reads_bfloat16(device, rows, params):
    pca = PCA(4, **params)
    scores = pca.fit_transform(on_gpu(rows)).get()
    exact = assert_exact(pca, rows)
    assert_allclose(scores, exact.rows @ pca.components_.T, atol=1e-4)
    assert_allclose(pca.score_samples(on_gpu(rows)).get(), pca.score_samples(rows), rtol=1e-5)

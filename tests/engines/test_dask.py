"""Dask collections on Dask's local schedulers. A real cluster is in test_cluster.py."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from threadpoolctl import threadpool_info

from pca_gpu import PCA, plan
from pca_gpu.backends.cpu import CpuBackend
from tests.cuda.stand_in import installed
from tests.reference import assert_exact, assert_same_model, planted

dask = pytest.importorskip("dask")
da, dd, pd = (pytest.importorskip(name) for name in ("dask.array", "dask.dataframe", "pandas"))
dask_sources = pytest.importorskip("pca_gpu.sources.engines.dask")

X = planted(500, 12, offset=1e4)
UNEVEN = (0, 1, 170, 0, 29, 300, 0)


@pytest.fixture(autouse=True)
def one_task_for_each_chunk(monkeypatch):
    monkeypatch.setattr(dask_sources, "JOINED_BYTES", 0)


def uneven(values):
    return da.from_array(values, chunks=(UNEVEN, -1))


def framed(values):
    edges, names = np.cumsum((0, *UNEVEN)), [f"c{column}" for column in range(values.shape[1])]
    frame = pd.DataFrame(values, columns=names)
    return dd.from_map(lambda start, stop: frame[start:stop], edges[:-1], edges[1:], meta=frame[:0])


KINDS = {
    "uneven": uneven,
    "tiled": lambda values: da.from_array(values, chunks=(90, 5)),
    "unknown sizes": lambda values: uneven(values)[da.ones(500, dtype=bool, chunks=(UNEVEN,))],
    "unknown and tiled": lambda values: da.from_array(values, (90, 5))[da.ones(500, dtype=bool, chunks=90)],
    "sparse": lambda values: uneven(values).map_blocks(sparse.csr_array),
    "sparse and tiled": lambda values: da.from_array(values, chunks=(90, 5)).map_blocks(sparse.csc_matrix),
    "masked": lambda values: da.ma.masked_invalid(uneven(values)),
    "frame": framed,
}
every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


def watched(array):
    """The same array, and the list of its chunks that have been computed."""
    computed = []

    def note(chunk, block_id=None):
        computed.append(block_id[0])
        return chunk

    return array.map_blocks(note, meta=array._meta), computed


@every_kind
def test_fit_and_every_map_of_rows(kind):
    data, local = kind(X), PCA(4, standardize=True).fit(X)
    pca = PCA(4, standardize=True).fit(data)
    assert_exact(pca, X)
    scores = pca.transform(data)
    assert isinstance(scores, da.Array)
    assert_allclose(scores.compute(), local.transform(X), atol=1e-8)
    assert_allclose(pca.inverse_transform(scores).compute(), local.inverse_transform(local.transform(X)))
    assert_allclose(pca.score_samples(data).compute(), local.score_samples(X))
    assert_allclose(pca.score(data), local.score(X))
    assert_allclose(pca.diagnose(data).to_numpy(), local.diagnose(X).to_numpy(), rtol=1e-6)
    assert_allclose(pca.contributions(data, [0, 499])["spe"], local.contributions(X, [0, 499])["spe"], rtol=1e-6)


@every_kind
@pytest.mark.parametrize("missing", ["drop", "mean"])
def test_weights_and_gaps(kind, missing):
    rng = np.random.default_rng(0)
    values, weights = np.where(rng.random(X.shape) < 0.02, np.nan, X), rng.integers(3, size=len(X))
    values[0], values[171:200, 3] = np.nan, np.nan  # whole partitions
    pca, local = (PCA(4, missing=missing).fit(data, sample_weight=weights) for data in (kind(values), values))
    assert_same_model(pca, local)
    assert (pca.n_rows_dropped_, pca.n_cells_filled_) == (local.n_rows_dropped_, local.n_cells_filled_)


@pytest.mark.parametrize("kind", [uneven, framed])
@pytest.mark.parametrize("n_weights", [499, 501])
def test_the_weights_are_counted(kind, n_weights):
    with pytest.raises(ValueError, match="one weight for each"):
        PCA(4).fit(kind(X), sample_weight=np.ones(n_weights))


@pytest.mark.parametrize(
    ("values", "params", "solver", "precision"),
    [
        (planted(500, 40, dtype="f4"), {"matmul_precision": "float32"}, "covariance", "float32"),
        (planted(500, 40), {"svd_solver": "full"}, "qr", "float64"),
        (planted(500, 40), {"svd_solver": "arpack"}, "krylov", "float64"),
        (planted(500, 5, decay=0.02), {}, "qr", "float64"),
    ],
)
def test_every_solver_and_rung(device, values, params, solver, precision):
    with dask.config.set(scheduler="synchronous"):
        pca = PCA(5, device=device, **params).fit(uneven(values))
    assert (pca.plan_.solver, pca.plan_.precision) == (solver, precision)
    assert pca.plan_.device.startswith(device)
    assert_exact(pca, values)


@settings(max_examples=20)
@given(st.lists(st.integers(0, 500), max_size=20), st.integers(1, 12))
def test_any_chunks_give_one_model(cuts, width):
    heights = tuple(np.diff([0, *sorted(cuts), 500]).tolist())
    assert_same_model(PCA(4).fit(da.from_array(X, chunks=(heights, width))), PCA(4).fit(X))


def test_short_chunks_are_joined_for_a_fit_but_scores_keep_them(monkeypatch):
    def moments(self, blocks, *settings, real=CpuBackend.moments):
        blocks = list(blocks)
        heights.extend(map(len, blocks))
        return real(self, blocks, *settings)

    monkeypatch.setattr(dask_sources, "JOINED_BYTES", X[:200].nbytes)
    monkeypatch.setattr(CpuBackend, "moments", moments)
    heights, data, weights = [], da.from_array(X, chunks=(7, -1)), np.arange(500) % 3 + 1
    pca = PCA(4).fit(data, sample_weight=weights)
    assert sorted(heights) == [100, 200, 200]
    assert_exact(pca, X.repeat(weights, axis=0))
    assert pca.transform(data).chunks[0] == data.chunks[0]


def test_the_bits_do_not_depend_on_the_scheduler():
    data = da.from_array(X, chunks=(10, -1))
    with dask.config.set(scheduler="synchronous"):
        serial = PCA(4).fit(data)
    with dask.config.set(scheduler="threads", num_workers=4):
        assert_array_equal(PCA(4).fit(data).components_, serial.components_)


def test_partial_fit_and_lists_of_collections():
    halves = [da.from_array(half, chunks=(90, -1))[da.ones(250, dtype=bool, chunks=90)] for half in np.split(X, 2)]
    assert_exact(PCA(4).partial_fit(halves[0]).partial_fit(halves[1]), X)
    assert_allclose(PCA(4).fit_transform(halves), PCA(4).fit_transform(X), atol=1e-8)


@pytest.mark.parametrize(("gathered", "solver"), [(2**30, "gram"), (0, "krylov")])
def test_wide_data(monkeypatch, gathered, solver):
    monkeypatch.setattr(dask_sources, "GATHERED_BYTES", gathered)
    values = planted(40, 30_000, decay=0.7)
    data, pca = da.from_array(values, chunks=(15, 7000)), PCA(3, memory_limit="1GB")
    assert isinstance(pca.fit_transform(data), da.Array)
    assert pca.plan_.solver == solver
    assert_exact(pca, values)


def test_all_components_of_huge_wide_data_are_refused_unread():
    with pytest.raises(MemoryError, match="small integer n_components"):
        PCA().fit(da.zeros((10**4, 10**6), chunks=(100, -1)))


def test_planning_reads_one_chunk_a_fit_each_once_and_transform_none():
    huge, computed = watched(da.ones((10**8, 12), dtype="f4", chunks=(10**5, -1)))
    plan(huge)
    assert len(computed) == 1
    data, computed = watched(da.from_array(X.astype("f4"), chunks=(25, -1)))
    pca = PCA(2).fit(data)
    assert sorted(computed) == list(range(20))
    computed.clear()
    scores = pca.transform(data)
    assert not computed and scores.shape == (500, 2) and scores.dtype == np.float32
    scores[:5].compute()
    assert computed == [0]


@pytest.mark.parametrize("kind", [uneven, framed])
def test_diagnostics_are_worked_out_where_the_rows_are(monkeypatch, tmp_path, kind):
    pl = pytest.importorskip("polars")
    data = kind(X)
    pca, local = PCA(4).fit(data), PCA(4).fit(X)
    monkeypatch.setattr(dask_sources.DaskCollection, "blocks", lambda *_: pytest.fail("The client read the rows"))
    written = pl.read_parquet(pca.transform_to(data, tmp_path / "scores.parquet", diagnostics=True)[0])
    assert_allclose(written[:, :4], local.transform(X), atol=1e-8)
    assert_allclose(written["spe"], local.diagnose(X)["spe"], rtol=1e-6)
    assert_array_equal(pca.diagnose(data)["spe"], written["spe"])
    assert_allclose(np.load(pca.transform_to(data, tmp_path / "scores.npy")[0]), local.transform(X), atol=1e-8)
    assert_allclose(pca.score(data), local.score(X))


def test_each_task_keeps_to_one_thread(monkeypatch):
    def blas_threads():
        ours = [library for library in threadpool_info() if "faiss" not in library["filepath"]]  # other tests load it
        return {library["num_threads"] for library in ours if library["user_api"] == "blas"}

    def fold(self, *arguments, **named):
        seen.append({self.threads, *blas_threads()})
        return real(self, *arguments, **named)

    seen, real, before, data = [], CpuBackend.fold, blas_threads(), da.from_array(X.repeat(200, axis=0), (50_000, -1))
    monkeypatch.setattr(CpuBackend, "fold", fold)
    with dask.config.set(num_workers=1):  # tasks that overlap share BLAS's one setting
        PCA(2, svd_solver="full").fit_transform(data).compute()
    assert len(seen) >= 4 and all(threads == {1} for threads in seen)
    assert blas_threads() == before


def test_gpu_chunks_stay_on_the_gpu():
    with installed() as machine, dask.config.set(scheduler="synchronous"):
        import cupy

        values = X.repeat(40, axis=0)  # many more than the sample for the control limits, which does come down
        chunks = [dask.delayed(cupy.asarray)(half) for half in np.split(values, 2)]
        data = da.concatenate([da.from_delayed(chunk, (10_000, 12), meta=X[:0]) for chunk in chunks])
        pca = PCA(4).fit(data)
        scores = pca.transform(data).to_delayed()[0, 0].compute()
        assert isinstance(scores, cupy.ndarray) and machine.counts["bytes down"] < values.nbytes / 8
    assert_exact(pca, values)


@pytest.mark.parametrize(
    ("kind", "place"), [(uneven, "at row 205, column 3"), (framed, "at partition 5, row 5, column 'c3'")]
)
def test_a_gap_is_located(kind, place):
    values = X.copy()
    values[205, 3] = np.nan
    with pytest.raises(ValueError, match=place):
        PCA(2).fit(kind(values))
    with pytest.raises(ValueError, match=place):
        PCA(2).fit(kind(X)).transform(kind(values)).compute()


def test_a_frame_keeps_its_names_and_nullable_columns():
    frame = pd.DataFrame(
        {"a": pd.array([1, None, 4, 2, 8], "Int64"), "b": [0.5, 1, 3, 2, 9], "c": [True, False] * 2 + [True]}
    )
    pca = PCA(2, missing="mean").fit(dd.from_pandas(frame, npartitions=2))
    assert list(pca.feature_names_in_) == ["a", "b", "c"]
    assert_same_model(pca, PCA(2, missing="mean").fit(frame))


def test_what_cannot_be_read_says_why():
    frame, data = framed(X), uneven(X)
    for given_data, message in [
        (frame.assign(note="text"), "'note' is not numeric"),
        (frame.map_partitions(lambda part: part.iloc[:, ::-1], meta=frame._meta, enforce_metadata=False), "order"),
        (data[:, data[0] > 0], "compute_chunk_sizes"),
        (data[:, 0], "Expected 2D"),
        (data[data[:, 0] < 0], "at least 2 rows"),
    ]:
        with pytest.raises(ValueError, match=message):
            PCA(2).fit(given_data)
    with pytest.raises(TypeError, match="Dask Series"):
        PCA(1).fit(frame["c0"])

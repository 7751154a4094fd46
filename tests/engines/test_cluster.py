"""A real Dask cluster: worker processes on the loopback interface."""

import os
import signal
import socket
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from pca_gpu import PCA, load, read
from pca_gpu.cli import main
from pca_gpu.distributed import on_cluster
from pca_gpu.sources.files.concatenated import Files
from tests.reference import assert_exact, assert_same_model, planted

pl = pytest.importorskip("polars")
dask, da, distributed = (pytest.importorskip(name) for name in ("dask", "dask.array", "distributed"))

X = planted(500, 12, offset=1e4)
NAMES = [f"c{column}" for column in range(12)]
UNEVEN = (1, 170, 0, 29, 300)


@pytest.fixture(scope="module")
def cluster():
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, processes=True, **options) as cluster:
        yield cluster


@pytest.fixture
def client(cluster, monkeypatch):
    monkeypatch.setattr("pca_gpu.sources.engines.dask.JOINED_BYTES", 0)  # so that each chunk is a task
    with distributed.Client(cluster) as client:
        yield client


def write_shards(folder, suffix, values=X):
    table = pl.DataFrame(values, NAMES).with_columns(name=pl.format("row {}", pl.int_range(len(values))))
    for number, (start, length) in enumerate(zip(np.cumsum((0, *UNEVEN)), UNEVEN, strict=False)):
        shard = table.slice(start, length).select(table.columns[:: -1 if number % 2 else 1])
        getattr(shard, f"write_{suffix}")(folder / f"{number}.{suffix}")
    return folder / f"*.{suffix}"


@pytest.mark.parametrize("solver", ["auto", "full", "arpack"])
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_the_result_is_that_of_one_machine(client, solver, form):
    data, weights = da.from_array(X, chunks=(UNEVEN, -1)).map_blocks(form).persist(), np.arange(500) % 3
    pca, local = (PCA(4, svd_solver=solver).fit(rows, sample_weight=weights) for rows in (data, X))
    assert_same_model(pca, local)
    assert_allclose(pca.transform(data).compute(), local.transform(X), atol=1e-7)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_files_are_read_on_the_workers(cluster, tmp_path, monkeypatch, suffix):
    files, weights = write_shards(tmp_path, suffix), np.arange(500) % 3
    local = PCA(4).fit(files, sample_weight=weights)
    scores = local.transform(files)
    monkeypatch.setattr(Files, "blocks", lambda *_: pytest.fail("The client read the rows"))
    with on_cluster(files, cluster.scheduler_address) as source:
        pca = PCA(4).fit(source, sample_weight=weights)
        assert_allclose(pca.transform(source), scores, atol=1e-8)
    assert_same_model(pca, local)
    assert list(pca.feature_names_in_) == NAMES and pca.unused_columns_ == ["name"]


def test_one_npy_file(cluster, tmp_path):
    np.save(tmp_path / "x.npy", X)
    with on_cluster(read(tmp_path / "x.npy"), cluster.scheduler_address) as source:
        assert_exact(PCA(4).fit(source), X)


@pytest.mark.parametrize(("suffix", "place"), [("csv", r"4\.csv, line 7"), ("parquet", r"4\.parquet, row 5")])
def test_a_gap_is_located_in_its_file(cluster, tmp_path, suffix, place):
    values = X.copy()
    values[205, 3] = np.nan
    with (
        on_cluster(write_shards(tmp_path, suffix, values), cluster.scheduler_address) as source,
        pytest.raises(ValueError, match=f"{place}, column 'c3'"),
    ):
        PCA(4).fit(source)


def test_the_command_line(cluster, tmp_path):
    files, model, scores = write_shards(tmp_path, "csv"), tmp_path / "model.npz", tmp_path / "scores.parquet"
    arguments = ["fit", files, "-k", 4, "--scheduler", cluster.scheduler_address, "-o", model, "--scores", scores]
    tasks_before = cluster.scheduler.n_tasks
    with pytest.raises(SystemExit, match="0"):
        main(list(map(str, arguments)))
    assert cluster.scheduler.n_tasks >= tasks_before + len(UNEVEN)
    assert_exact(load(model), X)
    assert pl.read_parquet(scores)["name"].to_list() == [f"row {row}" for row in range(500)]


def test_no_scheduler_and_no_files(tmp_path):
    files = write_shards(tmp_path, "csv")
    with socket.socket() as silent, dask.config.set({"distributed.comm.timeouts.connect": "200ms"}):
        silent.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(ConnectionError, match="No Dask scheduler"), on_cluster(files, address):
            pass
        with pytest.raises(ValueError, match="takes files"), on_cluster(X, address):
            pass


def test_a_worker_killed_mid_fit_changes_nothing(client, tmp_path):
    def fatal_once(folder, chunk):
        """The first worker to reach its fourth chunk dies, and takes its partial results with it."""
        with (folder / str(os.getpid())).open("a") as tally:
            tally.write("x")
            if tally.tell() == 4:
                try:
                    (folder / "killed").touch(exist_ok=False)
                except FileExistsError:
                    return chunk
                os.kill(os.getpid(), signal.SIGKILL)
        return chunk

    data, workers = da.from_array(X, chunks=(25, -1)), set(client.run(os.getpid).values())
    undisturbed = PCA(4).fit(data)
    pca = PCA(4).fit(data.map_blocks(partial(fatal_once, tmp_path), meta=X[:0]))
    client.wait_for_workers(2)
    assert len(workers - set(client.run(os.getpid).values())) == 1
    assert_array_equal(pca.components_, undisturbed.components_)
    assert_exact(pca, X)

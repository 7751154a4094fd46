"""URLs wherever a path is taken: on memory://, and on S3 and web servers that these tests start on 127.0.0.1."""

import gzip
import io
import itertools
import os
import pickle
import re
import threading
import traceback
import tracemalloc
import uuid
from collections import Counter
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fsspec
import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from pca_gpu import PCA, load, read
from pca_gpu._util import stores
from pca_gpu._util.paths import as_path
from pca_gpu.cli import main
from pca_gpu.report import write_report
from tests.stores.servers import KEY, SECRET, WebServer, s3_server

X = np.random.default_rng(0).normal(size=(300, 5)) * [5, 4, 3, 2, 1]
FRAME = pl.DataFrame(X, list("abcde")).with_columns(id=pl.format("r{}", pl.int_range(len(X))))
VARIANCES = np.linalg.eigvalsh(np.cov(X.T))[::-1]


class Bucket:
    def __init__(self, scheme, options):
        self.options = options
        self.system = fsspec.filesystem(scheme, use_listings_cache=False, **options)
        self.url = f"{scheme}://b{uuid.uuid4().hex[:12]}"
        self.system.mkdir(self.url)

    def put(self, name, data):
        self.system.pipe_file(f"{self.url}/{name}", data)
        return f"{self.url}/{name}"

    def get(self, name):
        return io.BytesIO(self.system.cat_file(f"{self.url}/{name}"))

    def names(self):
        return [name.lstrip("/").partition("/")[2] for name in self.system.find(self.url)]


@pytest.fixture(scope="module")
def server():
    with s3_server() as options:
        yield options


@pytest.fixture
def s3(server):
    return Bucket("s3", server)


@pytest.fixture
def memory():
    return Bucket("memory", {})


@pytest.fixture(params=["memory", "s3"])
def bucket(request):
    return request.getfixturevalue(request.param)


def saved(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()


def hdf5(file):
    import h5py

    with h5py.File(file, "w") as opened:
        opened["x"] = X


NPY = saved(lambda file: np.save(file, X))
FILES = {
    "x.npy": lambda: NPY,
    "fortran.npy": lambda: saved(lambda file: np.save(file, np.asfortranarray(X))),
    "x.csv": lambda: saved(FRAME.write_csv),
    "x.csv.gz": lambda: gzip.compress(saved(FRAME.write_csv)),
    "x.parquet": lambda: saved(lambda file: FRAME.write_parquet(file, row_group_size=70)),
    "vectors.parquet": lambda: saved(pl.DataFrame({"id": FRAME["id"], "v": X}).write_parquet),
    "x.arrow": lambda: saved(FRAME.write_ipc),
    "x.arrows": lambda: saved(FRAME.write_ipc_stream),
    "x.h5": lambda: saved(hdf5),
}


def put_shards(bucket, pattern="in/{}.parquet"):
    for number, part in zip((1, 2, 10), FRAME.iter_slices(100), strict=True):
        bucket.put(pattern.format(number), saved(part.write_parquet))


@pytest.mark.parametrize("name", FILES)
def test_each_format_is_read(bucket, name):
    source = read(bucket.put(name, FILES[name]()), storage_options=bucket.options)
    assert_allclose(PCA().fit(source).explained_variance_, VARIANCES)
    on_a_worker = pickle.loads(pickle.dumps(source))
    assert_allclose(np.vstack([block.values.copy() for block in on_a_worker.blocks(64)]), X)


def test_zarr_is_read(bucket, tmp_path):
    import zarr

    zarr.open_group(tmp_path, mode="w").create_array("x", data=X, chunks=(100, 5))
    for file in filter(Path.is_file, tmp_path.rglob("*")):
        bucket.put(f"x.zarr/{file.relative_to(tmp_path)}", file.read_bytes())
    source = read(f"{bucket.url}/x.zarr", storage_options=bucket.options)
    assert_allclose(PCA().fit(source).explained_variance_, VARIANCES)


@pytest.mark.parametrize("given", ["in", "in/", "in/*.parquet", "i?/*", "**/*.parquet", "in/**"])
def test_folders_and_globs_are_read_in_natural_order(bucket, given):
    put_shards(bucket)
    for other in ("in/_SUCCESS", "in/.1.parquet", "in/_temporary/0.parquet"):
        bucket.put(other, b"no data")
    pca = PCA(2).fit(FRAME.drop("id"))
    assert_allclose(pca.transform(f"{bucket.url}/{given}"), pca.transform(FRAME.drop("id")))


def test_shards_keep_their_ids_and_partitions(bucket):
    put_shards(bucket, "in/day={}/part.parquet")
    pca = PCA(2).fit(f"{bucket.url}/in")
    written = pca.transform_to(f"{bucket.url}/in", f"{bucket.url}/in/out/", storage_options=bucket.options)
    assert list(map(str, written)) == [f"{bucket.url}/in/out/day={day}/part.parquet" for day in (1, 2, 10)]
    scores = pl.concat(pl.read_parquet(bucket.get(f"in/out/day={day}/part.parquet")) for day in (1, 2, 10))
    assert scores["id"].equals(FRAME["id"])
    assert_allclose(scores.drop("id"), (X - X.mean(0)) @ pca.components_.T, atol=1e-12)
    assert_allclose(PCA().fit(written).explained_variance_, VARIANCES[:2])
    # The outputs are not taken for data, and in one file the partitions are a column.
    pca.transform_to(f"{bucket.url}/in", f"{bucket.url}/all.csv")
    assert pl.read_csv(bucket.get("all.csv"))["day"].to_list() == [1] * 100 + [2] * 100 + [10] * 100
    pca.transform_to(f"{bucket.url}/in/day=2/*.parquet", bucket.url + "/{name}-scores.npy")
    assert_allclose(np.load(bucket.get("part-scores.npy")), scores.drop("id")[100:200])


def test_models_and_reports(bucket):
    pca = PCA(2).fit(X)
    pca.save(f"{bucket.url}/model.npz", storage_options=bucket.options)
    assert_array_equal(load(f"{bucket.url}/model.npz", storage_options=bucket.options).transform(X), pca.transform(X))
    assert sorted(bucket.names()) == ["model.npz"]
    with pytest.raises(FileNotFoundError, match=f"{bucket.url}/other.npz"):
        load(f"{bucket.url}/other.npz")


def test_a_model_goes_through_file_objects_that_cannot_seek():
    pca = PCA(2).fit(X)
    read_end, write_end = os.pipe()
    with open(write_end, "wb") as pipe:
        pca.save(pipe)
    with open(read_end, "rb") as pipe:
        assert_array_equal(load(pipe).transform(X), pca.transform(X))
    with pytest.raises(TypeError, match="not text"):
        pca.save(io.StringIO())
    with pytest.raises(ValueError, match="<file object> is not a pca_gpu model"):
        load(io.BytesIO(NPY))


@pytest.mark.parametrize(
    "given, out, message",
    [
        ("in/1.parquet", "in/1.parquet", "would replace the input"),
        ("in", "in/", "would replace the input"),
        ("in/*.parquet", "in/{name}.parquet", "would replace the input"),
        ("in", "in/scores.parquet", "part of the input"),
        ("**/*.parquet", "new/scores.parquet", "part of the input"),
    ],
)
def test_an_output_never_replaces_or_joins_an_input(bucket, given, out, message):
    put_shards(bucket)
    before = {name: bucket.get(name).read() for name in bucket.names()}
    pca = PCA(2).fit(FRAME.drop("id"))
    with pytest.raises(ValueError, match=message):
        pca.transform_to(f"{bucket.url}/{given}", f"{bucket.url}/{out}".replace("s3:", "s3a:"), overwrite=True)
    assert {name: bucket.get(name).read() for name in bucket.names()} == before


def test_a_failure_leaves_earlier_outputs(bucket):
    put_shards(bucket)
    bucket.put("in/11.parquet", saved(FRAME.with_columns(a=np.nan).write_parquet))
    bucket.put("out/1.parquet", b"earlier")
    with pytest.raises(ValueError, match=f"{bucket.url}/in/11.parquet, row 0"):
        PCA(2).fit(FRAME.drop("id")).transform_to(f"{bucket.url}/in", f"{bucket.url}/out/")
    assert [name for name in bucket.names() if name.startswith("out")] == ["out/1.parquet"]
    assert bucket.get("out/1.parquet").read() == b"earlier"


def test_a_broken_upload_is_never_seen(memory, monkeypatch):
    def break_off(system, file, name):
        system.pipe_file(name, b"half")
        raise OSError("the line went dead")

    url = memory.put("scores.npy", b"earlier")
    monkeypatch.setattr(type(memory.system), "put_file", break_off)
    with pytest.raises(ConnectionError, match=r"scores\.npy failed \(the line went dead"):
        PCA(2).fit(X).transform_to(X, url)
    assert memory.names() == ["scores.npy"]
    assert memory.get("scores.npy").read() == b"earlier"


def test_missing_and_changed_objects(bucket):
    for name, message in {"x.npy": "No such file", "x/*.npy": "No file matches", "x/": "No such file"}.items():
        with pytest.raises(FileNotFoundError, match=re.escape(f"{bucket.url}/{name}")) as caught:
            read(f"{bucket.url}/{name}")
        assert message in str(caught.value)
    source = read(url := bucket.put("x.npy", NPY))
    bucket.put("x.npy", saved(lambda file: np.save(file, 2 * X)))
    with pytest.raises(ValueError, match="has changed"):
        PCA().fit(source)
    assert_allclose(PCA().fit(url).explained_variance_, 4 * VARIANCES)


def test_a_double_slash_names_an_object_of_its_own_in_a_bucket(s3):
    s3.put("a/x.npy", NPY)
    pca = PCA(2).fit(X)
    pca.transform_to(f"{s3.url}/a/x.npy", f"{s3.url}/a//x.npy")
    assert s3.get("a/x.npy").read() == NPY
    assert_allclose(PCA().fit(f"{s3.url}/a//x.npy").explained_variance_, VARIANCES[:2])


def test_an_upload_that_was_started_is_unseen_until_it_is_committed(bucket, tmp_path):
    (tmp_path / "file").write_bytes(NPY)
    path = as_path(bucket.put("x.npy", b"earlier"))
    for commits in False, True:
        with stores.Upload(path.store, tmp_path / "file", path.key) as upload:
            upload.start()
            if commits:
                upload.commit()
        assert bucket.names() == ["x.npy"]
        assert bucket.get("x.npy").read() == (NPY if commits else b"earlier")


def test_a_missing_bucket_is_found_before_any_work(s3):
    with pytest.raises(FileNotFoundError, match="there is no bucket s3://absent"):
        PCA(2).fit(X).transform_to(X * np.nan, "s3://absent/scores.npy")


def test_the_command_line_takes_urls_and_shows_no_credentials(s3, capsys, monkeypatch):
    put_shards(s3)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    type(s3.system).clear_instance_cache()
    options = [f"--storage-option={key}={value}" for key, value in (s3.options | {"anon": "false"}).items()]
    model = f"{s3.url}/m.npz"
    for command, status in (
        (f"info {model}", 1),
        (f"fit {s3.url}/in/ -k 2 -o {model} --scores {s3.url}/s.csv --report {s3.url}/r.html --json", 0),
        (f"transform {model} {s3.url}/in/2.parquet {s3.url}/in/10.parquet -o {s3.url}/out/", 0),
        (f"info {model}", 0),
    ):
        with pytest.raises(SystemExit) as stopped:
            main(command.split() + options * (status == 0))
        assert stopped.value.code == status
    assert sorted(set(s3.names()) - {"in/1.parquet", "in/2.parquet", "in/10.parquet"}) == [
        *("m.npz", "out/10.parquet", "out/2.parquet", "r.html", "s.csv")
    ]
    printed = capsys.readouterr()
    assert f"Access to {model} was refused" in printed.err
    everything = f"{printed}{s3.get('m.npz').read()}{s3.get('r.html').read()}{dict(np.load(s3.get('m.npz')))}"
    assert SECRET not in everything and KEY not in everything


class Web(BaseHTTPRequestHandler):
    """Serves NPY to those who sign their request. The first folder of the path can ask for a failure."""

    def do_GET(self):
        folder = self.path.split("/")[1]
        status = int(folder) if folder.isdigit() else 200 if self.path.endswith("?sig=hunter2") else 403
        first, last = map(int, re.findall(r"\d+", self.headers.get("Range", "")) or (0, len(NPY) - 1))
        body = NPY if folder == "whole" else NPY[first : last + 1]
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def web():
    with ThreadingHTTPServer(("127.0.0.1", 0), Web) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://user:hunter2@127.0.0.1:{server.server_port}/{{}}/x.npy?sig=hunter2"
        server.shutdown()


def test_a_signed_address_is_read_and_never_shown(web, tmp_path):
    source = read(url := web.format("data"))
    pca = PCA().fit(source)
    assert_allclose(pca.explained_variance_, VARIANCES)
    write_report(pca, url, tmp_path / "r.html")
    shown = f"{source.origin}{source.reopen}{source.locate(0, 0)}{pickle.dumps(pca)}{(tmp_path / 'r.html').read_text()}"
    assert "/data/x.npy" in shown and "hunter2" not in shown
    with pytest.raises(ValueError, match="can only be read"):
        pca.transform_to(X, url)


@pytest.mark.parametrize(
    "folder, error",
    [(403, PermissionError), (404, FileNotFoundError), (500, ConnectionError), ("whole", ConnectionError)],
)
def test_a_failed_request_names_the_object_and_no_secret(web, folder, error):
    with pytest.raises(error, match=rf"http://127.0.0.1:\d+/{folder}/x.npy") as caught:
        PCA().fit(web.format(folder))
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_a_library_that_repeats_its_options_is_not_quoted(memory, monkeypatch):
    def refuse(system, name):
        raise PermissionError(f"bad {system.storage_options}")

    monkeypatch.setattr(type(memory.system), "info", refuse)
    with pytest.raises(PermissionError, match="was refused") as caught:
        read(f"{memory.url}/x.npy", storage_options={"nested": {"token": "hunter2\n"}})
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("login", ["me:hunter2@", "hunter2@", "me:a@hunter2@"])
def test_no_login_is_shown(login):
    path = as_path(f"memory://{login}b/a.npy?token=hunter2")
    assert (str(path), path.suffix) == ("memory://b/a.npy", ".npy")
    assert "hunter2" not in repr(path)


@pytest.mark.parametrize("url", ["zip::memory://me:hunter2@a/b.npz", Path("memory://me:hunter2@a/b.npz")])
def test_what_is_not_a_plain_url_is_no_local_path_either(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    pca = PCA(2).fit(X)
    for use in read, load, pca.save, lambda out: pca.transform_to(X, out):
        with pytest.raises(ValueError, match="URL") as caught:
            use(url)
        assert "hunter2" not in str(caught.value)
    assert not os.listdir()


@given(st.lists(st.tuples(st.none() | st.integers(0, 13_000), st.integers(-1, 5000)), max_size=8))
def test_an_object_reads_as_a_file_does(moves):
    fsspec.filesystem("memory").pipe_file("/moves.npy", NPY)
    expected = io.BytesIO(NPY)
    with pytest.MonkeyPatch.context() as patch:
        for name, size in {"RANGE_BYTES": 900, "LEAST_AHEAD_BYTES": 50, "MOST_AHEAD_BYTES": 2000}.items():
            patch.setattr(stores, name, size)
        file = io.BufferedReader(as_path("memory://moves.npy").open("rb").detach(), 16)
        for place, size in moves:
            if place is not None:
                assert file.seek(place) == expected.seek(place)
            assert file.read(size) == expected.read(size)


def test_reading_in_order_takes_few_requests(memory, monkeypatch):
    url = memory.put("long.csv", bytes(2**24))
    sizes = []
    fetch = stores.Store.fetch
    monkeypatch.setattr(stores.Store, "fetch", lambda *given: sizes.append(given[3] - given[2]) or fetch(*given))
    with as_path(url).open("rb") as file:
        while file.read(2**14):
            pass
    assert sum(sizes) == 2**24 and len(sizes) <= 6


@pytest.mark.parametrize("n_files, name", [(48, "npy"), (48, "parquet"), (1, "npy"), (1, "parquet")])
def test_objects_are_read_within_the_memory_limit(memory, n_files, name):
    """Small ones are fetched side by side, and a large one is a single row group."""
    rows = np.random.default_rng(0).standard_normal((96_000 // n_files, 64), np.float32)
    data = saved(lambda file: np.save(file, rows) if name == "npy" else pl.DataFrame({"v": rows}).write_parquet(file))
    for number in range(n_files):
        memory.put(f"{number}.{name}", data)
    expected = PCA(2).fit(memory.url)  # which also imports and compiles all that is needed
    tracemalloc.start()
    try:
        pca = PCA(2, memory_limit="12MB").fit(memory.url)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 12e6
    assert pca.n_samples_ == 96_000
    assert_allclose(pca.explained_variance_, expected.explained_variance_, rtol=1e-5)


def side_by_side(monkeypatch, count):
    """From here on, the first `count` requests for bytes end only if all of them are made at once."""
    all_waiting, calls, fetch = threading.Barrier(count, timeout=30), itertools.count(), stores.Store.fetch

    def waiting(*given):
        if next(calls) < count:
            all_waiting.wait()
        return fetch(*given)

    monkeypatch.setattr(stores.Store, "fetch", waiting)


@pytest.mark.parametrize("suffix", ["npy", "parquet", "csv"])
@pytest.mark.parametrize("by_shards", [False, True])
def test_small_objects_come_in_one_request_each_side_by_side_and_in_order(monkeypatch, suffix, by_shards):
    with WebServer() as web:
        for number, part in enumerate(FRAME.drop("id").iter_slices(50)):
            write = partial(np.save, arr=part) if suffix == "npy" else getattr(part, f"write_{suffix}")
            web.pages[f"/{number}.{suffix}"] = saved(write)
        source = read([web.url + page for page in web.pages])
        web.requests.clear()
        side_by_side(monkeypatch, 6)
        parts = source.shards() if by_shards else [source]
        assert_array_equal(np.vstack([block.values for part in parts for block in part.blocks(10**5)]), X)
        assert Counter(web.requests) == {(method, page): 1 for method in ("GET", "HEAD") for page in web.pages}
        web.pages[f"/4.{suffix}"] = web.pages[f"/3.{suffix}"]
        with pytest.raises(ValueError, match=rf"4\.{suffix} has changed"):
            [block for part in parts for block in part.blocks(10**5)]


def test_row_groups_are_fetched_side_by_side_and_without_the_other_columns(memory, monkeypatch):
    rows = np.random.default_rng(0).normal(size=(40_000, 40))
    data = saved(lambda file: pl.DataFrame({"u": -rows, "v": rows}).write_parquet(file, row_group_size=10_000))
    source = read(memory.put("x.parquet", data), columns="v")
    sizes, fetch = [], stores.Store.fetch
    monkeypatch.setattr(stores.Store, "fetch", lambda *given: sizes.append(given[3] - given[2]) or fetch(*given))
    assert_array_equal(np.vstack([block.values for block in source.blocks(30_000)]), rows)
    assert len(sizes) <= 8 and sum(sizes) < 0.55 * len(data)
    side_by_side(monkeypatch, 3)
    assert sum(map(len, source.blocks(30_000))) == len(rows)


def test_the_listing_tells_sizes_and_versions(s3, monkeypatch):
    put_shards(s3)
    asked = []
    monkeypatch.setattr(type(s3.system), "_call_s3", noting(type(s3.system)._call_s3, asked))
    source = read(f"{s3.url}/in/", storage_options=s3.options)
    PCA(2).fit(source)
    assert not [key for method, key in asked if method == "head_object" and key.endswith(".parquet")]
    assert ("get_object", "in/2.parquet") in asked
    s3.put("in/2.parquet", s3.get("in/1.parquet").read())
    with pytest.raises(ValueError, match=r"2\.parquet has changed"):
        PCA(2).fit(source)


def noting(call, asked):
    def noted(system, method, *others, **named):
        asked.append((method, named.get("Key", "")))
        return call(system, method, *others, **named)

    return noted

"""Array files, finding files, and reading ahead."""

import pickle
import threading
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from pca_gpu.sources import as_source
from pca_gpu.sources.files import stored
from pca_gpu.sources.files.formats import npy
from pca_gpu.sources.reading import read
from pca_gpu.sources.runs import prefetched

X = np.random.default_rng(0).normal(size=(100, 4))


def values(source):
    return np.concatenate([block.values.copy() for block in source.blocks(7)])


def save_hdf5(path, **arrays):
    with pytest.importorskip("h5py").File(path, "w") as file:
        for name, array in arrays.items():
            file.create_dataset(f"run/{name}", data=array, chunks=True, compression="gzip")


def save_zarr(path, **arrays):
    group = pytest.importorskip("zarr").open_group(path, mode="w")
    for name, array in arrays.items():
        group.create_array(f"run/{name}", data=array, chunks=(16, *array.shape[1:]))


SAVERS = {"npy": lambda path, x: np.save(path, x), "h5": save_hdf5, "zarr": save_zarr}


@pytest.mark.parametrize("suffix", SAVERS)
@pytest.mark.parametrize("dtype", ["float16", "float64", "int64"])
def test_shards_in_natural_order(tmp_path, monkeypatch, suffix, dtype):
    monkeypatch.setattr(stored, "BLOCK_BYTES", 300)
    matrix = (100 * X).astype(dtype)
    for name, part in zip(["1", "2", "10"], np.split(matrix, [30, 31]), strict=True):
        SAVERS[suffix](tmp_path / f"part-{name}.{suffix}", x=part)
    for place in (tmp_path, str(tmp_path / f"*.{suffix}")):
        source = pickle.loads(pickle.dumps(read(place)))
        assert (source.n_rows, source.n_features, source.dtype, len(source.origin.paths)) == (100, 4, dtype, 3)
        assert_array_equal(values(source), matrix)
        for block in source.blocks(7):
            assert_array_equal(block.values, matrix[block.rows])
    assert source.locate(40, 2).endswith(f"part-10.{suffix}, row 9, column 2")
    assert [shard.n_rows for shard in source.shards()] == [30, 1, 69]
    assert source.select(["a"]) is None


@pytest.mark.parametrize("suffix", SAVERS)
def test_the_sample_is_spread_out(tmp_path, suffix):
    SAVERS[suffix](tmp_path / f"x.{suffix}", x=np.arange(1000.0).reshape(-1, 1))
    sample = read(tmp_path / f"x.{suffix}").sample(32)
    assert len(sample) == 32 and sample.min() < 100 and sample.max() > 700


@pytest.mark.parametrize("suffix", SAVERS)
def test_a_number_can_mark_missing_values(tmp_path, suffix):
    SAVERS[suffix](tmp_path / f"x.{suffix}", x=np.array([[1, -999], [3, 4]]))
    assert_array_equal(values(read(tmp_path / f"x.{suffix}", na_values=-999)), [[1, np.nan], [3, 4]])


@pytest.mark.parametrize("suffix", ["h5", "zarr"])
def test_choosing_a_dataset(tmp_path, suffix):
    SAVERS[suffix](one := tmp_path / f"one.{suffix}", x=X, labels=X[:, 0])
    SAVERS[suffix](two := tmp_path / f"two.{suffix}", x=X, y=-X)
    assert_array_equal(values(read(one)), X)
    assert_array_equal(values(read(two, dataset="/run/y")), -X)
    with pytest.raises(ValueError, match=r"several matrices: 'run/x', 'run/y'.*--dataset"):
        read(two)
    with pytest.raises(ValueError, match=r"no dataset 'z'.*'run/x'"):
        read(two, dataset="z")


def test_a_bare_zarr_array(tmp_path):
    pytest.importorskip("zarr").save_array(tmp_path / "store", X)
    assert_array_equal(values(read(tmp_path / "store")), X)


def test_one_npy_file_pickles_as_its_path(tmp_path):
    np.save(tmp_path / "x[1].npy", np.asfortranarray(np.tile(X, (50, 1)).astype(">f8")))
    source = read(tmp_path / "x[1].npy")
    assert len(pickle.dumps(source)) < X.nbytes
    assert_array_equal(values(pickle.loads(pickle.dumps(source))), np.tile(X, (50, 1)))


@given(
    st.integers(1, 40),
    st.integers(1, 9),
    st.sampled_from("CF"),
    st.sampled_from(["f2", ">f8", "?"]),
    st.integers(1, 50),
)
def test_rows_and_columns_of_an_npy_file(tmp_path, monkeypatch, n_rows, n_columns, order, dtype, step):
    monkeypatch.setattr(npy, "THREAD_BYTES", 24)
    monkeypatch.setattr(npy, "SMALL_BYTES", 100)
    matrix = np.random.default_rng(0).integers(0, 9, (n_rows, n_columns)).astype(dtype, order=order)
    np.save(tmp_path / "x.npy", matrix)
    source = read(tmp_path / "x.npy")
    for blocks, expected in (source.blocks(step), matrix), (source.column_blocks(step), matrix.T):
        assert_array_equal(np.concatenate([block.values.copy() for block in blocks]), expected)


def test_bad_npy_files(tmp_path):
    np.save(path := tmp_path / "x.npy", X)
    whole = path.read_bytes()
    for content, message in [(whole[:-320], "ends at row 90 of 100"), (whole * 2, "more data"), (b"1,2\n", "damaged")]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=rf"x\.npy.*{message}"):
            read(path)
    for array, message in [(X.astype(object), "pickled objects"), (X[0], "Expected 2D"), (X * 1j, "Complex")]:
        np.save(path, array)
        with pytest.raises(ValueError, match=rf"x\.npy.*{message}"):
            read(path)


def test_a_truncated_hdf5_file(tmp_path):
    save_hdf5(path := tmp_path / "x.h5", x=X)
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(ValueError, match=r"x\.h5.*truncated"):
        values(read(path))


def test_shards_of_different_dtypes_and_widths(tmp_path):
    np.save(tmp_path / "1.npy", X.astype("float32"))
    np.save(tmp_path / "2.npy", X)
    assert {block.values.dtype for block in read(tmp_path).blocks(50)} == {np.dtype("float64")}
    np.save(tmp_path / "3.npy", X[:, :3])
    with pytest.raises(ValueError, match=r"3\.npy has 3 features, but .*1\.npy has 4"):
        read(tmp_path)


def test_a_list_keeps_its_order(tmp_path):
    paths = [tmp_path / "10.npy", tmp_path / "2.npy"]
    for path in paths:
        np.save(path, X)
    assert read(paths).origin.paths == tuple(paths)


def test_a_folder_is_its_data_files(tmp_path):
    (tmp_path / "year=2024").mkdir()
    (tmp_path / "_temporary").mkdir()
    for name in ["year=2024/0.npy", "_temporary/0.npy", "0.npy", "._0.npy"]:
        np.save(tmp_path / name, X)
    for name in ["_SUCCESS", "README.txt", "notes.md"]:
        (tmp_path / name).touch()
    assert read(tmp_path).origin.paths == (tmp_path / "0.npy", tmp_path / "year=2024/0.npy")
    (tmp_path / "labels.csv").touch()
    with pytest.raises(ValueError, match=r"mixes formats.*\*\.npy"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("absent.npy", {}, FileNotFoundError, "No such file"),
        ("*.csv", {}, FileNotFoundError, "No file matches"),
        ("empty", {}, FileNotFoundError, "no data files"),
        ("book.pdf", {}, ValueError, "not of a known format"),
        ("x.npy", {"exclude": "a"}, ValueError, r"\(--exclude\) does not apply"),
        ("x.npy", {"skip_rows": -1}, ValueError, "--skip-rows"),
        ("x.npy", {"separator": "::"}, ValueError, "one ASCII character"),
        ("x.npy", {"header": 0}, ValueError, "True, False or None"),
        ("x.npy", {"encoding": "utf-9"}, ValueError, "Unknown `encoding`"),
        ("x.npy", {"columns": []}, ValueError, "`columns` is empty"),
    ],
)
def test_mistakes(tmp_path, name, options, error, message):
    np.save(tmp_path / "x.npy", X)
    (tmp_path / "book.pdf").touch()
    (tmp_path / "empty").mkdir()
    with pytest.raises(error, match=message):
        read(tmp_path / name, **options)


def test_a_shard_that_is_saved_again_after_opening(tmp_path):
    for name in "ab":
        np.save(tmp_path / name, np.ones((4, 3)))
    source = read(tmp_path)
    np.save(tmp_path / "b", np.ones((3, 4)))
    with pytest.raises(ValueError, match=r"b\.npy.*changed since it was opened"):
        list(source.blocks(10))


def readers():
    return [thread for thread in threading.enumerate() if thread.name.startswith("pca_gpu-read")]


def test_exactly_one_item_is_read_ahead_and_closing_ends_the_thread():
    events, second_made = [], threading.Event()

    def items():
        try:
            for item in range(1, 10):
                events.append(item)
                if item == 2:
                    second_made.set()
                yield item
        finally:
            events.append("closed")

    ahead = prefetched(items())
    assert next(ahead) == 1
    assert second_made.wait(30)
    ahead.close()
    assert events == [1, 2, "closed"]
    assert not readers()


def test_no_thread_is_left_by_an_interrupt_or_by_walking_away():
    interrupted, abandoned = (prefetched(item for item in range(1, 10)) for _ in range(2))
    next(interrupted)
    with pytest.raises(KeyboardInterrupt):
        interrupted.throw(KeyboardInterrupt)
    assert not readers()
    next(abandoned)
    del abandoned
    assert not readers()


def test_an_error_on_the_thread_reaches_the_caller_in_order():
    ahead = prefetched(6 // item for item in (1, 2, 0))
    assert [next(ahead), next(ahead)] == [6, 3]
    with pytest.raises(ZeroDivisionError):
        next(ahead)


@pytest.mark.parametrize("form", ["npy", "shards", "h5", "open h5", "zarr"])
def test_memory_limit_bounds_a_reader(tmp_path, form):
    matrix = np.random.default_rng(0).normal(size=(100_000, 20))
    if form == "h5" or form == "open h5":
        with pytest.importorskip("h5py").File(given := tmp_path / "x.h5", "w") as file:
            file.create_dataset("x", data=matrix, chunks=(1000, 20))
    elif form == "zarr":
        pytest.importorskip("zarr").create_array(given := tmp_path / "x.zarr", data=matrix, chunks=(1000, 20))
    else:
        np.save(given := tmp_path / "x.npy", matrix)
    if form == "open h5":
        given = pytest.importorskip("h5py").File(given)["x"]
    source = as_source([given, given] if form == "shards" else given)
    tracemalloc.start()
    n_rows = sum(map(len, source.blocks(2000)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert n_rows == source.n_rows
    assert peak < matrix.nbytes / 8

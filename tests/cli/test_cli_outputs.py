"""A command's outputs appear together or not at all, and no input is lost."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from pca_gpu import PCA, load
from pca_gpu.cli import main

X = np.random.default_rng(0).normal(size=(50, 4))
COMMAND = [sys.executable, "-m", "pca_gpu.cli"]
EARLIER = b"an earlier output"


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)


def contents():
    return {str(path): path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def status_of(line):
    with pytest.raises(SystemExit) as stop:
        main(line.split())
    return stop.value.code


@pytest.mark.parametrize("scores", ["s.npy", "new/folder/"])
def test_a_late_failure_leaves_every_earlier_output(scores, monkeypatch, capsys):
    def full_disk(*_, **__):
        raise OSError("No space left on device")

    for name in "m.npz", "s.npy":
        Path(name).write_bytes(EARLIER)
    before = contents()
    monkeypatch.setattr(Path, "write_text", full_disk)  # which only the report calls
    assert status_of(f"fit x.npy -k 1 -o m.npz --scores {scores} --report r.html") == 1
    assert contents() == before
    assert not capsys.readouterr().out


def test_a_rename_that_fails_takes_back_the_others(monkeypatch):
    def replace(path, target, replace=Path.replace):
        if target.name == "m.npz" and path.suffix == ".tmp":
            raise PermissionError("Operation not permitted")
        return replace(path, target)

    for name in "m.npz", "s.npy":
        Path(name).write_bytes(EARLIER)
    before = contents()
    monkeypatch.setattr(Path, "replace", replace)
    for scores in "s.npy", "new.npy":
        assert status_of(f"fit x.npy -o m.npz --scores {scores}") == 1
        assert contents() == before


def test_streams_that_nobody_reads_lose_nothing():
    Path("x.csv").write_text("a,b\n" + "".join(f"{row},{row % 3}\n" for row in range(200)))  # which draws a warning
    reader, writer = os.pipe()
    os.close(reader)
    line = "fit x.csv -o m.npz --scores s.npy"
    assert subprocess.run([*COMMAND, *line.split()], stdout=writer, stderr=writer).returncode == 0
    os.close(writer)
    assert load("m.npz").n_samples_ == len(np.load("s.npy")) == 200


@pytest.mark.parametrize(("number", "nohup"), [(signal.SIGHUP, []), (signal.SIGTERM, []), (signal.SIGHUP, ["nohup"])])
def test_a_signal_leaves_no_copy_of_standard_input(number, nohup, tmp_path):
    (folder := tmp_path / "temporary").mkdir()
    command = [*nohup, *COMMAND, "fit", "-", "-o", "m.npz"]
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL}
    inherited = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may be under nohup themselves
    process = subprocess.Popen(command, env=os.environ | {"TMPDIR": str(folder)}, **streams)
    signal.signal(signal.SIGHUP, inherited)
    with process:
        process.stdin.write(Path("x.npy").read_bytes())
        process.stdin.flush()
        while process.poll() is None and not list(folder.glob("*/stdin.npy")):
            time.sleep(0.01)
        process.send_signal(number)
    assert process.returncode == (0 if nohup else 128 + number)
    assert Path("m.npz").exists() == bool(nohup)
    assert not list(folder.iterdir())


def _frame():
    return pytest.importorskip("pandas").DataFrame(np.load("x.npy", mmap_mode="r"), copy=False)


def _tensor():
    return pytest.importorskip("torch").from_numpy(np.load("x.npy", mmap_mode="c"))


def _arrow_table():
    import pyarrow as pa

    return pa.table({"a": np.load("x.npy", mmap_mode="r").ravel()})


def _polars_frame():
    import polars as pl

    return pl.from_arrow(_arrow_table())


def _blocks():
    return np.split(np.load("x.npy", mmap_mode="r"), 2)


def _data_array():
    return pytest.importorskip("xarray").DataArray(np.load("x.npy", mmap_mode="r"))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a process's memory maps")
@pytest.mark.parametrize("over_map", [_frame, _tensor, _arrow_table, _polars_frame, _blocks, _data_array])
def test_a_mapped_input_is_not_replaced(over_map):
    data = over_map()
    pca = PCA(1).fit(data)
    with pytest.raises(ValueError, match="would replace the input"):
        pca.transform_to(data, "x.npy", overwrite=True)
    np.testing.assert_array_equal(np.load("x.npy"), X)

    pca.transform_to(data, "scores.npy")
    earlier = np.load("scores.npy", mmap_mode="r")  # a map of an output is no input
    pca.transform_to(data, "scores.npy", overwrite=True)
    np.testing.assert_array_equal(np.load("scores.npy"), earlier)

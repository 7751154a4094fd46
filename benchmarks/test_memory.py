"""Peak memory of fitting a file in a fresh process: under a fixed bound, and flat at ten times the rows."""

import gzip
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads the peak from /proc")

BOUND_MB = 512
MOST_GROWTH_MB = 100  # allocators take many blocks to settle; the extra rows hold 900 MB or more as numbers
FIT = """
import re, sys
from importlib import import_module
from pathlib import Path

def megabytes(field):
    return int(re.search(field + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1]) // 1024

from pca_gpu import PCA
for module in ["numba", *sys.argv[2:]]:
    import_module(module)
before = megabytes("VmRSS")
model = PCA(10, device="cpu").fit(sys.argv[1])
print(model.n_samples_, megabytes("VmHWM") - before)
"""


def write_npy(path, piece, times):
    mapped = np.lib.format.open_memmap(path, "w+", piece.dtype, (times * len(piece), piece.shape[1]))
    mapped.reshape(times, *piece.shape)[:] = piece


def write_csv(path, piece, times, pack=bytes):
    text = pack(pytest.importorskip("polars").DataFrame(piece).write_csv(include_header=False).encode())
    with path.open("wb") as file:
        file.writelines([text] * times)


def write_gzip(path, piece, times):
    write_csv(path, (100 * piece).astype(int), times, lambda text: gzip.compress(text, 1))


def columns(piece, times):
    pl = pytest.importorskip("polars")
    return pl.concat([pl.DataFrame(piece)] * times, rechunk=False)


def write_parquet(path, piece, times):
    columns(piece, times).write_parquet(path, compression="uncompressed", row_group_size=50_000)


def write_one_row_group(path, piece, times):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    vectors = pa.FixedSizeListArray.from_arrays(piece.ravel(), piece.shape[1])
    table = pa.table({"embedding": pa.chunked_array([vectors] * times)})
    pq.write_table(table, path, row_group_size=len(table), compression="none", use_dictionary=False)


def write_arrow(path, piece, times):
    columns(piece, times).write_ipc(path, record_batch_size=50_000)


def write_hdf5(path, piece, times):
    with pytest.importorskip("h5py").File(path, "w") as file:
        fill(file.create_dataset("x", (times * len(piece), piece.shape[1]), piece.dtype), piece)


def write_zarr(path, piece, times):
    shape, chunks = (times * len(piece), piece.shape[1]), (10_000, piece.shape[1])
    zarr = pytest.importorskip("zarr")
    fill(zarr.create_array(path, shape=shape, chunks=chunks, dtype=piece.dtype, compressors=None), piece)


def fill(array, piece):
    for start in range(0, array.shape[0], len(piece)):
        array[start : start + len(piece)] = piece


FORMATS = {
    "npy": (write_npy, 400_000, []),
    "csv": (write_csv, 100_000, ["polars", "pyarrow.csv"]),
    "csv.gz": (write_gzip, 100_000, ["polars", "pyarrow.csv"]),
    "parquet": (write_parquet, 400_000, ["polars", "pyarrow.parquet"]),
    "one-row-group.parquet": (write_one_row_group, 400_000, ["polars", "pyarrow.parquet"]),
    "arrow": (write_arrow, 1_000_000, ["polars"]),  # fewer rows would not fill the blocks that are read ahead
    "h5": (write_hdf5, 400_000, ["h5py"]),
    "zarr": (write_zarr, 1_000_000, ["zarr"]),
}


@pytest.mark.parametrize("suffix", FORMATS)
def test_peak_memory_is_flat(report, tmp_path, suffix):
    write, n_rows, libraries = FORMATS[suffix]
    for library in libraries:
        pytest.importorskip(library)
    piece = np.random.default_rng(0).standard_normal((n_rows, 128), np.float32)
    path, peaks = tmp_path / f"data.{suffix}", []
    for times in (1, 10):
        write(path, piece, times)
        printed = subprocess.run([sys.executable, "-c", FIT, path, *libraries], stdout=subprocess.PIPE, check=True)
        shutil.rmtree(path) if path.is_dir() else path.unlink()
        n_samples, peak = map(int, printed.stdout.split())
        assert n_samples == times * n_rows
        peaks.append(peak)
    report(f"Peak memory above the imports, {suffix}: {peaks[0]} MB at {n_rows:,} x 128, {peaks[1]} MB at ten times")
    assert max(peaks) < BOUND_MB
    assert peaks[1] - peaks[0] < MOST_GROWTH_MB

"""A sea field with land, from a NetCDF file to its maps and series, against eofs and xeofs.

Each entrant runs in a fresh process, so that its peak memory is its own. Imports are not timed. FIELD_SHAPE=1000,90,180
in the environment gives a smaller field. The last two jobs read a tall field that is transposed in its file, and one
from a slow server.
"""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from scipy.linalg import eigh
from scipy.ndimage import gaussian_filter
from sklearn.decomposition import PCA as Reference

from benchmarks.data import dense, eigenvalue_error, eigenvalues
from pca_gpu import PCA

xr = pytest.importorskip("xarray")
pytestmark = pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads the peak from /proc")

SHAPE = tuple(map(int, os.environ.get("FIELD_SHAPE", "4000,180,360").split(",")))
N_COMPONENTS = 10
N_PATTERNS = 200
LAND_SHARE = 0.3
TOLERANCE = 1e-5  # of an eigenvalue, as promised for float32
PATIENCE = 40  # seconds, after which a peer is stopped

SETUP = {
    "pca_gpu": "from pca_gpu import PCA, warm_up; import h5py; warm_up()",
    "xeofs": "import xeofs",
    "eofs": "from eofs.xarray import Eof",
}
JOBS = {
    "pca_gpu": """
pca = PCA(k, missing="drop", feature_weight="coslat", device="cpu")
scores, maps, variances = pca.fit_transform(data), pca.maps(), pca.explained_variance_
""",
    "xeofs": """
model = xeofs.single.EOF(k, use_coslat=True, random_state=0).fit(opened(data), "time")
scores, maps, variances = model.scores(), model.components(), model.explained_variance().values
""",
    "eofs": """
field = opened(data)
solver = Eof(field, weights=np.sqrt(np.cos(np.deg2rad(field.lat.values)))[:, None])
scores, maps, variances = solver.pcs(npcs=k), solver.eofs(neofs=k), solver.eigenvalues(k).values
""",
}
PROGRAM = """
import json, re, sys, time
from pathlib import Path
import netCDF4, numpy as np, xarray as xr
{setup}

def megabytes(field):
    return int(re.search(field + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1]) // 1024

def opened(data):
    return xr.load_dataarray(data) if isinstance(data, str) else data

k = {k}
xr.open_dataarray(sys.argv[1])[:1].load().mean("time")  # xarray imports much more at its first use
data = opened(sys.argv[1]) if sys.argv[2] == "memory" else sys.argv[1]
Path("/proc/self/clear_refs").write_text("5")  # the peak starts anew
before = megabytes("VmRSS")
started = time.perf_counter()
{job}
seconds = time.perf_counter() - started
assert maps.ndim == 3 and np.isnan(maps.values).any() and scores.size == k * {n_times}
print(json.dumps([seconds, megabytes("VmHWM") - before, variances.tolist()]))
"""


@pytest.fixture(scope="module")
def field(tmp_path_factory):
    """Smooth patterns whose variances fall as 1 / rank, and noise. It gives the file and the exact eigenvalues."""
    n_times, n_lats, n_lons = SHAPE
    rng = np.random.default_rng(0)
    patterns = gaussian_filter(rng.standard_normal((N_PATTERNS + 1, n_lats, n_lons), "f4"), (0, 4, 4))
    patterns /= patterns.std()
    is_land = patterns[-1] > np.quantile(patterns[-1], 1 - LAND_SHARE)
    series = rng.standard_normal((n_times, N_PATTERNS), "f4") / np.arange(1, N_PATTERNS + 1, dtype="f4") ** 0.5
    lats = (np.arange(n_lats) + 0.5) * 180 / n_lats - 90
    values = np.empty(SHAPE, "f4")
    gram = np.zeros((n_times, n_times))
    for rows in np.array_split(np.arange(n_lats), 20):
        band = np.tensordot(series, patterns[:-1, rows], 1)
        values[:, rows] = band = 15 + band + rng.standard_normal(band.shape, "f4")
        weighted = (band * np.sqrt(np.cos(np.deg2rad(lats[rows])))[:, None])[:, ~is_land[rows]]
        weighted -= weighted.mean(axis=0)
        gram += weighted @ weighted.T
    values[:, is_land] = np.nan
    coords = {"time": xr.date_range("1990", periods=n_times), "lat": lats, "lon": np.arange(n_lons) * 360 / n_lons}
    path = tmp_path_factory.mktemp("field") / "sst.nc"
    xr.DataArray(values, coords, name="sst").to_netcdf(path)
    del values
    leading = eigh(gram, eigvals_only=True, subset_by_index=(n_times - N_COMPONENTS, n_times - 1))
    yield path, leading[::-1] / (n_times - 1)
    path.unlink()


def measured(name, path, place):
    """Seconds, megabytes and eigenvalues; or None for a peer that ran out of time."""
    program = PROGRAM.format(setup=SETUP[name], job=JOBS[name], k=N_COMPONENTS, n_times=SHAPE[0])
    try:
        timeout = None if name == "pca_gpu" else PATIENCE
        return json.loads(subprocess.check_output([sys.executable, "-c", program, path, place], timeout=timeout))
    except subprocess.TimeoutExpired:
        return None


@pytest.mark.parametrize(("place", "peers"), [("file", ["xeofs", "eofs"]), ("memory", ["xeofs"])])
def test_a_sea_field(report, field, place, peers):
    path, exact = field
    ours = None
    for name in ["pca_gpu", *filter(find_spec, peers)]:
        label = f"Field of {' x '.join(map(str, SHAPE))} from {place}, {name}"
        if (result := measured(name, path, place)) is None:
            report(f"{label}: stopped after {PATIENCE} s")
            continue
        seconds, megabytes, variances = result
        error = np.abs(variances / exact - 1).max()
        line = f"{label}: {seconds:.2f} s, {megabytes} MB, error {error:.0e}"
        if ours is None:
            assert error <= TOLERANCE
            ours = seconds, max(megabytes, 1)
        else:
            line += (
                f"; {seconds / ours[0]:.1f}x our time (target 2x), {megabytes / ours[1]:.1f}x our memory (target 3x)"
            )
        report(line)


def tall_field(n_times):
    X = dense(n_times, 512)
    error = eigenvalue_error(eigenvalues(X, N_COMPONENTS))
    return xr.DataArray(X.reshape(-1, 16, 32), dims=("time", "lat", "lon"), name="sst"), error


def test_a_variable_that_is_transposed_in_its_file(race, tmp_path):
    field, error = tall_field(40_000)
    field.to_netcdf(path := tmp_path / "x.nc")
    race(
        "A transposed DataArray in its file, 40,000 x 512",
        lambda: PCA(N_COMPONENTS).fit(xr.open_dataarray(path).T),
        {"loading it first": lambda: PCA(N_COMPONENTS).fit(xr.load_dataarray(path).T)},
        error,
        TOLERANCE,
        target=0.5,
    )


SERVER = """
import sys
from pathlib import Path
from tests.stores.servers import WebServer

folder = Path(sys.argv[1])
with WebServer(delay=0.03) as server:
    for file in filter(Path.is_file, folder.rglob("*")):
        server.pages[f"/x.zarr/{file.relative_to(folder)}"] = file.read_bytes()
    print(f"{server.url}/x.zarr", flush=True)
    sys.stdin.read()
"""


@pytest.mark.filterwarnings("ignore::UserWarning:zarr")
def test_a_zarr_store_behind_30_ms_of_delay(race, tmp_path):
    zarr = pytest.importorskip("zarr")
    field, error = tall_field(160_000)
    field.to_zarr(tmp_path, mode="w", encoding={"sst": {"chunks": (334, 16, 32)}})

    def loaded_whole():
        with zarr.config.set({"async.concurrency": 16}):
            values = xr.load_dataarray(url, engine="zarr").values
        return Reference(N_COMPONENTS).fit(values.reshape(len(values), -1))

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", SERVER, tmp_path], cwd=Path(__file__).parents[1], **pipes) as server:
        url = server.stdout.readline().strip()
        peers = {"xarray with 16 requests + scikit-learn": loaded_whole}
        job = "480 Zarr chunks behind 30 ms, 160,000 x 512"
        race(job, lambda: PCA(N_COMPONENTS).fit(url), peers, error, TOLERANCE, target=1.2)

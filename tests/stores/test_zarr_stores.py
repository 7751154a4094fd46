"""Zarr stores behind a URL, on a web server that the tests start."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_allclose, assert_array_equal

from pca_gpu import PCA, read
from tests.reference import planted
from tests.stores.servers import WebServer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:zarr")

CUBE = planted(96, 6 * 8, decay=0.7).reshape(96, 6, 8)


def serve(server, folder):
    for file in filter(Path.is_file, folder.rglob("*")):
        server.pages[f"/x.zarr/{file.relative_to(folder)}"] = file.read_bytes()
    return f"{server.url}/x.zarr"


def rows_of(source, step):
    return np.concatenate([block.values for block in source.blocks(step)])


@pytest.mark.parametrize("version", [2, 3])
def test_a_field_gives_what_it_does_from_disk_with_many_requests_in_flight(tmp_path, version):
    field = xr.DataArray(CUBE, {"lat": np.arange(6) * 10.0}, ("time", "lat", "lon"), "sst")
    packing = {"dtype": "i2", "scale_factor": 0.01, "_FillValue": -32768, "chunks": (2, 6, 8)}
    field.to_zarr(tmp_path, mode="w", zarr_format=version, encoding={"sst": packing})
    with WebServer(delay=0.05) as server:
        source = pickle.loads(pickle.dumps(read(serve(server, tmp_path))))
        maps = PCA(2).fit(source).maps()
    assert server.most_waiting > 16
    xr.testing.assert_allclose(maps, PCA(2).fit(tmp_path).maps())


@pytest.mark.parametrize("shards", [None, (20, 4, 8)])
@pytest.mark.parametrize("axes", [0, (1, 2)])
def test_any_slice_of_any_chunks(tmp_path, shards, axes):
    cube = np.where(np.arange(96)[:, None, None] < 20, 0, CUBE)  # chunks of zeros are not written
    zarr.create_array(tmp_path, data=cube, chunks=(5, 4, 4), shards=shards)
    with WebServer() as server:
        rows = rows_of(read(serve(server, tmp_path), sample_dims=axes), 37)
    assert_array_equal(rows, cube.reshape(96, -1) if axes == 0 else cube.reshape(96, -1).T)


def test_an_anndata_store(tmp_path):
    anndata = pytest.importorskip("anndata")
    anndata.AnnData(CUBE[:, 0]).write_zarr(tmp_path)
    with WebServer() as server:
        assert_allclose(PCA(2).fit(serve(server, tmp_path)).mean_, CUBE[:, 0].mean(axis=0))


def test_a_chunk_that_was_cut_short_is_an_error(tmp_path):
    zarr.create_array(tmp_path, data=CUBE[:, 0], chunks=(48, 8))
    with WebServer() as server:
        url = serve(server, tmp_path)
        server.pages["/x.zarr/c/1/0"] = server.pages["/x.zarr/c/1/0"][:-9]
        with pytest.raises(ValueError, match="truncated"):
            PCA(2).fit(url)


def test_no_message_shows_the_password():
    with WebServer() as server:
        server.pages["/x.zarr"] = b"<html></html>"
        with pytest.raises((ValueError, FileNotFoundError), match=r"x\.zarr") as caught:
            read(server.url.replace("//", "//name:opensesame@") + "/x.zarr")
    error = caught.value
    while error:
        assert "opensesame" not in str(error)
        error = error.__cause__ or error.__context__

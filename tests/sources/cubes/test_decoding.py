"""The same stored numbers and attributes, in every form that they come in, against values that are worked out here."""

import warnings

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from pca_gpu import PCA, read

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning:zarr", "ignore::xarray.SerializationWarning", "ignore:Failed to open Zarr"
)

DIMS = ("time", "y", "x")
NAN = np.nan
CLASSIC = ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA"]

# The stored type, six stored values, the attributes, and the six values that they mean.
CASES = {
    "range as stored": (
        "i2",
        [-5, 0, 3, 100, 101, 7],
        {"scale_factor": 0.5, "add_offset": 1.0, "valid_range": np.int16([0, 100])},
        [NAN, 1, 2.5, 51, NAN, 4.5],
    ),
    "range unpacked": (
        "i2",
        [-101, -100, 0, 50, 100, 101],
        {"scale_factor": np.float32(0.1), "add_offset": np.float32(300), "valid_range": np.float32([290, 310])},
        [NAN, 290, 300, 305, 310, NAN],
    ),
    "negative scale": (
        "i2",
        [1, 2, 3, 4, 5, 6],
        {"scale_factor": -2.0, "valid_max": np.int16(4)},
        [-2, -4, -6, -8, NAN, NAN],
    ),
    "range of floats": ("f4", [0, 0.1, -999, 10, 11, 5], {"valid_range": [0.0, 10.0]}, [0, 0.1, NAN, 10, NAN, 5]),
    "range as text": ("f4", [0, 1, 2, 3, 4, 5], {"valid_range": "1, 4"}, [NAN, 1, 2, 3, 4, NAN]),
    "mark of another type": ("f4", [1, -999.9, 2, 3, 4, 5], {"missing_value": -999.9}, [1, NAN, 2, 3, 4, 5]),
    "two marks": (
        "i2",
        [1, -1, -2, 3, 4, 5],
        {"_FillValue": -1, "missing_value": np.int16(-2)},
        [1, NAN, NAN, 3, 4, 5],
    ),
    "mark that cannot be stored": ("i2", [0, 1, 2, 3, 4, 5], {"missing_value": 1e20}, [0, 1, 2, 3, 4, 5]),
    "unsigned": (
        "i1",
        [0, 100, -56, -6, -5, -1],
        {"_Unsigned": "true", "_FillValue": -1, "valid_range": np.int8([0, -6])},
        [0, 100, 200, 250, NAN, NAN],
    ),
}


def write_netcdf(path, form, stored, attributes):
    attributes = dict(attributes)
    with netCDF4.Dataset(path, "w", format=form) as file:
        for dim, size in zip(DIMS, stored.shape, strict=True):
            file.createDimension(dim, size)
        variable = file.createVariable("v", stored.dtype, DIMS, fill_value=attributes.pop("_FillValue", None))
        variable.set_auto_maskandscale(False)
        variable.setncatts(attributes)
        variable[:] = stored
    return path


def write_zarr(path, stored, attributes):
    attributes = {key: np.asarray(value).tolist() for key, value in attributes.items()}
    zarr.open_group(path).create_array("v", data=stored, dimension_names=DIMS, attributes=attributes)
    return path


def rows_of(data, **options):
    return np.concatenate([block.values for block in read(data, **options).blocks(3)])


@pytest.mark.filterwarnings("ignore:.*outside its valid range", "ignore:.*cannot be safely cast")
@pytest.mark.parametrize("case", CASES)
def test_every_form_gives_the_same_values(tmp_path, case):
    dtype, numbers, attributes, meant = CASES[case]
    stored = np.array(numbers, dtype).reshape(3, 1, 2)
    classic = write_netcdf(tmp_path / "3.nc", "NETCDF3_CLASSIC", stored, attributes)
    modern = write_netcdf(tmp_path / "4.nc", "NETCDF4", stored, attributes)
    store = write_zarr(tmp_path / "x.zarr", stored, attributes)
    forms = {"classic": classic, "modern": modern, "zarr": store, "open zarr": zarr.open(store)["v"]}
    for path in classic, modern, store:
        for name, options in {"lazy": {}, "dask": {"chunks": {}}, "raw": {"mask_and_scale": False}}.items():
            forms[f"{name} {path.name}"] = xr.open_dataset(path, **options)
        forms[f"loaded {path.name}"] = xr.load_dataarray(path)
        forms[f"transposed {path.name}"] = xr.open_dataarray(path).T
    with netCDF4.Dataset(classic) as file, h5py.File(modern) as hdf5:
        for name, data in (forms | {"netCDF4": file["v"], "h5py": hdf5["v"]}).items():
            assert_allclose(rows_of(data).ravel(), meant, rtol=1e-6, err_msg=name)
        assert file["v"].mask and file["v"].scale  # as the caller had it


@pytest.mark.parametrize("dtype", ["f4", "f8", "i2"])
def test_records_that_a_variable_never_got_are_missing(tmp_path, dtype):
    with netCDF4.Dataset(path := tmp_path / "x.nc", "w") as file:
        for dim, size in zip(DIMS, (None, 1, 2), strict=True):
            file.createDimension(dim, size)
        file.createVariable("v", dtype, DIMS)[:2] = [[[1, 2]], [[3, 4]]]
        file.createVariable("time", "f8", "time")[:] = range(4)
    for data in path, xr.open_dataarray(path):
        assert_array_equal(rows_of(data), [[1, 2], [3, 4], [NAN, NAN], [NAN, NAN]])


def test_a_range_does_not_apply_to_values_that_were_computed(tmp_path):
    kelvin = np.arange(280.0, 292).reshape(3, 2, 2)
    field = xr.load_dataarray(write_netcdf(tmp_path / "x.nc", "NETCDF4", kelvin, {"valid_min": 200.0}))
    with warnings.catch_warnings(action="error"):
        assert_array_equal(rows_of((field - 280).assign_attrs(field.attrs)).ravel(), np.arange(12))
    field -= 280
    with pytest.warns(UserWarning, match="drop_encoding"):
        rows_of(field)
    assert_array_equal(rows_of(field.drop_encoding()).ravel(), np.arange(12))


@pytest.mark.parametrize("form", [*CLASSIC, "NETCDF4"])
@pytest.mark.parametrize("n_records", [None, 5], ids=["records", "fixed"])
@pytest.mark.parametrize("has_time", [True, False])
def test_a_file_that_lacks_any_of_its_data_is_refused(tmp_path, form, n_records, has_time):
    values = np.arange(1, 16, dtype="i2").reshape(5, 1, 3)
    with netCDF4.Dataset(path := tmp_path / "x.nc", "w", format=form) as file:
        file.setncatts({"title": "odd", "numbers": np.int16([1, 2, 3])})
        for dim, size in zip(DIMS, (n_records, 1, 3), strict=True):
            file.createDimension(dim, size)
        if has_time:
            file.createVariable("time", "f8", "time")[:] = range(5)
        file.createVariable("v", "i2", DIMS)[:] = values
        file["v"].history = "an attribute that was added later, and so moved the data"
    assert_array_equal(rows_of(path), values[:, 0])
    whole = path.read_bytes()
    end = whole.rindex(b"\0\x0e\0\x0f") + 4 if form in CLASSIC else len(whole)
    for length in 20, end // 2, end - 1:
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="truncated"):
            read(path)
    if form in CLASSIC:
        with netCDF4.Dataset(path) as file, xr.open_dataset(path) as opened:
            for data in file["v"], opened:
                with pytest.raises(ValueError, match="truncated"):
                    read(data)


def test_large_integers_are_not_rounded_in_silence(tmp_path):
    stored = np.arange(24).reshape(6, 2, 2) ** 2 + 2**60
    path = write_netcdf(tmp_path / "x.nc", "NETCDF4", stored, {"_FillValue": -1})
    for data in path, xr.open_dataarray(path):
        with pytest.raises(ValueError, match="integers near"):
            PCA(1).fit(data)


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    stored = np.arange(5 * 4 * 3, dtype="i2").reshape(5, 4, 3)
    path = tmp_path_factory.mktemp("packed") / "x.nc"
    return write_netcdf(path, "NETCDF4", stored, {"scale_factor": 0.5, "_FillValue": 7})


SIDES = st.sampled_from([slice(None), slice(1, 3), slice(None, None, -1), slice(2, 3), [2, 0], [1, 1, 1]])


@settings(max_examples=40)
@given(st.permutations(DIMS), st.tuples(SIDES, SIDES, SIDES), st.tuples(SIDES, SIDES, SIDES | st.just(1)))
def test_a_variable_that_was_transposed_in_its_file(packed, dims, before, after):
    def chosen(field):
        field = field[before].transpose(*dims)
        return field[after] if min(field.shape) > 2 else field

    with xr.open_dataarray(packed) as opened:
        lazy = chosen(opened)
        expected = chosen(xr.load_dataarray(packed)).values
        assert_array_equal(rows_of(lazy, sample_dims=0), expected.reshape(len(expected), -1))
        assert not lazy.variable._in_memory


def test_a_transposed_variable_is_not_read_cell_by_cell(packed, monkeypatch):
    from xarray.core.indexing import LazilyVectorizedIndexedArray

    with xr.open_dataarray(packed) as opened:
        transposed = opened.T
        monkeypatch.delattr(LazilyVectorizedIndexedArray, "__getitem__")
        assert rows_of(transposed).shape == (5, 12)


def test_cells_that_were_picked_one_by_one(packed):
    picks = {"y": xr.DataArray([0, 3, 1], dims="site"), "x": xr.DataArray([2, 0, 1], dims="site")}
    with xr.open_dataarray(packed) as opened:
        assert_array_equal(rows_of(opened.isel(picks)), xr.load_dataarray(packed).isel(picks))

"""Labels are never ignored: coordinates, names, variables and units, in shards, later input and weights."""

import pickle
import warnings

import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from pca_gpu import PCA, load, read
from tests.reference import assert_exact, planted

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:zarr")

X = planted(24, 4, decay=0.6) + np.arange(4) * 10
BANDS = [450.0, 550.0, 650.0, 750.0]
SPECTRA = xr.DataArray(X, {"band": BANDS}, ("sample", "band"), "light", {"units": "W m-2"})
REFERENCE = PCA(2).fit(X)
SCORES = REFERENCE.transform(X)
SHUFFLE = [2, 0, 3, 1]


def saved(array, path, **options):
    (array.to_zarr if path.suffix == ".zarr" else array.to_netcdf)(path, **options)
    return path


def with_scales(array, path):
    with h5py.File(path, "w") as file:
        file.update(light=array.values, band=array.band.values)
        file["light"].attrs.update(array.attrs)
        file["band"].make_scale()
        file["light"].dims[1].attach_scale(file["band"])
    return path


FORMS = {
    "bare": lambda array, _: array,
    "dataset": lambda array, _: array.to_dataset(),
    "netcdf": lambda array, stem: saved(array, stem.with_suffix(".nc")),
    "classic": lambda array, stem: saved(array, stem.with_suffix(".nc"), format="NETCDF3_CLASSIC"),
    "netcdf group": lambda array, stem: saved(array, stem.with_suffix(".nc"), group="a/b"),
    "zarr": lambda array, stem: saved(array, stem.with_suffix(".zarr")),
    "zarr group": lambda array, stem: saved(array, stem.with_suffix(".zarr"), group="a/b"),
    "zarr array": lambda array, stem: saved(array, stem.with_suffix(".zarr")) / "light",
    "hdf5": lambda array, stem: with_scales(array, stem.with_suffix(".h5")),
    "open hdf5": lambda array, stem: h5py.File(saved(array, stem.with_suffix(".nc")))["light"],
    "open netcdf": lambda array, stem: netCDF4.Dataset(saved(array, stem.with_suffix(".nc")))["light"],
    "open zarr": lambda array, stem: zarr.open(saved(array, stem.with_suffix(".zarr")))["light"],
}


@pytest.mark.parametrize("form", FORMS)
def test_two_axes_are_matched_wherever_they_meet(tmp_path, form):
    def opened(array, name):
        return FORMS[form](array, tmp_path / name)

    first, second = opened(SPECTRA[:9], "first"), opened(SPECTRA[9:, SHUFFLE], "second")
    assert_exact(PCA(2).fit([first, second]), X)
    assert_exact(PCA(2).partial_fit(first).partial_fit(second), X)
    PCA(2).fit(opened(SPECTRA, "all")).save(tmp_path / "model.npz")
    for pca in load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(PCA(2).fit(SPECTRA))):
        assert_allclose(pca.transform(second), SCORES[9:], atol=1e-9)
        assert_allclose(pca.transform(SPECTRA[:4, SHUFFLE].T), SCORES[:4], atol=1e-9)
        assert_allclose(pca.transform(X), SCORES, atol=1e-9)
    with pytest.raises(ValueError, match="another order"):
        PCA(2).fit(first).merge(PCA(2).fit(second))
    with pytest.raises(ValueError, match="'band' has other values"):
        PCA(2).fit([first, opened(SPECTRA.assign_coords(band=SPECTRA.band + 5), "other")])
    with pytest.raises(ValueError, match="has the units 'mW m-2'"):
        PCA(2).fit(first).transform(opened(SPECTRA.assign_attrs(units="mW m-2"), "milliwatts"))


def test_an_open_variable_of_three_axes_is_aligned(tmp_path):
    field = xr.DataArray(X.reshape(24, 2, 2), {"y": [1, 2], "x": [5, 6]}, ("time", "y", "x"), "v")
    with netCDF4.Dataset(saved(field[:, ::-1], tmp_path / "x.nc")) as file:
        assert_allclose(PCA(2).fit(field).transform(file["v"]), SCORES, atol=1e-9)


def test_an_array_that_was_copied_without_its_coordinates(tmp_path):
    with h5py.File(with_scales(SPECTRA, tmp_path / "x.h5")) as old, h5py.File(tmp_path / "copy.h5", "w") as new:
        old.copy("light", new)
    assert_exact(PCA(2).fit(tmp_path / "copy.h5"), X)


def test_a_zarr_array_in_no_group(tmp_path):
    for name, units in {"1.zarr": "K", "2.zarr": "degC"}.items():
        zarr.create_array(tmp_path / name, data=X.T, dimension_names=["site", "time"], attributes={"units": units})
    assert_exact(PCA(2).fit(tmp_path / "1.zarr"), X)
    with pytest.raises(ValueError, match="has the units"):
        read(tmp_path / "*.zarr")


@pytest.mark.parametrize("kind", [list, iter])
def test_later_blocks_are_matched_to_the_model(kind):
    pca = PCA(2).fit(SPECTRA)
    assert_allclose(pca.transform(kind([SPECTRA[:9, ::-1], SPECTRA[9:, SHUFFLE]])), SCORES, atol=1e-9)
    with pytest.raises(ValueError, match="but the model has 'W m-2'"):
        pca.transform(kind([SPECTRA.assign_attrs(units="K")]))


def test_labels_that_the_first_block_lacked_hold_from_then_on():
    for first in X[:4], SPECTRA[:4].drop_vars("band"):
        assert_exact(PCA(2).fit(iter([first, SPECTRA[4:9], SPECTRA[9:, SHUFFLE]])), X)
    blocks = [SPECTRA.drop_attrs(), SPECTRA, SPECTRA.assign_attrs(units="K")]
    with pytest.raises(ValueError, match="has the units 'K'"):
        PCA(2).fit(blocks)


def test_a_frame_whose_columns_are_numbers_is_not_taken_in_another_order():
    assert_allclose(PCA(2).fit(SPECTRA).transform(SPECTRA.to_pandas()), SCORES, atol=1e-9)
    with pytest.raises(ValueError, match="same order"):
        PCA(2).fit(SPECTRA).transform(SPECTRA[:, SHUFFLE].to_pandas())


def test_a_model_of_a_bare_matrix_reads_what_it_wrote(tmp_path):
    pca = PCA(4).fit(SPECTRA)
    for name in "rows.nc", "rows.npy":
        pca.inverse_transform_to(pca.transform(X), tmp_path / name)
        assert_allclose(pca.transform(tmp_path / name), pca.transform(X), atol=1e-9)


def test_an_iterator_of_bare_matrices():
    assert_exact(PCA(2).fit(iter([SPECTRA[:9], SPECTRA[9:, SHUFFLE]])), X)
    with pytest.raises(ValueError, match="another order"):
        PCA(2).fit(iter([SPECTRA[:9], read(SPECTRA[9:, SHUFFLE]).map(np.abs)]))


def test_a_bare_matrix_gives_plain_arrays_as_in_scikit_learn():
    pca = PCA(2).fit(SPECTRA)
    for result in pca.transform(SPECTRA), pca.inverse_transform(SCORES), pca.maps():
        assert type(result) is np.ndarray
    assert_allclose(pca.transform(xr.DataArray(X)), SCORES, atol=1e-9)  # which has no labels


@pytest.mark.parametrize("suffix", [".nc", ".zarr"])
def test_samples_lie_along_time_in_any_file(tmp_path, suffix):
    path = saved(SPECTRA.rename(sample="time").T, tmp_path / f"x{suffix}")
    assert_exact(PCA(2).fit(path), X)


def test_shards_agree_with_one_another_where_the_model_or_the_first_has_no_labels(tmp_path):
    np.save(tmp_path / "0.npy", X[:4])
    paths = [tmp_path / "0.npy", saved(SPECTRA[4:9], tmp_path / "1.nc"), saved(SPECTRA[9:, SHUFFLE], tmp_path / "2.nc")]
    assert_exact(PCA(2).fit(paths), X)
    for fitted in X, read(SPECTRA.drop_vars("band")), SPECTRA.drop_vars("band"):
        assert_allclose(PCA(2).fit(fitted).transform(paths[1:]), SCORES[4:], atol=1e-9)


@pytest.mark.parametrize(("labels", "names"), [(list("abcd"), list("abcd")), (BANDS, ["450", "550", "650", "750"])])
def test_the_columns_of_a_table_are_matched_to_a_coordinate(tmp_path, labels, names):
    array = SPECTRA.assign_coords(band=labels)
    frame = pd.DataFrame(X, columns=names)
    frame.iloc[:, SHUFFLE].to_parquet(path := tmp_path / "x.parquet")
    with warnings.catch_warnings(action="error"):
        assert_allclose(PCA(2).fit(frame).transform(array[:, SHUFFLE]), SCORES, atol=1e-9)
        assert_allclose(PCA(2).fit(array).transform(path), SCORES, atol=1e-9)
        assert_allclose(PCA(2).fit(array).transform(frame), SCORES, atol=1e-9)
    with pytest.raises(ValueError, match="same order"):
        PCA(2).fit(array).transform(frame.iloc[:, SHUFFLE])
    with pytest.raises(ValueError, match="no coordinate for 1 of the model's features"):
        PCA(2).fit(frame).transform(array[:, 1:])


def test_a_table_that_a_model_of_a_field_wrote_is_matched(tmp_path):
    field = xr.DataArray(X.reshape(24, 2, 2), {"y": [1, 2], "x": [5, 6]}, ("time", "y", "x"))
    pca = PCA(4).fit(field)
    pca.inverse_transform_to(pca.transform(X), tmp_path / "rows.csv")
    pd.read_csv(tmp_path / "rows.csv").iloc[:, ::-1].to_csv(tmp_path / "rows.csv", index=False)
    assert_allclose(pca.transform(tmp_path / "rows.csv"), pca.transform(X), atol=1e-9)


@pytest.mark.parametrize("parameter", ["feature_weight", "standardize"])
def test_labelled_numbers_follow_their_labels(tmp_path, parameter):
    numbers = np.arange(1.0, 5)
    expected = PCA(2, **{parameter: numbers}).fit(X).explained_variance_
    by_band = xr.DataArray(numbers, {"band": BANDS})[SHUFFLE]
    named = SPECTRA.assign_coords(band=list("abcd"))
    by_name = xr.DataArray(numbers, {"band": list("abcd")})[SHUFFLE]
    for given_numbers, data in [
        (by_band, SPECTRA),
        (xr.DataArray(numbers), SPECTRA),
        (by_band.sortby("band"), xr.DataArray(X)),
        (by_band, saved(SPECTRA, tmp_path / "x.nc")),
        (by_band.to_series(), SPECTRA),
        (by_name, named.to_pandas()),
        (by_name.to_series(), named),
    ]:
        PCA(2, **{parameter: given_numbers}).fit(data).save(tmp_path / "model.npz")
        assert_allclose(load(tmp_path / "model.npz").fit(data).explained_variance_, expected)
    with pytest.raises(ValueError, match="no number for the feature 'b'"):
        PCA(2, **{parameter: by_name[:3]}).fit(named.to_pandas())


def test_an_axis_is_put_in_order_by_any_coordinates_along_it():
    stacked = xr.DataArray(X.reshape(24, 2, 2), {"y": [1, 2], "x": [5, 6]}, ("time", "y", "x")).stack(cell=["y", "x"])
    sites = SPECTRA.drop_vars("band").assign_coords(site=("band", list("abcd")))
    for array in stacked, sites:
        assert_allclose(PCA(2).fit(array).transform(array[:, SHUFFLE]), SCORES, atol=1e-9)
    repeating = SPECTRA.assign_coords(band=[1, 1, 2, 3])
    with pytest.raises(ValueError, match="repeats a value"):
        PCA(2).fit(repeating).transform(repeating[:, ::-1])


@pytest.mark.parametrize(
    ("fitted", "later"),
    [
        ([0.01, 0.1, 1e3, 1e5], [0.02, 0.1, 1e3, 1e5]),
        ([1e-6, 1, 2, 3], [2e-6, 1, 2, 3]),
        ([400, 400.1, 400.2, 2500], [400.1, 400.2, 400.3, 2500]),
        (1.7e9 + np.arange(4), 1.7e9 + np.arange(1, 5)),
        (1e7 + np.arange(4), np.float32(1e7 + np.arange(1, 5))),
    ],
)
def test_each_coordinate_is_compared_at_its_own_scale(fitted, later):
    with pytest.raises(ValueError, match="other values"):
        PCA(2).fit(SPECTRA.assign_coords(band=fitted)).transform(SPECTRA.assign_coords(band=later))


@settings(max_examples=30)
@given(st.lists(st.integers(-3000, 3000), min_size=4, max_size=4, unique=True), st.integers(-9, 9), st.booleans())
def test_rounding_is_not_a_difference(steps, exponent, is_widened):
    exact = np.array(steps) * 1.1 * 10.0**exponent
    rounded = exact.astype("f4").astype("f8" if is_widened else "f4")
    pca = PCA(2).fit(SPECTRA.assign_coords(band=exact))
    for values in rounded, exact + 1e-13 * 10.0**exponent:
        assert_allclose(pca.transform(SPECTRA.assign_coords(band=values)[:, SHUFFLE]), SCORES, atol=1e-9)


def meetings(first, second, folder):
    """Each way in which data in these two units can meet."""
    one, other = SPECTRA.assign_attrs(units=first), SPECTRA.assign_attrs(units=second)
    paths = [saved(SPECTRA.drop_attrs(), folder / "0.nc"), saved(one, folder / "1.nc"), saved(other, folder / "2.nc")]
    return [
        lambda: PCA(2).fit(paths),
        lambda: PCA(2).fit([one, other]),
        lambda: PCA(2).fit(one).transform(other),
        lambda: PCA(2).fit(paths[1]).transform(read(paths[2], dataset="light")),
        lambda: PCA(2).partial_fit(one).partial_fit(other),
        lambda: PCA(2).fit(one).merge(PCA(2).fit(other)),
    ]


@pytest.mark.parametrize(
    "units", [("K", "degC"), ("hPa", "Pa"), ("m s-1", "km/h"), ("mm/day", "kg m-2 s-1"), ("%", "1")]
)
def test_different_units_are_refused(tmp_path, units):
    for meet in meetings(*units, tmp_path):
        with pytest.raises(ValueError, match="has the units"):
            meet()


@pytest.mark.parametrize(
    "spellings",
    [
        ["K", "kelvin", "degK", "degrees_K", "Kelvins"],
        ["degC", "°C", "degree_Celsius", "Celsius", "deg C", "degrees C", "C"],
        ["m/s", "m s-1", "m s**-1", "m.s^-1", "meters per second", "m s⁻¹", "metres/sec"],
        ["kg m-2 s-1", "kg/m2/s", "kg/(m^2 s)", "s-1 m-2 kg"],
        ["hPa", "mbar", "millibars", "mb", "hectopascals"],
        ["J kg-1", "m2 s-2"],
        ["1", "kg/kg", "dimensionless"],
        ["mm/day", "mm d-1"],
        ["µm", "um", "micrometers"],
        ["PSU", "psu"],
    ],
)
def test_two_spellings_are_one_unit(spellings):
    with warnings.catch_warnings(action="error"):
        PCA(2).fit([SPECTRA.assign_attrs(units=spelling) for spelling in spellings])


def test_units_that_are_not_known_give_a_warning(tmp_path):
    for meet in meetings("psu", "1e-3", tmp_path):
        with pytest.warns(UserWarning, match="has the units"):
            meet()


def test_a_coordinate_in_other_units_is_refused():
    def with_units(units):
        return SPECTRA.assign_coords(band=("band", BANDS, {"units": units}))

    with pytest.raises(ValueError, match="'band' has the units 'm', not 'hPa'"):
        PCA(2).fit(with_units("hPa")).transform(with_units("m"))


@pytest.mark.parametrize("marks", [{"units": "degrees_north"}, {"standard_name": "latitude"}, {}])
def test_a_latitude_beats_an_index_that_is_called_lat(marks):
    degrees = np.array([[70.0, 60], [10, -5]])
    coords = {"lat": [0, 1], "latitude": (("lat", "lon"), degrees, marks)}
    field = xr.DataArray(X.reshape(24, 2, 2), coords, ("time", "lat", "lon"))
    expected = PCA(2).fit(X * np.sqrt(np.cos(np.deg2rad(degrees.ravel()))))
    assert_allclose(PCA(2, feature_weight="coslat").fit(field).explained_variance_, expected.explained_variance_)


def test_a_sensor_has_one_name_whichever_way_its_file_lies(tmp_path):
    np.savetxt(tmp_path / "rows.dat", X)
    np.savetxt(tmp_path / "columns.dat", X.T)
    for data in tmp_path / "rows.dat", read(tmp_path / "columns.dat", transpose=True):
        assert PCA(2).fit(data).loadings()["feature"].to_list() == [f"column_{number}" for number in (1, 2, 3, 4)]


def test_another_level_gives_a_warning(tmp_path):
    upper, lower = (SPECTRA.assign_coords(plev=pressure) for pressure in (500, 850))
    PCA(2).fit(upper).save(tmp_path / "model.npz")
    paths = [saved(upper, tmp_path / "1.nc"), saved(lower, tmp_path / "2.nc")]
    for meet in lambda: PCA(2).fit(paths), lambda: load(tmp_path / "model.npz").transform(lower):
        with pytest.warns(UserWarning, match="lies at 'plev=850', but .* at 'plev=500'"):
            meet()
    with warnings.catch_warnings(action="error"):
        PCA(2).fit([upper.assign_coords(member=1), upper.assign_coords(member=2, plev=np.float32(500))])


def test_signs_are_not_compared_across_another_order_of_columns():
    with pytest.raises(ValueError, match="another order"):
        PCA(2).fit(SPECTRA[:, SHUFFLE]).align_to(PCA(2).fit(SPECTRA))

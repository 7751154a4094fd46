"""Fields with coordinates, in xarray and NetCDF, against eofs."""

import json
import warnings

import netCDF4
import numpy as np
import pytest
import xarray as xr
from eofs.xarray import Eof
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

from pca_gpu import PCA, cli, load, read
from tests.reference import planted

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:zarr")


def sea_field(n_times, n_lats=6, n_lons=8):
    values = planted(n_times, n_lats * n_lons, decay=0.7, offset=15).reshape(n_times, n_lats, n_lons)
    values[:, 1:3, 2:5] = np.nan
    coords = {
        "time": xr.date_range("2001-01-01", periods=n_times),
        "lat": ("lat", np.linspace(-75.1, 75.1, n_lats), {"units": "degrees_north"}),
        "lon": np.arange(n_lons) * 360 / n_lons,
    }
    return xr.DataArray(values, coords, name="sst", attrs={"units": "degC"})


FIELD = sea_field(30)
PCA3 = PCA(3, missing="mean", feature_weight="coslat").fit(FIELD)
SCORES = PCA3.transform(FIELD)


@pytest.mark.parametrize("missing", ["mean", "drop"])
@pytest.mark.parametrize("shape", [(90, 6, 8), (20, 12, 16)], ids=["tall", "wide"])
def test_as_eofs(device, shape, missing):
    field = sea_field(*shape)
    solver = Eof(field, weights=np.sqrt(np.cos(np.deg2rad(field.lat.values)))[:, None])
    pca = PCA(4, missing=missing, feature_weight="coslat", device=device)
    scores = pca.fit_transform(field)
    maps = pca.maps()
    signs = np.sign(np.nansum(maps.values * solver.eofs(neofs=4).values, axis=(1, 2)))
    assert_allclose(pca.explained_variance_, solver.eigenvalues(4), rtol=1e-8)
    assert_allclose(pca.explained_variance_ratio_, solver.varianceFraction(4), rtol=1e-8)
    assert_allclose(maps * signs[:, None, None], solver.eofs(neofs=4), atol=1e-7)
    assert_allclose(scores * signs, solver.pcs(npcs=4), atol=1e-7)
    rebuilt = pca.inverse_transform(scores)
    xr.testing.assert_allclose(rebuilt, solver.reconstructedField(4) + field.mean("time"), atol=1e-7)
    assert (maps.dims, scores.dims) == (("component", "lat", "lon"), ("time", "component"))
    assert (rebuilt.name, rebuilt.attrs, maps.lat.attrs) == ("sst", {"units": "degC"}, {"units": "degrees_north"})


def stored(path, field=FIELD, **options):
    (field.to_zarr if path.suffix == ".zarr" else field.to_netcdf)(path, **options)
    return path


def by_week(folder):
    (folder / "weeks").mkdir()
    for week in range(5):
        part = FIELD[7 * week : 7 * week + 7]
        part = part.isel(lat=slice(None, None, -1)).T if week == 2 else part
        stored(folder / "weeks" / f"{week}.nc", part, format="NETCDF3_CLASSIC" if week == 3 else "NETCDF4")
    return folder / "weeks"


INPUTS = {
    "time last": lambda _: FIELD.transpose("lat", "lon", "time"),
    "dataset": lambda _: FIELD.to_dataset().assign_coords(area=FIELD[0].drop_vars("time")),
    "dask": lambda _: FIELD.chunk(time=8, lat=4),
    "list": lambda _: [FIELD[:11], FIELD[11:].T],
    "lazy": lambda folder: xr.open_dataarray(stored(folder / "x.nc", encoding={"sst": {"zlib": True}})),
    "netcdf 4": lambda folder: stored(folder / "x.nc", encoding={"sst": {"_FillValue": -999.0}}),
    "netcdf 3": lambda folder: stored(folder / "x.nc", format="NETCDF3_64BIT", encoding={"sst": {"_FillValue": 1e20}}),
    "group": lambda folder: stored(folder / "x.nc", group="ocean"),
    "zarr 2": lambda folder: stored(folder / "x.zarr", zarr_format=2),
    "zarr 3": lambda folder: stored(folder / "x.zarr", zarr_format=3),
    "folder": by_week,
}


@pytest.mark.parametrize("kind", INPUTS)
def test_every_input_gives_the_same(tmp_path, kind):
    data = INPUTS[kind](tmp_path)
    pca = PCA(3, missing="mean", feature_weight="coslat")
    xr.testing.assert_allclose(pca.fit_transform(data), SCORES)
    assert_allclose(pca.maps(), PCA3.maps(), atol=1e-9)
    if kind == "lazy":
        assert not data.variable._in_memory


@settings(max_examples=20)
@given(st.permutations(FIELD.dims), st.permutations(range(6)), st.integers(0, 7), st.sampled_from(["f4", "f8"]))
def test_a_grid_in_any_order_is_aligned(dims, lats, roll, dtype):
    field = FIELD.assign_coords(lat=FIELD.lat.astype(dtype)).isel(lat=lats).roll(lon=roll, roll_coords=True)
    xr.testing.assert_allclose(PCA3.transform(field.transpose(*dims)), SCORES)


def test_a_saved_model_keeps_its_grid(tmp_path):
    PCA3.save(tmp_path / "model.npz")
    loaded = load(tmp_path / "model.npz")
    xr.testing.assert_identical(loaded.maps(), PCA3.maps())
    xr.testing.assert_allclose(loaded.transform(FIELD[:, ::-1].T), SCORES)
    xr.testing.assert_allclose(loaded.transform(FIELD[4]), SCORES[4:5])
    assert_allclose(loaded.transform(FIELD.values), SCORES)
    assert_allclose(loaded.transform(FIELD.values.reshape(30, -1)), SCORES)
    entries = dict(np.load(tmp_path / "model.npz"))
    np.savez(tmp_path / "model.npz", **entries | {"grid_0": np.arange(5)})
    with pytest.raises(ValueError, match="damaged"):
        load(tmp_path / "model.npz")


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        (FIELD.assign_coords(lon=FIELD.lon + 0.5), "its coordinate 'lon' has other values"),
        (FIELD[:, 1:], r"it is 5 x 8 \('lat', 'lon'\), not 6 x 8"),
        (FIELD.rename(lat="y"), "it has the axes 'time', 'y', 'lon', not 'lat', 'lon'"),
    ],
)
def test_another_grid_is_refused(tmp_path, other, reason):
    files = [stored(tmp_path / "a.nc"), stored(tmp_path / "b.nc", other)]
    for call in (
        lambda: PCA3.transform(other),
        lambda: PCA(missing="mean").partial_fit(FIELD).partial_fit(other),
        lambda: PCA(missing="mean").fit(iter([FIELD, other])),
        lambda: read(files),
    ):
        with pytest.raises(ValueError, match=reason):
            call()
    with pytest.raises(ValueError, match="not on the model's grid"):
        PCA(missing="mean").partial_fit(FIELD).merge(PCA(missing="mean").partial_fit(other))


def test_batches_are_aligned_to_the_first():
    batches = [FIELD[:11], FIELD[11:, ::-1].T]
    added = PCA(3, missing="mean", feature_weight="coslat").partial_fit(batches[0]).partial_fit(batches[1])
    for pca in added, PCA(3, missing="mean", feature_weight="coslat").fit(iter(batches)):
        xr.testing.assert_allclose(pca.maps(), PCA3.maps(), atol=1e-8)


def test_signs_are_not_compared_across_grids():
    with pytest.raises(ValueError, match="in another order"):
        PCA(3, missing="mean").fit(FIELD[:, ::-1]).align_to(PCA3)


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_a_data_frame_has_a_row_for_each_sample(library):
    pytest.importorskip(library)
    pixels = read(FIELD, sample_dims=["lat", "lon"])
    frame = PCA(2, missing="drop").set_output(transform=library).fit_transform(pixels)
    assert_allclose(frame, PCA(2, missing="drop").fit_transform(pixels).values.reshape(-1, 2))


def test_a_packed_field_is_as_xarray_has_it(tmp_path):
    packing = {"dtype": "i2", "scale_factor": np.float32(0.01), "add_offset": np.float32(15), "_FillValue": -32767}
    path = stored(tmp_path / "x.nc", encoding={"sst": packing})
    assert_array_equal(next(read(path).blocks(30)).values, xr.load_dataarray(path).values.reshape(30, -1), strict=True)


def test_a_bare_matrix_has_a_sample_in_each_row():
    stations = FIELD[:, 0].drop_vars("lat").T
    with pytest.warns(UserWarning, match=r"along 'time', pass read\(X\)") as caught:
        scores = PCA(2).fit_transform(stations)
    assert type(scores) is np.ndarray and len(caught) == 1
    assert_allclose(scores, PCA(2).fit_transform(stations.values))
    with warnings.catch_warnings(action="error"):
        assert_allclose(PCA(2).fit_transform(read(stations, sample_dims="lon")), scores)
        assert_allclose(PCA(2).fit_transform(read(stations)), PCA(2).fit_transform(stations.T))


@pytest.mark.parametrize("form", ["NETCDF4", "NETCDF3_CLASSIC"])
def test_a_file_of_stations_has_its_samples_along_time(tmp_path, form):
    stations = FIELD[:, 0].drop_vars("lat").T
    path = stored(tmp_path / "x.nc", stations, format=form)
    pca = PCA(2)
    scores = pca.fit_transform(path)
    assert_allclose(scores, PCA(2).fit_transform(stations.values.T))
    for data in stations.T, stored(tmp_path / "reversed.nc", stations[::-1]):
        xr.testing.assert_allclose(pca.transform(data), scores)


def test_curved_grids_and_weights_with_axes():
    lat, lon = xr.broadcast(FIELD.lat, FIELD.lon)
    curved = xr.DataArray(FIELD.values, dims=("t", "y", "x"))
    curved = curved.assign_coords(nav_lat=(("x", "y"), lat.values.T, {"standard_name": "latitude"}))
    pca = PCA(3, missing="mean", feature_weight="coslat").fit(curved)
    assert_allclose(pca.maps(), PCA3.maps(), atol=1e-9)
    with pytest.raises(ValueError, match="'nav_lat' has other values"):
        pca.transform(curved[:, ::-1])
    weights = np.cos(np.deg2rad(FIELD.lat)) * (2 + FIELD.lat / 90)
    flat = np.repeat(weights.values, 8)
    expected = PCA(3, missing="mean", feature_weight=flat).fit(FIELD).maps()
    for given_weights in weights[::-1], (weights + 0 * lon).T, flat.reshape(6, 8):
        xr.testing.assert_allclose(PCA(3, missing="mean", feature_weight=given_weights).fit(FIELD).maps(), expected)


@pytest.mark.parametrize("parameter", ["feature_weight", "standardize"])
@pytest.mark.parametrize("numbers", [100 + FIELD.lat, (FIELD.lon + 100 + FIELD.lat)[::-1]], ids=["lat", "both"])
def test_saved_numbers_stay_with_their_cells(tmp_path, parameter, numbers):
    pca = PCA(3, missing="mean", **{parameter: numbers}).fit(FIELD)
    pca.save(tmp_path / "first.npz")
    load(tmp_path / "first.npz").save(tmp_path / "second.npz")
    loaded = load(tmp_path / "second.npz")
    for field in FIELD[:, ::-1], FIELD.transpose("time", "lon", "lat"):
        assert_allclose(clone(loaded).fit(field).explained_variance_, pca.explained_variance_)
    with pytest.raises(ValueError, match="not on the data's grid"):
        loaded.fit(FIELD.assign_coords(lat=FIELD.lat + 5))


def test_numbers_that_cannot_be_placed_are_refused(tmp_path):
    areas = 100 + FIELD.lat + FIELD.lon
    PCA(3, missing="mean", feature_weight=areas.values).fit(FIELD).save(tmp_path / "model.npz")
    with pytest.raises(ValueError, match=r"shape \(6, 8\)"):
        load(tmp_path / "model.npz").fit(FIELD.transpose("time", "lon", "lat"))
    with pytest.raises(ValueError, match="has the axes 'latitude', 'lon'"):
        PCA(3, missing="mean", feature_weight=areas.rename(lat="latitude")).fit(FIELD)


@pytest.mark.parametrize("form", ["NETCDF3_CLASSIC", "NETCDF4"])
def test_a_file_as_a_model_centre_writes_it(tmp_path, form):
    with netCDF4.Dataset(path := tmp_path / "x.nc", "w", format=form) as file:
        for dim, size in {"lev": 2, "t": 9, "x": 3}.items():
            file.createDimension(dim, size)
        file.createVariable("t", "f8", "t").units = "months since 1960-01-01"
        file["t"][:] = np.arange(9)
        variable = file.createVariable("v", "i2", ("lev", "t", "x"))
        variable.setncatts({"scale_factor": 0.5, "valid_max": np.int16(90)})
        variable[:, :8] = np.arange(48).reshape(2, 8, 3)  # the last month was never written
        expected = variable[:].filled(np.nan).swapaxes(0, 1).reshape(9, 6)
    assert np.isnan(expected).sum() == 8
    assert_array_equal(next(read(path).blocks(9)).values, expected)
    path.write_bytes(path.read_bytes()[:150])
    with pytest.raises(ValueError, match="truncated"):
        read(path)


def test_gaps_are_filled_in_shape(tmp_path):
    gappy = FIELD.where(np.random.default_rng(0).random(FIELD.shape) > 0.1)
    expected = PCA3.impute(gappy.values.reshape(30, -1))
    assert_array_equal(np.isnan(expected), FIELD.isnull())
    PCA3.impute(stored(tmp_path / "gappy.nc", gappy[:, ::-1]), tmp_path / "filled.nc")
    for filled in PCA3.impute(gappy.T), xr.load_dataarray(tmp_path / "filled.nc"):
        xr.testing.assert_allclose(filled, FIELD.copy(data=expected))


@pytest.mark.parametrize("name", ["lat", "a/b"])
def test_a_name_that_netcdf_cannot_have(tmp_path, name):
    PCA(2, missing="drop").fit(FIELD.rename(name)).impute(FIELD.rename(name), tmp_path / "x.nc")
    xr.testing.assert_equal(xr.load_dataarray(tmp_path / "x.nc"), FIELD)


def test_other_calendars_reach_the_outputs(tmp_path):
    field = FIELD.assign_coords(time=xr.date_range("2001-02-01", periods=30, calendar="360_day")).rename(time="day").T
    PCA3.transform_to(stored(tmp_path / "x.nc", field), tmp_path / "scores.nc")
    assert_array_equal(xr.load_dataarray(tmp_path / "scores.nc").day, field.day)
    PCA3.transform_to(field, tmp_path / "scores.csv")
    assert (tmp_path / "scores.csv").read_text().splitlines()[-1].startswith("2001-02-30")


def test_from_the_command_line(tmp_path, monkeypatch, capsys):
    def run(line, status=0):
        with pytest.raises(SystemExit) as stop:
            cli.main(line.split())
        printed = capsys.readouterr()
        assert stop.value.code == status, printed.err
        return printed.out + printed.err

    monkeypatch.chdir(tmp_path)
    by_week(tmp_path)
    summary = run("fit weeks -k 3 --missing mean --feature-weight coslat -o model.npz --scores scores.nc")
    assert "samples along 'time'" in summary
    xr.testing.assert_allclose(xr.load_dataarray("scores.nc"), SCORES)
    assert "on a grid of 6 x 8 ('lat', 'lon')" in run("info model.npz")
    run("loadings model.npz -o maps.nc")
    xr.testing.assert_allclose(xr.load_dataarray("maps.nc"), PCA3.maps())
    rebuilt = PCA3.inverse_transform(SCORES)
    run("inverse model.npz scores.nc -o rebuilt.nc")
    xr.testing.assert_allclose(xr.load_dataarray("rebuilt.nc"), rebuilt)
    assert xr.load_dataarray("rebuilt.nc").attrs == FIELD.attrs

    run("transform model.npz weeks -o scores.csv")
    assert (tmp_path / "scores.csv").read_text().startswith("time,PC1,PC2,PC3\n2001-01-01")
    for name, opened in {"rebuilt.nc": xr.load_dataarray, "rebuilt.npy": np.load}.items():
        run(f"inverse model.npz scores.csv -o {name}")
        assert_allclose(opened(name), rebuilt)
    run("transform model.npz weeks -o each/")
    xr.testing.assert_allclose(xr.load_dataarray("each/2.nc"), SCORES[14:21])
    assert "would become part of the input" in run("transform model.npz weeks -o weeks/scores.nc", status=1)

    facts = json.loads(run("fit weeks/0.nc -k 2 --sample-dims lat,lon --missing drop --scores images.nc --json"))
    assert (facts["n_samples"], facts["n_features"]) == (42, 7)
    assert_array_equal(xr.load_dataarray("images.nc").sel(component=1).isnull(), FIELD[0].isnull())


@pytest.mark.parametrize("options", [{}, {"format": "NETCDF3_64BIT"}, {"encoding": {"sst": {"zlib": True}}}])
def test_a_file_for_each_time_step(tmp_path, options):
    field = FIELD[:5]
    paths = [stored(tmp_path / f"{day}.nc", field[day], **options) for day in range(5)]
    expected = PCA(2, missing="mean").fit_transform(field)
    in_memory = list(field)
    lazy = [xr.open_dataarray(path) for path in paths]
    for source in tmp_path, read(tmp_path, sample_dims="time"), in_memory, lazy, list(field.chunk()):
        pca = PCA(2, missing="mean")
        xr.testing.assert_allclose(pca.fit_transform(source), expected, atol=1e-9)
    xr.testing.assert_allclose(pca.transform(paths[3]), expected[3:4], atol=1e-9)
    assert read(tmp_path, sample_dims="lat").n_rows == 5 * 6


def test_an_ensemble_at_one_time(tmp_path):
    members = FIELD.drop_vars("time").rename(time="member").assign_coords(time=FIELD.time.values[0])
    assert read(stored(tmp_path / "members.nc", members)).sample_grid.dims == ("member",)


@pytest.mark.parametrize("field", [FIELD, FIELD[0].drop_vars("time")], ids=["cube", "matrix"])
def test_files_of_different_variables_are_not_pooled(tmp_path, field):
    stored(tmp_path / "1.nc", field)
    stored(tmp_path / "2.nc", field.rename("rain"))
    with pytest.raises(ValueError, match=r"2\.nc holds the variable 'rain', but .*1\.nc holds 'sst'"):
        read(tmp_path)


def test_a_model_takes_another_variable_only_by_name(tmp_path):
    path = stored(tmp_path / "tos.nc", FIELD.rename("tos"))
    with pytest.raises(ValueError, match="holds the variable 'tos', but the model holds 'sst'"):
        PCA3.transform(path)
    with pytest.warns(UserWarning, match="holds the variable 'tos', but the model holds 'sst'"):
        assert_allclose(PCA3.transform(FIELD.rename("tos")), SCORES, atol=1e-9)
    assert_allclose(PCA3.transform(read(path, dataset="tos")), SCORES, atol=1e-9)
    assert PCA3.inverse_transform(SCORES.rename("pcs")).name == "sst"


def test_a_variable_without_a_name_of_its_own_is_taken(tmp_path):
    unnamed = FIELD.rename(None)
    unnamed.to_netcdf(tmp_path / "xarray.nc")
    PCA(2, missing="drop").fit(unnamed).impute(unnamed, tmp_path / "ours.nc")
    named_by_dask = xr.DataArray(FIELD.chunk().data, FIELD.coords)
    for field in unnamed, named_by_dask, tmp_path / "xarray.nc", tmp_path / "ours.nc":
        assert_allclose(PCA3.transform(field), SCORES, atol=1e-9)


def test_models_of_different_variables_are_not_merged():
    rain = clone(PCA3).fit(FIELD.rename("rain"))
    with pytest.raises(ValueError, match="other model holds the variable 'sst', but this one holds 'rain'"):
        rain.merge(PCA3)


@pytest.mark.parametrize("standardize", [False, True])
def test_maps_of_covariances_and_correlations(device, standardize):
    pca = PCA(3, missing="drop", feature_weight="coslat", standardize=standardize, device=device).fit(FIELD)
    rotated = pca.varimax()
    for results, scores in (pca, pca.transform(FIELD)), (rotated, SCORES.copy(data=rotated.transform(FIELD))):
        series = scores / scores.std("time", ddof=1)
        xr.testing.assert_allclose(results.maps("covariances"), xr.cov(series, FIELD, "time"), atol=1e-8)
        xr.testing.assert_allclose(results.maps("correlations"), xr.corr(series, FIELD, "time"), atol=1e-8)
        assert results.maps("covariances").attrs == {"units": "degC"}
    loadings = rotated.loadings[:, 1:].to_numpy().T.reshape(3, 6, 8)
    xr.testing.assert_allclose(rotated.maps(), pca.maps().copy(data=loadings).where(FIELD.notnull().all("time")))
    assert_allclose(pca.maps("contributions").sum(["lat", "lon"]), 1)


def test_maps_as_eofs_scales_them():
    solver = Eof(FIELD, weights=np.sqrt(np.cos(np.deg2rad(FIELD.lat.values)))[:, None])
    assert_allclose(abs(PCA3.maps("correlations")), abs(solver.eofsAsCorrelation(3)), atol=1e-7)
    assert_allclose(abs(PCA3.maps("covariances")), abs(solver.eofsAsCovariance(3)), atol=1e-7)


def test_a_cell_with_no_weight_has_no_covariance():
    pca = PCA(2, missing="drop", feature_weight="coslat").fit(FIELD.assign_coords(lat=np.linspace(-90, 60, 6)))
    assert pca.maps("covariances")[:, 0].isnull().all() and (pca.maps()[:, 0] == 0).all()

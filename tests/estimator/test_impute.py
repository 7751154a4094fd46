import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array

from pca_gpu import PCA
from tests.reference import conditional_means, planted, with_holes

X = planted(120, 6, decay=0.5, offset=20)
GAPPY = with_holes(X, 0.25)
GAPPY[5] = np.nan
SEEN = ~np.isnan(GAPPY)


@pytest.mark.parametrize("missing", ["raise", "drop", "mean", "pairwise"])
@pytest.mark.parametrize(
    ("stored", "dtype"), [(np.asarray, "f8"), (np.asarray, "f4"), (csr_array, "f8"), (lambda X: iter([X]), "f8")]
)
def test_gaps_get_their_conditional_mean(device, missing, stored, dtype):
    pca, given = PCA(2, standardize=True, missing=missing, device=device).fit(X), GAPPY.astype(dtype)
    filled = pca.impute(stored(given))
    assert filled.dtype == dtype
    assert_array_equal(filled[SEEN], given[SEEN])
    assert_allclose(filled, conditional_means(pca, given), rtol=1e-6)
    assert np.isnan(given).any()


def test_rows_on_the_gpu_stay_there(device):
    if device == "cpu":
        pytest.skip("needs a GPU or the stand-in")
    import cupy

    pca = PCA(2, device=device).fit(X)
    assert_allclose(pca.impute(cupy.asarray(GAPPY)).get(), conditional_means(pca, GAPPY))


def test_logarithms_are_undone_and_empty_columns_stay():
    given = np.column_stack([np.expm1(GAPPY), np.full(len(X), np.nan)])
    pca = PCA(2, log1p=True, clip=2, standardize=True, missing="pairwise").fit(given)
    given[0, -1] = 3
    filled = pca.impute(given)
    assert_array_equal(filled[:, :-1][SEEN], given[:, :-1][SEEN])
    assert_array_equal(filled[:, -1], given[:, -1])
    assert np.abs(np.log1p(filled[:, :-1]) - X)[~SEEN].mean() < 0.6 * np.abs(X - 20)[~SEEN].mean()


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_frames_stay_frames(library, tmp_path):
    module, pl = pytest.importorskip(library), pytest.importorskip("polars")
    from pca_gpu import read

    columns = {"id": [f"s{row}" for row in range(len(X))], **dict(zip("abcdef", GAPPY.T, strict=True))}
    frame = module.DataFrame(columns | {"a": GAPPY[:, 0].astype("f4"), "whole": np.arange(len(X)) % 7})
    if library == "pandas":
        frame = frame.set_axis(frame.index[::-1]).astype({"b": "Float64"})
    pca = PCA(2, missing="pairwise", standardize=True).fit(read(frame, exclude="id"))
    filled = pca.impute(frame)
    assert type(filled) is type(frame)
    assert list(filled.columns) == list(frame.columns)
    for name in ("id", "whole", "a"):
        assert filled[name].dtype == frame[name].dtype
    assert library == "polars" or filled.index.equals(frame.index)
    features = np.column_stack([GAPPY[:, 0].astype("f4"), GAPPY[:, 1:], np.arange(len(X)) % 7])
    assert_allclose(filled[[*"abcdef", "whole"]].to_numpy(), conditional_means(pca, features), rtol=1e-6)
    (path,) = pca.impute(read(frame, exclude="id"), tmp_path / "filled.csv")
    written = pl.read_csv(path)
    assert written["id"].to_list() == columns["id"]
    assert_array_equal(written["c"], filled["c"])


def test_the_command_line(tmp_path, monkeypatch, capsys):
    pl = pytest.importorskip("polars")
    from pca_gpu import cli, load

    monkeypatch.chdir(tmp_path)
    pl.DataFrame(GAPPY, list("abcdef")).fill_nan(None).with_columns(id=pl.lit("s"), spare=None).write_csv("gappy.csv")

    def run(line):
        with pytest.raises(SystemExit) as stop:
            cli.main(line.split())
        assert not stop.value.code
        return " ".join(capsys.readouterr().out.split())

    run("fit gappy.csv -k 2 --missing mean -o model.npz")
    assert f"lowers the variances by about {1 - SEEN.mean():.0%}" in run("info model.npz")
    assert "lowers" not in run("fit gappy.csv -k 2 --missing pairwise -o model.npz")
    run("impute model.npz gappy.csv -o filled.csv")
    written = pl.read_csv("filled.csv")
    assert {*written["id"]} == {"s"}
    assert_array_equal(written[list("abcdef")].to_numpy()[SEEN], GAPPY[SEEN])
    assert_allclose(written[list("abcdef")], load("model.npz").impute("gappy.csv")[:, :6])
    assert not written[list("abcdef")].null_count().to_numpy().any()


def test_what_is_refused():
    with pytest.raises(ValueError, match="infinity at row 0, column 1"):
        PCA(2).fit(X).impute([[np.nan, np.inf, 0, 0, 0, 0]])
    with pytest.raises(ValueError, match="Fit one without normalize"):
        PCA(2, normalize="l2").fit(X).impute(GAPPY)
    with pytest.raises(ValueError, match="normalize needs each row's whole total"):
        PCA(2, normalize="l2", missing="pairwise").fit(GAPPY)


@pytest.mark.parametrize("kind", ["frame", "parquet", "csv"])
def test_a_file_keeps_the_types_and_digits_of_its_columns(kind, tmp_path):
    pl = pytest.importorskip("polars")
    rng = np.random.default_rng(0)
    wide = rng.integers(2**55, 2**60, len(X)) | 1
    columns = {"a": GAPPY[:, 0].astype("f4"), "wide": wide, "flag": X[:, 1] > 20, "count": wide % 7}
    table = pl.DataFrame(columns).fill_nan(None)
    table = table.with_columns(gappy=table["count"].scatter(100, None), wide_gappy=table["wide"].scatter(100, None))
    table.write_parquet(tmp_path / "in.parquet")
    table.write_csv(tmp_path / "in.csv")
    given = table if kind == "frame" else tmp_path / f"in.{kind}"
    pca = PCA(2, standardize=True, missing="mean").fit(given)
    (path,) = pca.impute(given, tmp_path / ("out.csv" if kind == "csv" else "out.parquet"))
    written = pl.read_csv(path) if kind == "csv" else pl.read_parquet(path)
    assert written["wide", "flag", "count"].equals(table["wide", "flag", "count"])
    assert written.dtypes[1:] == [pl.Int64, pl.Boolean, pl.Int64, pl.Float64, pl.Int64]
    assert kind == "csv" or written["a"].dtype == pl.Float32
    assert written["wide_gappy"].scatter(100, None).equals(table["wide_gappy"])
    assert_allclose(written.cast(pl.Float64), pca.impute(table).cast(pl.Float64), rtol=1e-6)


TIMES = 17 * 10**17 + 1 + np.arange(len(X)) ** 2 * 10**9


def with_times(kind):
    frame = pytest.importorskip("pandas").DataFrame({"x": X[:, 0] + np.arange(len(X)), "time": TIMES})
    frame = frame.astype({"time": "Int64"}).mask(np.eye(len(X), 2, -2, dtype=bool) & [False, True])
    return pytest.importorskip("polars").from_pandas(frame) if kind == "polars" else frame.astype({"time": kind})


@pytest.mark.parametrize("kind", ["Int64", "UInt64", "int64[pyarrow]", "object", "polars"])
def test_a_frame_keeps_the_digits_of_large_integers(kind):
    frame = with_times(kind)
    filled = PCA(1, missing="mean", standardize=True).fit(frame).impute(frame)["time"]
    assert filled.dtype == frame["time"].dtype
    assert np.delete(filled.to_list(), 3).tolist() == np.delete(TIMES, 3).tolist()
    assert abs(int(filled[3]) - int(TIMES[3])) < np.ptp(TIMES)


def test_large_integers_are_not_rounded_into_floats(tmp_path):
    frame = with_times("polars")
    pca = PCA(1, missing="mean", standardize=True).fit(frame)
    for arguments in (frame.lazy(),), (frame, tmp_path / "out.npy"):
        with pytest.raises(ValueError, match="would lose digits"):
            pca.impute(*arguments)
    integers = np.column_stack([TIMES, TIMES[::-1] // 7])
    for rows in integers, np.ma.masked_equal(integers, TIMES[3]):
        with pytest.raises(ValueError, match="would lose digits"):
            PCA(1, missing="mean").fit(rows).impute(rows)
    assert not list(tmp_path.iterdir())

"""The tables, `diagnose`, contributions and remarks."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.datasets import load_breast_cancer, load_digits, load_iris
from sklearn.exceptions import NotFittedError

from pca_gpu import PCA, load, read
from pca_gpu.analysis import remarks
from pca_gpu.estimator.fitted import view_of

pl = pytest.importorskip("polars")
CANCER = load_breast_cancer()


@pytest.fixture
def frame():
    return pl.DataFrame(CANCER.data, schema=list(CANCER.feature_names))


def about(pca):
    return remarks.about_model(view_of(pca), pca.moments_)


def numbers(table):
    return table[:, 1:].to_numpy()


def test_summary_has_the_known_values(frame):
    summary = PCA(0.95, standardize=True).fit(frame).summary()
    assert summary.columns == ["component", "eigenvalue", "share", "cumulative", "standard_error"]
    assert summary.row(1)[0] == "PC2"
    assert summary.row(1)[1:4] == pytest.approx((5.69135461, 5.69135461 / 30, 0.63243208))
    assert summary.row(1)[4] == pytest.approx(5.69135461 * (2 / 568) ** 0.5, rel=2e-3)
    assert summary["cumulative"][-1] == pytest.approx(0.95156881)


@pytest.mark.parametrize("standardize", [False, True])
def test_loadings_of_each_kind(frame, standardize):
    pca = PCA(3, standardize=standardize, scale_ddof=0).fit(frame)
    assert pca.loadings().columns == ["feature", "PC1", "PC2", "PC3"]
    assert pca.loadings()["feature"].to_list() == frame.columns
    np.testing.assert_array_equal(numbers(pca.loadings()), pca.components_.T)
    correlations = np.corrcoef(CANCER.data.T, pca.transform(frame).T)[:30, 30:]
    np.testing.assert_allclose(numbers(pca.loadings("correlations")), correlations, atol=1e-9)
    np.testing.assert_allclose(numbers(pca.loadings("contributions")).sum(axis=0), 1)
    with pytest.raises(ValueError, match="kind must be"):
        pca.loadings("scores")


def test_uncentred_correlations_are_cosines_and_constants_have_none():
    X = np.column_stack([CANCER.data[:, :4], np.zeros(569)])
    pca = PCA(2, center=False).fit(X)
    scores = pca.transform(X)
    cosines = (X[:, :4] / np.linalg.norm(X[:, :4], axis=0)).T @ (scores / np.linalg.norm(scores, axis=0))
    np.testing.assert_allclose(numbers(pca.loadings("correlations")), [*cosines, [0, 0]], atol=1e-9)


@pytest.mark.parametrize("solver", ["covariance_eigh", "full"])
def test_covariance_and_correlation_by_name(frame, solver):
    frame = frame.rename({"mean radius": "feature"})
    pca = PCA(2, standardize=True, svd_solver=solver).fit(frame)
    assert pca.covariance().columns == ["feature_", *frame.columns]
    np.testing.assert_allclose(numbers(pca.covariance()), np.cov(CANCER.data.T), rtol=1e-8)
    np.testing.assert_allclose(numbers(pca.correlation()), np.corrcoef(CANCER.data.T), atol=1e-12)


def test_what_cannot_be_known_says_how_to_get_it():
    with pytest.raises(ValueError, match='svd_solver="covariance_eigh"'):
        PCA(2, svd_solver="randomized").fit(CANCER.data).correlation()
    for call in (PCA().summary, PCA().loadings, PCA().covariance, PCA().control_limits):
        with pytest.raises(NotFittedError):
            call()


def test_diagnose_flags_what_is_over_the_limits_of_a_saved_model(frame, tmp_path):
    pca = PCA(6, standardize=True).fit(frame)
    pca.save(tmp_path / "model.npz", moments=False)
    found, limits = load(tmp_path / "model.npz").diagnose(frame, alpha=0.05), pca.control_limits(0.05)
    assert found.schema == {"t2": pl.Float64, "spe": pl.Float64, "t2_alarm": pl.Boolean, "spe_alarm": pl.Boolean}
    assert found["t2"].sum() == pytest.approx(6 * 568)
    assert found["spe"].sum() == pytest.approx((30 - pca.explained_variance_.sum()) * 568)
    assert found["t2_alarm"].equals(found["t2"] > limits.t2) and found["spe_alarm"].equals(found["spe"] > limits.spe)
    assert 0 < found["spe_alarm"].sum() < 100


def test_diagnose_takes_an_iterator_and_no_rows():
    pca = PCA(3).fit(CANCER.data)
    streamed = pca.diagnose(iter(np.array_split(CANCER.data, 7)))
    np.testing.assert_allclose(streamed.to_numpy(), pca.diagnose(CANCER.data).to_numpy())
    assert pca.diagnose(CANCER.data[:0]).shape == (0, 4)


@pytest.mark.parametrize("alpha", [0, 0.99, 5, float("nan"), "0.01"])
def test_alpha_must_be_a_small_rate(alpha):
    with pytest.raises(ValueError, match="false-alarm rate"):
        PCA(2).fit(CANCER.data).diagnose(CANCER.data, alpha)


def test_a_dropped_row_has_no_verdict():
    X = CANCER.data.copy()
    X[3, 4] = np.nan
    found = PCA(2, missing="drop").fit(X).diagnose(X)
    assert found.row(3)[2:] == (None, None) and np.isnan(found.row(3)[:2]).all()
    assert found.null_count().row(0) == (0, 0, 1, 1)


def test_a_file_gets_scores_ids_and_diagnostics(frame, device, tmp_path):
    frame = frame.cast(pl.Float32)
    source = read(frame.with_columns(id=pl.int_range(569).cast(pl.String).str.zfill(4)))
    pca = PCA(3, standardize=True, whiten=True).fit(source).set_params(device=device, memory_limit="200KB")
    written = pl.read_parquet(pca.transform_to(source, tmp_path / "x.parquet", diagnostics=True, alpha=0.05))
    scores, carried = written.select("^PC.$").to_numpy(), written.drop("^PC.$")
    assert scores.dtype == np.float32
    np.testing.assert_array_equal(scores, pca.transform(source))
    assert carried["id"][7] == "0007"
    np.testing.assert_allclose(carried.drop("id").to_numpy(), pca.diagnose(frame, 0.05).to_numpy(), rtol=1e-5)
    with pytest.warns(UserWarning, match="written as 't2_input'"):
        pca.transform_to(read(frame.with_columns(t2=pl.lit("mine"))), tmp_path / "y.parquet", diagnostics=True)


@pytest.mark.parametrize("kind", [np.asarray, sparse.csr_array, lambda X: iter(np.array_split(X, 5))])
@pytest.mark.parametrize("k", [4, None])
def test_contributions_add_up_and_name_the_culprit(kind, k):
    X = np.column_stack([CANCER.data, np.ones(569)])
    pca = PCA(k, standardize=True).fit(X)
    X[500, 30] += 50
    parts = pca.contributions(kind(X), rows=[500, 2])
    assert parts["row"].to_list() == [500] * 31 + [2] * 31
    totals = parts.group_by("row", maintain_order=True).agg(pl.sum("t2", "spe"))
    np.testing.assert_allclose(numbers(totals), pca.diagnose(X)[[500, 2], :2].to_numpy())
    assert parts.sort("spe")["feature"][-1] == "x30"


def test_choosing_rows_for_contributions():
    X = CANCER.data.copy()
    pca = PCA(2).fit(X)
    alarms = pca.diagnose(X)["t2_alarm"]
    assert pca.contributions(X, alarms)["row"].unique(maintain_order=True).to_list() == alarms.arg_true().to_list()
    assert pca.contributions(X, 3).drop("row").equals(pca.contributions(X[3:4]).drop("row"))
    assert pca.contributions(X, []).is_empty()
    X[9, 1] = np.nan
    for rows, message in ((569, "no row 569"), ([-1], "counted from 0"), ([True], "each row"), (9, "row 9, column 1")):
        with pytest.raises(ValueError, match=message):
            pca.contributions(X, rows)
    with pytest.raises(ValueError, match="Choose fewer rows"):
        pca.contributions(np.broadcast_to(X[0], (10**9, 30)))


def test_a_column_that_dominates_by_its_units_is_named(frame):
    assert "'worst area' holds 72%" in remarks.dominant_column(view_of(PCA(2).fit(frame)))
    assert remarks.dominant_column(view_of(PCA(2, standardize=True).fit(frame))) is None
    assert remarks.dominant_column(view_of(PCA(2).fit(load_iris().data))) is None
    assert remarks.dominant_column(view_of(PCA(2).fit(load_digits().data))) is None


def test_remarks_on_the_model():
    noise = np.random.default_rng(0).normal(size=(400, 20))
    assert about(PCA(5, standardize=True).fit(CANCER.data)) == []
    assert "nearly uncorrelated" in "".join(about(PCA(2).fit(noise)))
    assert "30 rows for 20 features" in "".join(about(PCA(2).fit(noise[:30])))
    assert "3 columns are constant ('x0', 'x32', 'x39')" in remarks.constant_columns(
        view_of(PCA(2).fit(load_digits().data))
    )
    assert "uncorrelated" not in "".join(about(PCA(2).fit(noise + 0.6 * noise[:, :1])))


def test_remark_on_a_few_dominant_rows():
    squares = np.random.default_rng(0).chisquare(1, 1000)
    assert remarks.dominant_rows(np.sort(squares)[-20:], squares.sum(), 1000) is None
    squares[:3] = 1000
    remark = remarks.dominant_rows(np.sort(squares)[-20:], squares.sum(), 1000)
    assert f"Just 3 rows hold {3000 / squares.sum():.0%}" in remark

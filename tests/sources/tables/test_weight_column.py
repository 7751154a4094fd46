import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

from pca_gpu import PCA, load, read
from tests.reference import assert_same_model, planted

X = planted(60, 4)
WEIGHTS = np.random.default_rng(0).integers(0, 4, 60)
TABLE = pl.from_numpy(X, list("abcd")).insert_column(2, pl.Series("w", WEIGHTS))
REPEATED = PCA(2).fit(np.repeat(X, WEIGHTS, axis=0))


def written(table, path):
    getattr(table, f"write_{path.suffix[1:]}")(path)
    return path


INPUTS = {
    "polars": lambda _: TABLE,
    "lazy": lambda _: TABLE.lazy(),
    "pandas": lambda _: TABLE.to_pandas(),
    "arrow": lambda _: TABLE.to_arrow(),
    "dask": lambda _: pytest.importorskip("dask.dataframe").from_pandas(TABLE.to_pandas(), npartitions=3),
    "csv": lambda folder: written(TABLE.with_columns(note=pl.lit("x")), folder / "a.csv"),
    "shards": lambda folder: [written(part, folder / f"{n}.parquet") for n, part in enumerate(TABLE.iter_slices(25))],
    "read": lambda _: read(TABLE.with_columns(other=1.5), exclude="other"),
    "named among the columns": lambda _: read(TABLE, columns=TABLE.columns),
}


@pytest.mark.parametrize("kind", INPUTS)
def test_a_weight_column_counts_rows_and_is_no_feature(kind, tmp_path):
    data = INPUTS[kind](tmp_path)
    pca = PCA(2)
    assert_allclose(np.asarray(pca.fit_transform(data, sample_weight="w")), REPEATED.transform(X), atol=1e-9)
    assert_same_model(pca, REPEATED)
    assert pca.feature_names_in_.tolist() == list("abcd") and "w" in pca.unused_columns_
    pca.save(tmp_path / "model.npz")
    loaded = load(tmp_path / "model.npz")
    assert_allclose(np.asarray(loaded.transform(data)), REPEATED.transform(X), atol=1e-9)
    assert loaded.partial_fit(data, sample_weight="w").n_samples_seen_ == 2 * WEIGHTS.sum()


@pytest.mark.parametrize("solver", ["auto", "full", "randomized"])
def test_beside_a_column_of_vectors(solver, device, tmp_path):
    path = written(pl.DataFrame({"w": WEIGHTS, "embedding": X}), tmp_path / "a.parquet")
    assert_same_model(PCA(2, svd_solver=solver, device=device).fit(path, sample_weight="w"), REPEATED, 1e-7)


def test_bad_weight_columns(tmp_path):
    path = tmp_path / "a.csv"
    for weight, found in (("-1", "-1.0"), ("", "missing")):
        path.write_text(f"a,b,w\n1,2,1\n3,1,{weight}\n2,7,1\n")
        with pytest.raises(ValueError, match=f"line 3, column 'w' is {found}"):
            PCA(missing="drop").fit(path, sample_weight="w")
    for data in (path, TABLE):
        with pytest.raises(ValueError, match=r"no column 'weight'.*'w'"):
            PCA().fit(data, sample_weight="weight")
    for data in (X, iter([TABLE])):
        with pytest.raises(ValueError, match="as an array, or pass each frame to partial_fit"):
            PCA().fit(data, sample_weight="w")
    with pytest.raises(ValueError, match="After `map`"):
        PCA().fit(read(TABLE).map(np.square), sample_weight="w")
    with pytest.raises(ValueError, match="is a feature of this model"):
        PCA().fit(TABLE).partial_fit(TABLE, sample_weight="w")


def test_the_advice_on_uneven_weights_makes_mle_and_the_limits_right():
    with pytest.raises(ValueError, match=r"w \* w.sum\(\) / \(w @ w\)"):
        PCA().fit(X, sample_weight=np.full(60, 1 / 60))
    rng = np.random.default_rng(0)
    deviations = np.sqrt([9, 6, 4, *[1] * 9])
    ranks = {"advised": [], "row count": []}
    alarms = []
    for _ in range(30):
        rows = rng.standard_normal((1000, 12)) * deviations
        w = rng.lognormal(0, 1.2, 1000)
        pca = PCA("mle").fit(rows, sample_weight=w * w.sum() / (w @ w))
        ranks["advised"].append(pca.n_components_)
        ranks["row count"].append(PCA("mle").fit(rows, sample_weight=w / w.mean()).n_components_)
        alarms.append(pca.diagnose(rng.standard_normal((1000, 12)) * deviations, 0.05).to_numpy()[:, 2:].mean(axis=0))
    assert ranks["advised"].count(3) >= 27 and ranks["row count"].count(3) <= 10
    assert_allclose(np.mean(alarms, axis=0), 0.05, atol=0.007)

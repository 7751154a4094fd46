"""Frames of a real Spark session and a real Ray cluster, each of two cores on this machine."""

import os
import time
from functools import reduce

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.decomposition import PCA as ReferencePCA

from pca_gpu import PCA, read
from pca_gpu.sources.base import for_device
from tests.engines.local import guide_section, local_ray, local_spark
from tests.test_docs import run_page

rng = np.random.default_rng(0)
X = rng.normal(size=(1500, 4)) * [4, 3, 2, 1] + 50
NAMES = ["a", "b.c", "d e", "f"]
CUTS = [0, 1, 1200, 1200]  # partitions of 0, 1, 1199, 0 and 300 rows
EXPECTED = ReferencePCA(2).fit(X)


class Spark:
    heading = "Spark"

    def __init__(self, session):
        self.session = session
        # Otherwise Spark would join the partitions of a union, and drop the empty ones.
        session.conf.set("spark.sql.unionOutputPartitioning", "false")
        rule = "org.apache.spark.sql.catalyst.optimizer.PropagateEmptyRelation"
        session.conf.set("spark.sql.optimizer.excludedRules", rule)

    def frame(self, table):
        parts = pieces(table)
        return reduce(lambda a, b: a.union(b), (self.session.createDataFrame(part).coalesce(1) for part in parts))

    def collect(self, frame):
        return pl.DataFrame(frame.toArrow()).sort("id")


class Ray:
    heading = "Ray Data"

    def __init__(self, ray):
        self.ray = ray

    def frame(self, table):
        return self.ray.data.from_arrow(pieces(table))

    def collect(self, dataset):
        return pl.DataFrame(dataset.take_batch(10_000, batch_format="pyarrow")).sort("id")


@pytest.fixture(scope="module")
def workers_start_no_kernels():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PCA_GPU_WARM", "0")
        yield


@pytest.fixture(scope="module", params=["spark", "ray"])
def engine(request, workers_start_no_kernels):
    if request.param == "spark":
        with local_spark("local[2,2]", java_options="-XX:TieredStopAtLevel=1 -XX:+UseSerialGC") as session:  # 2 tries
            yield Spark(session)
    else:
        with local_ray(n_gpus=1) as ray:  # which is only a number, to be handed out
            yield Ray(ray)


def pieces(table):
    return [table[start:stop] for start, stop in zip([0, *CUTS], [*CUTS, len(table)], strict=True)]


def table_of(rows, **others):
    """A column for each feature, with null for NaN, between an id and any other columns."""
    features = {name: pa.array(column, from_pandas=True) for name, column in zip(NAMES, rows.T, strict=True)}
    return pa.table({"id": np.arange(len(rows))} | features | others)


def test_columns(engine):
    towns = [None, *(f"town {row}" for row in range(1, len(X)))]
    frame = engine.frame(table_of(X, town=towns))
    pca = PCA(2).fit(frame)
    assert (list(pca.feature_names_in_), pca.n_samples_, pca.plan_.passes) == (NAMES, len(X), 1)
    scores = engine.collect(pca.transform(frame))
    assert scores.columns == ["id", "town", "PC1", "PC2"]
    assert scores["town"].to_list() == towns
    assert_allclose(scores["PC1", "PC2"], EXPECTED.transform(X), atol=1e-10)


def test_one_of_several_vector_columns_with_steps(engine):
    vectors = X.astype("float32")
    frame = engine.frame(pa.table({"id": np.arange(len(X)), "other": list(X[:, :2]), "v.1": list(vectors)}))
    steps = {"normalize": "total", "log1p": True, "whiten": True}
    pca = PCA(2, **steps).fit(read(frame, columns="v.1"))
    scores = engine.collect(pca.transform(frame, unit_length=True))
    assert scores.schema == {"id": pl.Int64, "other": pl.List(pl.Float64), "v.1": pl.List(pl.Float32)}
    expected = PCA(2, **steps).fit(vectors).transform(vectors, unit_length=True)
    assert_allclose(scores["v.1"].list.to_array(2), expected, atol=1e-3)


def test_nulls_and_a_column_of_weights(engine):
    weights = np.random.default_rng(1).integers(0, 4, len(X))
    rows = np.where(np.random.default_rng(2).random(X.shape) < 0.05, np.nan, X)
    frame = engine.frame(table_of(np.nan_to_num(rows[:, ::-1], nan=-999)[:, ::-1], weight=weights))
    pca = PCA(2, missing="mean").fit(read(frame, na_values=-999), sample_weight="weight")
    repeated = np.repeat(rows, weights, axis=0)
    filled = np.where(np.isnan(repeated), np.nanmean(repeated, axis=0), repeated)
    assert_allclose(pca.explained_variance_, ReferencePCA(2).fit(filled).explained_variance_)

    frame = engine.frame(table_of(rows, weight=weights))
    dropping = PCA(2, missing="drop").partial_fit(frame, sample_weight="weight")
    assert_allclose(dropping.mean_, repeated[~np.isnan(repeated).any(axis=1)].mean(axis=0))
    with pytest.raises(ValueError, match="Put the weights in a column"):
        PCA(2).fit(frame, sample_weight=weights)


def test_other_results_keep_the_order_of_the_rows(engine, tmp_path):
    frame = engine.frame(table_of(X))
    pca = PCA(2).fit(pl.DataFrame(X, NAMES))
    written = pl.read_parquet(*pca.transform_to(frame, tmp_path / "scores.parquet"))
    assert_array_equal(written["id"], np.arange(len(X)))
    assert_allclose(written["PC1", "PC2"], EXPECTED.transform(X), atol=1e-10)
    assert_allclose(pca.diagnose(frame)["t2"], (EXPECTED.transform(X) ** 2 / EXPECTED.explained_variance_).sum(axis=1))
    assert_allclose(engine.collect(pca.score_samples(frame))["log_likelihood"], EXPECTED.score_samples(X))
    restored = engine.collect(pca.inverse_transform(pca.transform(frame)))
    assert_allclose(restored[NAMES], EXPECTED.inverse_transform(EXPECTED.transform(X)))


def test_bad_input_gives_the_usual_error_on_the_driver(engine):
    rows = X.copy()
    rows[1203, 1] = np.nan
    frame = engine.frame(table_of(rows, PC1=["taken"] * len(X)))
    with pytest.raises(ValueError, match=r"^In (partition 4|one block .*): .*NaN, .* at row 3, column 'b.c'"):
        PCA(2).fit(frame)
    with pytest.raises(ValueError, match="The input has a column 'PC1'"):
        PCA(2).fit(pl.DataFrame(X, NAMES)).transform(frame)
    with pytest.raises(ValueError, match="has no rows"):
        PCA(2).fit(frame.limit(0))


def test_the_bits_do_not_depend_on_a_task_that_is_slow_and_dies_once(engine, tmp_path):
    driver = os.getpid()

    def dying_once(rows):
        if os.getpid() != driver and len(rows) == 1 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            time.sleep(0.5)
            os._exit(1)
        return rows

    source = read(engine.frame(table_of(X))).map(dying_once)
    retried = PCA(2).fit(source)
    assert (tmp_path / "died").exists()
    assert_allclose(retried.explained_variance_, EXPECTED.explained_variance_)
    assert_array_equal(retried.components_, PCA(2).fit(source).components_)


def test_spark_ml_vectors_merged_in_several_rounds(engine, monkeypatch):
    if not isinstance(engine, Spark):
        pytest.skip("It is about Spark.")
    from pyspark.ml.feature import PCA as SparkPCA
    from pyspark.ml.linalg import Vectors, VectorUDT

    monkeypatch.setattr("pca_gpu.sources.engines.spark.NARROW_ROUNDS", (2, 2))
    rows = np.where(X[:132] > 50, X[:132], 0)
    vectors = [Vectors.dense(row) if row[0] else Vectors.sparse(4, dict(enumerate(row))) for row in rows]
    numbered = engine.session.sparkContext.parallelize(enumerate(vectors), 5)
    frame = numbered.toDF(["id", "features"]).cache()
    pca = PCA(2).fit(frame)
    theirs = SparkPCA(k=2, inputCol="features").fit(frame.coalesce(1))
    assert_allclose(pca.explained_variance_ratio_, theirs.explainedVariance)
    assert_allclose(pca.diagnose(frame)["t2"], pca.diagnose(rows)["t2"])
    scores = pca.transform(frame.coalesce(1))
    assert scores.schema["features"].dataType == VectorUDT()
    assert_allclose([row.features for row in scores.collect()], ReferencePCA(2).fit_transform(rows), atol=1e-10)
    with pytest.raises(ValueError, match="row 2, column 'features' has no vector"):
        PCA(2).fit(frame.selectExpr("if(id = 2, null, features) as features"))
    beside_nulls = frame.selectExpr("if(id = 2, null, features) as other", "features").coalesce(1)
    scores = PCA(2).fit_transform(read(beside_nulls, columns="features"))
    assert [row.other for row in scores.collect()] == [*vectors[:2], None, *vectors[3:]]


def test_ray_gives_a_task_a_gpu_only_if_asked(engine):
    if not isinstance(engine, Ray):
        pytest.skip("It is about Ray.")
    gpu_ids = engine.ray.get_gpu_ids
    source = read(engine.ray.data.from_numpy(X))
    for device, expected in ("auto", 0), ("cuda", 1):
        assert for_device(source, device).reduce(lambda _: len(gpu_ids()), max) == expected


def test_the_guide(engine, tmp_path, capfd):
    (tmp_path / "page.md").write_text(guide_section(engine.heading))
    run_page(tmp_path / "page.md", capfd)

"""What Spark and Ray share, on an engine that runs in this process, so that many cases are quick to try."""

from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from pca_gpu import PCA
from pca_gpu.sources.engines.tables import EngineTable, WorkerRows, pickled
from pca_gpu.sources.read_options import ReadOptions

cloudpickle = pytest.importorskip("cloudpickle")
rng = np.random.default_rng(0)
COUNTS = rng.poisson(rng.gamma(1, 5, (90, 6))).astype(float)
WEIGHTS = rng.integers(0, 4, len(COUNTS))


class InProcess(EngineTable):
    """Its frame is a list of Arrow tables."""

    gpu = None

    def head(self, n_rows):
        return pa.concat_tables(self.frame)[:n_rows]

    def results(self, work, names, merge=None):
        work = cloudpickle.loads(cloudpickle.dumps(work))
        return (pickled(work, WorkerRows(table.select(names), "a part", self.gpu)) for table in self.frame)

    def derived(self, work, added):
        return pa.concat_tables(work(WorkerRows(table, "a part", self.gpu)) for table in self.frame)


def opened(rows, cuts=(40,), **others):
    table = pa.table({"v": list(rows), **others})
    parts = [table[start:stop] for start, stop in pairwise([0, *sorted(cuts), len(rows)])]
    source = InProcess(parts, ReadOptions())
    source.reopen = lambda **options: pytest.fail("Nothing here needs it opened again.")
    return source


@settings(max_examples=40)
@given(
    cuts=st.sets(st.integers(1, len(COUNTS) - 1), max_size=4),
    parameters=st.sampled_from(
        [
            {},
            {"svd_solver": "full"},
            {"svd_solver": "arpack"},
            {"normalize": "pearson"},
            {"normalize": "total", "log1p": True, "standardize": True, "clip": 2},
            *({"missing": rule} for rule in ("drop", "mean", "pairwise", "em")),
        ]
    ),
)
def test_weights_in_the_blocks_count_as_an_array_of_them_does(cuts, parameters):
    rows = COUNTS.copy()
    if "missing" in parameters:
        rows[::7, 2] = np.nan
    pca = PCA(2, **parameters).fit(opened(rows, cuts, w=WEIGHTS), sample_weight="w")
    expected = PCA(2, **parameters).fit(rows, sample_weight=WEIGHTS)
    assert pca.n_samples_ == expected.n_samples_
    assert_allclose(pca.explained_variance_, expected.explained_variance_, rtol=1e-3 if pca.missing == "em" else 1e-8)


def test_a_wide_batch_keeps_its_weights():
    rows = rng.normal(size=(len(WEIGHTS), 5000))
    pca = PCA(2, memory_limit="64MB")
    with pytest.raises(MemoryError):  # rather than hold the rows without them
        pca.partial_fit(opened(rows, w=WEIGHTS), sample_weight="w")


def test_a_row_of_no_weight_still_gets_scores():
    pca = PCA(2)
    scores = pca.fit_transform(opened(COUNTS, w=WEIGHTS), sample_weight="w")
    assert scores["w"].to_pylist() == WEIGHTS.tolist()
    assert_allclose(scores["v"].to_pylist(), pca.transform(COUNTS), atol=1e-10)


def test_a_task_uses_the_gpu_that_it_was_given_if_there_is_one(device):
    source = opened(COUNTS)
    source.gpu = "cuda:0" if device == "cuda" else "cuda:99"
    pca = PCA(2).fit(source)
    assert pca.plan_.device == {"cpu": "cpu", "cuda": "cuda:0"}[device]
    assert_allclose(pca.transform(source)["v"].to_pylist(), PCA(2, device="cpu").fit_transform(COUNTS), atol=1e-8)
    assert PCA(2, device="cpu").fit(source).plan_.device == "cpu"


def test_bad_partitions_are_named():
    many = np.tile(COUNTS, (12, 1))
    with pytest.raises(ValueError, match="In a part: The vectors have 5 numbers, and the first rows 6"):
        PCA(2).fit(opened([*many, *COUNTS[:, :5]], [len(many)]))
    with pytest.raises(ValueError, match=r"In a part: The weight at .*row 49, column 'w' is -1"):
        PCA(2).fit(opened(COUNTS, w=[*WEIGHTS[:-1], -1]), sample_weight="w")

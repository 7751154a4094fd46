"""A model's marks of a missing value hold for input that is no file."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array

from pca_gpu import PCA, read
from pca_gpu.backends import open_backend
from pca_gpu.core.arrays import to_host
from tests.reference import planted, with_holes

pd = pytest.importorskip("pandas")
GAPPY = with_holes(np.rint(planted(60, 5) * 10 + 200), 0.1)
MARKED = np.nan_to_num(GAPPY, nan=-999)
SCORES = PCA(2, missing="mean").fit_transform(GAPPY)
KINDS = {
    "array": lambda rows: rows,
    "integers": lambda rows: rows.astype(np.int16),
    "list": np.ndarray.tolist,
    "masked": lambda rows: np.ma.masked_where((rows == -999) & (np.arange(5) == 0), rows),
    "frame": pd.DataFrame,
    "sparse": csr_array,
    "stream": lambda rows: iter(np.split(rows, 3)),
    "dask": lambda rows: pytest.importorskip("dask.array").from_array(rows, (20, 5)),
    "read": read,
    "stream with other marks": lambda rows: read(iter(np.split(rows, 3)), na_values=-5),
}


def fitted(missing="mean", **params):
    return PCA(2, missing=missing, **params).fit(read(MARKED, na_values=[-999, "Offline"]))


@pytest.mark.parametrize("kind", KINDS)
def test_a_mark_is_a_gap_in_any_input(kind):
    rows = MARKED.copy()
    assert_allclose(fitted().transform(KINDS[kind](rows)), SCORES, atol=1e-10)
    twice = PCA(2, missing="mean").fit(np.vstack([GAPPY, GAPPY]))
    assert_allclose(fitted().partial_fit(KINDS[kind](rows)).explained_variance_, twice.explained_variance_)
    assert_array_equal(rows, MARKED)


def test_on_each_device(device):
    scores = fitted(device=device).transform(open_backend(device).put(MARKED))
    assert_allclose(to_host(scores), SCORES, atol=1e-10)


def test_the_other_methods():
    pca = fitted()
    assert_allclose(pca.impute(MARKED), pca.impute(GAPPY))
    assert_allclose(pca.score_samples(MARKED), pca.score_samples(GAPPY))
    assert pca.diagnose(MARKED).equals(pca.diagnose(GAPPY))
    index = [f"run {row}" for row in range(60)]
    assert pca.diagnose(pd.DataFrame(MARKED, index)).equals(pca.diagnose(pd.DataFrame(GAPPY, index)))


def test_marks_are_found_before_a_function_changes_them():
    pca = PCA(2, missing="mean").fit(read(MARKED, na_values=-999).map(np.square))
    expected = PCA(2, missing="mean").fit_transform(GAPPY**2)
    assert_allclose(pca.transform(read(MARKED).map(np.square)), expected, atol=1e-8)


def test_projected_cells():
    anndata = pytest.importorskip("anndata")
    from pca_gpu.anndata import project

    genes = list("abcde")
    pca = PCA(2, missing="mean").fit(read(pd.DataFrame(MARKED, columns=genes), na_values=-999))
    cells = anndata.AnnData(MARKED, var=pd.DataFrame(index=genes))
    assert_allclose(project(cells, pca), SCORES, atol=1e-4)


def test_refusals():
    complete = np.nan_to_num(GAPPY, nan=200)
    row, column = np.argwhere(np.isnan(GAPPY))[0]
    with pytest.raises(ValueError, match=rf"row {row}, column {column}\b(?! \(after)"):
        PCA(2).fit(read(complete, na_values=-999)).transform(MARKED)
    with pytest.raises(ValueError, match="sparse matrix leaves out"):
        PCA(2).fit(read(complete, na_values=0)).transform(csr_array(complete))

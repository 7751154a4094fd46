"""Files through the estimator: the same model as from the array, and errors that say where."""

import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose

from pca_gpu import PCA, read

pl = pytest.importorskip("polars")

WRITERS = {"csv": pl.DataFrame.write_csv, "parquet": pl.DataFrame.write_parquet}


def data(n_rows, n_features):
    return np.random.default_rng(0).normal(size=(n_rows, n_features)) * np.geomspace(5, 0.1, n_features) + 100


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize(
    ("shape", "solver"), [((90, 8), "auto"), ((90, 8), "full"), ((90, 60), "arpack"), ((20, 900), "auto")]
)
def test_shards_fit_as_the_array_does(tmp_path, suffix, shape, solver):
    matrix = data(*shape)
    frame = pl.DataFrame(matrix).with_row_index("id")
    WRITERS[suffix](frame[:7], tmp_path / f"2.{suffix}")
    WRITERS[suffix](frame[7:, ::-1], tmp_path / f"10.{suffix}")
    model = PCA(3, svd_solver=solver, device="cpu").fit(str(tmp_path / f"*.{suffix}"))
    left, singular, _ = np.linalg.svd(matrix - matrix.mean(axis=0), full_matrices=False)
    assert_allclose(model.singular_values_, singular[:3], rtol=1e-8)
    assert_allclose(
        np.abs(model.transform(tmp_path)), np.abs(left * singular)[:, :3], atol=1e-3 if solver == "arpack" else 1e-8
    )
    assert list(model.unused_columns_) == ["id"]


def test_a_gap_is_located_or_dropped(tmp_path):
    (tmp_path / "1.csv").write_text("a,b\n1.5,2\n0.5,4\n")
    (tmp_path / "2.csv").write_text("b,a\n3,2.5\n\nOffline,1\n")
    source = read(tmp_path, na_values="Offline")
    with pytest.raises(ValueError, match=r"2\.csv, line 4, column 'b'") as raised:
        PCA(device="cpu").fit(source)
    assert raised.traceback and not [thread for thread in threading.enumerate() if "pca_gpu" in thread.name]
    assert_allclose(PCA(missing="drop", device="cpu").fit(source).mean_, [1.5, 3])

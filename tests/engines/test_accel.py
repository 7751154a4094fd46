"""scikit-learn's own PCA, under the patch."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_matrix
from sklearn.decomposition import PCA

import pca_gpu

ROOT = Path(__file__).parents[2]
X = np.random.default_rng(0).normal(size=(600, 60)) * np.linspace(1.5, 1, 60)  # too flat for a randomised solver


@pytest.fixture
def patched():
    pca_gpu.patch_sklearn()
    yield
    pca_gpu.unpatch_sklearn()


def outcome(parameters, rows):
    """The fitted attributes and the scores, or the error."""
    pca = PCA(**parameters)
    try:
        return {"scores": pca.fit_transform(rows), **vars(pca)}
    except (ValueError, TypeError) as error:
        return {"error": repr(error)}


def run_accel(*arguments, cwd):
    command = [sys.executable, "-m", "pca_gpu.accel", *arguments]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PCA_GPU_WARM": "0"}
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


def test_scikit_learns_own_tests_pass(tmp_path):
    ran = run_accel("-m", "pytest", "-q", "--pyargs", "sklearn.decomposition.tests.test_pca", cwd=tmp_path)
    assert ran.returncode == 0, ran.stdout


def test_a_class_that_was_imported_before_computes_exactly_until_unpatched():
    def error():
        variances = PCA(5, svd_solver="randomized", random_state=0).fit(X).explained_variance_
        return np.abs(variances / np.linalg.eigvalsh(np.cov(X.T))[:-6:-1] - 1).max()

    before = dict(vars(PCA))
    pca_gpu.patch_sklearn()
    pca_gpu.patch_sklearn()
    patched_error = error()
    pca_gpu.unpatch_sklearn()
    assert patched_error < 1e-12 < 1e-4 < error()
    assert vars(PCA) == before


@settings(max_examples=120)
@given(
    n_components=st.sampled_from([None, 0, 3, 11, 12, 13, 0.7, "mle"]),
    svd_solver=st.sampled_from(["auto", "full", "covariance_eigh", "arpack"]),
    whiten=st.booleans(),
    kind=st.sampled_from([np.asarray, np.float32, np.asfortranarray, csr_matrix, pd.DataFrame, np.int16]),
)
def test_attributes_dtypes_and_errors_are_the_originals(kind, **parameters):
    rows = kind(X[:200, :12] * np.arange(20, 8, -1) ** 2)
    expected = outcome(parameters, rows)
    pca_gpu.patch_sklearn()
    found = outcome(parameters, rows)
    pca_gpu.unpatch_sklearn()
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert np.asarray(found[name]).dtype == np.asarray(value).dtype, name
        if np.asarray(value).dtype.kind == "f":
            tolerance = 1e-3 if kind is np.float32 else 1e-9
            assert_allclose(found[name], value, atol=tolerance * np.abs(value).max(initial=0), err_msg=name)
        else:
            assert_array_equal(found[name], value)


def test_scores_keep_their_digits_beside_a_large_mean(patched):
    rows = (X[:, :8] * np.arange(1, 9) + 10_000).astype("float32")
    centred = rows - rows.mean(axis=0, dtype=float)
    left, singular_values, _ = np.linalg.svd(centred, full_matrices=False)
    assert_allclose(np.abs(PCA(3).fit_transform(rows)), np.abs(left * singular_values)[:, :3], atol=1e-4)


@pytest.mark.filterwarnings("ignore")
def test_constant_columns_and_bad_values(patched):
    rows = np.column_stack([X[:, :3], np.ones(len(X))])
    pca = PCA(whiten=True)
    assert np.isfinite(pca.fit_transform(rows)).all()
    assert np.isfinite(pca.get_precision()).all()
    assert not PCA(1).fit(np.ones((5, 3))).explained_variance_.any()
    with pytest.raises(ValueError, match="PCA does not accept missing values"):
        PCA().fit([[0, 1], [np.nan, 2]])


def test_a_pickle_needs_none_of_our_code(patched):
    assert b"pca_gpu" not in pickle.dumps(PCA(2).fit(X))


def test_a_script_runs_as_under_python(tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "job/helper.py").write_text("from sklearn.decomposition import PCA")
    (tmp_path / "job/script.py").write_text(
        "import sys, pca_gpu, helper\n"
        "patched = helper.PCA._fit_full\n"
        "pca_gpu.unpatch_sklearn()\n"
        "print(__name__, sys.argv, helper.PCA._fit_full is not patched)\n"
        "sys.exit(3)\n"
    )
    ran = run_accel("job/script.py", "-k", "2", cwd=tmp_path)
    assert (ran.returncode, ran.stdout) == (3, "__main__ ['job/script.py', '-k', '2'] True\n")
    assert "There is no script 'gone.py'" in run_accel("gone.py", cwd=tmp_path).stderr

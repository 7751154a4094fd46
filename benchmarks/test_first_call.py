"""A new process under default settings, with nothing compiled: its first call, a plain loop, and a grid search."""

import os
import subprocess
import sys
import tempfile

import numpy as np
import pytest

from benchmarks import data
from benchmarks.conftest import OURS

PROGRAM = """
import sys, time, numpy
from {} import PCA
X = numpy.load(sys.argv[1])
pca = PCA(int(sys.argv[2]))
started = time.perf_counter()
pca.fit_transform(X)
print(time.perf_counter() - started, *pca.explained_variance_)
"""
LOOP = """
import sys, time, numpy
from {} import PCA
X = numpy.load(sys.argv[1])
times = []
for _ in range(40):
    started = time.perf_counter()
    pca = PCA(int(sys.argv[2])).fit(X)
    times.append(time.perf_counter() - started)
print(numpy.median(times), *pca.explained_variance_)
"""
SEARCH = """
import sys, time, numpy
from sklearn.model_selection import GridSearchCV
from {} import PCA
X = numpy.load(sys.argv[1])
scoring = lambda pca, X, y=None: pca.explained_variance_ratio_.sum()
search = GridSearchCV(PCA(), dict(n_components=range(1, int(sys.argv[2]) + 1)), scoring=scoring, n_jobs=2).fit(X)
print(search.cv_results_["mean_fit_time"][-3:].mean(), *search.best_estimator_.explained_variance_)
"""
MODULES = {OURS: "pca_gpu", "scikit-learn": "sklearn.decomposition"}
ROUNDS = 3
SLACK_SECONDS = 0.03  # the target is to be within this, or within a tenth
CASES = [
    (10_000, 100, 10, "float32"),
    (100_000, 50, 5, "float64"),
    (20_000, 384, 32, "float32"),
    (70_000, 784, 50, "float32"),
    (5_000_000, 16, 4, "float32"),
    (750_000, 256, 32, "float32"),
    (1_000, 20_000, 10, "float32"),
]


def run_as_new(command, folder):
    """The words that a command prints, when it has default settings and finds no compiled kernel."""
    environment = {name: value for name, value in os.environ.items() if name != "PCA_GPU_WARM"}
    environment["NUMBA_CACHE_DIR"] = tempfile.mkdtemp(dir=folder)
    return subprocess.check_output(command, env=environment).split()


def timed(program, X, k, folder, rounds):
    """Each library's least time for a program that prints a time and the variances; and its error."""
    np.save(path := folder / "rows.npy", X)
    exact = data.eigenvalues(X, k)
    seconds = dict.fromkeys(MODULES, np.inf)
    errors = {}
    for _ in range(rounds):
        for name, module in MODULES.items():
            command = [sys.executable, "-c", program.format(module), path, str(k)]
            taken, *variances = map(float, run_as_new(command, folder))
            seconds[name] = min(seconds[name], taken)
            errors[name] = float(np.abs(variances / exact - 1).max())
    path.unlink()
    assert errors[OURS] <= 1e-5
    return seconds, errors


@pytest.mark.parametrize(("n", "d", "k", "dtype"), CASES)
def test_first_fit_transform(record, tmp_path, n, d, k, dtype):
    seconds, errors = timed(PROGRAM, data.dense(n, d, dtype), k, tmp_path, ROUNDS)
    theirs = seconds["scikit-learn"]
    target = round(theirs / max(1.1 * theirs, theirs + SLACK_SECONDS), 2)
    record(f"first fit_transform, {n:,} x {d:,} {dtype}, k={k}", target, seconds, errors, "scikit-learn")


@pytest.mark.parametrize(
    ("n", "d", "k", "target"), [(2_000_000, 14, 4, 4), (500_000, 56, 8, 2.5), (100_000, 300, 20, 2)]
)
def test_plain_loop(record, tmp_path, n, d, k, target):
    timings = timed(LOOP, data.dense(n, d), k, tmp_path, rounds=1)
    record(f"median of 40 fits in a plain loop, {n:,} x {d}, k={k}", target, *timings, "scikit-learn")


def test_plain_loop_of_gpt2_embeddings(record, tmp_path):
    timings = timed(LOOP, data.gpt2_embeddings(), 64, tmp_path, rounds=1)
    record("median of 40 fits in a plain loop, GPT-2's token embeddings, k=64", 2, *timings, "scikit-learn")


def test_grid_search(record, tmp_path):
    timings = timed(SEARCH, data.dense(500_000, 56), 12, tmp_path, rounds=1)
    record("the last fits of a grid search in two workers, 500,000 x 56", None, *timings, "scikit-learn")

"""Data with more columns than rows: genotypes in memory and in PLINK files, and `partial_fit`."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.decomposition import IncrementalPCA

from benchmarks import data
from benchmarks.test_memory import BOUND_MB
from pca_gpu import PCA

K = 10  # three components are populations, and the others are noise
MOST_BYTES_PER_VARIANT = 1000  # for its name and its components; 2,000 calls take twice that even as bytes
FIT_AND_SCORE = """
import re, sys
from pathlib import Path

def megabytes(field):
    return int(re.search(field + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1]) // 1024

import bed_reader, numba
from pca_gpu import PCA
before = megabytes("VmRSS")
model = PCA(10, standardize="binomial", missing="mean", device="cpu").fit(sys.argv[1])
fitting = megabytes("VmHWM") - before
print(model.n_features_in_, len(model.transform(sys.argv[1])), fitting, megabytes("VmHWM") - before)
"""


def standardised(calls, binomial):
    """In place, in the dtype of `calls`."""
    gaps = np.isnan(calls)
    has_gaps = gaps.any()
    mean = np.nanmean(calls, axis=0) if has_gaps else calls.mean(axis=0)
    calls -= mean
    if binomial:
        calls /= np.sqrt(mean * (1 - mean / 2))
    if has_gaps:
        calls[gaps] = 0
    return calls


def by_numpy(calls, binomial=False):
    """The eigenvalues and components, from the Gram matrix. It overwrites `calls`."""
    rows = standardised(calls, binomial)
    values, vectors = np.linalg.eigh(rows @ rows.T)
    values = values[: -K - 1 : -1]
    return values / (len(rows) - 1), vectors[:, : -K - 1 : -1].T @ rows / np.sqrt(values)[:, None]


def error_against(calls, binomial=False):
    exact = data.eigenvalues(standardised(calls.astype("f8"), binomial), K)
    return lambda fitted: np.abs(
        (fitted[0] if isinstance(fitted, tuple) else fitted.explained_variance_) / exact - 1
    ).max()


@pytest.mark.parametrize(("missing_share", "missing", "target"), [(0, "raise", 1.2), (0.02, "mean", 1)])
def test_genotypes_in_memory(race, missing_share, missing, target):
    calls = data.genotypes(2_000, 20_000, missing_share)
    race(
        f"fit genotypes 2,000 x 20,000, {missing_share:.0%} missing, k={K}",
        lambda: PCA(K, missing=missing, device="cpu").fit(calls),
        {"NumPy's Gram matrix and eigh": lambda: by_numpy(calls.copy())},
        error_against(calls),
        1e-5,
        target,
    )


def test_a_bed_file(race, tmp_path):
    bed_reader = pytest.importorskip("bed_reader")
    calls = data.genotypes(2_000, 50_000, 0.02)
    path = tmp_path / "cohort.bed"
    bed_reader.to_bed(path, calls)
    error = error_against(calls, binomial=True)
    del calls
    race(
        f"fit a .bed file of 2,000 x 50,000, 2% missing, k={K}",
        lambda: PCA(K, standardize="binomial", missing="mean", device="cpu").fit(path),
        {"bed-reader + NumPy's Gram matrix": lambda: by_numpy(bed_reader.open_bed(path).read(), binomial=True)},
        error,
        1e-5,
        3,
    )


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads the peak from /proc")
def test_peak_memory_as_variants_grow(report, tmp_path):
    """With one file for each chromosome."""
    bed_reader = pytest.importorskip("bed_reader")
    peaks = []
    for chromosome in range(1, 9):
        calls = data.genotypes(2_000, 25_000, 0.02, seed=chromosome)
        names = {"sid": [f"rs{chromosome}{number:06}" for number in range(25_000)]}
        bed_reader.to_bed(tmp_path / f"chr{chromosome}.bed", calls, names)
        if chromosome in (2, 8):
            printed = subprocess.run([sys.executable, "-c", FIT_AND_SCORE, tmp_path], capture_output=True, check=True)
            n_variants, n_scores, fitting, peak = map(int, printed.stdout.split())
            assert (n_variants, n_scores) == (25_000 * chromosome, 2_000)
            report(f"Peak memory above the imports, .bed 2,000 x {n_variants:,}: {fitting} MB, {peak} MB with scores")
            peaks.append(peak)
    assert peaks[0] < BOUND_MB
    assert 1e6 * (peaks[1] - peaks[0]) < MOST_BYTES_PER_VARIANT * 150_000


@pytest.mark.parametrize("memory_limit", [None, "150MB"])
def test_partial_fit(race, memory_limit):
    """IncrementalPCA is not exact, as its error shows. Under the limit, most of the rows go to disk."""
    X = data.dense(1_000, 50_000, strength=30)

    def in_batches(model):
        for batch in np.split(X, 10):
            model.partial_fit(batch)
        _ = model.components_  # which solves
        return model

    race(
        f"partial_fit 1,000 x 50,000 in batches of 100, k={K}" + f", memory_limit={memory_limit}" * bool(memory_limit),
        lambda: in_batches(PCA(K, memory_limit=memory_limit, device="cpu")),
        {"IncrementalPCA": lambda: in_batches(IncrementalPCA(K))},
        data.eigenvalue_error(data.eigenvalues(X, K)),
        1e-5,
        15,
    )

"""Worst relative eigenvalue errors on hard inputs, with default settings, beside the peers'."""

import numpy as np
import pytest

from benchmarks import peers
from pca_gpu import PCA
from tests.reference import planted, reference

CASES = {
    "float32, spread 1, offset 1e2": (lambda: planted(200_000, 20, 0.9, "f4", 1e2), 20),
    "float32, spread 1, offset 1e5": (lambda: planted(200_000, 20, 0.9, "f4", 1e5), 20),
    "float32 near 1e-25": (lambda: (planted(50_000, 20) * 1e-25).astype("f4"), 20),
    "float64, singular values 1 to 1e-6": (lambda: planted(50_000, 20, np.logspace(0, -6, 20)), 20),
    "float64, column scales 1e12 apart": (lambda: planted(50_000, 13) * np.logspace(0, 12, 13), 13),
    "int64 timestamps near 1.7e12": (lambda: (planted(50_000, 5) * 1e3).astype("i8") + 1_700_000_000_000, 5),
    "float32 noise, 500 x 10,000, k=50": (lambda: np.random.default_rng(0).standard_normal((500, 10_000), "f4"), 50),
}


def worst_error(pca, X, exact):
    try:
        return np.abs(pca.fit(X).explained_variance_ / exact - 1).max()
    except RuntimeError:
        return np.nan


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_accuracy(report):
    libraries = {"pca_gpu": PCA, **peers.LIBRARIES}
    report(f"\n| input | {' | '.join(libraries)} |\n|" + " --- |" * (1 + len(libraries)))
    for name, (make, k) in CASES.items():
        X = make()
        exact = reference(X, graded=len(X) > X.shape[1]).variances[:k]
        errors = [worst_error(kind(k), X, exact) for kind in libraries.values()]
        report(f"| {name} | {' | '.join('fails' if np.isnan(error) else f'{error:.0e}' for error in errors)} |")
        assert errors[0] <= (1e-5 if X.dtype == "f4" else 1e-8)

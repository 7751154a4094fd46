"""Many rows and many columns: block Lanczos on the data itself, one pass for each step."""

import operator
from dataclasses import replace
from functools import partial

import numpy as np

from pca_gpu.backends.base import Centring, Precision
from pca_gpu.core.arrays import Array, Floats
from pca_gpu.passes.data import Data
from pca_gpu.solvers.budget import Budget
from pca_gpu.solvers.lanczos import leading_eigenpairs
from pca_gpu.solvers.problem import EIGH_ERROR, Eigenpairs, Problem, Spectrum, centring_for
from pca_gpu.solvers.symmetric import RESIDUAL_SHARE

FLOAT32_ERROR = 3e-7  # of a product, relative to the largest singular value


def solve(problem: Problem, data: Data, precision: Precision, budget: Budget, block: int) -> Spectrum:
    """The spectrum, in stages. Each finds the eigenvalues that stand clear of its largest one's rounding error, and
    the next works in the space that is left.
    """
    centring = centring_for(problem.moments, problem.options)
    size, tolerance = problem.n_live, RESIDUAL_SHARE * problem.accuracy.tolerance
    values, vectors, residuals = np.empty(0), np.empty((0, size)), np.empty(0)

    def apply(rows: Floats) -> Floats:
        columns = np.ascontiguousarray(problem.on_all_columns(rows).T, precision)
        return data.reduce(partial(_scatter_times, centring, columns), operator.add)[problem.live].T

    def n_wanted(found: Floats) -> int:
        return max(1, problem.n_needed(np.concatenate([values, found])) - len(values))

    def clear(found: Floats) -> Array:
        return EIGH_ERROR * found[0] <= tolerance * found

    def null(found: Floats) -> bool:
        return len(values) > 0 and found[0] <= problem.null_floor(values[0]) / 100

    def residual_bound(found: Floats) -> float:
        # What will be deflated must be right to the last digit.
        return 1 if null(found) else tolerance if precision == "float32" or clear(found).all() else 0

    while size:
        with data.backend.light_algebra():
            stage = leading_eigenpairs(apply, n_wanted, residual_bound, vectors, problem.rng, budget, block)
        if precision == "float32":
            rounding = FLOAT32_ERROR * np.sqrt(stage.values[0] * stage.values)
            spectrum = problem.spectrum(replace(stage, uncertainty=stage.uncertainty + rounding))
            # float32 is too coarse to call anything null, or to measure what little variance may be left.
            coarse = not spectrum.values.all() or spectrum.tail < 1e-3 * problem.total
            return replace(spectrum, error=1.0) if coarse else spectrum
        last = null(stage.values) or clear(stage.values).all()
        count = len(stage.values) if last else np.count_nonzero(clear(stage.values))
        # One more product makes the small entries accurate at their own scale, as deflation needs.
        directions = stage.vectors if last else _orthonormal_in_order(apply(stage.vectors[:count]), vectors)
        values, vectors = np.concatenate([values, stage.values[:count]]), np.concatenate([vectors, directions])
        residuals = np.concatenate([residuals, np.asarray(stage.uncertainty)[:count]])
        if last:
            return problem.spectrum(replace(stage, values=values, vectors=vectors, uncertainty=residuals))
    return problem.spectrum(Eigenpairs(values, vectors, 0))  # every column is constant


def _orthonormal_in_order(rows: Floats, earlier: Floats) -> Floats:
    """Gram-Schmidt, which unlike a Householder QR leaves small entries their relative accuracy."""
    basis = np.concatenate([earlier, rows])
    for i in range(len(earlier), len(basis)):
        for _ in range(3):  # the earlier directions can outweigh this one by more than float64 resolves
            basis[i] -= (basis[:i] @ basis[i]) @ basis[:i]
            basis[i] /= np.abs(basis[i]).max()
        basis[i] /= np.linalg.norm(basis[i])
    return basis[len(earlier) :]


def _scatter_times(centring: Centring, vectors: Floats, data: Data) -> Floats:
    return data.backend.normal_product(data.blocks(), centring, vectors)

"""Many rows and many columns: block Lanczos on the data itself, one pass for each step."""

import operator
from dataclasses import replace
from functools import partial

import numpy as np

from pca_gpu.backends.base import Centring
from pca_gpu.core.arrays import Array, Floats, namespace, to_host
from pca_gpu.core.precision import Precision
from pca_gpu.passes.data import Data
from pca_gpu.solvers.budget import Budget
from pca_gpu.solvers.lanczos import Goal, Operator, leading_eigenpairs
from pca_gpu.solvers.problem import EIGH_ERROR, Eigenpairs, Problem, Spectrum, centring_for
from pca_gpu.solvers.symmetric import RESIDUAL_SHARE

FLOAT32_ERROR = 3e-7  # of a product, relative to the largest singular value
FLOAT32_SQUARES = (1e-25, 1e25)  # a column's, within which float32 products neither underflow nor overflow
FLOAT32_MEAN = 3  # standard deviations; a sparse product with a larger mean in it cancels too many of float32's digits


def suits_float32(problem: Problem, data: Data) -> bool:
    moments = problem.moments
    squares = moments.squares[problem.live]
    in_range = ((squares > FLOAT32_SQUARES[0]) & (squares < FLOAT32_SQUARES[1]) | (squares == 0)).all()
    if data.source.density is None or not problem.options.center:
        return bool(in_range)
    return bool(in_range and (moments.count * moments.mean[problem.live] ** 2 <= FLOAT32_MEAN**2 * squares).all())


def solve(problem: Problem, data: Data, precision: Precision, budget: Budget, block: int) -> Spectrum:
    """The spectrum, in stages. Each finds the eigenvalues that stand clear of its largest one's rounding error, and
    the next works in the space that is left.
    """
    backend, xp = data.backend, data.backend.xp
    centring = centring_for(problem.moments, problem.options).moved(backend.put)
    size = problem.n_live
    live = slice(None) if size == len(problem.live) else backend.put(np.flatnonzero(problem.live))
    tolerance = RESIDUAL_SHARE * problem.accuracy.tolerance
    values, vectors, residuals = np.empty(0), xp.empty((0, size)), np.empty(0)

    def apply(rows: Array) -> Array:
        columns = xp.ascontiguousarray(problem.on_all_columns(rows).T, precision.real)
        return data.reduce(partial(_scatter_times, centring, columns), operator.add)[live].T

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
        with backend.light_algebra():
            goal = Goal(n_wanted, residual_bound)
            stage = leading_eigenpairs(Operator(apply, vectors, backend), goal, problem.rng, budget, block)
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
        values, vectors = np.concatenate([values, stage.values[:count]]), xp.concatenate([vectors, directions])
        residuals = np.concatenate([residuals, np.asarray(stage.uncertainty)[:count]])
        if last:
            return problem.spectrum(replace(stage, values=values, vectors=vectors, uncertainty=residuals))
    return problem.spectrum(Eigenpairs(values, vectors, 0))  # every column is constant


def _orthonormal_in_order(rows: Array, earlier: Array) -> Array:
    """Gram-Schmidt, which unlike a Householder QR leaves small entries their relative accuracy."""
    xp = namespace(rows)
    basis = xp.concatenate([earlier, rows])
    for i in range(len(earlier), len(basis)):
        for _ in range(3):  # the earlier directions can outweigh this one by more than float64 resolves
            basis[i] -= (basis[:i] @ basis[i]) @ basis[:i]
            basis[i] /= abs(basis[i]).max()
        basis[i] /= xp.sqrt(basis[i] @ basis[i])
    return basis[len(earlier) :]


def _scatter_times(centring: Centring, vectors: Array, data: Data) -> Array:
    product = data.backend.normal_product(data.blocks(), centring, vectors)
    return product if data.is_whole else to_host(product)

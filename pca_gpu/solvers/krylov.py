"""Many rows and many columns: block Lanczos on the data itself, one pass for each step."""

from dataclasses import replace

import numpy as np
from scipy.sparse import csr_array, vstack

from pca_gpu.core.accuracy import EIGH_ERROR, RESIDUAL_SHARE, in_float32_range
from pca_gpu.core.arrays import Array, Floats, namespace
from pca_gpu.core.blocks import Block
from pca_gpu.core.linalg import Eigenpairs
from pca_gpu.core.maps import Centring, centring_for
from pca_gpu.core.precision import Precision
from pca_gpu.passes.accumulate import normal_product
from pca_gpu.passes.rows import Rows
from pca_gpu.solvers.lanczos import Budget, Goal, Operator, leading_eigenpairs
from pca_gpu.solvers.problem import Problem
from pca_gpu.solvers.spectrum import Spectrum, spectrum_of

FLOAT32_ERROR = 3e-7  # of a product, relative to the largest singular value
FLOAT32_TAIL = 1e-3  # of the total variance: the least that float32 products can measure what is left over to
SMALL_CELLS = 1 << 23  # up to here, float64 components are converged as far as a direct solver would take them
FLOAT32_MEAN = 3  # standard deviations; a sparse product with a larger mean in it cancels too many of float32's digits
SURELY_NULL = 100  # times under the null floor, a whole stage's eigenvalues need no more steps
TRANSPOSING_BYTES = 36  # for each stored value, while a transposed copy is made
SHORT_SIDE_RATIO = 1e-5  # of an eigenvalue to the largest, or to the mean's square; smaller ones lose digits there


def suits_float32(problem: Problem, rows: Rows) -> bool:
    """Whether float32 products would stay in range, and would not lose a sparse column's digits to its mean."""
    moments = problem.moments
    squares = moments.squares[problem.live]
    in_range = in_float32_range(np.sqrt(squares))
    if rows.source.density is None or not problem.options.center:
        return in_range
    return bool(in_range and (moments.count * moments.mean[problem.live] ** 2 <= FLOAT32_MEAN**2 * squares).all())


def float32_may_resolve(least_ratio: float, tail_share: float, tolerance: float) -> bool:
    """Whether `_in_float32` would pass a spectrum whose least wanted eigenvalue is `least_ratio` of its largest."""
    return FLOAT32_ERROR / least_ratio**0.5 <= (1 - RESIDUAL_SHARE) * tolerance and tail_share >= FLOAT32_TAIL


def solve(problem: Problem, rows: Rows, precision: Precision, budget: Budget, block: int) -> Spectrum:
    """Iterate on the live columns, with `block` vectors in each pass."""
    backend = rows.backend
    xp = backend.xp
    size = problem.n_live
    if not size:
        return spectrum_of(problem, Eigenpairs(np.empty(0), np.empty((0, 0)), 0))
    centring = centring_for(problem.moments, problem.options).moved(backend.put)
    live = slice(None) if size == len(problem.live) else backend.put(np.flatnonzero(problem.live))

    def apply(vectors: Array) -> Array:
        columns = xp.ascontiguousarray(problem.on_all_columns(vectors).T, precision.real)
        return normal_product(rows, centring, columns)[live].T

    operator = Operator(apply, xp.empty((0, size)), backend)
    if precision == Precision.FLOAT32:
        return _in_float32(problem, operator, budget, block)
    is_small = problem.moments.n_rows * size <= SMALL_CELLS
    return _in_stages(problem, operator, budget, block, to_last_digit=is_small and not problem.accuracy.is_single)


def _in_float32(problem: Problem, operator: Operator, budget: Budget, block: int) -> Spectrum:
    goal = Goal(problem.n_needed, lambda _: problem.accuracy.residual)
    with operator.backend.light_algebra():
        pairs = leading_eigenpairs(operator, goal, problem.rng, budget, block)
    rounding = FLOAT32_ERROR * np.sqrt(pairs.values[0] * pairs.values)
    spectrum = spectrum_of(problem, replace(pairs, uncertainty=pairs.uncertainty + rounding))
    # float32 is too coarse to call anything null, or to measure what little variance may be left.
    if not spectrum.values.all() or spectrum.tail < FLOAT32_TAIL * problem.total:
        return replace(spectrum, error=1.0, accurate=False)
    return spectrum


def _in_stages(problem: Problem, operator: Operator, budget: Budget, block: int, to_last_digit: bool) -> Spectrum:
    """The spectrum from float64 products, in as many stages as its range needs.

    A stage finds the eigenvalues that stand clear of its largest one's rounding, and the next leaves them out.
    """
    xp = operator.backend.xp
    tolerance = problem.accuracy.residual
    values = np.empty(0)
    residuals = np.empty(0)

    def n_wanted(found: Floats) -> int:
        return max(1, problem.n_needed(np.concatenate([values, found])) - len(values))

    def are_clear(found: Floats) -> Array:
        return EIGH_ERROR * found[0] <= tolerance * found

    def are_null(found: Floats) -> bool:
        return len(values) > 0 and found[0] <= problem.null_floor(values[0]) / SURELY_NULL

    def residual_bound(found: Floats) -> float:
        if are_null(found):
            return 1
        # What a later stage leaves out must be right to the last digit.
        return tolerance if are_clear(found).all() and not to_last_digit else 0

    while True:
        with operator.backend.light_algebra():
            stage = leading_eigenpairs(operator, Goal(n_wanted, residual_bound), problem.rng, budget, block)
        is_last = are_null(stage.values) or are_clear(stage.values).all()
        count = len(stage.values) if is_last else np.count_nonzero(are_clear(stage.values))
        directions = stage.vectors
        if not is_last:  # one more product makes the small entries accurate at their own scale
            directions = _gram_schmidt(operator.apply(stage.vectors[:count]), operator.locked)
        values = np.concatenate([values, stage.values[:count]])
        residuals = np.concatenate([residuals, np.asarray(stage.uncertainty)[:count]])
        operator = replace(operator, locked=xp.concatenate([operator.locked, directions]))
        if is_last:
            return spectrum_of(problem, replace(stage, values=values, vectors=operator.locked, uncertainty=residuals))


def _gram_schmidt(rows: Array, earlier: Array) -> Array:
    """`rows`, made orthonormal after the `earlier` ones. Unlike a Householder QR, this keeps small entries accurate."""
    xp = namespace(rows)
    basis = xp.concatenate([earlier, rows])
    for i in range(len(earlier), len(basis)):
        for _ in range(3):  # the earlier directions can outweigh this one by more than float64 resolves
            basis[i] -= (basis[:i] @ basis[i]) @ basis[:i]
            basis[i] /= abs(basis[i]).max()
        basis[i] /= xp.sqrt(basis[i] @ basis[i])
    return basis[len(earlier) :]


def solve_on_short_side(problem: Problem, rows: Rows, budget: Budget, block: int) -> Spectrum | None:
    """The spectrum of wide sparse data, by Lanczos on ``Z @ Z.T``; or None if it is too steep for that.

    With few stored values in each column, keeping vectors of all the features orthogonal would cost more than the
    products do.
    """
    gain = centring_for(problem.moments, problem.options).gain * problem.live
    columns, roots = _transposed(rows, gain)
    as_it_is = Centring(np.zeros(len(roots)), np.zeros(len(roots)), np.ones(len(roots)))

    def apply(mixes: Floats) -> Floats:
        return rows.backend.normal_product([Block(columns)], as_it_is, np.ascontiguousarray(mixes.T)).T

    # Centring the columns is the same as using only mixtures of the rows in which the mean cancels.
    locked = roots[None] / np.linalg.norm(roots) if problem.options.center else np.empty((0, len(roots)))
    goal = Goal(problem.n_needed, lambda _: problem.accuracy.residual)
    with rows.backend.light_algebra():
        pairs = leading_eigenpairs(Operator(apply, locked, rows.backend), goal, problem.rng, budget, block)

    mean_squares = problem.moments.count * np.square(problem.moments.mean * gain).sum()
    is_clear = pairs.values[-1] > SHORT_SIDE_RATIO * max(pairs.values[0], mean_squares)
    if not is_clear or len(pairs.values) < problem.n_needed(pairs.values):
        return None
    components = (columns @ pairs.vectors.T).T
    components /= np.linalg.norm(components, axis=1, keepdims=True)
    return spectrum_of(problem, replace(pairs, vectors=components))


def _transposed(rows: Rows, gain: Floats) -> tuple[csr_array, Floats]:
    """The scaled and weighted rows as columns, not centred; and the roots of their weights."""
    parts = []
    weights = []
    with rows.reading():
        for block in rows.kept_blocks():
            parts.append(csr_array(block.values, dtype=np.float64))
            weights.append(np.ones(len(block)) if block.weights is None else block.weights)
    roots = np.sqrt(np.concatenate(weights))
    columns = vstack(parts, format="csr").T.tocsr()
    columns.data *= roots[columns.indices]
    columns.data *= np.repeat(gain, np.diff(columns.indptr))
    return columns, roots

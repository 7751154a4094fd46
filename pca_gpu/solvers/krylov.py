"""Many rows and many columns: block Lanczos on the data itself, one pass for each step."""

from dataclasses import replace
from math import sqrt
from typing import TYPE_CHECKING

import numpy as np
from scipy.sparse import csr_array, vstack

from pca_gpu.core.accuracy import EIGH_ERROR, RESIDUAL_SHARE, in_float32_range
from pca_gpu.core.arrays import TINY, Array, Block, Floats, namespace
from pca_gpu.core.linalg import Eigenpairs
from pca_gpu.core.maps import Centring, centring_for
from pca_gpu.core.options import ITERATIVE
from pca_gpu.core.plan import Plan
from pca_gpu.core.precision import Precision
from pca_gpu.passes.accumulate import normal_product
from pca_gpu.passes.rows import Rows
from pca_gpu.planning.devices import prices_of
from pca_gpu.planning.job import Job, Outlook
from pca_gpu.planning.planner import Solver, float_precisions
from pca_gpu.planning.prices import PASS_SECONDS, READS_FOR_GAPS, Prices
from pca_gpu.solvers.lanczos import BLOCK, Budget, Goal, Operator, basis_size, leading_eigenpairs
from pca_gpu.solvers.problem import Attempt, Problem, Spectrum, spectrum_of

if TYPE_CHECKING:
    from pca_gpu.fitting.run import Run

MOST_PASSES = 2000  # of an iteration, even where no direct solver can take over
FLOAT32_ERROR = 3e-7  # of a product, relative to the largest singular value
FLOAT32_TAIL = 1e-3  # of the total variance: the least that float32 products can measure what is left over to
SMALL_CELLS = 1 << 23  # up to here, float64 components are converged as far as a direct solver would take them
FLOAT32_MEAN = 3  # standard deviations; a sparse product with a larger mean in it cancels too many of float32's digits
SURELY_NULL = 100  # times under the null floor, a whole stage's eigenvalues need no more steps
TRANSPOSING_BYTES = 36  # for each stored value, while a transposed copy is made
SHORT_SIDE_RATIO = 1e-5  # of an eigenvalue to the largest, or to the mean's square; smaller ones lose digits there


def _suits_float32(problem: Problem, rows: Rows) -> bool:
    """Whether float32 products would stay in range, and would not lose a sparse column's digits to its mean."""
    moments = problem.moments
    squares = moments.squares[problem.live]
    in_range = in_float32_range(np.sqrt(squares))
    if rows.source.density is None or not problem.options.center:
        return in_range
    return bool(in_range and (moments.count * moments.mean[problem.live] ** 2 <= FLOAT32_MEAN**2 * squares).all())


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


class Krylov(Solver):
    """For data that is large both ways: block Lanczos on the rows themselves, one pass for each step."""

    name = "krylov"
    iterates = True
    STEP_COPIES = 8  # of a block of vectors, during a step
    STEP_OPERATIONS = 18  # for each entry of the basis and new vector: two or three rounds of two thin products

    def precisions(self, job: Job, prices: Prices) -> list[Precision]:
        needs_float64 = job.density is not None and not (prices.is_gpu and job.accuracy.is_single)
        return [Precision.FLOAT64] if needs_float64 else float_precisions(job, prices)

    def may_resolve(self, job: Job, precision: Precision) -> bool:
        outlook = job.outlook
        if outlook is None or precision == Precision.FLOAT64:
            return True
        rounding = FLOAT32_ERROR * sqrt(outlook.shares[0] / outlook.shares[outlook.n_components - 1])
        return rounding <= (1 - RESIDUAL_SHARE) * job.accuracy.tolerance and outlook.tail >= FLOAT32_TAIL

    def variants(self, plan: Plan, job: Job, prices: Prices) -> list[Plan]:
        blocks = [BLOCK] if prices.is_gpu else [BLOCK, BLOCK // 2]  # the smaller takes more steps, but fewer products
        return [replace(plan, block=block, passes=1 + round(_expected_steps(job, block))) for block in blocks]

    def seconds(self, plan: Plan, job: Job, prices: Prices) -> float:
        n_steps = plan.passes - 1
        n_held = min(plan.block * n_steps, basis_size(_expected_count(job))) / 2
        size = job.n_rows if self._takes_short_side(job, prices) else job.n_features
        step = PASS_SECONDS + prices.read(job) + 2 * prices.thin_product(job, plan.block, plan.precision)
        step += self.STEP_OPERATIONS * plan.block * n_held * size / prices.thin + prices.eigh(round(n_held))
        if job.options.gaps.allows_gaps:
            step += READS_FOR_GAPS * prices.read(job)
        return prices.read(job) + n_steps * step

    def memory(self, plan: Plan, job: Job) -> int:
        n_held = min(job.n_features, basis_size(job.n_components) + plan.block)
        return 8 * job.n_features * (2 * n_held + self.STEP_COPIES * plan.block)  # the basis is copied at a restart

    def run(self, run: "Run", plan: Plan) -> Attempt:
        rows = run.rows
        totals = run.column_totals
        problem = run.problem(totals)
        precision = plan.precision if _suits_float32(problem, rows) else Precision.FLOAT64
        budget = Budget(
            steps=self._most_steps(run, plan),
            vectors=rows.backend.memory / max(1, 16 * problem.n_live),  # the basis is copied when it grows or restarts
            foreseen=plan.passes if run.job.outlook else 0,
        )
        spectrum = None
        if problem.n_live and self._takes_short_side(run.job, prices_of(rows.backend)):
            spectrum = solve_on_short_side(problem, rows, budget, plan.block)
        spectrum = spectrum or solve(problem, rows, precision, budget, plan.block)
        return Attempt(spectrum, precision, replace(totals, joint=None))

    def _most_steps(self, run: "Run", plan: Plan) -> float:
        """Once an iteration has cost as much as a direct solver would, that one takes over."""
        direct = run.planner.first_direct
        if direct is None or run.options.svd_solver in ITERATIVE:
            return MOST_PASSES
        return min(direct.seconds / plan.seconds * plan.passes, MOST_PASSES)

    def _takes_short_side(self, job: Job, prices: Prices) -> bool:
        """Whether the rows are sparse, wide and in memory, and their transposed copy is smaller than long vectors."""
        if job.density is None or not job.can_slice or prices.is_gpu or 2 * job.n_rows > job.n_features:
            return False
        basis_bytes = 8 * (job.n_features - job.n_rows) * basis_size(job.n_components)
        return TRANSPOSING_BYTES * job.n_stored <= 2 * basis_bytes


def _expected_count(job: Job) -> int:
    """A count that is not known is taken to be large, so that an iteration is not chosen on a false hope."""
    if job.outlook:
        return job.outlook.n_components
    return job.options.fixed_count or min(job.n_rows, job.n_features) // 4


def _expected_steps(job: Job, block: int) -> float:
    """The spectrum sets the number. With no outlook, it is a flat one's, or between that and a falling one's.

    The formulas were fitted to the steps that block Lanczos took on 90 drawn spectra.
    """
    count = _expected_count(job)
    steps = (30 + 0.6 * count) * sqrt(BLOCK / block)
    # In a sample of sparse rows, their uneven lengths pass for faint signals.
    if job.outlook and (job.outlook.is_clear or job.density is None):
        steps = _foreseen_steps(job.outlook, block)
    elif job.options.fixed_count and job.may_hope:
        steps = sqrt(steps * (7 + count * (0.07 + 2.3 / block)))
    return min(steps, job.n_features / block + 1)


def _foreseen_steps(outlook: Outlook, block: int) -> float:
    """Lanczos finds some j eigenvalues, and then converges as fast as the gap to the next allows (Chebyshev)."""
    values = np.array(outlook.shares)
    later = np.arange(outlook.n_components, len(values))
    rates = np.maximum(np.arccosh(2 * values[outlook.n_components - 1] / values[later] - 1), TINY)
    return float((1.1 * later / block + 20 / rates).min(initial=np.inf))

"""One object for each solver: whether it applies, its time and memory, and how to run it."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import partial
from math import sqrt

import numpy as np

from pca_gpu.core.arrays import TINY
from pca_gpu.core.deflation import SAMPLE_ROWS_PER_DIRECTION
from pca_gpu.core.options import ITERATIVE
from pca_gpu.core.plan import Plan
from pca_gpu.core.precision import Precision
from pca_gpu.core.totals import Totals
from pca_gpu.fitting.run import Run
from pca_gpu.passes import accumulate
from pca_gpu.passes.expectation import n_terms
from pca_gpu.passes.steps import FindGaps
from pca_gpu.planning.job import Job, Outlook
from pca_gpu.planning.outlook import deflation_of
from pca_gpu.planning.planner import Method
from pca_gpu.planning.precisions import deflated_count, float_precisions, gram_precisions, resolves
from pca_gpu.planning.prices import PASS_SECONDS, Prices, prices_of
from pca_gpu.solvers import covariance, em, gram, krylov
from pca_gpu.solvers.lanczos import BLOCK, Budget, basis_size
from pca_gpu.solvers.spectrum import TAIL_SLACK, Spectrum

ALWAYS_COVARIANCE = 128  # features; up to here the d x d matrix is so cheap that a fit always keeps it
MOST_PASSES = 2000  # of an iteration, even where no direct solver can take over
MOST_NOISE = 0.1  # beside the diagonal; with more, float32 products have overflowed or underflowed
READS_FOR_GAPS = 10  # take as long as finding the gaps of a pass, and copying its rows without them


@dataclass(frozen=True)
class Attempt:
    """The result of running one plan."""

    spectrum: Spectrum | None  # None if the values were out of its precision's range
    precision: Precision  # that ran
    totals: Totals  # with no moments, unless more rows could be added to them
    is_final: bool = False  # whether no other plan could improve on it


class Solver(Method):
    """A method that the planner can price, and that the driver can run."""

    @abstractmethod
    def run(self, run: Run, plan: Plan) -> Attempt | None:
        """Make the plan's passes, and solve. None means that the job has changed, and needs a new plan."""


class Covariance(Solver):
    """One pass to the d x d scatter matrix, and its eigenvectors."""

    name = "covariance"
    fallback = "qr"
    ERROR_MARGIN = 2.5  # its estimate of its error, over the precision's typical one
    DEFLATING_OPERATIONS = 7  # for each cell and direction: the residuals, the scores, and their products

    def applies(self, job: Job) -> bool:
        return job.options.svd_solver != "full" and not job.options.gaps.iterates

    def precisions(self, job: Job, prices: Prices) -> list[Precision]:
        if job.options.gaps.keeps_pairs:
            return [Precision.FLOAT64]
        offered = gram_precisions(job, prices)
        if job.options.gaps.fills_with_means:  # rounding the markers of gaps too is seldom good enough
            return [precision for precision in offered if precision != Precision.INT16]
        return offered

    def allows_float32(self, job: Job, prices: Prices) -> bool:
        return not job.options.gaps.keeps_pairs

    def may_resolve(self, job: Job, precision: Precision) -> bool:
        is_last = precision == Precision.FLOAT64
        if is_last and (job.accuracy.is_single or not (job.outlook and job.outlook.is_long)):
            return True  # its small eigenvalues may be null, or may be those of small columns
        return resolves(job, precision, *self._errors(job, precision))

    def variants(self, plan: Plan, job: Job, prices: Prices) -> list[Plan]:
        """Deflated int16 products can stand in for float64 ones. They gain nothing on float32."""
        if plan.precision != Precision.FLOAT64 or self.may_resolve(job, Precision.FLOAT32):
            return [plan]
        count = deflated_count(job, prices, *self._errors(job, Precision.INT16))
        return [plan, replace(plan, precision=Precision.INT16, n_deflated=count)] if count else [plan]

    def _errors(self, job: Job, precision: Precision) -> tuple[float, float]:
        """The errors that it would estimate: relative to the diagonal, and of the tail relative to the trace."""
        typical = self.ERROR_MARGIN * precision.typical_error
        tail_error = 0 if precision == Precision.FLOAT64 else typical / TAIL_SLACK
        if precision != Precision.INT16:
            return typical, tail_error
        # A sparse column's few large values make its steps coarse.
        return max(typical, precision.error_over(job.n_rows)) / sqrt(job.density or 1), tail_error

    def seconds(self, plan: Plan, job: Job, prices: Prices) -> float:
        seconds = prices.read(job) + prices.eigh(job.n_features, job.options.fixed_count)
        if job.options.gaps.fills_with_means and job.density is None:  # a marker stands beside each feature
            job = replace(job, n_features=2 * job.n_features)
            seconds += READS_FOR_GAPS * prices.read(job.in_place())
        products = prices.gram(job.n_cells, job.n_features, plan.precision)
        if job.density is not None and not prices.is_gpu:
            products = min(products, job.n_stored * job.density * job.n_features / 2 / prices.sparse)
        deflating = prices.products(self.DEFLATING_OPERATIONS * plan.n_deflated * job.n_cells, Precision.FLOAT32)
        return seconds + products + deflating

    def memory(self, plan: Plan, job: Job) -> int:
        return job.moments_bytes + 4 * (plan.precision.digits * job.n_features) ** 2

    def run(self, run: Run, plan: Plan) -> Attempt:
        totals = self.totals(run, plan)
        spectrum = covariance.solve(run.problem(totals), run.rows.backend) if _is_in_range(totals) else None
        return Attempt(spectrum, totals.precision, totals, is_final=bool(totals.pairs))  # pairs have no factor

    def totals(self, run: Run, plan: Plan) -> Totals:
        """Its one pass, which is all that `partial_fit` does with a batch."""
        run.set_steps()  # moments mark their gaps, so that later rows can still move the mean that fills them
        measure = self._measure(run, plan)
        if run.job.read_once:
            measure = partial(accumulate.screened, measure, run.accuracy.wild_from)
        totals = accumulate.totals_of(run.rows, measure, run.job.moments_bytes, pairwise=run.options.gaps.keeps_pairs)
        run.has_wild_values |= totals.has_wild_values
        if run.options.matmul_precision == "float32" and not _is_in_range(totals):
            raise ValueError(
                "The values are too large or too small for float32 products. Pass matmul_precision='auto'."
            )
        return totals

    def _measure(self, run: Run, plan: Plan) -> accumulate.Measure:
        if not plan.n_deflated:
            return partial(accumulate.scatter, plan.precision, run.job.read_once)
        with run.rows.backend.light_algebra():
            sample = run.rows.sample(SAMPLE_ROWS_PER_DIRECTION * plan.n_deflated)
            deflation = deflation_of(sample, run.options, plan.n_deflated)
        return partial(accumulate.deflated_scatter, plan.precision, deflation)


def _is_in_range(totals: Totals) -> bool:
    """Whether the products neither overflowed nor underflowed."""
    if totals.joint is None or totals.precision != Precision.FLOAT32:
        return True
    return bool(totals.joint.noise.max() <= MOST_NOISE * totals.joint.squares.max() < np.inf)


class Qr(Covariance):
    """One pass to a triangular factor of the scatter matrix, and its SVD. It never squares the data."""

    name = "qr"
    fallback = None
    FACTORING_GRAMS = 10  # float64 Gram matrices take as long as the factor
    SVD_EIGHS = 4  # eigendecompositions take as long as its SVD
    MEMORY_MOMENTS = 3  # times the memory of the covariance solver

    def applies(self, job: Job) -> bool:
        return job.options.svd_solver == "full" and not job.options.gaps.iterates

    def precisions(self, job: Job, prices: Prices) -> list[Precision]:
        return [Precision.FLOAT64]

    def allows_float32(self, job: Job, prices: Prices) -> bool:
        return False

    def variants(self, plan: Plan, job: Job, prices: Prices) -> list[Plan]:
        return [plan]

    def seconds(self, plan: Plan, job: Job, prices: Prices) -> float:
        factoring = self.FACTORING_GRAMS * prices.gram(job.n_cells, job.n_features, Precision.FLOAT64)
        return prices.read(job) + factoring + self.SVD_EIGHS * prices.eigh(job.n_features)

    def memory(self, plan: Plan, job: Job) -> int:
        return self.MEMORY_MOMENTS * job.moments_bytes

    def _measure(self, run: Run, plan: Plan) -> accumulate.Measure:
        return accumulate.factor


class Gram(Solver):
    """For wide data: one pass to the n x n Gram matrix, and one to mix the rows into components."""

    name = "gram"
    reads_columns = True
    ERROR_MARGIN = 5  # its estimate of its error, over the precision's typical one
    MATRIX_COPIES = 6  # each thread's, their sum, and the eigensolver's workspace
    COLUMN_VECTORS = 8  # each column's moments, scale and the like

    def applies(self, job: Job) -> bool:
        is_wide = job.n_features > max(ALWAYS_COVARIANCE, job.n_rows)
        return is_wide and job.can_read_columns and not job.needs_moments and not job.options.gaps.iterates

    def precisions(self, job: Job, prices: Prices) -> list[Precision]:
        # Its products are of the centred, scaled and weighted values, which are not 8-bit.
        return gram_precisions(replace(job, cell_bytes=4, is_weighted=False), prices)

    def allows_float32(self, job: Job, prices: Prices) -> bool:
        return True

    def may_resolve(self, job: Job, precision: Precision) -> bool:
        error = self.ERROR_MARGIN * precision.typical_error
        return resolves(job, precision, error, error / TAIL_SLACK)

    def variants(self, plan: Plan, job: Job, prices: Prices) -> list[Plan]:
        return [replace(plan, passes=2)]

    def seconds(self, plan: Plan, job: Job, prices: Prices) -> float:
        products = prices.gram(job.n_cells, job.n_rows, plan.precision)
        mixing = prices.products(2 * job.n_components * job.n_cells, plan.precision)
        orthogonalising = prices.products(4 * job.n_features * job.n_components**2, Precision.FLOAT64)
        solving = prices.eigh(job.n_rows, job.options.fixed_count)
        return 2 * prices.read_dense(job) + products + solving + mixing + orthogonalising

    def memory(self, plan: Plan, job: Job) -> int:
        vectors = (gram.COMPONENT_COPIES * job.n_components + self.COLUMN_VECTORS) * job.n_features
        return 8 * (self.MATRIX_COPIES * job.n_rows**2 + vectors) + 4 * (plan.precision.digits * job.n_rows) ** 2

    def run(self, run: Run, plan: Plan) -> Attempt:
        columns = run.columns
        spectrum = gram.solve(columns, run.options, run.solving_accuracy, plan.precision)
        if spectrum is None and run.options.matmul_precision == "float32":
            spectrum = gram.solve(columns, run.options, run.solving_accuracy, Precision.FLOAT64)
        totals = Totals(n_dropped=columns.n_dropped, n_filled=columns.observed.n_filled)
        return Attempt(spectrum, columns.precision, totals)


class Krylov(Solver):
    """For data that is large both ways: block Lanczos on the rows themselves, one pass for each step."""

    name = "krylov"
    iterates = True
    STEP_COPIES = 8  # of a block of vectors, during a step
    STEP_OPERATIONS = 18  # for each entry of the basis and new vector: two or three rounds of two thin products

    def applies(self, job: Job) -> bool:
        options = job.options
        if job.needs_moments or options.keeps_all or options.svd_solver == "full" or options.gaps.iterates:
            return False
        return job.n_features > ALWAYS_COVARIANCE or (options.svd_solver in ITERATIVE and job.can_reread)

    def precisions(self, job: Job, prices: Prices) -> list[Precision]:
        is_sparse_on_cpu = job.density is not None and not prices.is_gpu
        return [Precision.FLOAT64] if is_sparse_on_cpu else float_precisions(job, prices)

    def allows_float32(self, job: Job, prices: Prices) -> bool:
        return job.density is None or Precision.FLOAT32 in self.precisions(job, prices)

    def may_resolve(self, job: Job, precision: Precision) -> bool:
        outlook = job.outlook
        if outlook is None or precision == Precision.FLOAT64:
            return True
        least_ratio = outlook.shares[outlook.n_components - 1] / outlook.shares[0]
        return krylov.float32_may_resolve(least_ratio, outlook.tail, job.accuracy.tolerance)

    def variants(self, plan: Plan, job: Job, prices: Prices) -> list[Plan]:
        blocks = [BLOCK] if prices.is_gpu else [BLOCK, BLOCK // 2]  # the smaller takes more steps, but fewer products
        return [replace(plan, block=block, passes=1 + round(_krylov_steps(job, block))) for block in blocks]

    def seconds(self, plan: Plan, job: Job, prices: Prices) -> float:
        n_steps = plan.passes - 1
        n_held = min(plan.block * n_steps, basis_size(_krylov_count(job))) / 2
        size = job.n_rows if self._takes_short_side(job, prices) else job.n_features
        step = PASS_SECONDS + prices.read(job) + 2 * prices.thin_product(job, plan.block, plan.precision)
        step += self.STEP_OPERATIONS * plan.block * n_held * size / prices.thin + prices.eigh(round(n_held))
        if job.options.gaps.allows_gaps:
            step += READS_FOR_GAPS * prices.read(job)
        return prices.read(job) + n_steps * step

    def memory(self, plan: Plan, job: Job) -> int:
        n_held = min(job.n_features, basis_size(job.n_components) + plan.block)
        return 8 * job.n_features * (2 * n_held + self.STEP_COPIES * plan.block)  # the basis is copied at a restart

    def run(self, run: Run, plan: Plan) -> Attempt:
        rows = run.rows
        totals = run.column_totals
        problem = run.problem(totals)
        precision = plan.precision if krylov.suits_float32(problem, rows) else Precision.FLOAT64
        budget = Budget(
            steps=self._most_steps(run, plan),
            vectors=rows.backend.memory / max(1, 16 * problem.n_live),  # the basis is copied when it grows or restarts
            foreseen=plan.passes if run.job.outlook else 0,
        )
        spectrum = None
        if problem.n_live and self._takes_short_side(run.job, prices_of(rows.backend)):
            spectrum = krylov.solve_on_short_side(problem, rows, budget, plan.block)
        spectrum = spectrum or krylov.solve(problem, rows, precision, budget, plan.block)
        return Attempt(spectrum, precision, replace(totals, joint=None))

    def _most_steps(self, run: Run, plan: Plan) -> float:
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
        return krylov.TRANSPOSING_BYTES * job.n_stored <= 2 * basis_bytes


def _krylov_count(job: Job) -> int:
    """A count that is not known is taken to be large, so that an iteration is not chosen on a false hope."""
    if job.outlook:
        return job.outlook.n_components
    return job.options.fixed_count or min(job.n_rows, job.n_features) // 4


def _krylov_steps(job: Job, block: int) -> float:
    """The spectrum sets the number. With no outlook, it is a flat one's, or between that and a falling one's.

    The formulas were fitted to the steps that block Lanczos took on 90 drawn spectra.
    """
    count = _krylov_count(job)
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


class Em(Solver):
    """For ``missing="em"``: expectation maximisation, one pass for each step."""

    name = "em"
    iterates = True
    USUAL_STEPS = 30

    def applies(self, job: Job) -> bool:
        return job.options.gaps.iterates

    def variants(self, plan: Plan, job: Job, prices: Prices) -> list[Plan]:
        return [replace(plan, passes=1 + self.USUAL_STEPS)]

    def seconds(self, plan: Plan, job: Job, prices: Prices) -> float:
        """A step has two products as wide as a column's regression has terms, and a small system for each row."""
        rank = self._rank(job)
        dense = replace(job, density=None)
        systems = replace(dense.in_place(), n_features=n_terms(rank), cell_bytes=8)
        step = PASS_SECONDS + prices.read(dense) + 2 * prices.thin_product(dense, n_terms(rank), Precision.FLOAT32)
        step += (1 if prices.compiled else rank) * prices.read(systems)
        return plan.passes * step

    def memory(self, plan: Plan, job: Job) -> int:
        return em.state_bytes(self._rank(job), job.n_features)

    def run(self, run: Run, plan: Plan) -> Attempt | None:
        rows = run.rows
        run.leave_out(None)  # an empty column is all gaps, and needs no copy
        observed = accumulate.observed_columns(rows, samples=True)
        if not observed.n_filled or not np.any(observed.squares):  # there is nothing to estimate
            run.leave_out(observed.empty)
            run.change(missing="mean")
            return None
        rows.steps = [step for step in rows.steps if not isinstance(step, FindGaps)]  # it has found no infinity
        with rows.backend.light_algebra():
            spectrum, precision = em.solve(rows, observed, run.options, run.accuracy)
        return Attempt(spectrum, precision, Totals(n_filled=observed.n_filled), is_final=True)

    def _rank(self, job: Job) -> int:
        return em.rank_for(em.first_count(job.options, job.n_features), job.n_rows, job.n_features)


SOLVERS = (Covariance(), Qr(), Gram(), Krylov(), Em())

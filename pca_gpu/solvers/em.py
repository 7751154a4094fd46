"""Data with gaps, of any shape: EM for probabilistic PCA (Tipping and Bishop, 1999), with one pass for each step.

The E-step finds the distribution of each row's scores given its cells, and the M-step regresses each column on those.
The scores are then made standard again (Liu, Rubin and Wu, 1998), so that it converges as subspace iteration does.
"""

import warnings
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from pca_gpu._util.memory import format_bytes
from pca_gpu.backends.base import Backend
from pca_gpu.backends.systems import packing
from pca_gpu.core.accuracy import Accuracy
from pca_gpu.core.arrays import TINY, Floats, to_host
from pca_gpu.core.errors import TooFewRowsError
from pca_gpu.core.gap_rules import MEAN
from pca_gpu.core.maps import centring_for
from pca_gpu.core.moments import Moments, column_divisors
from pca_gpu.core.options import Options, PerFeature
from pca_gpu.core.plan import Plan
from pca_gpu.core.precision import Precision
from pca_gpu.core.totals import Observed, Totals
from pca_gpu.passes import accumulate
from pca_gpu.passes.expectation import Guess, expected, filled_product, n_terms
from pca_gpu.passes.rows import Rows
from pca_gpu.passes.steps import FindGaps
from pca_gpu.planning.job import Job
from pca_gpu.planning.planner import Solver
from pca_gpu.planning.prices import PASS_SECONDS, Prices
from pca_gpu.solvers.em_estimate import Estimate, is_graded
from pca_gpu.solvers.problem import Attempt, Problem, Spectrum

if TYPE_CHECKING:
    from pca_gpu.fitting.run import Run

TOLERANCE = 1e-3  # unless `tol` is given. The gaps themselves seldom leave an eigenvalue this well known.
MOST_STEPS = 500
STARTING_PASSES = 4  # of subspace iteration. Each costs a third of a step, and saves about one.
MOST_EXPLAINED = 0.9  # of a column's variance, by the rough components that EM starts from
SLOWEST_RATE = 0.95  # of convergence that is assumed, where the changes do not fall
FASTEST_RATE = 0.1  # and where they fall so fast that they may hide a slower part
NEGLIGIBLE = 1e-7  # of the total variance: a change in a variance this small does not count
SETTLED = 0.1  # with a smaller change, it shows which extra components have found nothing
GROWING_STEPS = 2  # but not in the first steps, when weak components may still be growing
FIRST_COUNT = 8  # of components, for a share or a threshold. It doubles until they are enough.
EXTRA_COMPONENTS = 4
GRADED_EXTRA_COMPONENTS = 12
ROWS_PER_COMPONENT = 4  # with fewer, extra components would only fit the noise
LEAST_SIGNAL = 0.01  # of the noise; a component that had shrunk further would take many steps to return
LEAST_NOISE = 1e-12  # of a column's variance
STATE_COPIES = 3  # of the regressions' sums: the total, a piece's, and the products of the loadings


def _first_count(options: Options, n_features: int) -> int:
    """How many components to find at first."""
    if options.keeps_all:
        return n_features
    return min(n_features, FIRST_COUNT if options.fixed_count is None else max(1, options.fixed_count))


def _rank_for(count: int, n_rows: int, n_features: int, n_extra: int = EXTRA_COMPONENTS) -> int:
    return min(count + n_extra, max(count, n_rows // ROWS_PER_COMPONENT), n_features - 1)


def _state_bytes(rank: int, n_features: int) -> int:
    return 8 * STATE_COPIES * n_terms(rank) * n_features


def solve(rows: Rows, observed: Observed, options: Options, accuracy: Accuracy) -> tuple[Spectrum, Precision]:
    """The spectrum, and the precision of the last step. It warns if that has not converged."""
    problem = _observed_problem(observed, options, accuracy)
    count = _first_count(options, problem.n_live)
    while True:
        estimate, error = _iterated(rows, observed, problem, count)
        spectrum = estimate.without_overfit(observed).spectrum()
        if count == problem.n_live or estimate.problem.n_needed(spectrum.values) <= count:
            return replace(spectrum, error=min(error, 1.0), sample=observed.sample), _precision(estimate)
        count = min(2 * count, problem.n_live)


def _observed_problem(observed: Observed, options: Options, accuracy: Accuracy) -> Problem:
    """The problem with each column's mean and variance taken over its own cells."""
    zeros = np.zeros(len(observed.mean))
    spread = observed.squares * (observed.count / np.maximum(observed.weight, TINY))
    moments = Moments(observed.n_rows, observed.count, observed.mean, zeros, spread, zeros, form="diagonal")
    problem = Problem(moments, options, accuracy, observed.empty)
    if options.standardize == "binomial":  # the allele frequencies are those of the calls
        options = replace(options, standardize=PerFeature(column_divisors(moments, options)))
        return Problem(moments, options, accuracy, observed.empty)
    return problem


def _iterated(rows: Rows, observed: Observed, problem: Problem, count: int) -> tuple[Estimate, float]:
    """The last estimate, and how far its variances are likely to be from where they would end."""
    tolerance = problem.options.tol or TOLERANCE
    estimate = _first_estimate(rows, observed, problem, count)
    watched = estimate.variances()
    last_change = TINY
    for number in range(MOST_STEPS):
        estimate = _step(rows, observed, estimate)
        before, watched = watched, estimate.variances()
        change = float((np.abs(watched - before) / (watched + NEGLIGIBLE * watched.sum())).max())
        # The changes still to come are taken to be a geometric series.
        rate = min(max(change / last_change, FASTEST_RATE), SLOWEST_RATE)
        error = change * rate / (1 - rate)
        if error <= tolerance:
            return estimate.without_idle(observed), error
        last_change = change
        if change < SETTLED and number >= GROWING_STEPS:
            estimate = estimate.without_idle(observed)
    _warn_unconverged(error, tolerance)
    return estimate, error


def _first_estimate(rows: Rows, observed: Observed, problem: Problem, count: int) -> Estimate:
    """Rough components of the rows with their gaps at the means, and with the shrinking that this causes undone."""
    n = problem.moments.count
    variances = problem.diagonal / n
    start = Estimate.at_random(problem, count, _checked_rank(count, problem, rows.backend))
    centring = centring_for(problem.moments, problem.options)
    real = _precision(start).real
    size = np.sqrt(variances.max())  # dividing by it keeps the products within the range of float32

    def covariance_times(vectors: Floats) -> Floats:
        return filled_product(rows, centring, (vectors / size).astype(real)) * (size / n)

    basis = np.linalg.qr(start.loadings.T)[0].T
    for _ in range(STARTING_PASSES - 1):
        basis = np.linalg.qr(covariance_times(basis).T)[0].T
    # Filling multiplies a covariance by both columns' shares of cells, but a variance by its column's only once.
    shares = np.where(problem.live, observed.weight / n, 1)
    product = covariance_times(basis / shares) / shares - basis * variances * (1 / shares - 1)
    _, values, vectors = np.linalg.svd(product, full_matrices=False)
    loadings = np.sqrt(values)[:, None] * vectors
    explained = (loadings**2).sum(axis=0)
    allowed = np.minimum(explained, MOST_EXPLAINED * variances)
    loadings *= np.sqrt(allowed / np.maximum(explained, TINY))
    return replace(start, loadings=_orthogonal(loadings), unexplained=variances - allowed)


def _checked_rank(count: int, problem: Problem, backend: Backend) -> int:
    n_rows = problem.moments.n_rows
    n_extra = GRADED_EXTRA_COMPONENTS if is_graded(problem, count) else EXTRA_COMPONENTS
    rank = _rank_for(count, n_rows, problem.n_live, n_extra)
    if rank >= n_rows - 1:
        raise TooFewRowsError(
            f"{count} components pass through all {n_rows} rows whatever their gaps hold, so missing='em' cannot "
            "estimate those. Ask for fewer components."
        )
    if (need := _state_bytes(rank, len(problem.live))) > backend.memory:
        raise MemoryError(
            f"EM for {count} components needs {format_bytes(need)}. {backend.memory_remedy}, or ask for fewer."
        )
    return rank


def _warn_unconverged(error: float, tolerance: float) -> None:
    from sklearn.exceptions import ConvergenceWarning

    warnings.warn(
        f"missing='em' has not converged in {MOST_STEPS} steps: the eigenvalues may still move by {error:.0e}, and "
        f"the tolerance is {tolerance:.0e}. Ask for fewer components, or leave out the columns that are mostly empty.",
        ConvergenceWarning,
        stacklevel=2,
    )


def _precision(estimate: Estimate) -> Precision:
    options = estimate.problem.options
    may_round = options.matmul_precision != "float64" and not 0 < options.tol < TOLERANCE
    return Precision.FLOAT32 if may_round and estimate.suits_float32 else Precision.FLOAT64


def _step(rows: Rows, observed: Observed, estimate: Estimate) -> Estimate:
    backend = rows.backend
    problem = estimate.problem
    moments = problem.moments
    n = moments.count
    centring = centring_for(moments, problem.options)
    loadings = estimate.loadings * np.sqrt(np.maximum(LEAST_SIGNAL / estimate.signal_ratios, 1))[:, None]
    sums = expected(rows, Guess(centring, loadings, estimate.noise, _precision(estimate).real))

    # Slopes from fewer rows are noisier, which would inflate the eigenvalues. This ridge takes that much back off,
    # and steadies a column that is seldom seen. A column that is not live gets slopes of 0.
    ridges = np.outer(problem.n_live / (1 + estimate.signal_ratios), (1 - observed.weight / n) / 2)
    layout = packing(len(loadings) + 1)
    matrices = backend.put(sums.products)
    matrices[layout.diagonal] += backend.put(np.vstack([np.zeros(len(problem.live)), ridges]) + ~problem.live)
    slopes = to_host(backend.solved(matrices, backend.put(sums.rights)).solutions)  # the first row has the intercepts

    squares = (observed.squares + observed.weight * moments.offset**2) * centring.gain**2
    explained = (slopes * to_host(sums.rights)).sum(axis=0) - (ridges * slopes[1:] ** 2).sum(axis=0)
    unexplained = (squares - explained) / np.maximum(observed.weight, TINY)
    unexplained = np.maximum(unexplained, LEAST_NOISE * problem.diagonal / n)

    # The scores' own mean and covariance go into the columns' means and the loadings.
    of_scores = to_host(sums.of_all_rows)[layout.places] / n
    mean = of_scores[0, 1:]
    loadings = np.linalg.cholesky(of_scores[1:, 1:] - np.outer(mean, mean)).T @ slopes[1:]
    unit = centring.inverse_gain
    spread = n * ((loadings * loadings).sum(axis=0) + unexplained) * unit**2
    offset = moments.offset + of_scores[0] @ slopes * unit
    moments = replace(moments, offset=offset, spread=np.where(problem.live, spread, moments.spread))

    problem = Problem(moments, problem.options, problem.accuracy, ~problem.used)
    rescaling = unit / problem.scale  # standardising follows the new variances
    loadings = _orthogonal(loadings * rescaling)
    return replace(estimate, problem=problem, loadings=loadings, unexplained=unexplained * rescaling**2)


def _orthogonal(loadings: Floats) -> Floats:
    return np.linalg.eigh(loadings @ loadings.T)[1].T @ loadings


class Em(Solver):
    """For ``missing="em"``: expectation maximisation, one pass for each step."""

    name = "em"
    passes = 31
    iterates = True

    def seconds(self, plan: Plan, job: Job, prices: Prices) -> float:
        """A step has two products as wide as a column's regression has terms, and a small system for each row."""
        rank = self._rank(job)
        dense = replace(job, density=None)
        systems = replace(dense.in_place(), n_features=n_terms(rank), cell_bytes=8)
        step = PASS_SECONDS + prices.read(dense) + 2 * prices.thin_product(dense, n_terms(rank), Precision.FLOAT32)
        step += (1 if prices.compiled else rank) * prices.read(systems)
        return plan.passes * step

    def memory(self, plan: Plan, job: Job) -> int:
        return _state_bytes(self._rank(job), job.n_features)

    def run(self, run: "Run", plan: Plan) -> Attempt | None:
        rows = run.rows
        run.leave_out(None)  # an empty column is all gaps, and needs no copy
        observed = accumulate.observed_columns(rows, samples=True)
        if not observed.n_filled or not np.any(observed.squares):  # there is nothing to estimate
            run.leave_out(observed.empty)
            run.change(missing=MEAN.name)
            return None
        rows.steps = [step for step in rows.steps if not isinstance(step, FindGaps)]  # it has found no infinity
        with rows.backend.light_algebra():
            spectrum, precision = solve(rows, observed, run.options, run.accuracy)
        return Attempt(spectrum, precision, Totals(n_filled=observed.n_filled), is_final=True)

    def _rank(self, job: Job) -> int:
        return _rank_for(_first_count(job.options, job.n_features), job.n_rows, job.n_features)

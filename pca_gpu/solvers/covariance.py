"""Tall data: the eigenvectors of the scatter matrix.

Where its eigenvalues span too many digits, the singular values of a factor of it, which span half as many, are used.
"""

from abc import abstractmethod
from dataclasses import replace
from functools import partial
from math import sqrt
from typing import TYPE_CHECKING

import numpy as np
from scipy.linalg import lapack

from pca_gpu.backends.base import Backend
from pca_gpu.core.accuracy import EIGH_ERROR
from pca_gpu.core.arrays import Array, Floats, beside, to_host
from pca_gpu.core.deflation import LEFTOVER_GROWTH, RESIDUAL_NOISE, SAMPLE_ROWS_PER_DIRECTION
from pca_gpu.core.linalg import Eigenpairs, thin_svd
from pca_gpu.core.pairs import PairwiseMoments
from pca_gpu.core.plan import Plan
from pca_gpu.core.precision import Precision
from pca_gpu.core.totals import Totals
from pca_gpu.passes import accumulate
from pca_gpu.planning.job import Job
from pca_gpu.planning.outlook import deflation_of
from pca_gpu.planning.planner import Solver, coarsest, gram_precisions, resolves
from pca_gpu.planning.prices import READS_FOR_GAPS, Prices
from pca_gpu.solvers.problem import TAIL_SLACK, Attempt, Problem, Spectrum, spectrum_of, tail_shape
from pca_gpu.solvers.symmetric import eigenpairs

if TYPE_CHECKING:
    from pca_gpu.fitting.run import Run

MOST_NOISE = 0.1  # beside the diagonal; with more, float32 products have overflowed or underflowed
DEFLATED_COUNTS = (16, 32, 64)  # of directions; each is a whole number of vector registers
LEAST_DEFLATED_ROWS = 40_000  # over fewer, the rounding of the scores alone would take up most of the tolerance
MOST_DEFLATED_SHARE = 1 / 8  # of the features


def solve(problem: Problem, backend: Backend) -> Spectrum:
    """The spectrum, as accurately as the problem's moments allow."""
    if _is_indefinite(problem):
        return _of_indefinite(problem, backend)
    if problem.moments.form == "factor" or _defeats_eigh(problem):
        return _from_factor(problem)
    pairs = eigenpairs(_matrix(problem), problem, backend, problem.n_needed)
    return _if_solved(problem, pairs) or _from_factor(problem)


def _if_solved(problem: Problem, pairs: Eigenpairs) -> Spectrum | None:
    """The spectrum, if it is accurate or if the doubt lies in the moments, where no other solver could lift it."""
    spectrum = spectrum_of(problem, pairs, noisy=True)
    return spectrum if spectrum.accurate or spectrum_of(problem, pairs).accurate else None


def _matrix(problem: Problem) -> Array:
    """The scatter matrix of the scaled live columns."""
    matrix = problem.moments.scatter
    if problem.options.rescales:
        scale = beside(matrix, problem.scale)
        matrix = matrix / scale
        matrix /= scale[:, None]
    if problem.mean_row is not None:
        mean_row = beside(matrix, problem.mean_row)
        matrix = matrix + mean_row[:, None] * mean_row
    if problem.n_live < len(matrix):
        live = beside(matrix, np.flatnonzero(problem.live))
        matrix = matrix[live[:, None], live]
    return matrix


def _defeats_eigh(problem: Problem) -> bool:
    """Whether the diagonal alone shows that the last eigenvalue wanted will drown in the rounding of the first."""
    least_wanted = problem.most_components if problem.options.keeps_all else 1
    last = min(problem.options.fixed_count or least_wanted, problem.n_live)
    diagonal = np.sort(problem.diagonal)[::-1]
    return last > 0 and diagonal[last - 1 :].sum() * problem.accuracy.tolerance < EIGH_ERROR * diagonal[0]


def _from_factor(problem: Problem) -> Spectrum:
    """The spectrum by an SVD of a factor of the scatter matrix, on the host."""
    live = problem.live
    root = problem.moments.moved(to_host).as_factor().spread[:, live] / problem.scale[live]
    if problem.mean_row is not None:
        root = np.concatenate([problem.mean_row[None, live], root])
    n_vectors = min(root.shape[1], problem.most_components)
    root = np.pad(root, [(0, max(0, n_vectors - len(root))), (0, 0)])

    _, sizes, vectors = thin_svd(root)
    slack = EIGH_ERROR * sizes.max(initial=0)  # in each singular value
    pairs = Eigenpairs(_values(problem, sizes, vectors), vectors, slack * (2 * sizes + slack))
    if spectrum := _if_solved(problem, pairs):
        return spectrum

    sizes, vectors = _jacobi_svd(root)  # slower, but for columns of very different scales more accurate
    pairs = Eigenpairs(_values(problem, sizes, vectors), vectors, EIGH_ERROR * sizes**2)
    return spectrum_of(problem, pairs, noisy=True)


def _values(problem: Problem, sizes: Floats, vectors: Floats) -> Floats:
    """The eigenvalues. They are measured on the scatter matrix if there is one, since its factor is less exact."""
    if problem.moments.form == "factor":
        return sizes**2
    vectors = problem.on_all_columns(vectors)
    unscaled = vectors / problem.scale
    values = np.einsum("ij,ij->i", unscaled @ to_host(problem.moments.scatter), unscaled)
    return np.maximum(values, 0) + (0 if problem.mean_row is None else (vectors @ problem.mean_row) ** 2)


def _jacobi_svd(matrix: Floats) -> tuple[Floats, Floats]:
    """Singular values to full relative accuracy however the rows and columns are scaled, and right vectors in rows."""
    # Scaled rows and columns (joba), only one side's vectors (jobu, jobv), and no value cut off or perturbed.
    is_wide = len(matrix) < matrix.shape[1]  # LAPACK takes only tall ones, so then it gets the transpose
    sides = {"jobu": 0, "jobv": 3} if is_wide else {"jobu": 3, "jobv": 0}
    tall = matrix.T if is_wide else matrix
    sizes, left, right, work, _, info = lapack.dgejsv(tall, joba=2, **sides, jobr=0, jobt=0, jobp=0)
    if info:
        raise np.linalg.LinAlgError("The Jacobi SVD did not converge. Pass standardize=True.")
    return sizes * (work[0] / work[1]), (left if is_wide else right).T


def _is_indefinite(problem: Problem) -> bool:
    """Whether the matrix is pairwise and has no Cholesky factor, which the other solvers count on."""
    moments = problem.moments
    if not isinstance(moments, PairwiseMoments):
        return False
    varies = moments.squares > 0
    try:
        np.linalg.cholesky(moments.scatter[varies][:, varies])
    except np.linalg.LinAlgError:
        return True
    return False


def _of_indefinite(problem: Problem, backend: Backend) -> Spectrum:
    """The spectrum of a pairwise matrix with negative eigenvalues, which count as null.

    Errors in the pairs spread the eigenvalues both ways, so the positive ones overstate the tail. The tail is therefore
    that of the nearest true scatter matrix with the same trace, whose eigenvalues are all less by one excess. It gains
    one more, the size of the most negative, since the components are off by as much as that shows. Neither depends on
    how many components are kept, so `PCA.select` can find the tail of any fewer.
    """

    def n_needed(values: Array) -> int:
        return problem.n_needed(np.maximum(values, 0))

    values, vectors = backend.leading_eigh(_matrix(problem), n_needed)
    leading = np.maximum(values[: len(vectors)], 0)
    spectrum = spectrum_of(problem, Eigenpairs(leading, vectors, EIGH_ERROR * values[0]))
    problem.total = max(problem.total, float(spectrum.values.sum()))
    rest = values[np.count_nonzero(spectrum.values) :]
    if np.abs(rest).max(initial=0) <= problem.null_floor(values[0]):
        return replace(spectrum, tail=0.0, tail_shape=np.ones(2))
    excess = _excess(values)
    later = np.append(np.maximum(rest - excess, 0), max(-values[-1], 0))
    tail = float(later.sum())
    problem.total = max(problem.total, tail)
    return replace(spectrum, tail=tail, tail_shape=tail_shape(later, 0.0, tail), excess=excess)


def _excess(values: Floats) -> float:
    """What to take off each of these falling values, so that those left over 0 have the sum of them all."""
    later_sums = np.cumsum(values[::-1])[::-1][1:]
    return float((-later_sums / np.arange(1, len(values))).max(initial=0))


class OnePass(Solver):
    """A solver that takes the totals of the rows in one pass, and then needs only those."""

    def run(self, run: "Run", plan: Plan) -> Attempt:
        totals = self.totals(run, plan)
        spectrum = solve(run.problem(totals), run.rows.backend) if _is_in_range(totals) else None
        return Attempt(spectrum, totals.precision, totals, is_final=bool(totals.pairs))  # pairs have no factor

    def totals(self, run: "Run", plan: Plan) -> Totals:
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

    @abstractmethod
    def _measure(self, run: "Run", plan: Plan) -> accumulate.Measure:
        """What turns the blocks of that pass into totals."""


def _is_in_range(totals: Totals) -> bool:
    """Whether the products neither overflowed nor underflowed."""
    if totals.joint is None or totals.precision != Precision.FLOAT32:
        return True
    return bool(totals.joint.noise.max() <= MOST_NOISE * totals.joint.squares.max() < np.inf)


class Qr(OnePass):
    """One pass to a triangular factor of the scatter matrix, and its SVD. It never squares the data."""

    name = "qr"
    FACTORING_GRAMS = 10  # float64 Gram matrices take as long as the factor
    SVD_EIGHS = 4  # eigendecompositions take as long as its SVD
    MEMORY_MOMENTS = 3  # times the memory of the covariance solver

    def seconds(self, plan: Plan, job: Job, prices: Prices) -> float:
        factoring = self.FACTORING_GRAMS * prices.gram(job.n_cells, job.n_features, Precision.FLOAT64)
        return prices.read(job) + factoring + self.SVD_EIGHS * prices.eigh(job.n_features)

    def memory(self, plan: Plan, job: Job) -> int:
        return self.MEMORY_MOMENTS * job.moments_bytes

    def _measure(self, run: "Run", plan: Plan) -> accumulate.Measure:
        return accumulate.factor


class Covariance(OnePass):
    """One pass to the d x d scatter matrix, and its eigenvectors."""

    name = "covariance"
    fallback = Qr()
    ERROR_MARGIN = 2.5  # its estimate of its error, over the precision's typical one
    DEFLATING_OPERATIONS = 7  # for each cell and direction: the residuals, the scores, and their products

    def precisions(self, job: Job, prices: Prices) -> list[Precision]:
        if job.options.gaps.keeps_pairs:
            return [Precision.FLOAT64]
        offered = gram_precisions(job, prices)
        if job.options.gaps.fills_with_means:  # rounding the markers of gaps too is seldom good enough
            return [precision for precision in offered if precision != Precision.INT16]
        return offered

    def may_resolve(self, job: Job, precision: Precision) -> bool:
        is_last = precision == Precision.FLOAT64
        if is_last and (job.accuracy.is_single or not (job.outlook and job.outlook.is_long)):
            return True  # its small eigenvalues may be null, or may be those of small columns
        return resolves(job, precision, *self._errors(job, precision))

    def variants(self, plan: Plan, job: Job, prices: Prices) -> list[Plan]:
        """Deflated int16 products can stand in for float64 ones. They gain nothing on float32."""
        if plan.precision != Precision.FLOAT64 or self.may_resolve(job, Precision.FLOAT32):
            return [plan]
        count = _deflated_count(job, prices, *self._errors(job, Precision.INT16))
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

    def _measure(self, run: "Run", plan: Plan) -> accumulate.Measure:
        if not plan.n_deflated:
            return partial(accumulate.scatter, plan.precision, run.job.read_once)
        with run.rows.backend.light_algebra():
            sample = run.rows.sample(SAMPLE_ROWS_PER_DIRECTION * plan.n_deflated)
            deflation = deflation_of(sample, run.options, plan.n_deflated)
        return partial(accumulate.deflated_scatter, plan.precision, deflation)


def _deflated_count(job: Job, prices: Prices, error: float, tail_error: float) -> int:
    """The fewest directions to take out so that int16, with these errors, resolves the job; 0 if none would do.

    Only a sample can show that. A cluster's workers choose their own back ends, and those may be unable to deflate.
    """
    is_plain = job.density is None and not job.options.gaps.allows_gaps and job.can_read_columns
    is_free = job.options.matmul_precision == "auto" and coarsest(job) <= Precision.INT16
    is_long = job.n_rows >= LEAST_DEFLATED_ROWS
    if not (job.outlook and is_plain and is_free and is_long and Precision.INT16 in gram_precisions(job, prices)):
        return 0
    for count in DEFLATED_COUNTS:
        left = LEFTOVER_GROWTH * job.outlook.left_by(count)
        is_enough = resolves(job, Precision.INT16, left * error + RESIDUAL_NOISE, left * tail_error)
        if is_enough and count <= MOST_DEFLATED_SHARE * job.n_features:
            return count
    return 0

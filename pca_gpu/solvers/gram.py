"""Wide data: the eigenvectors of the n x n Gram matrix say how to mix the rows into components."""

from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from pca_gpu._util.memory import format_bytes
from pca_gpu.core.accuracy import EIGH_ERROR, Accuracy
from pca_gpu.core.arrays import Array, Floats, beside, namespace, to_host
from pca_gpu.core.linalg import Eigenpairs
from pca_gpu.core.options import Options
from pca_gpu.core.plan import Plan
from pca_gpu.core.precision import Precision
from pca_gpu.core.totals import Totals
from pca_gpu.core.variation import RowSample, ScoredRows
from pca_gpu.passes.columns import Columns
from pca_gpu.planning.job import Job
from pca_gpu.planning.planner import Solver, gram_precisions, resolves
from pca_gpu.planning.prices import Prices
from pca_gpu.solvers.problem import NULL_MARGIN, TAIL_SLACK, Attempt, Problem, Spectrum, spectrum_of
from pca_gpu.solvers.symmetric import eigenpairs

if TYPE_CHECKING:
    from pca_gpu.fitting.run import Run

COMPONENT_COPIES = 5  # in memory while they are finished
FLOAT32_ERROR = 1e-7  # of the Gram matrix, relative to its diagonal
TRACE_MISMATCH = 1e-4  # with the total variance; a wider one is no rounding, but an overflow or an underflow
ROUNDING_MARGIN = 10  # an eigenvalue is clear if the rounding takes at most one part in this of its tolerance
CHOLESKY_GROWTH = 10  # of errors; rows that are further from orthogonal need a QR decomposition


def solve(columns: Columns, options: Options, accuracy: Accuracy, precision: Precision) -> Spectrum | None:
    """The spectrum, or None if the products overflowed or underflowed."""
    xp = columns.backend.xp
    gram = columns.gram(precision, without=xp.empty((0, columns.n_rows)))
    diagonal = to_host(gram.diagonal())
    problem = Problem(columns.moments, options, accuracy, columns.observed.empty)
    is_coarse = precision < Precision.FLOAT64
    if is_coarse and not abs(diagonal.sum() - problem.total) <= TRACE_MISMATCH * problem.total:
        return None

    pairs = _eigenpairs_in_stages(gram, problem, columns, precision)
    n_kept = _n_kept(problem, pairs.values)
    values = pairs.values[:n_kept]
    mixes = pairs.vectors[:n_kept]
    n_found = len(values)  # the other components kept are null
    lengths, components = _components(columns, problem, precision, mixes, n_kept)

    # A mixture's squared length is its eigenvalue, with only the square of the Gram matrix's error. So the difference
    # between the two measures that error.
    refined = np.zeros(n_kept)
    refined[:n_found] = lengths[:n_found] ** 2
    uncertainty = np.zeros(n_kept)
    uncertainty[:n_found] = np.abs(refined[:n_found] - values) + EIGH_ERROR * values
    mixes = to_host(mixes)
    if is_coarse:
        uncertainty[:n_found] += _product_error(precision) * (mixes**2 @ diagonal)
        uncertainty[n_found : problem.most_components - options.center] = np.inf  # too coarse to call anything null
        if _loses_tail(problem, refined, precision):
            uncertainty[:] = np.inf
    later = np.concatenate([pairs.values[n_kept:], pairs.later])
    spectrum = spectrum_of(problem, Eigenpairs(refined, components, uncertainty, later, pairs.rest_norm))
    scores = mixes[: len(spectrum.values)].T * np.sqrt(values[: len(spectrum.values)] / columns.weights[:, None])
    scored = ScoredRows(scores, diagonal / columns.weights, columns.weights)
    return replace(spectrum, sample=RowSample(measured=(scored,)))


def _n_kept(problem: Problem, values: Floats) -> int:
    """How many components to form. If `values` are too few, all the other eigenvalues are null."""
    if len(values) < problem.n_needed(values):
        values = np.pad(values, (0, problem.most_components - len(values)))
    return min(problem.n_needed(values), problem.n_live)


def _product_error(precision: Precision) -> float:
    return max(precision.typical_error, FLOAT32_ERROR if precision.real == np.float32 else 0)


def _loses_tail(problem: Problem, kept: Floats, precision: Precision) -> bool:
    """Whether the variance that the `kept` eigenvalues leave over is too little for this precision to measure."""
    if len(kept) >= problem.most_components - 1:
        return False
    tail = problem.total - kept.sum()
    tail_error = min(_product_error(precision), FLOAT32_ERROR) * problem.total
    return bool(tail_error > TAIL_SLACK * problem.accuracy.tolerance * tail)


def _components(
    columns: Columns, problem: Problem, precision: Precision, mixes: Array, count: int
) -> tuple[Floats, Array]:
    """The lengths of the mixtures of the rows, and those made orthonormal. Null components get random directions."""
    backend = columns.backend
    n_features = len(problem.live)
    if (need := 8 * COMPONENT_COPIES * count * n_features) > backend.memory:
        raise MemoryError(f"{count} components need {format_bytes(need)}. {backend.memory_remedy}, or ask for fewer.")
    rows = backend.xp.empty((count, n_features))
    if len(mixes):
        columns.combine(precision, mixes, rows[: len(mixes)])
    if len(mixes) < count:
        rows[len(mixes) :] = backend.put(problem.rng.standard_normal((count - len(mixes), n_features)) * problem.live)
    lengths, components = _orthonormal_in_order(rows)
    if problem.n_live < n_features:
        components *= backend.put(problem.live)
    return lengths, components


def _eigenpairs_in_stages(gram: Array, problem: Problem, columns: Columns, precision: Precision) -> Eigenpairs:
    """The wanted eigenpairs that are not null.

    Eigenvalues lost in the rounding of the largest are found from the Gram matrix of what the larger ones leave.
    """
    rank = problem.most_rank
    xp = namespace(gram)
    values = np.empty(0)
    mixes = xp.empty((0, len(gram)))

    def n_wanted(found: Floats) -> int:
        return min(problem.n_needed(np.concatenate([values, found])), rank) - len(values)

    while len(values) < rank:
        stage = eigenpairs(gram, problem, columns.backend, n_wanted)
        found = np.maximum(stage.values[: rank - len(values)], 0)
        rounding = EIGH_ERROR * found[0]
        null_floor = problem.null_floor(values[0] if len(values) else found[0])
        is_null = found <= null_floor / NULL_MARGIN
        is_clear = (ROUNDING_MARGIN * rounding <= problem.accuracy.tolerance * found) & ~is_null
        n_clear = int(np.count_nonzero(is_clear))
        # No later stage is needed if all that are wanted are clear, or if the next is null beyond doubt.
        is_last = n_clear >= min(n_wanted(found), len(found)) or (is_null[n_clear] and rounding <= null_floor)

        values = np.concatenate([values, found[:n_clear]])
        mixes = xp.concatenate([mixes, beside(gram, stage.vectors[:n_clear])])
        if len(mixes) > n_clear:  # a later stage is orthogonal to the earlier ones only to its own precision
            mixes = xp.linalg.qr(mixes.T)[0].T
        if is_last or precision < Precision.FLOAT64:
            later = np.concatenate([found[n_clear:], stage.later])
            return Eigenpairs(values, mixes, uncertainty=0, later=later, rest_norm=stage.rest_norm)
        gram = columns.gram(precision, without=mixes)
    return Eigenpairs(values, mixes, uncertainty=0)


def _orthonormal_in_order(rows: Array) -> tuple[Floats, Array]:
    """Each row's length once the rows before it are taken out, and its direction."""
    if not len(rows):
        return np.empty(0), rows
    products = to_host(rows @ rows.T)
    norms = np.sqrt(products.diagonal())
    with suppress(np.linalg.LinAlgError):
        lower = np.linalg.cholesky(products / norms / norms[:, None])
        inverse = np.linalg.inv(lower)
        if np.abs(inverse).max() < CHOLESKY_GROWTH:
            return norms * lower.diagonal(), beside(rows, inverse / norms) @ rows
    vectors, triangle = namespace(rows).linalg.qr(rows.T)
    return np.abs(to_host(triangle.diagonal())), vectors.T


class Gram(Solver):
    """For wide data: one pass to the n x n Gram matrix, and one to mix the rows into components."""

    name = "gram"
    passes = 2
    reads_columns = True
    ERROR_MARGIN = 5  # its estimate of its error, over the precision's typical one
    MATRIX_COPIES = 6  # each thread's, their sum, and the eigensolver's workspace
    COLUMN_VECTORS = 8  # each column's moments, scale and the like

    def precisions(self, job: Job, prices: Prices) -> list[Precision]:
        # Its products are of the centred, scaled and weighted values, which are not 8-bit.
        return gram_precisions(replace(job, cell_bytes=4, is_weighted=False), prices)

    def may_resolve(self, job: Job, precision: Precision) -> bool:
        error = self.ERROR_MARGIN * precision.typical_error
        return resolves(job, precision, error, error / TAIL_SLACK)

    def seconds(self, plan: Plan, job: Job, prices: Prices) -> float:
        products = prices.gram(job.n_cells, job.n_rows, plan.precision)
        mixing = prices.products(2 * job.n_components * job.n_cells, plan.precision)
        orthogonalising = prices.products(4 * job.n_features * job.n_components**2, Precision.FLOAT64)
        solving = prices.eigh(job.n_rows, job.options.fixed_count)
        return 2 * prices.read_dense(job) + products + solving + mixing + orthogonalising

    def memory(self, plan: Plan, job: Job) -> int:
        vectors = (COMPONENT_COPIES * job.n_components + self.COLUMN_VECTORS) * job.n_features
        return 8 * (self.MATRIX_COPIES * job.n_rows**2 + vectors) + 4 * (plan.precision.digits * job.n_rows) ** 2

    def run(self, run: "Run", plan: Plan) -> Attempt:
        columns = run.columns
        spectrum = solve(columns, run.options, run.solving_accuracy, plan.precision)
        if spectrum is None and run.options.matmul_precision == "float32":
            spectrum = solve(columns, run.options, run.solving_accuracy, Precision.FLOAT64)
        totals = Totals(n_dropped=columns.n_dropped, n_filled=columns.observed.n_filled)
        return Attempt(spectrum, columns.precision, totals)

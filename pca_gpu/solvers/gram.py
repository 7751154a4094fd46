"""Wide data: the eigenvectors of the n x n Gram matrix say how to mix the rows into components."""

from contextlib import suppress

import numpy as np

from pca_gpu._util.memory import format_bytes
from pca_gpu.core.accuracy import EIGH_ERROR, Accuracy
from pca_gpu.core.arrays import Array, Floats, beside, namespace, to_host
from pca_gpu.core.options import Options
from pca_gpu.core.precision import Precision
from pca_gpu.passes.columns import Columns
from pca_gpu.solvers.problem import Problem
from pca_gpu.solvers.spectrum import TAIL_SLACK, Eigenpairs, Spectrum, spectrum_of
from pca_gpu.solvers.symmetric import eigenpairs

COMPONENT_COPIES = 5  # in memory while they are finished
FLOAT32_ERROR = 1e-7  # of the Gram matrix, relative to its diagonal


def solve(columns: Columns, options: Options, accuracy: Accuracy, precision: Precision) -> Spectrum | None:
    """The spectrum, or None if the products overflowed or underflowed."""
    xp = columns.backend.xp
    gram = columns.gram(precision, xp.empty((0, columns.n_rows)))
    diagonal = to_host(gram.diagonal())
    problem = Problem(columns.moments, options, accuracy)
    is_coarse = precision < Precision.FLOAT64
    if is_coarse and not abs(diagonal.sum() - problem.total) <= 1e-4 * problem.total:
        return None
    pairs = _eigenpairs_in_stages(gram, problem, columns, precision)

    n_nulls = problem.most - len(pairs.values) if len(pairs.values) < problem.n_needed(pairs.values) else 0
    n_kept = min(problem.n_needed(np.pad(pairs.values, (0, n_nulls))), problem.n_live)
    values, mixes = pairs.values[:n_kept], pairs.vectors[:n_kept]
    sizes, components = _components(columns, problem, precision, mixes, n_kept)

    # The rows' lengths have only the square of the Gram matrix's error, so the gap between the two measures it.
    refined, uncertainty = np.zeros(n_kept), np.zeros(n_kept)
    refined[: len(values)] = sizes[: len(values)] ** 2
    uncertainty[: len(values)] = np.abs(refined[: len(values)] - values) + EIGH_ERROR * values
    if is_coarse:
        error = max(precision.typical_error, FLOAT32_ERROR if precision.real == np.float32 else 0)
        uncertainty[: len(values)] += error * to_host(mixes**2 @ gram.diagonal())
        tail = problem.total - refined.sum()
        tail_error = min(error, FLOAT32_ERROR) * problem.total
        if n_kept < problem.most - 1 and tail_error > TAIL_SLACK * problem.accuracy.tolerance * tail:
            uncertainty[:] = np.inf
        uncertainty[len(values) : problem.most - problem.options.center] = np.inf  # too coarse to call anything null
    later = np.concatenate([pairs.values[n_kept:], pairs.later])
    return spectrum_of(problem, Eigenpairs(refined, components, uncertainty, later, pairs.rest_norm))


def _components(
    columns: Columns, problem: Problem, precision: Precision, mixes: Array, count: int
) -> tuple[Floats, Array]:
    """The mixtures of the rows, made orthonormal, and their lengths. Random directions stand for null components."""
    backend, n_features = columns.backend, len(problem.live)
    if (need := 8 * COMPONENT_COPIES * count * n_features) > backend.memory:
        raise MemoryError(f"{count} components need {format_bytes(need)}. Ask for fewer, or raise memory_limit.")
    rows = backend.xp.empty((count, n_features))
    if len(mixes):
        columns.combine(precision, mixes, rows[: len(mixes)])
    if len(mixes) < count:
        rows[len(mixes) :] = backend.put(problem.rng.standard_normal((count - len(mixes), n_features)) * problem.live)
    sizes, components = _orthonormal_in_order(rows)
    if problem.n_live < n_features:
        components *= backend.put(problem.live)
    return sizes, components


def _eigenpairs_in_stages(gram: Array, problem: Problem, columns: Columns, precision: Precision) -> Eigenpairs:
    """The wanted eigenpairs that are not null.

    Eigenvalues lost in the rounding of the largest are found from the Gram matrix of what the larger ones leave.
    """
    rank = problem.most_rank
    xp = namespace(gram)
    values, mixes = np.empty(0), xp.empty((0, len(gram)))

    def n_wanted(found: Floats) -> int:
        return min(problem.n_needed(np.concatenate([values, found])), rank) - len(values)

    while len(values) < rank:
        stage = eigenpairs(gram, problem, columns.backend, n_wanted)
        found, vectors = np.maximum(stage.values[: rank - len(values)], 0), stage.vectors
        rounding, floor = EIGH_ERROR * found[0], problem.null_floor(values[0] if len(values) else found[0])
        clear = int(np.count_nonzero((10 * rounding <= problem.accuracy.tolerance * found) & (found > floor / 4)))
        done = clear >= min(n_wanted(found), len(found)) or (found[clear] <= floor / 4 and rounding <= floor)
        values, mixes = np.concatenate([values, found[:clear]]), xp.concatenate([mixes, beside(gram, vectors[:clear])])
        if len(mixes) > clear:  # a later stage is orthogonal to the earlier ones only to its own precision
            mixes = xp.linalg.qr(mixes.T)[0].T
        if done or precision < Precision.FLOAT64:
            return Eigenpairs(values, mixes, 0, np.concatenate([found[clear:], stage.later]), stage.rest_norm)
        gram = columns.gram(precision, mixes)
    return Eigenpairs(values, mixes, 0)


def _orthonormal_in_order(rows: Array) -> tuple[Floats, Array]:
    """Each row's length once the rows before it are taken out, and its direction."""
    if not len(rows):
        return np.empty(0), rows
    products = to_host(rows @ rows.T)
    norms = np.sqrt(products.diagonal())
    with suppress(np.linalg.LinAlgError):
        lower = np.linalg.cholesky(products / norms / norms[:, None])
        inverse = np.linalg.inv(lower)
        if np.abs(inverse).max() < 10:  # near enough to orthogonal for Cholesky
            return norms * lower.diagonal(), beside(rows, inverse / norms) @ rows
    vectors, triangle = namespace(rows).linalg.qr(rows.T)
    return np.abs(to_host(triangle.diagonal())), vectors.T

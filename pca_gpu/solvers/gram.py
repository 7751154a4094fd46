"""Wide data: the eigenvectors of the n x n Gram matrix say how to mix the rows into components."""

from contextlib import suppress

import numpy as np

from pca_gpu._util.memory import format_bytes
from pca_gpu.backends.base import Precision
from pca_gpu.core.arrays import Floats
from pca_gpu.core.options import accuracy_for
from pca_gpu.passes.columns import Columns
from pca_gpu.solvers.problem import EIGH_ERROR, TAIL_SLACK, Eigenpairs, Problem, Spectrum
from pca_gpu.solvers.symmetric import eigenpairs

COPIES = 5  # of the components, while they are finished
FLOAT32_ERROR = 1e-7  # of the Gram matrix, relative to its diagonal


def solve(columns: Columns, precision: Precision) -> Spectrum | None:
    """The spectrum, or None if float32 products overflowed or underflowed."""
    data = columns.data
    gram = columns.gram(precision, np.empty((0, columns.n_rows)))
    problem = Problem(columns.moments, data.options, accuracy_for(data.source.dtype))
    if precision == "float32" and not abs(gram.trace() - problem.total) <= 1e-4 * problem.total:
        return None
    pairs = _eigenpairs_in_stages(gram, problem, columns, precision)
    values, mixes = pairs.values, pairs.vectors

    nulls = np.zeros(problem.most - len(values) if len(values) < problem.n_needed(values) else 0)
    n_kept = min(problem.n_needed(np.concatenate([values, nulls])), problem.n_live)
    values, mixes = values[:n_kept], mixes[:n_kept]
    if (need := 8 * COPIES * n_kept * len(problem.live)) > data.backend.memory:
        raise MemoryError(f"{n_kept} components need {format_bytes(need)}. Ask for fewer, or raise memory_limit.")
    rows = np.empty((n_kept, len(problem.live)))
    if len(mixes):
        columns.combine(precision, mixes, rows[: len(mixes)])
    rows[len(mixes) :] = problem.rng.standard_normal(rows[len(mixes) :].shape) * problem.live
    sizes, components = _orthonormal_in_order(rows)
    components *= problem.live

    # The rows' lengths have only the square of the Gram matrix's error, so the gap between the two measures it.
    refined, uncertainty = np.zeros(n_kept), np.zeros(n_kept)
    refined[: len(values)] = sizes[: len(values)] ** 2
    uncertainty[: len(values)] = np.abs(refined[: len(values)] - values) + EIGH_ERROR * values
    if precision == "float32":
        uncertainty[: len(values)] += FLOAT32_ERROR * mixes**2 @ gram.diagonal()
        tail = problem.total - refined.sum()
        if n_kept < problem.most - 1 and FLOAT32_ERROR * problem.total > TAIL_SLACK * problem.accuracy.tolerance * tail:
            uncertainty[:] = np.inf
        uncertainty[len(values) : problem.most - problem.options.center] = np.inf  # too coarse to call anything null
    later = np.concatenate([pairs.values[n_kept:], pairs.later])
    return problem.spectrum(Eigenpairs(refined, components, uncertainty, later, pairs.rest_norm))


def _eigenpairs_in_stages(gram: Floats, problem: Problem, columns: Columns, precision: Precision) -> Eigenpairs:
    """The wanted eigenpairs that are not null.

    Eigenvalues lost in the rounding of the largest are found from the Gram matrix of what the larger ones leave.
    """
    rank = min(columns.n_rows - problem.options.center, problem.n_live)
    values, mixes = np.empty(0), np.empty((0, len(gram)))

    def n_wanted(found: Floats) -> int:
        return min(problem.n_needed(np.concatenate([values, found])), rank) - len(values)

    while len(values) < rank:
        stage = eigenpairs(gram, problem, columns.backend, n_wanted)
        found, vectors = np.maximum(stage.values[: rank - len(values)], 0), stage.vectors
        rounding, floor = EIGH_ERROR * found[0], problem.null_floor(values[0] if len(values) else found[0])
        clear = int(np.count_nonzero((10 * rounding <= problem.accuracy.tolerance * found) & (found > floor / 4)))
        done = clear >= min(n_wanted(found), len(found)) or (found[clear] <= floor / 4 and rounding <= floor)
        values, mixes = np.concatenate([values, found[:clear]]), np.concatenate([mixes, vectors[:clear]])
        if len(mixes) > clear:  # a later stage is orthogonal to the earlier ones only to its own precision
            mixes = np.linalg.qr(mixes.T)[0].T
        if done or precision == "float32":
            return Eigenpairs(values, mixes, 0, np.concatenate([found[clear:], stage.later]), stage.rest_norm)
        gram = columns.gram(precision, mixes)
    return Eigenpairs(values, mixes, 0)


def _orthonormal_in_order(rows: Floats) -> tuple[Floats, Floats]:
    """Each row's length once the rows before it are taken out, and its direction."""
    if not len(rows):
        return np.empty(0), rows
    products = rows @ rows.T
    norms = np.sqrt(products.diagonal())
    with suppress(np.linalg.LinAlgError):
        lower = np.linalg.cholesky(products / norms / norms[:, None])
        inverse = np.linalg.inv(lower)
        if np.abs(inverse).max() < 10:  # near enough to orthogonal for Cholesky
            return norms * lower.diagonal(), inverse / norms @ rows
    vectors, triangle = np.linalg.qr(rows.T)
    return np.abs(triangle.diagonal()), vectors.T

"""Wide sparse data: Lanczos on ``Z @ Z.T``, whose vectors have an entry for each row and not for each feature.

With few stored values in each column, keeping long vectors orthogonal would cost more than the products do.
"""

from dataclasses import replace

import numpy as np
from scipy.sparse import csr_array, vstack

from pca_gpu.core.arrays import Floats
from pca_gpu.core.blocks import Block
from pca_gpu.core.maps import Centring, centring_for
from pca_gpu.passes.rows import Rows
from pca_gpu.solvers.lanczos import Budget, Goal, Operator, leading_eigenpairs
from pca_gpu.solvers.problem import Problem
from pca_gpu.solvers.spectrum import Spectrum, spectrum_of

COPY_BYTES = 36  # for each stored value, while the transposed copy is made
LEAST_RATIO = 1e-5  # of an eigenvalue to the largest, or to the mean's square; smaller ones lose digits on this side


def solve(problem: Problem, rows: Rows, budget: Budget, block: int) -> Spectrum | None:
    """The spectrum, or None if it is too steep."""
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
    is_clear = pairs.values[-1] > LEAST_RATIO * max(pairs.values[0], mean_squares)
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

"""Hard spectra: the singular values of a factor of the scatter matrix, which span half as many digits."""

import numpy as np
from scipy.linalg import lapack

from pca_gpu.core.arrays import Floats, to_host
from pca_gpu.core.moments import FLOAT64_NOISE
from pca_gpu.solvers.problem import EIGH_ERROR, Eigenpairs, Problem, Spectrum


def solve(problem: Problem) -> Spectrum:
    moments, live = problem.moments.moved(to_host), problem.live
    root = moments.spread[:, live] if moments.form == "factor" else _cholesky(moments.scatter[np.ix_(live, live)])
    rows = [root / problem.scale[live], np.zeros((max(0, root.shape[1] - len(root)), root.shape[1]))]
    root = np.concatenate(rows if problem.mean_row is None else [problem.mean_row[None, live], *rows])

    _, sizes, vectors = np.linalg.svd(root, full_matrices=False)
    slack = EIGH_ERROR * sizes.max(initial=0)
    pairs = Eigenpairs(_values(problem, sizes, vectors), vectors, slack * (2 * sizes + slack))
    spectrum = problem.spectrum(pairs, noisy=True)
    if spectrum.accurate or problem.spectrum(pairs).accurate:
        return spectrum

    sizes, vectors = _jacobi_svd(root)
    return problem.spectrum(Eigenpairs(_values(problem, sizes, vectors), vectors, EIGH_ERROR * sizes**2), noisy=True)


def _values(problem: Problem, sizes: Floats, vectors: Floats) -> Floats:
    """The Cholesky factor of a nearly singular matrix is less exact than the matrix, so measure on that again."""
    if problem.moments.form == "factor":
        return sizes**2
    vectors = problem.on_all_columns(vectors)
    unscaled = vectors / problem.scale
    values = np.einsum("ij,ij->i", unscaled @ to_host(problem.moments.scatter), unscaled)
    return np.maximum(values, 0) + (0 if problem.mean_row is None else (vectors @ problem.mean_row) ** 2)


def _cholesky(scatter: Floats) -> Floats:
    """A factor that is accurate for each column at its own scale, with no rows for what is only rounding."""
    norms = np.sqrt(np.maximum(scatter.diagonal(), 0))
    safe = np.where(norms > 0, norms, 1)
    upper, pivots, rank, _ = lapack.dpstrf(scatter / safe / safe[:, None], tol=2 * FLOAT64_NOISE)
    return np.triu(upper[:rank])[:, np.argsort(pivots)] * norms


def _jacobi_svd(matrix: Floats) -> tuple[Floats, Floats]:
    """Singular values to full relative accuracy however the rows and columns are scaled, and right vectors in rows."""
    # Scaled rows and columns (joba), no left vectors (jobu), right vectors (jobv), and no value cut off or perturbed.
    sizes, _, vectors, work, _, info = lapack.dgejsv(matrix, joba=2, jobu=3, jobv=0, jobr=0, jobt=0, jobp=0)
    if info:
        raise np.linalg.LinAlgError("The Jacobi SVD did not converge. Pass standardize=True.")
    return sizes * (work[0] / work[1]), vectors.T

"""Hard spectra: the singular values of a factor of the scatter matrix, which span half as many digits."""

import numpy as np
from scipy.linalg import lapack

from pca_gpu.core.accuracy import EIGH_ERROR
from pca_gpu.core.arrays import Floats, to_host
from pca_gpu.core.linalg import Eigenpairs, thin_svd
from pca_gpu.solvers.problem import Problem
from pca_gpu.solvers.spectrum import Spectrum, spectrum_of


def solve(problem: Problem) -> Spectrum:
    live = problem.live
    root = problem.moments.moved(to_host).as_factor().spread[:, live] / problem.scale[live]
    if problem.mean_row is not None:
        root = np.concatenate([problem.mean_row[None, live], root])
    root = np.pad(root, [(0, max(0, root.shape[1] - len(root))), (0, 0)])  # so that there is a vector for each column

    _, sizes, vectors = thin_svd(root)
    slack = EIGH_ERROR * sizes.max(initial=0)  # in each singular value
    pairs = Eigenpairs(_values(problem, sizes, vectors), vectors, slack * (2 * sizes + slack))
    spectrum = spectrum_of(problem, pairs, noisy=True)
    if spectrum.accurate or spectrum_of(problem, pairs).accurate:
        return spectrum  # any doubt lies in the moments, where no solver can lift it

    sizes, vectors = _jacobi_svd(root)  # slower, but for columns of very different scales more accurate
    pairs = Eigenpairs(_values(problem, sizes, vectors), vectors, EIGH_ERROR * sizes**2)
    return spectrum_of(problem, pairs, noisy=True)


def _values(problem: Problem, sizes: Floats, vectors: Floats) -> Floats:
    """The Cholesky factor of a nearly singular matrix is less exact than the matrix, so measure on that again."""
    if problem.moments.form == "factor":
        return sizes**2
    vectors = problem.on_all_columns(vectors)
    unscaled = vectors / problem.scale
    values = np.einsum("ij,ij->i", unscaled @ to_host(problem.moments.scatter), unscaled)
    return np.maximum(values, 0) + (0 if problem.mean_row is None else (vectors @ problem.mean_row) ** 2)


def _jacobi_svd(matrix: Floats) -> tuple[Floats, Floats]:
    """Singular values to full relative accuracy however the rows and columns are scaled, and right vectors in rows."""
    # Scaled rows and columns (joba), no left vectors (jobu), right vectors (jobv), and no value cut off or perturbed.
    sizes, _, vectors, work, _, info = lapack.dgejsv(matrix, joba=2, jobu=3, jobv=0, jobr=0, jobt=0, jobp=0)
    if info:
        raise np.linalg.LinAlgError("The Jacobi SVD did not converge. Pass standardize=True.")
    return sizes * (work[0] / work[1]), vectors.T

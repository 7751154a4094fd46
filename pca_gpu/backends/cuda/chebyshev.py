"""A few leading eigenpairs of a matrix on the GPU, by Chebyshev-filtered subspace iteration.

Lanczos iteration waits for the host several times in each step, and cuSOLVER takes thousands of small steps. Here a
block of vectors is multiplied by a polynomial of the matrix, in one product for each degree, and only then does the
host see a small matrix. The polynomial damps every eigenvalue under the block's last. The method is Rutishauser's
("Simultaneous iteration method for symmetric matrices", 1970).
"""

import cupy
import numpy as np
from scipy.linalg import lapack

from pca_gpu.backends.cuda.blas import multiply, product
from pca_gpu.core.accuracy import EIGH_ERROR, STEEP
from pca_gpu.core.arrays import Array, Floats
from pca_gpu.core.errors import NotConvergedError
from pca_gpu.core.linalg import Eigenpairs, eigh

LEAST_SPARE = 32  # vectors beyond those wanted, which widen the gap under the last of them
MOST_GROWTH = 1e6  # of one direction over another under a polynomial; the block's Gram matrix has the square of it
DEPENDENT = 1e-14  # a unit row is dropped if the others leave less than this of its squared length
MOST_PRODUCTS = 100  # a spectrum that needs more is so flat that cuSOLVER is as quick
OVERSHOOT = 10  # a filter aims this far under the tolerance, since a miss costs more than a few products do
N_PROBES = 16  # random vectors that measure the rest of the spectrum
SAFE_RANGE = (1e-100, 1e100)  # of the largest eigenvalue, within which the squares of residuals keep their digits


@np.errstate(all="ignore")
def leading_eigenpairs(matrix: Array, count: int, tolerance: float, rng: np.random.Generator) -> Eigenpairs:
    """As `Backend.few_eigenpairs`."""
    width = count + max(count, LEAST_SPARE)
    start = rng.uniform(-(3**0.5), 3**0.5, (width, len(matrix)))  # with a variance of 1
    first_images = product(cupy.asarray(start), matrix)
    block = _orthonormal(first_images)
    n_products = 1
    while True:
        values, block, residuals = _ritz_pairs(block, matrix)
        n_products += 1
        if len(values) < count or not values[count - 1] > STEEP * values[0]:
            raise NotConvergedError("The spectrum is too steep")
        if not SAFE_RANGE[0] < values[0] < SAFE_RANGE[1]:
            raise NotConvergedError("The eigenvalues are out of range")
        excess = residuals[:count] / (tolerance * values[:count])
        if (excess <= 1).all():
            return _on_host(values, block, residuals[:count], first_images[:N_PROBES])

        n_locked = int(np.argmax(excess > 1))
        degree = _degree(values[n_locked:], residuals[n_locked:], excess[n_locked:], MOST_PRODUCTS - n_products)
        _filter(block[n_locked:], _shifted(matrix, block[:n_locked], values), values[-1], degree)
        block = _orthonormal(block)
        n_products += degree


def _whitening(gram: Floats) -> Floats:
    """The mixes that make rows with this Gram matrix orthonormal. Rows that depend on the others are left out."""
    norms = np.sqrt(gram.diagonal())
    scaled = gram / norms / norms[:, None]
    if not np.isfinite(scaled).all():
        raise NotConvergedError("The eigenvalues are out of range")
    lower, pivots, rank, _ = lapack.dpstrf(scaled, tol=DEPENDENT, lower=1)
    mixes = np.zeros((rank, len(gram)))
    mixes[:, pivots[:rank] - 1] = lapack.dtrtri(np.tril(lower[:rank, :rank]), lower=1)[0]
    return mixes / norms


def _orthonormal(rows: Array) -> Array:
    """Nearly orthonormal rows that span the same space."""
    return product(cupy.asarray(_whitening(product(rows, rows.T).get())), rows)


def _ritz_pairs(rows: Array, matrix: Array) -> tuple[Floats, Array, Floats]:
    """The Ritz values and vectors in the span of nearly orthonormal rows, descending, and bounds on their residuals."""
    small = cupy.empty((3, len(rows), len(rows)))  # in one array, so that the host waits once
    images = product(rows, matrix)
    multiply(rows, rows.T, small[0])
    multiply(images, rows.T, small[1])
    multiply(small[1], rows, images, alpha=-1, beta=1)  # which leaves their parts outside the span
    multiply(images, images.T, small[2])
    gram, projected, outside = small.get()

    whitening = _whitening(gram)
    values, mixes = eigh(whitening @ projected @ whitening.T)
    values, mixes = values[::-1], mixes.T[::-1] @ whitening
    squares = np.einsum("ij,ij->i", mixes @ outside, mixes)
    rounding = EIGH_ERROR * (np.abs(mixes) @ np.sqrt(outside.diagonal())) ** 2
    residuals = np.sqrt(np.abs(squares) + rounding) + EIGH_ERROR * values[0]
    return values, product(cupy.asarray(mixes), rows), residuals


def _degree(values: Floats, residuals: Floats, excess: Floats, most_products: int) -> int:
    """The degree that removes each wanted residual's `excess`, or else the highest that keeps the vectors apart."""

    def rates(eigenvalues: Floats) -> Floats:
        """Each one's vector grows as ``cosh(degree * rate)``."""
        return np.arccosh(2 * eigenvalues / values[-1] - 1)

    needed = (np.arccosh(np.maximum(OVERSHOOT * excess, 1)) / rates(values[: len(excess)])).max()
    if not needed < most_products:
        raise NotConvergedError("The spectrum is too flat")
    # What another Ritz vector holds of an eigenvector is of the second order in their residuals.
    traces = np.clip(residuals * residuals.max() / values**2, EIGH_ERROR, 1)
    highest = (np.arccosh(MOST_GROWTH / traces) / rates(values + residuals)).min()
    return int(np.clip(highest, 1, np.ceil(needed)))


def _shifted(matrix: Array, locked: Array, values: Floats) -> Array:
    """The matrix, with the eigenvalues from 0 to the last of `values` centred on 0.

    Those of the `locked` vectors, which have converged, are first made 0. Otherwise they would hold the degree down.
    """
    shifted = cupy.empty(matrix.shape)
    shifted[:] = matrix
    if len(locked):
        scaled = product(cupy.asarray(np.diag(values[: len(locked)])), locked)
        multiply(locked.T, scaled, shifted, alpha=-1, beta=1)
    diagonal = shifted.diagonal()
    diagonal -= values[-1] / 2
    return shifted


def _filter(rows: Array, shifted: Array, cutoff: float, degree: int) -> None:
    """Multiply the rows, in place, by the Chebyshev polynomial that is within 1 of 0 on eigenvalues up to `cutoff`."""
    earlier, latest = rows, cupy.empty(rows.shape)
    multiply(earlier, shifted, latest, alpha=2 / cutoff)
    for _ in range(degree - 1):
        multiply(latest, shifted, earlier, alpha=4 / cutoff, beta=-1)
        earlier, latest = latest, earlier
    if latest is not rows:
        rows[:] = latest


def _on_host(values: Floats, vectors: Array, residuals: Floats, probes: Array) -> Eigenpairs:
    """The result. The `probes` are random vectors times the matrix, and measure the rest (Hutchinson's estimate)."""
    count = len(residuals)
    known = vectors[: count + N_PROBES]  # the last of the block are too rough to count
    multiply(product(probes, known.T), known, probes, alpha=-1, beta=1)
    wanted = vectors[:count]
    both = cupy.empty(wanted.size + N_PROBES**2)  # in one array, so that the host waits once
    both[: wanted.size] = wanted.ravel()
    multiply(probes, probes.T, both[wanted.size :].reshape(N_PROBES, N_PROBES))
    entries, gram = np.split(both.get(), [wanted.size])
    rest_norm = float(np.sqrt(gram.reshape(N_PROBES, N_PROBES).trace() / N_PROBES))
    later = np.maximum(values[count : len(known)], 0)
    return Eigenpairs(values[:count], entries.reshape(wanted.shape), residuals, later, rest_norm)

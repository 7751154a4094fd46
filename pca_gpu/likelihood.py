"""The log-likelihood of rows under probabilistic PCA (Tipping and Bishop, 1999)."""

from dataclasses import dataclass

import numpy as np

from pca_gpu.arrays import Array, Matrix, float_dtype, namespace
from pca_gpu.backends.base import Backend
from pca_gpu.diagnostics.subspace import rank, subspace_of
from pca_gpu.model import Model


@dataclass(frozen=True)
class LogLikelihood:
    """Minus half of: T², plus SPE over the noise variance, plus a constant."""

    model: Model
    n_columns = 1

    @np.errstate(all="ignore")
    def write(self, backend: Backend, values: Matrix, out: Array, careful: bool) -> bool:
        model, noise = self.model, self.model.noise_variance
        variances = np.append(model.explained_variance[: rank(model)], np.full(len(model.mean) - rank(model), noise))
        # A model with no variance in some direction has no density.
        constant = float(np.log(2 * np.pi * variances).sum()) if variances.all() else np.inf

        distances = namespace(out).empty((2, len(out)))
        subspace = subspace_of(model, np.dtype(np.float64) if careful else float_dtype(values.dtype))
        finite = backend.distances(values, subspace, distances)
        within, outside = distances
        outside *= 1 / noise if noise else 0.0
        outside += within
        outside += constant
        outside *= -0.5
        out[:, 0] = outside
        return finite

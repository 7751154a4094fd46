"""The log-likelihood of rows under probabilistic PCA (Tipping and Bishop, 1999)."""

from dataclasses import dataclass

import numpy as np

from pca_gpu.arrays import Array, Matrix, namespace, on_device, to_host
from pca_gpu.backends.base import Backend
from pca_gpu.blocks import Block
from pca_gpu.model import Model


@dataclass(frozen=True)
class LogLikelihood:
    model: Model
    n_columns = 1

    def write(self, backend: Backend, values: Matrix, out: Array, careful: bool) -> bool:
        model = self.model
        (n_kept, n_features), noise = model.components.shape, model.noise_variance
        variances = np.maximum(model.explained_variance, noise)
        all_variances = np.append(variances, np.full(n_features - n_kept, noise))
        # A model with no variance in some direction has no density.
        constant = np.log(2 * np.pi * all_variances).sum() if all_variances.all() else np.inf
        centring, components = model.centring.moved(backend.put), backend.put(model.components)
        precisions = backend.put(1 / np.where(variances > 0, variances, np.inf))

        def step(finite: bool, piece: Block) -> bool:
            panel = backend.panel(piece, centring, "float64")
            scores = panel @ components.T
            distance = (scores * scores) @ precisions
            if noise:
                panel -= scores @ components
                distance += (panel * panel).sum(axis=1) / noise
            result = -0.5 * (distance + constant)
            out[piece.rows, 0] = result if on_device(out) else to_host(result)
            return finite and bool(namespace(result).isfinite(result).all())

        with np.errstate(all="ignore"):
            return all(
                backend.fold([Block(values)], lambda: True, step, max(1, backend.panel_bytes // (8 * n_features)))
            )

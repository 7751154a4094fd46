"""The log-likelihood of rows under probabilistic PCA (Tipping and Bishop, 1999)."""

import operator
from functools import partial
from typing import Any

import numpy as np

from pca_gpu.analysis.diagnostics.subspace import subspace_of
from pca_gpu.backends.base import Backend
from pca_gpu.core.arrays import Array, Floats, Matrix, beside, float_dtype, namespace
from pca_gpu.core.gap_rules import GapRule
from pca_gpu.core.model import Model
from pca_gpu.core.options import Options
from pca_gpu.passes import executors
from pca_gpu.passes.apply import Application
from pca_gpu.passes.incomplete import IncompleteRows, cell_noise
from pca_gpu.passes.row_maps import RowMap
from pca_gpu.passes.rows import Rows
from pca_gpu.sources.base import Source
from pca_gpu.sources.engines import UnnamedColumns


class LogLikelihood(RowMap):
    """Each row's log-density, which is minus half the sum of T², SPE over the noise variance, and a constant."""

    n_columns = 1

    @np.errstate(all="ignore")
    def write(self, backend: Backend, values: Matrix, out: Array, careful: bool) -> bool:
        model = self.model
        noise = model.noise_variance
        n_axes = model.rank
        variances = np.append(model.explained_variance[:n_axes], np.full(model.n_used - n_axes, noise))
        # A model with no variance in some direction has no density.
        constant = float(np.log(2 * np.pi * variances).sum()) if variances.all() else np.inf

        distances = namespace(out).empty((2, len(out)))
        subspace = subspace_of(model, np.dtype(np.float64) if careful else float_dtype(values.dtype))
        finite = backend.distances(values, subspace, distances)
        t2, result = distances  # the result starts as SPE, and is worked out in place
        result *= 1 / noise if noise else 0.0
        result += t2
        result += constant
        result *= -0.5
        out[:, 0] = result
        return finite

    def write_incomplete(self, backend: Backend, values: Matrix, out: Array, rule: GapRule) -> None:
        """The density of the cells that are there: that of the filled row, over that of the fill given the rest."""
        noise = self.model.noise_variance or cell_noise(self.model)
        rows = IncompleteRows(self.model, backend, values)
        placing = rows.likeliest(noise)
        self.write(backend, rows.in_data_units(placing), out, careful=True)
        of_fill = placing.log_determinants - rows.gaps.sum(axis=1) * float(np.log(2 * np.pi * noise))
        out[:, 0] -= beside(out, of_fill / 2)


def log_likelihoods(source: Source, model: Model, options: Options) -> Any:
    """Each row's log-likelihood, as the kind of array that the input was."""
    results = Application(LogLikelihood(model), options).to_array(source)
    if isinstance(results, UnnamedColumns):
        return results.named(["log_likelihood"], may_be_vector=False)
    return results[:, 0]


def mean_log_likelihood(source: Source, model: Model, options: Options) -> float:
    """The mean log-likelihood of the rows that have one."""
    application = Application(LogLikelihood(model), options)
    total, count = executors.reduce(application.rows(source), partial(_total_and_count, application), operator.add)
    if not count:
        raise ValueError("There is no row with enough values to score.")
    return float(total / count)


def _total_and_count(application: Application, rows: Rows) -> Floats:
    sums = np.zeros(2)
    for block in application.result_blocks(rows):
        known = ~np.isnan(block.values)
        sums += block.values.sum(dtype=np.float64, where=known), np.count_nonzero(known)
    return sums

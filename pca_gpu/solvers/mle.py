"""Minka's choice of dimension ("Automatic choice of dimensionality for PCA", NIPS 2000)."""

import numpy as np
from scipy.special import gammaln

from pca_gpu.core.arrays import Floats


@np.errstate(divide="ignore", invalid="ignore")
def likeliest_rank(values: Floats, n_samples: float) -> int:
    """The rank with the most evidence under Laplace's approximation, given the whole spectrum, descending."""
    d = len(values)
    nonzero = int(np.count_nonzero(values))
    if nonzero < d or d == 1:
        return max(nonzero, 1)  # with no noise at all, the evidence is unbounded
    ranks = np.arange(1, d)
    noise = np.cumsum(values[::-1])[::-1][1:] / (d - ranks)  # for each rank, the mean of the values left out
    halves = (d - ranks + 1) / 2
    log_product = np.cumsum(np.log(values))[:-1]
    pairs = d * ranks - ranks * (ranks + 1) / 2

    # The log determinant of the Hessian: a term for each pair of a kept component and any later one.
    spacings = np.cumsum([np.log(values[i] - values[i + 1 :]).sum() for i in range(d - 1)])
    among_kept = np.cumsum([np.log(1 / values[j] - 1 / values[:j]).sum() for j in range(d - 1)])
    with_noise = (d - ranks) * np.array(
        [np.log(1 / v - 1 / values[:k]).sum() for k, v in zip(ranks, noise, strict=True)]
    )
    hessian = spacings + among_kept + with_noise + pairs * np.log(n_samples)

    prior = np.cumsum(gammaln(halves) - halves * np.log(np.pi)) - ranks * np.log(2)
    fit = -n_samples / 2 * (log_product + (d - ranks) * np.log(noise))
    evidence = prior + fit + (pairs + ranks) / 2 * np.log(2 * np.pi) - hessian / 2 - ranks / 2 * np.log(n_samples)
    return int(ranks[np.argmax(np.where(np.isfinite(evidence), evidence, -np.inf))])

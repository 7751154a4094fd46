"""The passes before a fit, which learn the statistics that its preprocessing needs."""

from dataclasses import replace
from math import sqrt

import numpy as np

from pca_gpu.core.arrays import TINY
from pca_gpu.core.moments import Moments, column_divisors
from pca_gpu.core.preprocessing import Preprocessing
from pca_gpu.fitting.run import Run
from pca_gpu.passes import accumulate
from pca_gpu.passes.row_sizes import median_total
from pca_gpu.solvers.problem import checked_moments


def learn_preprocessing(run: Run, asked: Preprocessing) -> None:
    """Give the run's steps all that they need to know. Each pass sees the rows as the steps before it leave them."""
    if not run.job.can_reread:
        asked.check_streamable("an iterator can be read only once")
    if run.planner.first.keeps_rows:  # now, so that these passes read them there too
        run.keep_on_device()
    run.preprocess(None)
    if asked.normalize == "total":
        if run.options.gaps.drops_rows:  # only a pass shows which columns are empty, and so which rows count
            _column_moments(run)
        asked = asked.knowing(total=median_total(run.rows, asked))
    if asked.normalize == "pearson":
        asked = _with_shares(asked, _column_moments(run))
    if asked.clip is not None and asked.normalize == "pearson" and not run.options.standardize:
        asked = asked.knowing(limit=asked.clip)  # the residuals are the standardised values
    elif asked.clip is not None:
        asked = _with_bounds(asked, asked.clip, run)
    run.preprocess(asked)


def _with_shares(asked: Preprocessing, counts: Moments) -> Preprocessing:
    means = np.maximum(counts.mean, 0)  # the next pass refuses a negative count, and can say where it is
    totals = asked.learned.row_sizes
    mean_total = means.sum() if totals is None else totals.mean()
    return asked.knowing(shares=means / max(mean_total, TINY), limit=sqrt(counts.count))


def _with_bounds(asked: Preprocessing, clip: float, run: Run) -> Preprocessing:
    # The deviations become the model's scale, and no later check could tell if rounding had spoilt them.
    run.preprocess(asked, may_round=False)
    moments = _column_moments(run).without_rounding_columns(run.accuracy.resolution)
    divisors = column_divisors(moments, run.options)
    centre = moments.mean * run.options.center
    return asked.knowing(low=centre - clip * divisors, high=centre + clip * divisors, divisors=divisors)


def _column_moments(run: Run) -> Moments:
    """Each column's mean and variance, as `missing` defines them."""
    rule = run.options.gaps
    observed = accumulate.observed_columns(run.rows) if rule.counts_incomplete_rows else None
    if observed is not None:
        run.leave_out(observed.empty, observed.mean)
    totals = accumulate.totals_of(run.rows, accumulate.diagonal, samples=False)
    if rule.drops_rows:
        run.leave_out(totals.empty)
    moments = checked_moments(totals, run.job.n_features, run.options)
    if observed is None or rule.fills_with_means:
        return moments
    # The other kinds take each variance over the cells that are there.
    ddof = run.options.scale_ddof
    return replace(moments, spread=moments.spread * (moments.count - ddof) / np.maximum(observed.weight - ddof, 1))

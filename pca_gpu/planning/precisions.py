"""The precisions that are worth trying: those that a device offers, and that would keep the promise."""

import numpy as np

from pca_gpu.backends.cpu.plain import SMALL_CELLS
from pca_gpu.core.deflation import LEFTOVER_GROWTH, RESIDUAL_NOISE
from pca_gpu.core.precision import Precision
from pca_gpu.planning.job import FEW_SHARE, Job
from pca_gpu.planning.prices import Prices

LEAST_ROUNDED_TERMS = 16_000  # in each sum of int16 products; over fewer, the errors of rounding do not average out
# With no sample to go by, int16 must suit a fairly steep spectrum: a power law, whose shares add up to about 1.
USUAL_DECAY = 1.5
USUAL_FIRST_SHARE = 0.4
DEFLATED_COUNTS = (16, 32, 64)  # of directions; each is a whole number of vector registers
LEAST_DEFLATED_ROWS = 40_000  # over fewer, the rounding of the scores alone would take up most of the tolerance
MOST_DEFLATED_SHARE = 1 / 8  # of the features


def float_precisions(job: Job, prices: Prices) -> list[Precision]:
    """The floating-point precisions in which a device multiplies this job's values."""
    is_single = job.accuracy.is_single if prices.is_gpu else job.n_cells > SMALL_CELLS
    return [Precision.FLOAT32, Precision.FLOAT64] if is_single else [Precision.FLOAT64]


def gram_precisions(job: Job, prices: Prices) -> list[Precision]:
    """The precisions in which a device can form this job's Gram matrix."""
    floats = float_precisions(job, prices)
    if not prices.integers or job.is_weighted:
        return floats
    if prices.is_gpu:
        digits = [Precision.INT8] if job.cell_bytes == 1 else [Precision.INT8X2, Precision.INT8X3, Precision.INT8X4]
        return sorted(floats + digits)
    is_long = job.n_cells > SMALL_CELLS and max(job.n_rows, job.n_features) >= LEAST_ROUNDED_TERMS
    # 8-bit values need no rounding: the kernel for floats multiplies them as integers already.
    return [Precision.INT16, *floats] if is_long and job.cell_bytes > 1 else floats


def coarsest(job: Job) -> Precision:
    """The least precision that has a chance, before any sample has been seen."""
    is_single = job.accuracy.is_single
    if job.options.svd_solver == "full" or (job.read_once and not is_single):
        return Precision.FLOAT64
    if job.read_once:  # the rounding must suit any spectrum, so it has to hold nearly every value exactly
        return Precision.INT8X3 if job.cell_bytes <= 2 else Precision.INT8X4
    if not is_single:
        return Precision.INT8X4
    if job.options.keeps_all:  # two digits seldom resolve a whole spectrum
        return Precision.FLOAT32
    return Precision.INT8X2


def resolves(job: Job, precision: Precision, error: float, tail_error: float) -> bool:
    """Whether a direct solver's test would pass, if these shares of its matrix's diagonal and trace were wrong."""
    tolerance = job.accuracy.tolerance
    if job.outlook is None:
        count = job.options.fixed_count or FEW_SHARE * job.n_features
        usual_ratio = USUAL_FIRST_SHARE / count**USUAL_DECAY * min(job.n_rows, job.n_features)
        return precision != Precision.INT16 or error <= tolerance * usual_ratio
    if precision.real == np.float32 and not job.outlook.suits_float32:
        return False
    return error <= tolerance * job.outlook.least_to_diagonal and tail_error <= tolerance * job.outlook.tail


def deflated_count(job: Job, prices: Prices, error: float, tail_error: float) -> int:
    """The fewest directions to take out so that int16, with these errors, resolves the job; 0 if none would do.

    Only a sample can show that. A cluster's workers choose their own back ends, and those may be unable to deflate.
    """
    is_plain = job.density is None and not job.options.gaps.allows_gaps and job.can_read_columns
    is_free = job.options.matmul_precision == "auto" and coarsest(job) <= Precision.INT16
    is_long = job.n_rows >= LEAST_DEFLATED_ROWS
    if not (job.outlook and is_plain and is_free and is_long and Precision.INT16 in gram_precisions(job, prices)):
        return 0
    for count in DEFLATED_COUNTS:
        left = LEFTOVER_GROWTH * job.outlook.left_by(count)
        is_enough = resolves(job, Precision.INT16, left * error + RESIDUAL_NOISE, left * tail_error)
        if is_enough and count <= MOST_DEFLATED_SHARE * job.n_features:
            return count
    return 0

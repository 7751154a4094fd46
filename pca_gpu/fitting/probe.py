"""Trying a sample of rows first, so that passes are seldom wasted on the wrong solver or too coarse a precision."""

from dataclasses import replace
from functools import partial

import numpy as np

from pca_gpu.backends import open_backend
from pca_gpu.backends.base import Backend
from pca_gpu.backends.costs import Work, Workload
from pca_gpu.core.accuracy import accuracy_for
from pca_gpu.core.arrays import Array, Floats
from pca_gpu.core.blocks import Block
from pca_gpu.core.deflation import RESIDUAL_NOISE, SAMPLE_ROWS_PER_DIRECTION
from pca_gpu.core.moments import Moments
from pca_gpu.core.plan import Plan
from pca_gpu.core.precision import Precision
from pca_gpu.fitting.costs import Job, may_hope
from pca_gpu.fitting.outlook import Outlook, deflation_of, outlook_of
from pca_gpu.fitting.planner import Planner
from pca_gpu.fitting.precisions import wants_few
from pca_gpu.passes.missing import observed
from pca_gpu.passes.rows import Rows
from pca_gpu.solvers import covariance
from pca_gpu.solvers.problem import Problem
from pca_gpu.solvers.spectrum import Eigenpairs, spectrum_of
from pca_gpu.sources.base import Rereadable

# A sample has so many rows that its smallest eigenvalues are near those of the whole input.
LEAST_ROWS = 2048
ROWS_PER_FEATURE = 4
LEAST_SECONDS = 0.01  # of a fit; a wrong turn in a shorter one keeps nobody waiting
FEWEST_PASSES = 6  # of an iteration
FIXED_SECONDS = 6e-4  # of a probe, beside its arithmetic
# The share of the fit's time that a probe may take. It is worth more where a wrong guess is likely.
SHARE_FOR_FEW = 0.03
SHARE_FOR_MANY = 0.2
SHARE_FOR_PRECISION = 0.08  # for an outlook
SHARE_FOR_SOLVER = 0.15
# The least rows of an outlook, and its rows for each component. The first shows little more than the level of noise.
OUTLOOK_SIZES = ((64, 0), (64, 3), (192, 4))
OUTLOOK_READS = 2  # of the sample, to centre and scale it
OUTLOOK_COPIES = 4  # of the sample, with room for the fit's other memory
OUTLOOK_BYTES = 1 << 30  # for those copies, so that a fit's peak does not grow with a million features
FLOAT32_VARIANCES = (1e-30, 1e30)  # within which float32 products neither underflow nor overflow


def outlook_for(planner: Planner, rows: Rows) -> Outlook | None:
    """What a sample shows of the spectrum, where that is cheap beside what a wrong turn would cost."""
    job = planner.request.job
    options = job.options
    if options.keeps_all or job.data.read_once or len(planner.plans) < 2 or planner.first.seconds < LEAST_SECONDS:
        return None
    has_choice = may_hope(job) and any(_might_iterate(plan, planner) for plan in planner.plans)
    if not has_choice and wants_few(job) and _affords_probe(planner.first, planner, rows):
        return None  # that tells more of the precision
    share = SHARE_FOR_SOLVER if has_choice else SHARE_FOR_PRECISION
    allowed_seconds = (share if wants_few(job) else SHARE_FOR_MANY) * planner.first.seconds
    cpu = open_backend("cpu", options.memory_limit, compiled=False)
    outlook = None
    for n_rows in _outlook_sizes(rows, options.fixed_count or 0, cpu, allowed_seconds):
        with cpu.light_algebra():
            outlook = outlook_of(rows.sample(n_rows), job.data.n_rows, options)
        if outlook and (outlook.is_clear if has_choice else outlook.is_measured):
            break
    return outlook


def _might_iterate(plan: Plan, planner: Planner) -> bool:
    """Whether this is an iteration that the best of spectra would make quicker than a direct solver."""
    direct = planner.first_direct
    least_seconds = plan.seconds * min(1, FEWEST_PASSES / plan.passes)
    return plan.solver == "krylov" and (direct is None or plan is planner.first or least_seconds < direct.seconds)


def _outlook_sizes(rows: Rows, n_components: int, cpu: Backend, allowed_seconds: float) -> list[int]:
    """The most rows that can be afforded, after a far smaller sample if that could settle the matter."""
    sizes = []
    for least_rows, rows_per_component in OUTLOOK_SIZES:
        sample = _sample_of(rows, max(least_rows, rows_per_component * n_components))
        work = cpu.costs.row_gram(sample, Precision.FLOAT64) + OUTLOOK_READS * cpu.costs.column_sums(sample)
        work += cpu.costs.eigh(min(sample.n_rows, sample.n_features), all_vectors=False)
        has_room = OUTLOOK_COPIES * sample.n_bytes <= min(cpu.memory, OUTLOOK_BYTES)
        if has_room and _seconds(work, rows) <= allowed_seconds:
            sizes.append(sample.n_rows)
    quick = [size for size in sizes[:1] if 2 * n_components < size <= sizes[-1] / 2]
    return quick + sizes[-1:]


def _sample_of(rows: Rows, n_rows: int) -> Workload:
    source = rows.source
    return Workload(n_rows, source.n_features, np.dtype(np.float64), 8, bytes_per_second=source.bytes_per_second)


def _seconds(work: Work, rows: Rows) -> float:
    assert isinstance(rows.source, Rereadable)
    return FIXED_SECONDS + work.seconds + rows.source.sample_seconds


def probed(plan: Plan, planner: Planner, rows: Rows) -> Plan:
    """The quickest plan like `plan` that is accurate enough on a sample, where a sample is cheap."""
    if not _affords_probe(plan, planner, rows):
        return plan
    cpu = open_backend("cpu", planner.request.job.options.memory_limit, rows.backend.compiled)
    sample = rows.sample(_probe_rows(rows.source.n_features))
    with cpu.light_algebra():
        return _plan_for(sample, planner, plan, cpu)


def _probe_rows(n_features: int) -> int:
    return max(LEAST_ROWS, ROWS_PER_FEATURE * n_features)


def _affords_probe(plan: Plan, planner: Planner, rows: Rows) -> bool:
    job = planner.request.job
    if plan.solver != "covariance" or job.options.matmul_precision != "auto" or job.data.read_once:
        return False
    is_settled = job.outlook and (job.outlook.is_measured or len(planner.alike(plan)) == 1)
    if is_settled and accuracy_for(job.data.dtype).is_single:
        return False  # the outlook has ruled out the precisions that are too coarse
    costs = open_backend("cpu", job.options.memory_limit, rows.backend.compiled).costs
    size = rows.source.n_features
    work = costs.moments(_sample_of(rows, _probe_rows(size)), Precision.FLOAT64) + costs.eigh(size, all_vectors=False)
    return _seconds(work, rows) <= (SHARE_FOR_FEW if wants_few(job) else SHARE_FOR_MANY) * plan.seconds


@np.errstate(invalid="ignore", over="ignore")
def _plan_for(sample: Array, planner: Planner, plan: Plan, cpu: Backend) -> Plan:
    job = planner.request.job
    if job.options.missing == "mean":
        sample = np.where(np.isnan(sample), observed(Block(sample)).mean, sample)
    sample = sample[np.isfinite(sample).all(axis=1)]
    if len(sample) <= 2 * sample.shape[1]:  # too few rows are left to show the smallest eigenvalues
        return plan
    moments = cpu.moments([Block(sample)], Precision.FLOAT64)
    if not np.isfinite(moments.squares).all():
        return plan
    variances = moments.variance()[moments.squares > 0]
    smallest, largest = FLOAT32_VARIANCES
    suits_float32 = ((variances > smallest) & (variances < largest)).all()

    problem = partial(Problem, options=job.options, accuracy=accuracy_for(job.data.dtype))
    exact = covariance.solve(problem(moments), cpu)
    pairs = Eigenpairs(exact.values, exact.vectors, uncertainty=0)
    for other in planner.alike(plan):
        if other.precision.real == np.float64 or suits_float32:
            noisy = replace(moments, noise=_noise(other, moments, sample, job))
            if spectrum_of(problem(noisy), pairs, noisy=True).accurate:
                return other
    return planner.qr()


def _noise(plan: Plan, moments: Moments, sample: Array, job: Job) -> Floats:
    """What the plan's products would add to the diagonal of the sample's moments."""
    error = plan.precision.error_over(job.data.n_rows)
    if not plan.n_deflated:
        return error * moments.squares
    stride = max(1, len(sample) // (SAMPLE_ROWS_PER_DIRECTION * plan.n_deflated))
    deflation = deflation_of(sample[::stride], job.options, plan.n_deflated)
    return error * deflation.residual_squares(moments) + RESIDUAL_NOISE * moments.squares

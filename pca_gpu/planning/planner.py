"""Choosing the solver and the precision by their prices, and what to try next if they fall short."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from pca_gpu._util.memory import format_bytes
from pca_gpu.backends import open_backend
from pca_gpu.backends.cpu.plain import SMALL_CELLS
from pca_gpu.core.options import ITERATIVE
from pca_gpu.core.plan import Plan
from pca_gpu.core.precision import Precision
from pca_gpu.planning.job import FEW_SHARE, Job
from pca_gpu.planning.prices import Prices

if TYPE_CHECKING:
    from pca_gpu.fitting.run import Run
    from pca_gpu.solvers.problem import Attempt

RISK_PER_PRECISION = 0.01  # of two plans that take about as long, this prefers the more accurate
RISK_OF_ITERATING = 0.2  # and this a direct solver, whose time is surer, and which may keep the moments
MISS_MARGIN = 2  # after a miss, aim this far inside the tolerance, since another miss would cost another pass
BLOCKS_BYTES = 512 << 20  # at most, for a block being read, one being cleaned, and what the threads make of them
STEP_READS = 2  # take as long as normalising or clipping the rows
LOGARITHM_READS = 15  # and as taking their logarithms or their Pearson residuals
LEAST_SAMPLED_SECONDS = 0.01  # of a fit; a wrong turn in a shorter one keeps nobody waiting
LEAST_ROUNDED_TERMS = 16_000  # in each sum of int16 products; over fewer, the errors of rounding do not average out
# With no sample to go by, int16 must suit a fairly steep spectrum: a power law, whose shares add up to about 1.
USUAL_DECAY = 1.5
USUAL_FIRST_SHARE = 0.4


class Solver(ABC):
    """An algorithm that the planner can price and a fit can run. Each `job` is that of the rows after preprocessing."""

    name: ClassVar[str]  # as `Plan.solver` shows it
    passes: ClassVar[int] = 1  # over the data, as a rule
    iterates: ClassVar[bool] = False  # whether it reads the rows many times, and may fail to converge
    reads_columns: ClassVar[bool] = False
    fallback: ClassVar["Solver | None"] = None  # the solver to turn to when float64 is not accurate enough

    @abstractmethod
    def run(self, run: "Run", plan: Plan) -> "Attempt | None":
        """Make the plan's passes, and solve. None means that the job has changed, and needs a new plan."""

    def precisions(self, job: Job, prices: Prices) -> list[Precision]:
        """The precisions that it can run in on this device, from the coarsest."""
        return [Precision.FLOAT64]

    def may_resolve(self, job: Job, precision: Precision) -> bool:
        """Whether its own test of its result is likely to pass."""
        return True

    def variants(self, plan: Plan, job: Job, prices: Prices) -> list[Plan]:
        """The forms of a plan that are worth pricing."""
        return [plan]

    @abstractmethod
    def seconds(self, plan: Plan, job: Job, prices: Prices) -> float:
        """The time of its passes and of its solve."""

    @abstractmethod
    def memory(self, plan: Plan, job: Job) -> int:
        """The bytes of its state."""


class Planner:
    """The plans for one job that fit in one device's memory, quickest first."""

    def __init__(self, job: Job, solvers: list[Solver], prices: Prices, memory: int) -> None:
        self.job = job
        self._prepared = job.preprocessed()
        self._solvers = {each.name: each for solver in solvers for each in (solver, solver.fallback) if each}
        self._prices = prices
        self._memory = memory
        self._all = [plan for solver in solvers for plan in self._plans_by(solver)]
        self.plans = sorted((plan for plan in self._all if plan.memory <= memory), key=lambda plan: plan.seconds)

    @cached_property
    def first(self) -> Plan:
        """The plan to start with."""
        if not self.plans:
            least = min(self._all, key=lambda plan: plan.memory)
            raise MemoryError(
                f"PCA of {self.job.n_features:,} features needs about {format_bytes(least.memory)} of working memory "
                f"on {least.device}, but the limit is {format_bytes(self._memory)}. "
                f"{self._remedy(least)}, or {_way_to_save(self.job)}."
            )
        best = self._best(self.plans)
        solver = self.solver_of(best)
        is_hopeless = best.precision == Precision.FLOAT64 and not solver.may_resolve(self._prepared, best.precision)
        return self.fallback(best) if is_hopeless and solver.fallback else best

    @cached_property
    def first_direct(self) -> Plan | None:
        """The best plan that does not iterate on the data."""
        direct = [plan for plan in self.plans if not self.solver_of(plan).iterates]
        return self._best(direct) if direct else None

    @property
    def wants_sample(self) -> bool:
        """Whether a look at the spectrum could change the plan, and save time that somebody would notice."""
        options = self.job.options
        is_forced = len(self.plans) < 2 and (options.matmul_precision != "auto" or options.gaps.allows_gaps)
        return not self.job.read_once and not is_forced and self.first.seconds >= LEAST_SAMPLED_SECONDS

    def finer(self, plan: Plan, excess: float) -> Plan | None:
        """What to try after `plan` missed the tolerance by a factor of `excess`; None if nothing is more accurate."""
        alike = [other for other in self.plans if (other.solver, other.block) == (plan.solver, plan.block)]
        finer = [other for other in alike if other.precision > plan.precision]
        if not finer:
            return self.fallback(plan) if self.solver_of(plan).fallback else None
        # The miss of a deflated plan says nothing of how the columns' whole variances would fare.
        allowed = 0 if plan.n_deflated else plan.precision.typical_error / (MISS_MARGIN * excess)
        enough = [other for other in finer if other.precision.typical_error <= allowed]
        return enough[0] if enough else max(finer, key=lambda other: other.precision)

    def fallback(self, plan: Plan) -> Plan:
        """The most accurate plan that can follow this one: that of its solver's fallback, or its own in float64."""
        fallback = self.solver_of(plan).fallback
        if fallback is None:
            return replace(plan, precision=Precision.FLOAT64)
        (last,) = self._plans_by(fallback)
        if last.memory > self._memory:
            raise MemoryError(
                f"These columns are nearly collinear, and resolving them needs about {format_bytes(last.memory)} of "
                f"working memory. {self._remedy(last)}, or ask for fewer components."
            )
        return last

    def _remedy(self, plan: Plan) -> str:
        return open_backend(plan.device, self.job.options.memory_limit).memory_remedy

    def solver_of(self, plan: Plan) -> Solver:
        return self._solvers[plan.solver]

    def _best(self, plans: list[Plan]) -> Plan:
        """Of the plans that suit the job, the quickest once the risk of a second attempt is counted."""
        job = self.job
        if job.options.svd_solver in ITERATIVE and job.can_reread:
            plans = [plan for plan in plans if self.solver_of(plan).iterates] or plans
        if not job.can_reread and not job.can_read_columns:  # any other solver needs a copy of the stream on disk
            plans = [plan for plan in plans if plan.passes == 1] or plans

        def expected_seconds(plan: Plan) -> float:
            n_finer = sum(precision > plan.precision for precision in Precision)
            seconds = plan.seconds * (1 + RISK_PER_PRECISION * n_finer)
            if self.solver_of(plan).iterates:  # with no outlook, its price is a cautious one already
                return seconds * (1 + RISK_OF_ITERATING) if job.outlook else seconds
            if plan.precision > Precision.FLOAT32 or job.wants_few or (job.outlook and job.outlook.is_measured):
                return seconds
            # Small components fail a coarse precision about half of the time, and a finer one has to follow.
            finer = [other for other in plans if other.solver == plan.solver and other.precision > Precision.FLOAT32]
            return seconds + (finer[0].seconds / 2 if finer else 0)

        return min(plans, key=expected_seconds)

    def _plans_by(self, solver: Solver) -> Iterator[Plan]:
        job = self._prepared
        prices = self._prices
        for precision in self._precisions_for(solver):
            plan = Plan(
                prices.device, solver.name, precision, solver.passes, memory=0, compiled=prices.uses_kernels(job)
            )
            for variant in solver.variants(plan, job, prices):
                yield self._priced(variant, solver)

    def _precisions_for(self, solver: Solver) -> list[Precision]:
        """The one that was asked for, or else those that have a chance of keeping the promise."""
        job = self._prepared
        offered = solver.precisions(job, self._prices)
        if job.options.matmul_precision == "float32" and Precision.FLOAT32 in offered:
            return [Precision.FLOAT32]
        if job.options.matmul_precision != "auto":
            return [Precision.FLOAT64]
        offered = [precision for precision in offered if precision >= coarsest(job)]
        return [precision for precision in offered[:-1] if solver.may_resolve(job, precision)] + offered[-1:]

    def _priced(self, plan: Plan, solver: Solver) -> Plan:
        """The plan with the time and memory of all of the fit, and of the transform after it if there is one."""
        job = self.job
        prices = self._prices
        preprocessing = job.options.preprocessing
        n_passes = plan.passes + (preprocessing.n_learning_passes if preprocessing else 0)
        n_reads = n_passes + job.wants_scores
        memory = solver.memory(plan, job) + min(BLOCKS_BYTES, 8 * job.n_cells, self._memory // 2)
        kept_bytes = int(job.n_bytes) * (1 if job.density is None else 2)  # sparse rows are kept with their transposes
        has_room = kept_bytes <= min(self._memory / 2, self._memory - memory)
        keeps_rows = n_reads > 1 and has_room and prices.is_gpu and _can_be_kept(job, solver)

        seconds = 0.0
        if keeps_rows:
            seconds += prices.read(job)
            memory += kept_bytes
            job = job.in_place()
        if preprocessing:
            is_slow = preprocessing.log1p or preprocessing.normalize == "pearson"
            stepping = (LOGARITHM_READS if is_slow else STEP_READS) * prices.read(job.preprocessed())
            seconds += n_reads * (prices.read(job) + stepping)
            job = job.preprocessed()
        seconds += solver.seconds(plan, job, prices)
        if job.wants_scores:
            seconds += prices.project(job, job.n_components)
        return replace(plan, passes=n_passes, memory=memory, seconds=seconds, keeps_rows=keeps_rows)


def _can_be_kept(job: Job, solver: Solver) -> bool:
    """Whether the rows can be copied to a GPU once, for all the passes."""
    if job.is_on_gpu or not job.knows_rows or not job.can_read_columns:
        return False
    # The host cuts sparse rows into columns, and cleans them.
    return job.density is None or not (solver.reads_columns or job.options.gaps.allows_gaps or job.is_weighted)


def _way_to_save(job: Job) -> str:
    if job.options.gaps.keeps_pairs:
        return "pass missing='em' and a small integer n_components"
    if job.is_batch and job.can_reread:
        return "use fit, not partial_fit"
    if job.options.svd_solver != "auto":
        return "pass svd_solver='auto'"
    return "ask for fewer components" if job.options.fixed_count else "pass a small integer n_components"


# The precisions that are worth trying: those that a device offers, and that would keep the promise


def float_precisions(job: Job, prices: Prices) -> list[Precision]:
    """The floating-point precisions in which a device multiplies this job's values."""
    suits_float32 = job.accuracy.is_single if prices.is_gpu else job.n_cells > SMALL_CELLS
    is_asked_for = job.options.matmul_precision == "float32"
    return [Precision.FLOAT32, Precision.FLOAT64] if suits_float32 or is_asked_for else [Precision.FLOAT64]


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

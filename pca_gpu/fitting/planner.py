"""Choosing the device, the solver and the precision by their modelled cost, and what to try next if they fall short."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import product

from pca_gpu._util.memory import format_bytes
from pca_gpu.backends.base import Backend
from pca_gpu.backends.costs import Costs
from pca_gpu.core.options import ITERATIVE, Options
from pca_gpu.core.plan import Plan, Solver
from pca_gpu.core.precision import Precision
from pca_gpu.fitting.costs import Job, kept_bytes, memory_of, passes_of, work_of
from pca_gpu.fitting.precisions import deflated_counts, precisions_for, wants_few
from pca_gpu.passes.devices import quicker_backend, workload_of
from pca_gpu.sources.base import ColumnReadable, Partitioned, Rereadable, Source

ALWAYS_COVARIANCE = 128  # features; up to here the d x d matrix is so cheap that a fit always keeps it
RISK_PER_PRECISION = 0.01  # of two plans that take about as long, this prefers the more accurate
RISK_OF_ITERATING = 0.2  # and this a direct solver, whose time is surer, and which may keep the moments
MISS_MARGIN = 2  # after a miss, aim this far inside the tolerance, since another miss would cost another pass


@dataclass(frozen=True)
class Request:
    """A job, and which solvers its input and its caller allow."""

    job: Job
    can_reread: bool = True
    knows_rows: bool = True  # whether their number is known, and not just guessed or unknown
    can_read_columns: bool = True  # at once, or after a copy to disk
    keeps_moments: bool = False  # whether more rows will be added


def request_for(source: Source, options: Options, weighted: bool, scores: bool = False, batch: bool = False) -> Request:
    """With `batch`, for rows that `partial_fit` adds. They are in effect read once."""
    data = workload_of(source, weighted=weighted, read_once=batch or not isinstance(source, Rereadable))
    return Request(
        Job(data, options, in_memory=isinstance(source, ColumnReadable), scores=scores),
        can_reread=isinstance(source, Rereadable),
        knows_rows=source.n_rows is not None,
        can_read_columns=not isinstance(source, Partitioned) and source.expected_rows is not None,
        keeps_moments=batch or options.svd_solver == "covariance_eigh" or options.missing == "pairwise",
    )


def backend_for_fit(source: Source, request: Request, n_rows_before: int) -> Backend:
    """The device that was asked for, that holds the data, or whose best plan is the quicker."""

    def seconds(backend: Backend) -> float:
        planner = _planner(request, backend.name, backend.costs, backend.costs.memory)
        return planner.first.seconds if planner.plans else float("inf")

    n_batches = 1 + n_rows_before / request.job.data.n_rows
    backend = quicker_backend(source, request.job.options, seconds, n_batches)
    if source.expected_rows is not None:
        backend.prepare(request.job.data)
    return backend


def planner_for(request: Request, backend: Backend) -> "Planner":
    return _planner(request, backend.name, backend.costs, backend.memory)


class Planner:
    """The plans for one request that fit in one device's memory, quickest first."""

    def __init__(self, request: Request, device: str, costs: Costs, memory: int) -> None:
        self.request = request
        self._all = _priced_plans(request, device, costs)
        self._memory = memory
        # Of a plan's two forms the later one keeps the rows on the GPU, and is taken if there is room.
        offered = filter(self._is_offered, self._all)
        forms = {(plan.solver, plan.precision, plan.block, plan.n_deflated): plan for plan in offered}
        self.plans = sorted(forms.values(), key=lambda plan: plan.seconds)

    def _is_offered(self, plan: Plan) -> bool:
        job = self.request.job
        if plan.solver == "qr" and job.options.svd_solver != "full":
            return False  # it is only for what the covariance solver fails at
        return plan.memory <= self._memory and (not plan.keeps_rows or kept_bytes(job.data) <= self._memory / 2)

    @cached_property
    def first(self) -> Plan:
        """The plan to start with."""
        if self.plans:
            return _best(self.plans, self.request)
        data = self.request.job.data
        least = min(self._all, key=lambda plan: plan.memory)
        raise MemoryError(
            f"PCA of {data.n_features:,} features needs about {format_bytes(least.memory)} of working memory on "
            f"{least.device}, but the limit is {format_bytes(self._memory)}. "
            f"Raise memory_limit, or {self._way_to_save}."
        )

    @property
    def _way_to_save(self) -> str:
        job = self.request.job
        if job.options.missing == "pairwise":
            return "pass missing='em' and a small integer n_components"
        if job.data.read_once and self.request.can_reread:
            return "use fit, not partial_fit"
        if job.options.svd_solver != "auto":
            return "pass svd_solver='auto'"
        return "ask for fewer components" if job.options.fixed_count else "pass a small integer n_components"

    @cached_property
    def first_direct(self) -> Plan | None:
        """The best plan that does not iterate on the data."""
        direct = [plan for plan in self.plans if plan.solver != "krylov"]
        return _best(direct, self.request) if direct else None

    def alike(self, plan: Plan) -> list[Plan]:
        """The plans that differ from `plan` only in their precision, quickest first."""
        return [other for other in self.plans if (other.solver, other.block) == (plan.solver, plan.block)]

    def finer(self, plan: Plan, excess: float) -> Plan | None:
        """What to try after `plan` missed the tolerance by a factor of `excess`; None if nothing is more accurate."""
        finer = [other for other in self.alike(plan) if other.precision > plan.precision]
        if not finer:
            return self.qr() if plan.solver == "covariance" else None
        # The miss of a deflated plan says nothing of how the columns' whole variances would fare.
        allowed = 0 if plan.n_deflated else plan.precision.typical_error / (MISS_MARGIN * excess)
        enough = [other for other in finer if other.precision.typical_error <= allowed]
        return enough[0] if enough else max(finer, key=lambda other: other.precision)

    def qr(self) -> Plan:
        """The last resort for tall data, which never squares it."""
        plan = next(plan for plan in self._all if plan.solver == "qr")
        if plan.memory > self._memory:
            raise MemoryError(
                f"These columns are nearly collinear, and resolving them needs about {format_bytes(plan.memory)} of "
                "working memory. Raise memory_limit, or ask for fewer components."
            )
        return plan


_planner = lru_cache(maxsize=64)(Planner)  # planning takes longer than a small fit


def _best(plans: list[Plan], request: Request) -> Plan:
    """Of the plans that suit the request, the quickest once the risk of a second attempt is counted."""
    job = request.job
    if job.options.svd_solver in ITERATIVE and request.can_reread:
        plans = [plan for plan in plans if plan.solver == "krylov"] or plans
    if not request.can_reread and not request.can_read_columns:  # any other solver needs a copy of the stream on disk
        plans = [plan for plan in plans if plan.solver in ("covariance", "qr")] or plans
    if not job.outlook:  # only a sample can show that deflating suffices
        plans = [plan for plan in plans if not plan.n_deflated]

    def expected_seconds(plan: Plan) -> float:
        n_finer = sum(precision > plan.precision for precision in Precision)
        seconds = plan.seconds * (1 + RISK_PER_PRECISION * n_finer)
        if plan.solver == "krylov":  # with no outlook, its price is a cautious one already
            return seconds * (1 + RISK_OF_ITERATING) if job.outlook else seconds
        if plan.precision > Precision.FLOAT32 or wants_few(job) or (job.outlook and job.outlook.is_measured):
            return seconds
        # Small components fail a coarse precision about half of the time, and a finer one has to follow.
        finer = [other for other in plans if other.solver == plan.solver and other.precision > Precision.FLOAT32]
        return seconds + (finer[0].seconds / 2 if finer else 0)

    return min(plans, key=expected_seconds)


@lru_cache(maxsize=64)
def _priced_plans(request: Request, device: str, costs: Costs) -> tuple[Plan, ...]:
    job = request.job
    plans = []
    for solver in _solvers(request):
        blocks = costs.krylov_blocks(job.data) if solver == "krylov" else [0]
        for precision, block in product(precisions_for(solver, job, costs), blocks):
            plan = Plan(
                device, solver, precision, passes=0, memory=0, compiled=costs.uses_kernels(job.data), block=block
            )
            plans.append(plan)
            if _gains_from_keeping(solver, request, costs):
                plans.append(replace(plan, keeps_rows=True))
    # A cluster's workers choose their own back ends, and those may be unable to deflate.
    for count in deflated_counts(job, costs) if request.can_read_columns else []:
        plans.append(Plan(device, "covariance", Precision.INT16, passes=0, memory=0, compiled=True, n_deflated=count))
    return tuple(_priced(plan, job, costs) for plan in plans)


def _priced(plan: Plan, job: Job, costs: Costs) -> Plan:
    seconds = work_of(plan, job, costs).seconds
    return replace(plan, passes=passes_of(plan, job), memory=memory_of(plan, job, costs), seconds=seconds)


def _solvers(request: Request) -> list[Solver]:
    data = request.job.data
    options = request.job.options
    if options.missing == "em":
        return ["em"]
    solvers: list[Solver] = ["qr"] if options.svd_solver == "full" else ["covariance", "qr"]
    if request.keeps_moments:
        return solvers
    is_large = data.n_features > ALWAYS_COVARIANCE
    if is_large and data.n_rows < data.n_features and request.can_read_columns:
        solvers.append("gram")
    asks_for_krylov = options.svd_solver in ITERATIVE and request.can_reread
    if not options.keeps_all and options.svd_solver != "full" and (is_large or asks_for_krylov):
        solvers.append("krylov")
    return solvers


def _gains_from_keeping(solver: Solver, request: Request, costs: Costs) -> bool:
    """Whether the rows would otherwise cross the link more than once."""
    job = request.job
    if not request.knows_rows or not request.can_read_columns or costs.upload(job.data) is None:
        return False
    if job.data.density is not None and (solver == "gram" or job.options.missing != "raise" or job.data.weighted):
        return False  # the host cuts sparse rows into columns, and cleans them
    learns = job.options.preprocessing is not None and job.options.preprocessing.n_learning_passes > 0
    return job.scores or learns or solver in ("gram", "krylov", "em")

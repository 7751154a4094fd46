"""The rows of one fit, and the copies of them that a plan needs: in memory, on disk or on the GPU."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from pca_gpu.backends.base import Backend
from pca_gpu.core.accuracy import Accuracy, accuracy_for
from pca_gpu.core.arrays import Floats
from pca_gpu.core.options import Options
from pca_gpu.core.plan import Plan
from pca_gpu.fitting.costs import covariance_bytes
from pca_gpu.fitting.planner import Planner, Request, backend_for_fit, planner_for, request_for
from pca_gpu.fitting.probe import probed
from pca_gpu.passes.kept import KeptRows, kept_on_device
from pca_gpu.passes.rows import Rows
from pca_gpu.passes.steps import FillGaps, steps_for
from pca_gpu.sources.abilities import ColumnReadable, Rereadable, for_fitting
from pca_gpu.sources.base import Source
from pca_gpu.sources.spool import looked_ahead, spooled

LOOK_AHEAD_FROM = 1024  # features; a narrower stream is cheap to treat as tall, however short it turns out to be


@contextmanager
def started(
    source: Source, options: Options, weights: Floats | None, scores: bool = False, batch: bool = False
) -> Iterator["Run"]:
    """Choose the device and make it current. Any copy on disk is gone afterwards."""
    describe = partial(request_for, options=options, weighted=weights is not None, scores=scores, batch=batch)
    with ExitStack() as stack:
        run = Run(for_fitting(source), describe, weights, stack)
        stack.enter_context(run.rows.active())
        yield run


def _backend_for(describe: Callable[[Source], Request], source: Source) -> Backend:
    return backend_for_fit(source, describe(source))


class Run:
    def __init__(
        self, source: Source, describe: Callable[[Source], Request], weights: Floats | None, stack: ExitStack
    ) -> None:
        self.request = describe(source)
        self.options = self.request.job.options
        self.has_wild_values = False  # as far as is known
        self._describe = describe
        self._weights = weights
        self._stack = stack
        label = "Fitting, pass {}" if self.options.progress else None
        self.rows = Rows(source, [], partial(_backend_for, describe), label)
        self.fill_gaps_with(None)

    @property
    def planner(self) -> Planner:
        return planner_for(self.request, self.rows.backend)

    @property
    def accuracy(self) -> Accuracy:
        """Of the blocks so far. A stream's later ones may be of a wider dtype."""
        accuracy = accuracy_for(self.rows.source.dtype)
        return accuracy.strict() if self.has_wild_values else accuracy

    def fill_gaps_with(self, means: Floats | None) -> None:
        """Set the steps. With no means, gaps that are allowed and not dropped reach the pass."""
        # A bad value in rows that all count shows in the sums, and can be looked for then if they can be read again.
        all_count = self.options.missing == "raise" and (self._weights is None or self._weights.all())
        checks = not (all_count and isinstance(self.rows.source, Rereadable))
        self.rows.steps = steps_for(self.options, self._weights, None if means is None else FillGaps(means), checks)

    def find_length(self) -> None:
        """Only reading shows whether a stream of many features is tall or wide."""
        source = self.rows.source
        if self.request.can_reread or self.request.keeps_moments or source.n_features <= LOOK_AHEAD_FROM:
            return
        if covariance_bytes(source.n_features, self.options) > self.rows.backend.memory / 2:
            self._spool()
        else:
            self._read_from(looked_ahead(source, self.rows.block_rows()))

    def ready_for(self, plan: Plan, may_iterate: bool = True) -> Plan:
        """Make the copy that `plan` needs. With it another plan may be better, so this returns the one to run."""
        if not plan.keeps_rows and self._needs_spool(plan):
            self._spool()
            plan = self.planner.first if may_iterate else self.planner.first_direct or plan
        plan = probed(plan, self.planner, self.rows)
        if plan.keeps_rows and not isinstance(self.rows.source, KeptRows):
            self._keep()
        if self._needs_spool(plan):
            self._spool()
        return plan

    def _needs_spool(self, plan: Plan) -> bool:
        ability = {"gram": ColumnReadable, "krylov": Rereadable}.get(plan.solver, Source)
        return not isinstance(self.rows.source, ability)

    def _spool(self) -> None:
        with self.rows.reading():
            self._read_from(self._stack.enter_context(spooled(self.rows.source, self.rows.block_rows())))

    def _keep(self) -> None:
        """This counts as part of the first pass. If someone else has taken the memory, each pass streams the rows."""
        with suppress(MemoryError), self.rows.reading():
            self.rows.source = kept_on_device(self.rows)
        self.rows.n_passes -= 1

    def _read_from(self, source: Source) -> None:
        self.rows.source = source
        self.request = self._describe(source)
        self.fill_gaps_with(None)

"""Choosing the device, the solver and the precision, by estimated cost, before any work."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from pca_gpu._util.memory import format_bytes
from pca_gpu.backends import NoGpuError, open_backend
from pca_gpu.backends.base import Backend, Precision
from pca_gpu.backends.shifts import LEAST_NOISE
from pca_gpu.core.arrays import Array, Floats
from pca_gpu.core.blocks import Block
from pca_gpu.core.options import ITERATIVE, SINGLE, Accuracy, Options, accuracy_for
from pca_gpu.passes.accumulate import Rung
from pca_gpu.passes.data import Data, covariance_bytes
from pca_gpu.solvers import covariance
from pca_gpu.solvers.budget import BLOCK, SMALL_BLOCK, basis_size, fewest_steps, most_steps, step_seconds
from pca_gpu.solvers.gram import COPIES
from pca_gpu.solvers.problem import Problem
from pca_gpu.solvers.symmetric import solve_seconds
from pca_gpu.sources.base import Source

GPU_WORTH_SECONDS = 0.02  # less work than this on the CPU, and CuPy is not even imported
LEAST_GPU_BYTES = 1 << 28  # with less free, another process has the GPU
ALWAYS_COVARIANCE = 128  # features; up to here the d x d matrix is so cheap that a fit always keeps it
TALL, HOPEFUL_FROM = 10, 1024  # rows per feature, and features
PASS_SECONDS = 8e-4
PROBE_ROWS = 2048
QR_COST, QR_MEMORY = 10, 3  # relative to a float64 Gram matrix


@dataclass(frozen=True)
class Plan:
    """How a fit will run, or as `PCA.plan_`, how it ran.

    Attributes
    ----------
    device : str
        "cpu" or "cuda:N".
    solver : str
        "covariance" (the d x d scatter matrix), "qr" (a factor of it), "gram" (the n x n matrix of wide data) or
        "krylov" (iteration on the data).
    precision : str
        Of the products: "float32" or "float64". Their sums are always float64.
    passes : int
        Over the data.
    memory : int
        Estimated bytes of working memory.
    estimated_error : float or None
        Relative, of the least accurate eigenvalue kept; None before the fit.
    """

    device: str
    solver: str
    precision: Precision
    passes: int
    memory: int
    estimated_error: float | None = None
    seconds: float = field(default=0.0, repr=False, compare=False)  # only good for comparing plans
    block: int = field(default=BLOCK, repr=False, compare=False)  # vectors in a Krylov step

    @property
    def rung(self) -> Rung:
        return "qr" if self.solver == "qr" else self.precision

    def __str__(self) -> str:
        error = "" if self.estimated_error is None else f", estimated error {self.estimated_error:.0e}"
        passes = f"{self.passes} pass{'es' * (self.passes != 1)}"
        return (
            f"{self.solver} on {self.device}, {self.precision} products, {passes}, {format_bytes(self.memory)}{error}"
        )


def backend_for(options: Options, operations_per_cell: float, source: Source) -> Backend:
    """The device asked for, the one that holds the data, or the faster one for this much work on each cell."""
    device, limit = options.device, options.memory_limit
    if source.partitioned:
        return open_backend("cpu", limit)  # it only merges and solves; each worker chooses its own
    if source.device != "cpu" and device in ("auto", "cuda"):
        device = source.device
    if device != "auto":
        return open_backend(device, limit)

    def seconds(backend: Backend) -> float:
        share = source.density if source.density is not None and backend.rates.sparse else 1
        operations = _rows(source) * source.n_features * operations_per_cell * min(1, 8 * share)
        return backend.rates.latency + max(_read_seconds(source, backend), operations / backend.rates.float32)

    cpu = open_backend("cpu", limit)
    if seconds(cpu) < GPU_WORTH_SECONDS:
        return cpu
    try:
        best = min(cpu, open_backend("cuda", limit), key=seconds)
        return best if best.memory >= min(cpu.memory, LEAST_GPU_BYTES) else cpu
    except NoGpuError:
        return cpu


@contextmanager
def opened(source: Source, options: Options, weights: Floats | None) -> Iterator[Data]:
    """The data for a fit, with its back end ready."""
    choose = partial(backend_for, options, min(source.n_features, _rows(source)))
    backend = choose(source)
    with source.active(), backend.active():
        yield Data(source, options, backend, choose, weights)


def plans_for(source: Source, options: Options, backend: Backend, streaming: bool = False) -> list[Plan]:
    """The plans that fit in memory, best first. With `streaming`, only those whose totals can be added to."""
    n, d, rates, asked = _rows(source), source.n_features, backend.rates, options.svd_solver
    k = options.fixed_count
    most = min(n, d) if options.keeps_all else k or 1  # a share or a threshold shows its count only later
    single = accuracy_for(source.dtype) == SINGLE and source.rereadable and not streaming and asked != "full"
    # Where cuBLAS is as quick in float64, our own narrow kernel still is not.
    quicker = rates.float32 > rates.float64 or (d <= ALWAYS_COVARIANCE and source.density is None)
    precision: Precision = "float32" if single and quicker and n * d > 1 << 19 else "float64"
    if options.matmul_precision != "auto":
        precision = "float32" if options.matmul_precision == "float32" else "float64"
    flops, read = getattr(rates, precision), _read_seconds(source, backend)
    stored = None if source.density is None or rates.sparse is None else source.density * n * d / rates.sparse

    fused = backend.name == "cpu" and source.density is None  # whether Krylov products can gain from float32

    def plan(solver: str, passes: float, state: float, seconds: float) -> Plan:
        blocks = min(4 * backend.block_bytes, 8 * n * d, backend.memory // 2)
        exact: Precision = "float64" if solver == "qr" or (solver == "krylov" and not fused) else precision
        return Plan(backend.name, solver, exact, round(passes), int(8 * state + blocks), None, seconds + passes * read)

    products = min(n * d * d / flops, np.inf if stored is None else stored * (source.density or 0) * d / 2)
    state = covariance_bytes(d, options) / 8
    tall = plan("covariance", 1, state, products + solve_seconds(d, k, rates))
    if asked == "full":
        tall = plan("qr", 1, QR_MEMORY * state, QR_COST * n * d * d / rates.float64 + 4 * d**3 / rates.eigh)
    plans, forced = [tall], asked in ITERATIVE and source.rereadable
    if not (streaming or asked == "covariance_eigh"):
        if n < d and d > ALWAYS_COVARIANCE and not source.partitioned and source.expected_rows is not None:
            seconds = d * n * (n + 2 * most) / flops + 4 * d * most**2 / rates.float64 + solve_seconds(n, k, rates)
            plans.append(plan("gram", 2, 6 * n * n + COPIES * most * d + 8 * d, seconds))
        if not options.keeps_all and asked != "full" and (forced or d > ALWAYS_COVARIANCE):
            guess = k or min(n, d) // 4
            # It gives way early on a flat spectrum, so where little is lost by trying, count on a good one.
            hopeful = k and source.matrix is not None and (n < TALL * d or d > HOPEFUL_FROM)
            for block in (BLOCK, SMALL_BLOCK)[: 1 + fused]:
                product = 3.5 * n * d / flops if fused else 6 * n * d / rates.float64 if stored is None else stored / 2
                steps = min(1.3 * fewest_steps(guess, block) if hopeful else most_steps(guess, block), d / block + 1)
                state = 2 * d * min(d, basis_size(most) + block) + 8 * d * block
                seconds = steps * (block * product + PASS_SECONDS + step_seconds(d, guess, block))
                plans.append(replace(plan("krylov", steps + 1, state, seconds), block=block))

    fitting = [plan for plan in plans if plan.memory <= backend.memory]
    fitting.sort(key=lambda plan: (forced and plan.solver != "krylov", plan.seconds))
    if not source.rereadable and tall in fitting and source.expected_rows is None:
        return [tall]  # anything else needs a copy of the stream on disk
    if not fitting:
        least = min(plans, key=lambda plan: plan.memory)
        advice = "use fit, not partial_fit" if streaming else "pass svd_solver='auto' and a small integer n_components"
        raise MemoryError(
            f"PCA of {d:,} features needs about {format_bytes(least.memory)} of working memory on {backend.name}, "
            f"but the limit is {format_bytes(backend.memory)}. Raise memory_limit, or {advice}."
        )
    return fitting


def with_probed_rung(plan: Plan, source: Source, options: Options, backend: Backend) -> Plan:
    """Move a covariance plan up to the rung that a sample of rows calls for, where a sample is cheap."""
    if plan.solver != "covariance" or options.matmul_precision != "auto" or not source.rereadable:
        return plan
    d, cpu = source.n_features, open_backend("cpu", options.memory_limit) if backend.name != "cpu" else backend
    rows = max(PROBE_ROWS, 4 * d)
    few = not options.keeps_all and (options.fixed_count or 0) <= d / 4
    cost = 6e-4 + rows * d * d / cpu.rates.float64 + d**3 / cpu.rates.eigh + 8 * rows * d / source.bytes_per_second
    if cost + source.sample_seconds > (0.03 if few else 0.2) * plan.seconds:
        return plan if few or plan.precision == "float64" else replace(plan, precision="float64")

    sample = source.sample(rows)
    with cpu.light_algebra():
        return _rung_for(sample, plan, options, accuracy_for(source.dtype), cpu)


def _rung_for(sample: Array, plan: Plan, options: Options, accuracy: Accuracy, cpu: Backend) -> Plan:
    sample = sample[np.isfinite(sample).all(axis=1)]
    if len(sample) <= 2 * sample.shape[1]:
        return plan
    moments = cpu.moments([Block(sample)], "float64")
    if not np.isfinite(moments.squares).all():
        return plan
    variances = moments.variance()[moments.squares > 0]
    for precision in ("float32", "float64")[plan.precision == "float64" :]:
        if precision == "float32" and not ((variances > 1e-30) & (variances < 1e30)).all():
            continue
        noisy = replace(moments, noise=LEAST_NOISE[precision] * moments.squares)
        if covariance.solve(Problem(noisy, options, accuracy), cpu).accurate:
            return replace(plan, precision=precision)  # type: ignore[arg-type]
    return replace(plan, solver="qr", precision="float64")


def _rows(source: Source) -> int:
    """A stream of unknown length is taken to be long."""
    return 100 * source.n_features + 10**6 if source.expected_rows is None else source.expected_rows


def _read_seconds(source: Source, backend: Backend) -> float:
    if source.device == backend.name != "cpu":
        return 0.0
    return _rows(source) * source.row_bytes / min(backend.rates.host_bytes, source.bytes_per_second)

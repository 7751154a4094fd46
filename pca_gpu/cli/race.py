"""What `pca-gpu bench` runs: one dense matrix in memory, the libraries that fit it, and their times and errors."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np
from scipy.fft import dct
from scipy.linalg import svdvals
from sklearn import decomposition

from pca_gpu import PCA
from pca_gpu._util.memory import format_bytes
from pca_gpu.backends import NoGpuError, open_backend
from pca_gpu.backends.base import Backend
from pca_gpu.cli.terminal import say, show_facts, show_table
from pca_gpu.core.arrays import Floats, float_dtype, to_dense, to_host
from pca_gpu.sources import as_source
from pca_gpu.sources.base import Source

# The matrix, and beside it scikit-learn's centred copy, LAPACK's copy, the singular vectors and a workspace.
COPIES = 6
BLOCK_CELLS = 1 << 20  # read or generated at a time
OURS = "pca_gpu"
SCIKIT_LEARN = "scikit-learn"
CUML = "cuML"
ENOUGH_SECONDS = 10  # of timed fits, after which an entrant is not run again
LEAST_SHARE = 1e-12  # of the largest eigenvalue. One under it may be rounding, and then has no relative error.


def generated(n_rows: int, n_features: int) -> Source:
    """Correlated Gaussian float32 columns, whose i-th eigenvalue is about 1 / i, with means near 1."""
    rng = np.random.default_rng(0)
    deviations = np.arange(1, n_features + 1) ** -0.5
    step = max(1, BLOCK_CELLS // n_features)
    scores = (rng.normal(0, deviations, (min(step, n_rows - first), n_features)) for first in range(0, n_rows, step))
    # The cosine transform is a rotation that needs no d x d matrix.
    return as_source((dct(block, norm="ortho") + 1).astype(np.float32) for block in scores)


def first_rows(source: Source, most_rows: int | None, memory: int) -> tuple[np.ndarray, list[str]]:
    """The first complete rows, as floats, since the other libraries take no missing values; and any notes."""
    dtype = float_dtype(source.dtype)
    room = memory // (COPIES * source.n_features * dtype.itemsize)
    if room < 2:
        raise MemoryError(f"{format_bytes(memory)} is too little for two rows and their copies. Raise memory_limit.")
    limit = min(room, most_rows or room)
    parts = [np.empty((0, source.n_features), dtype)]
    n_taken = n_incomplete = 0
    for block in source.blocks(max(1, BLOCK_CELLS // source.n_features)):
        values = to_dense(to_host(block.values))
        is_complete = np.isfinite(values).all(axis=1)
        parts.append(values[is_complete].astype(dtype, copy=False))
        n_taken += len(parts[-1])
        n_incomplete += len(block) - len(parts[-1])
        if n_taken > limit:
            break

    notes = []
    if n_taken > limit:
        why = f": no more fit in {format_bytes(memory)} beside the libraries' copies. For more, raise --memory-limit"
        notes.append(f"Only the first {limit:,} rows are used{why if limit == room else ''}.")
    if n_incomplete:
        notes.append(f"Of the rows read, those with missing or infinite values are left out: {n_incomplete:,}.")
    if source.density is not None:
        notes.append("The sparse input is made dense for every library.")
    if source.dtype != dtype:
        notes.append(f"The {source.dtype} input is converted to {dtype} for every library.")
    return np.ascontiguousarray(np.concatenate(parts)[:limit]), notes


@dataclass(frozen=True)
class Entrant:
    """A library in the race. It runs with its default settings, as a user would call it."""

    library: str
    gpu: Backend | None = None
    resident: bool = False  # whether the matrix is on the GPU before the clock starts

    @property
    def device(self) -> str:
        return self.gpu.name if self.gpu else "cpu"

    @property
    def data_in(self) -> str:
        return "GPU" if self.resident else "host"

    def fit(self, X: Any, n_components: int) -> Any:
        if self.library == OURS:
            return PCA(n_components, device=self.device).fit(X)
        if self.library == SCIKIT_LEARN:
            return decomposition.PCA(n_components, random_state=0).fit(X)
        from cuml.decomposition import PCA as CumlPCA

        return CumlPCA(n_components=n_components, output_type="numpy").fit(X)

    @contextmanager
    def placed(self, values: np.ndarray) -> Iterator[Any]:
        """The matrix where this entrant takes it, with its GPU as the current one."""
        if self.gpu is None:
            yield values
            return
        cupy = self.gpu.xp
        with cupy.cuda.Device(int(self.gpu.name.removeprefix("cuda:"))):
            # Memory that earlier entrants left in CuPy's pool is of no use to another allocator.
            cupy.get_default_memory_pool().free_all_blocks()
            yield cupy.asarray(values) if self.resident else values

    def synchronize(self) -> None:
        """Wait for all work on the GPU, on any library's streams."""
        if self.gpu:
            self.gpu.xp.cuda.Device().synchronize()


def _entrants(device: str) -> tuple[list[Entrant], str]:
    """The entrants, and a line about the GPU. cuML is last, because importing it replaces CuPy's memory allocator."""
    chosen = [Entrant(OURS), Entrant(SCIKIT_LEARN)]
    if device == "cpu":
        return chosen, "not used"
    try:
        gpu = open_backend("cuda" if device == "auto" else device)
    except NoGpuError:
        if device != "auto":
            raise
        return chosen, "none can be used; pca-gpu doctor says why"
    chosen += [Entrant(OURS, gpu), Entrant(OURS, gpu, resident=True)]
    if find_spec("cuml") is None:
        return chosen, f"{gpu.description}; cuML is not installed"
    return [*chosen, Entrant(CUML, gpu), Entrant(CUML, gpu, resident=True)], gpu.description


@dataclass(frozen=True)
class Outcome:
    entrant: Entrant
    seconds: float = np.nan  # the median
    n_runs: int = 0
    error: float = np.nan  # relative, of the worst eigenvalue
    plan: object = None  # only ours has one
    failure: str | None = None


class Race:
    """Times each entrant, and judges its eigenvalues against a reference that shares no code with any."""

    def __init__(self, values: np.ndarray, n_components: int, repeats: int) -> None:
        if len(values) < 2:
            raise ValueError(f"PCA needs at least 2 complete rows, but the input has {len(values)}.")
        if n_components > min(values.shape):
            raise ValueError(f"-k {n_components} is too many for {len(values):,} x {values.shape[1]:,} values.")
        self.values = values
        self.n_components = n_components
        self.repeats = repeats
        eigenvalues = _eigenvalues(values)[:n_components]
        self.reference = eigenvalues[eigenvalues > LEAST_SHARE * eigenvalues[0]]
        if not len(self.reference):
            raise ValueError("Every column is constant, so there are no components to compare.")

    def run_all(self, device: str, origin: str, notes: list[str]) -> bool:
        """Print the setting and the outcomes, and tell whether all of our own fits worked."""
        entrants, about_gpu = _entrants(device)
        values = self.values
        size = f"{len(values):,} rows x {values.shape[1]:,} features, {values.dtype}, {format_bytes(values.nbytes)}"
        facts = [("Data", f"{size}, {origin}"), *(("Note", note) for note in notes)]
        facts += [("Components", str(self.n_components)), ("CPU", open_backend("cpu").description), ("GPU", about_gpu)]
        show_facts(facts)
        outcomes = list(map(self.run, entrants))
        say()
        _show_outcomes(outcomes)
        say()
        _show_details(self, outcomes)
        return not any(outcome.failure and outcome.entrant.library == OURS for outcome in outcomes)

    def run(self, entrant: Entrant) -> Outcome:
        times: list[float] = []
        try:
            with entrant.placed(self.values) as X:
                entrant.fit(X, self.n_components)  # the warm-up, which imports, compiles and fills memory pools
                while len(times) < self.repeats and sum(times) < ENOUGH_SECONDS:
                    entrant.synchronize()
                    started = perf_counter()
                    model = entrant.fit(X, self.n_components)
                    entrant.synchronize()
                    times.append(perf_counter() - started)
                found = np.asarray(model.explained_variance_, np.float64)[: len(self.reference)]
        except Exception as error:  # another library may raise anything, and the rest can still be compared
            return Outcome(entrant, failure=f"{type(error).__name__}: {error}")
        worst = float(np.abs(found / self.reference - 1).max())
        return Outcome(entrant, median(times), len(times), worst, getattr(model, "plan_", None))


def _eigenvalues(values: np.ndarray) -> Floats:
    """The covariance matrix's eigenvalues, from LAPACK's float64 SVD of the centred rows, which squares nothing."""
    # LAPACK works in place on columns, and is quickest when they are the longer side.
    is_tall = len(values) >= values.shape[1]
    centred = values.astype(np.float64, order="F" if is_tall else "C")
    for _ in range(2):  # the second round takes off what rounding the mean left
        centred -= centred.mean(axis=0)
    return svdvals(centred if is_tall else centred.T, overwrite_a=True) ** 2 / (len(values) - 1)


def _show_outcomes(outcomes: list[Outcome]) -> None:
    baseline = next(outcome for outcome in outcomes if outcome.entrant.library == SCIKIT_LEARN)
    lines = []
    for outcome in outcomes:
        entrant = outcome.entrant
        figures = ["failed", "", "", ""]
        if not outcome.failure:
            speed = "" if baseline.failure else f"{baseline.seconds / outcome.seconds:.2f}x"
            figures = [_duration(outcome.seconds), str(outcome.n_runs), speed, f"{outcome.error:.0e}"]
        lines.append([entrant.library, entrant.device, entrant.data_in, *figures])
    show_table(("Library", "Device", "Data in", "Time", "Runs", "Speed", "Error"), lines)


def _show_details(race: Race, outcomes: list[Outcome]) -> None:
    facts = []
    for outcome in outcomes:
        entrant = outcome.entrant
        if outcome.failure:
            who = f"{entrant.library} on {entrant.device}"
            facts.append(("Failed", f"{who}, {entrant.data_in} data: {outcome.failure}"))
        elif outcome.plan:
            facts.append(("Plan", f"{entrant.data_in} data: {outcome.plan}"))
    facts.append(("Time", "the median of the runs of fit, after one to warm up; reading the input is not timed"))
    if any(outcome.entrant.gpu for outcome in outcomes):
        facts.append(("", "on a GPU, until it is idle; with host data, the copy to the GPU is timed too"))
    facts.append(("Speed", "scikit-learn's time divided by this one"))
    facts.append(("Error", "relative, of the worst eigenvalue, against a float64 SVD"))
    if len(race.reference) < race.n_components:
        facts.append(("", f"of only the first {len(race.reference)}: the others are too near zero to have one"))
    show_facts(facts)


def _duration(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 1 else f"{1000 * seconds:.2f} ms"

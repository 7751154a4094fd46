"""pca-gpu bench"""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Exit, Option

from pca_gpu.cli.inputs import Inputs, reads_files
from pca_gpu.cli.terminal import say, show_facts, show_table

if TYPE_CHECKING:
    from pca_gpu.backends.base import Backend
    from pca_gpu.cli.race.matrix import Rows
    from pca_gpu.cli.race.timing import Failure, Race, Result

N_COMPONENTS = 10
OptionalPaths = Annotated[
    list[str] | None, Argument(metavar="INPUT", help="Files, folders or globs. By default, generated data.")
]


def _with_optional_input(command: Callable[..., None]) -> Callable[..., None]:
    paths, *options = inspect.signature(command).parameters.values()
    paths = paths.replace(annotation=OptionalPaths, default=None)
    command.__signature__ = inspect.Signature([paths, *options])  # type: ignore[attr-defined]
    command.__annotations__[paths.name] = OptionalPaths
    return command


@_with_optional_input
@reads_files
def bench(
    inputs: Inputs,
    n_components: Annotated[
        int | None, Option("--components", "-k", metavar="K", min=1, help=f"How many. By default, {N_COMPONENTS}.")
    ] = None,
    rows: Annotated[int | None, Option(metavar="N", min=2, help="The most rows to read, or to generate.")] = None,
    features: Annotated[int | None, Option(metavar="D", min=1, help="How many columns to generate.")] = None,
    repeats: Annotated[int, Option(metavar="N", min=1, help="How many fits to time, after one to warm up.")] = 5,
    device: Annotated[str, Option(metavar="NAME", help="The GPU: auto, cuda or cuda:N; or cpu for none.")] = "auto",
    memory_limit: Annotated[
        str | None, Option(metavar="SIZE", help="For the rows and the libraries' copies of them, such as 2GB.")
    ] = None,
) -> None:
    """Race pca_gpu against scikit-learn and cuML on this machine."""
    if features is not None and inputs.paths:
        raise BadParameter("it is for generated data. Choose an input's with --columns.", param_hint="--features")

    from pca_gpu._util.memory import default_host_limit
    from pca_gpu.cli.race import entrants, matrix
    from pca_gpu.cli.race.timing import Failure, Race
    from pca_gpu.estimator.core import Core

    memory = Core(device=device, memory_limit=memory_limit)._options().memory_limit or default_host_limit()
    gpu, about_gpu = _gpu(device)
    if inputs.paths:
        data = matrix.first_rows(inputs.open(), rows, memory)
    else:
        data = matrix.generated(rows or matrix.GENERATED_ROWS, features or matrix.GENERATED_FEATURES, memory)
    race = Race(data.values, _checked_count(n_components, data), repeats)

    _show_setting(race, data, "from the input" if inputs.paths else "generated", about_gpu)
    outcomes = [race.run(entrant) for entrant in entrants.entrants(gpu)]
    say()
    _show_outcomes(outcomes)
    say()
    _show_details(race, outcomes)
    if any(isinstance(outcome, Failure) and outcome.entrant.library == entrants.OURS for outcome in outcomes):
        raise Exit(1)


def _gpu(device: str) -> tuple["Backend | None", str]:
    """The GPU to race on, if any, and a line about it."""
    from pca_gpu.backends import NoGpuError, open_backend
    from pca_gpu.cli.race.entrants import has_cuml

    if device == "cpu":
        return None, "not used"
    try:
        gpu = open_backend("cuda" if device == "auto" else device)
    except NoGpuError:
        if device != "auto":
            raise
        return None, "none can be used; pca-gpu doctor says why"
    return gpu, gpu.description + ("" if has_cuml() else "; cuML is not installed")


def _checked_count(n_components: int | None, data: "Rows") -> int:
    n_rows, n_features = data.values.shape
    if n_rows < 2:
        raise ValueError(f"PCA needs at least 2 complete rows, but the input has {n_rows}.")
    most = min(n_rows, n_features)
    if n_components is not None and n_components > most:
        raise ValueError(f"n_components={n_components} is too many: {n_rows:,} x {n_features:,} values have {most:,}.")
    return n_components or min(N_COMPONENTS, most)


def _show_setting(race: "Race", data: "Rows", origin: str, about_gpu: str) -> None:
    from pca_gpu._util.memory import format_bytes
    from pca_gpu.backends import open_backend

    values = data.values
    size = f"{len(values):,} rows x {values.shape[1]:,} features, {values.dtype}, {format_bytes(values.nbytes)}"
    show_facts(
        [
            ("Data", f"{size}, {origin}"),
            *(("Note", note) for note in data.notes),
            ("Components", str(race.n_components)),
            ("CPU", open_backend("cpu").description),
            ("GPU", about_gpu),
        ]
    )


def _show_outcomes(outcomes: list["Result | Failure"]) -> None:
    from pca_gpu.cli.race.entrants import SCIKIT_LEARN
    from pca_gpu.cli.race.timing import Result

    baseline = next(outcome for outcome in outcomes if outcome.entrant.library == SCIKIT_LEARN)
    lines = []
    for outcome in outcomes:
        entrant = outcome.entrant
        figures = ["failed", "", "", ""]
        if isinstance(outcome, Result):
            speed = f"{baseline.seconds / outcome.seconds:.2f}x" if isinstance(baseline, Result) else ""
            figures = [_duration(outcome.seconds), str(outcome.n_runs), speed, f"{outcome.error:.0e}"]
        lines.append([entrant.library, entrant.device, entrant.data_in, *figures])
    show_table(("Library", "Device", "Data in", "Time", "Runs", "Speed", "Error"), lines)


def _show_details(race: "Race", outcomes: list["Result | Failure"]) -> None:
    from pca_gpu.cli.race.timing import Failure

    facts = []
    for outcome in outcomes:
        entrant = outcome.entrant
        if isinstance(outcome, Failure):
            facts.append(("Failed", f"{entrant.library} on {entrant.device}, {entrant.data_in} data: {outcome.reason}"))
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

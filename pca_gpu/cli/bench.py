"""The commands that examine this machine: `bench` and `doctor`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Exit, Option

from pca_gpu.cli.options import Inputs
from pca_gpu.cli.terminal import say, show_facts, show_table

if TYPE_CHECKING:
    from pca_gpu.backends.base import Backend
    from pca_gpu.cli.race import Outcome, Race, RaceData

N_COMPONENTS = 10


@dataclass(frozen=True)
class OptionalInputs(Inputs):
    paths: Annotated[  # type: ignore[assignment]
        list[str] | None, Argument(metavar="INPUT", help="Files, folders or globs. By default, generated data.")
    ] = None


def bench(
    inputs: OptionalInputs,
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
    from pca_gpu.cli import race
    from pca_gpu.estimator.core import Core

    memory = Core(device=device, memory_limit=memory_limit)._options().memory_limit or default_host_limit()
    gpu, about_gpu = _gpu(device)
    if inputs.paths:
        data = race.first_rows(inputs.open(), rows, memory)
    else:
        data = race.generated(rows or race.GENERATED_ROWS, features or race.GENERATED_FEATURES, memory)
    contest = race.Race(data.values, _checked_count(n_components, data), repeats)

    _show_setting(contest, data, "from the input" if inputs.paths else "generated", about_gpu)
    outcomes = [contest.run(entrant) for entrant in race.entrants(gpu)]
    say()
    _show_outcomes(outcomes)
    say()
    _show_details(contest, outcomes)
    if any(outcome.failure and outcome.entrant.library == race.OURS for outcome in outcomes):
        raise Exit(1)


def _gpu(device: str) -> tuple["Backend | None", str]:
    """The GPU to race on, if any, and a line about it."""
    from pca_gpu.backends import NoGpuError, open_backend
    from pca_gpu.cli.race import has_cuml

    if device == "cpu":
        return None, "not used"
    try:
        gpu = open_backend("cuda" if device == "auto" else device)
    except NoGpuError:
        if device != "auto":
            raise
        return None, "none can be used; pca-gpu doctor says why"
    return gpu, gpu.description + ("" if has_cuml() else "; cuML is not installed")


def _checked_count(n_components: int | None, data: "RaceData") -> int:
    n_rows, n_features = data.values.shape
    if n_rows < 2:
        raise ValueError(f"PCA needs at least 2 complete rows, but the input has {n_rows}.")
    most = min(n_rows, n_features)
    if n_components is not None and n_components > most:
        raise ValueError(f"n_components={n_components} is too many: {n_rows:,} x {n_features:,} values have {most:,}.")
    return n_components or min(N_COMPONENTS, most)


def _show_setting(race: "Race", data: "RaceData", origin: str, about_gpu: str) -> None:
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


def _show_outcomes(outcomes: list["Outcome"]) -> None:
    from pca_gpu.cli.race import SCIKIT_LEARN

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


def _show_details(race: "Race", outcomes: list["Outcome"]) -> None:
    facts = []
    for outcome in outcomes:
        entrant = outcome.entrant
        if outcome.failure:
            facts.append(
                ("Failed", f"{entrant.library} on {entrant.device}, {entrant.data_in} data: {outcome.failure}")
            )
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


def doctor() -> None:
    """Check the installation and each GPU."""
    from pca_gpu.doctor import examine

    findings = examine()
    facts = []
    for finding in findings:
        fault = "FAILED" if finding.essential else "absent"
        verdict = "ok" if finding.ok else fault
        facts.append((f"{verdict:<6}  {finding.subject}", finding.detail))
        if not finding.ok:
            facts += [("", line) for line in finding.remedy.splitlines()]
    show_facts(facts)
    say()
    if failed := [finding.subject for finding in findings if finding.essential and not finding.ok]:
        say(f"pca_gpu does not work properly here: {', '.join(failed)} failed.")
        raise Exit(1)
    say("pca_gpu works here.")

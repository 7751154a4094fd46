"""The commands that examine this machine: `bench` and `doctor`."""

from dataclasses import dataclass
from typing import Annotated

from typer import Argument, BadParameter, Exit, Option

from pca_gpu.cli.options import Inputs
from pca_gpu.cli.terminal import say, show_facts

N_COMPONENTS = 10
GENERATED_ROWS = 200_000
GENERATED_FEATURES = 256


@dataclass(frozen=True)
class OptionalInputs(Inputs):
    paths: Annotated[
        list[str] | None, Argument(metavar="INPUT", help="Files, folders or globs. By default, generated data.")
    ] = None  # type: ignore[assignment]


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
    source = inputs.open() if inputs.paths else race.generated(rows or GENERATED_ROWS, features or GENERATED_FEATURES)
    values, notes = race.first_rows(source, rows, memory)
    contest = race.Race(values, n_components or min(N_COMPONENTS, *values.shape), repeats)
    if not contest.run_all(device, "from the input" if inputs.paths else "generated", notes):
        raise Exit(1)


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

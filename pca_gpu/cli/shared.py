"""The options that several commands take, and the checks on outputs that come before any reading."""

import sys
from contextlib import suppress
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, BadParameter, Option

from pca_gpu._util.atomic import check_output
from pca_gpu._util.paths import StrPath, as_path
from pca_gpu.cli.inputs import Inputs
from pca_gpu.cli.terminal import say

if TYPE_CHECKING:
    from pca_gpu.estimator.core import Core
    from pca_gpu.sources.base import Source


class Missing(StrEnum):
    RAISE = "raise"
    DROP = "drop"
    MEAN = "mean"
    PAIRWISE = "pairwise"
    EM = "em"


class FloatType(StrEnum):
    FLOAT16 = "float16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"


def count_or_share(text: str) -> int | float | str:
    with suppress(ValueError):
        if text == "mle":
            return text
        if text.isdecimal() and int(text) > 0:
            return int(text)
        if 0 < float(text) < 1:
            return float(text)
    raise BadParameter(f"{text!r} is not a count such as 10, a share of the variance such as 0.95, or mle.")


TABLE_HELP = ".npy, .csv, .tsv or .parquet. For one file per input, a folder (out/) or a pattern (out/{name}.npy)."

ModelPath = Annotated[str, Argument(metavar="MODEL", help="A model that `fit -o` saved.")]
TablePath = Annotated[str, Option("--output", "-o", metavar="OUT", help=f"Where to write: {TABLE_HELP}")]
Components = Annotated[
    Any,
    Option(
        "--components",
        "-k",
        metavar="K",
        parser=count_or_share,
        help="How many to use: a count (10), a share of the variance (0.95) or mle. By default, as fitted.",
    ),
]
Dtype = Annotated[FloatType | None, Option(help="Of the numbers written. By default, float32 for float32 or float16.")]
UnitLength = Annotated[bool, Option("--unit-length", help="Scale each row of scores to length 1, for cosine search.")]
Device = Annotated[str, Option(metavar="NAME", help="auto, cpu, cuda or cuda:N.")]
MemoryLimit = Annotated[str | None, Option(metavar="SIZE", help="Working memory, such as 2GB.")]
MissingRule = Annotated[
    Missing | None,
    Option(help="For a gap: stop, give its row NaN, use the mean, or use the other cells. By default, as fitted."),
]
Color = Annotated[str | None, Option(metavar="COLUMN", help="Colour the report's scores by this. It is no feature.")]
AsJson = Annotated[bool, Option("--json", help="Print only JSON.")]


def wants_progress() -> bool:
    return sys.stderr.isatty()


def loaded(model: str, n_components: Any = None) -> "Core":
    from pca_gpu.estimator.core import Core

    pca = Core._load(model)
    return pca if n_components is None else pca.select(n_components)


def prepared(
    model: str,
    inputs: Inputs,
    *,
    device: str,
    memory_limit: str | None,
    missing: Missing | None,
    n_components: Any,
    color: str | None = None,
    reads_scores: bool = False,
    table: str | None = None,
    report: str | None = None,
) -> tuple["Core", "Source"]:
    """A saved model and its input, once the outputs are known to be good."""
    given = [model, *inputs.paths]
    check_outputs(given, table=table, report=report)
    pca = loaded(model, n_components)
    # Where and how to run is this machine's choice, not that of the one that fitted the model.
    pca.device = device
    pca.memory_limit = memory_limit
    pca.progress = wants_progress()
    pca.missing = str(missing or pca.missing)
    pca._options()  # so that a bad option is refused before the input is opened
    fitted = None if reads_scores else pca._schema
    source = inputs.open(color, fitted)
    check_outputs(given, source, table=table, report=report)
    for note in source.origin.notes:
        say(note)
    if fitted and fitted.na_values:
        say(f"As in the fit, these mark a missing value: {', '.join(fitted.na_values)}")
    return pca, source


def check_outputs(
    given: list[str],
    source: "Source | None" = None,
    *,
    model: str | None = None,
    table: str | None = None,
    report: str | None = None,
) -> None:
    """Refuse bad outputs: by their names before the input is opened, and against its files once there is a `source`."""
    from pca_gpu.sinks.targets import check_apart, check_name, checked_targets

    files: list[StrPath] = [
        *(path for path in given if as_path(path).is_file()),
        *(source.origin.paths if source else ()),
    ]
    for path in (model, report):
        if path is not None:
            check_output(path, files)
            check_apart([path], given)
    if model is not None and not str(model).lower().endswith(".npz"):
        raise ValueError(f"A model is saved as .npz, which {model} is not. For the scores, use --scores.")
    if report is not None and not str(report).lower().endswith((".html", ".htm")):
        raise ValueError(f"A report is a web page, which {report} is not. End its name with .html.")
    if table is not None:
        check_name(table, files)
        if source is not None:
            checked_targets(source, table, given)

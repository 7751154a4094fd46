"""The options that several commands take, and the checks on outputs that come before any reading."""

import csv
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, BadParameter, Option

from pca_gpu._util.atomic import check_output
from pca_gpu._util.paths import StrPath, as_path

if TYPE_CHECKING:
    from pca_gpu.estimator.core import Core
    from pca_gpu.estimator.schema import Schema
    from pca_gpu.sources.base import Source


def _count_or_share(text: str) -> int | float | str:
    with suppress(ValueError):
        if text == "mle":
            return text
        if text.isdecimal() and int(text) > 0:
            return int(text)
        if 0 < float(text) < 1:
            return float(text)
    raise BadParameter(f"{text!r} is not a count such as 10, a share of the variance such as 0.95, or mle.")


def components_option(verb: str, default: str) -> Any:
    text = f"How many to {verb}: a count (10), a share of the variance (0.95) or mle. By default, {default}."
    return Option("--components", "-k", metavar="K", parser=_count_or_share, help=text)


TABLE_HELP = ".npy, .csv, .tsv or .parquet. For one file per input, a folder (out/) or a pattern (out/{name}.npy)."

Missing = Literal["raise", "drop", "mean", "pairwise", "em"]
ModelPath = Annotated[str, Argument(metavar="MODEL", help="A model that `fit -o` saved.")]
TablePath = Annotated[str, Option("--output", "-o", metavar="OUT", help=f"Where to write: {TABLE_HELP}")]
Components = Annotated[Any, components_option("use", "as fitted")]
Dtype = Annotated[
    Literal["float16", "float32", "float64"] | None, Option(help="By default, float32 for float32 or float16 input.")
]
UnitLength = Annotated[bool, Option("--unit-length", help="Scale each row of scores to length 1, for cosine search.")]
Device = Annotated[str, Option(metavar="NAME", help="auto, cpu, cuda or cuda:N.")]
MemoryLimit = Annotated[str | None, Option(metavar="SIZE", help="Working memory, such as 2GB.")]
MissingRule = Annotated[
    Missing | None,
    Option(help="For a gap: stop, give its row NaN, use the mean, or use the other cells. By default, as fitted."),
]
Color = Annotated[str | None, Option(metavar="COLUMN", help="Colour the report's scores by this. It is no feature.")]
Labels = Annotated[str | None, Option(metavar="FILE", help="A table that has the --color column, and the rows' ids.")]
AsJson = Annotated[bool, Option("--json", help="Print only JSON.")]


def loaded(model: str, n_components: Any = None) -> "Core":
    from pca_gpu.estimator.core import Core

    pca = Core._load(model)
    return pca if n_components is None else pca.select(n_components)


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

    files: list[StrPath] = [path for path in given if as_path(path).is_file()]
    files += source.origin.paths if source else ()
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


@dataclass(frozen=True)
class Inputs:
    """The input files of a command, with every option of `read`."""

    paths: Annotated[list[str], Argument(metavar="INPUT", help="Files, folders, globs, URLs, or - for standard input.")]
    columns: Annotated[
        list[str] | None, Option(metavar="A,B", help="The features. By default, the vector column or the numeric ones.")
    ] = None
    exclude: Annotated[
        list[str] | None, Option(metavar="A,B", help="Columns that are not features. They are carried to the output.")
    ] = None
    na_values: Annotated[
        list[str] | None, Option(metavar="WORD", help="A word or number that marks a missing value. Can be repeated.")
    ] = None
    dataset: Annotated[str | None, Option(metavar="NAME", help="Which array of a file, or which Excel sheet.")] = None
    header: Annotated[bool | None, Option(help="Whether the first row holds names. By default, worked out.")] = None
    separator: Annotated[str | None, Option(metavar="CHAR", help="Between fields. By default, worked out.")] = None
    decimal: Annotated[str | None, Option(metavar="CHAR", help="The decimal mark. By default, worked out.")] = None
    encoding: Annotated[str | None, Option(metavar="NAME", help="Of a text file. By default, UTF-8.")] = None
    skip_rows: Annotated[int | None, Option(metavar="N", min=0, help="Lines to skip at the top.")] = None
    skip_footer: Annotated[int | None, Option(metavar="N", min=0, help="Lines to skip at the bottom.")] = None
    sample_dims: Annotated[
        list[str] | None,
        Option(metavar="A,B", help="The axes of a cube that number its samples. By default, time or else the first."),
    ] = None
    transpose: Annotated[bool | None, Option(help="Whether the file has one feature a row.")] = None

    def open(self, color: str | None = None, fitted: "Schema | None" = None) -> "Source":
        """The data, without the column `color` among its features, and by default as a `fitted` model's was read."""
        from pca_gpu.sources.reading import read

        stated: dict[str, Any] = {name: value for name, value in vars(self).items() if value not in (None, [])}
        stated |= {name: _names(stated[name]) for name in ("columns", "exclude", "sample_dims") if name in stated}
        if self.na_values:
            stated["na_values"] = [word for given in self.na_values for word in self._words(given)]
        opened: partial[Source] = partial(fitted.opened if fitted else read, _unshuffled(stated.pop("paths")))
        try:
            if color is not None:
                with suppress(ValueError):  # it need not be a column of a table, and the report checks what it is
                    return opened(**stated | {"exclude": [*stated.get("exclude", ()), color]})
            return opened(**stated)
        except FileNotFoundError as error:
            if len(self.paths) > 1 and (self.columns or self.exclude or self.na_values):
                raise FileNotFoundError(f"{error}\nTo give an option several values, use commas: a,b,c") from None
            raise

    def _words(self, given: str) -> list[str]:
        if not re.fullmatch(r"[-+]?\d+,\d+", given):
            return given.split(",")
        if self.decimal is None:
            raise ValueError(
                f'--na-values {given} may be one number or two. For one, add --decimal ","; for two, repeat it.'
            )
        return [given] if self.decimal == "," else given.split(",")


def _unshuffled(paths: list[Any]) -> list[Any]:
    """A shell expands a glob with 10 before 2. Numbered names in just that order are put in natural order."""
    names = list(map(str, paths))
    numbered = len({re.sub(r"\d+", "0", name) for name in names}) == 1
    as_a_shell_sorts = names in (sorted(names), sorted(names, key=lambda name: re.sub(r"[\W_]", "", name)))
    if numbered and as_a_shell_sorts:
        return sorted(paths, key=lambda path: [int(digits) for digits in re.findall(r"\d+", str(path))])
    return paths


def _names(given: list[str]) -> list[str]:
    """Names between commas. One that has a comma of its own is in double quotes, as in a CSV header."""
    return [name for text in given for row in csv.reader(text.splitlines(keepends=True)) for name in row]

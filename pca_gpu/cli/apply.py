"""The commands that put some files through a saved model: `transform`, `inverse`, `impute` and `report`."""

import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from typer import BadParameter, Option

from pca_gpu.cli import options
from pca_gpu.cli.options import Inputs
from pca_gpu.cli.terminal import say, show_written

if TYPE_CHECKING:
    from pca_gpu.estimator.core import Core
    from pca_gpu.sources.base import Source


@dataclass(frozen=True)
class SavedModel:
    """A model file, and how to run it. The device and memory are this machine's choice, and not the file's."""

    model: options.ModelPath
    n_components: options.Components = None
    device: options.Device = "auto"
    memory_limit: options.MemoryLimit = None

    def with_input(
        self,
        inputs: Inputs,
        missing: options.Missing | None = None,
        color: str | None = None,
        reads_scores: bool = False,
        **outputs: str,
    ) -> tuple["Core", "Source"]:
        """The model and its input, once the outputs are known to be good."""
        from pca_gpu.estimator.fitted import view_of

        given = [self.model, *inputs.paths]
        options.check_outputs(given, None, **outputs)
        pca = options.loaded(self.model, self.n_components)
        pca.device = self.device
        pca.memory_limit = self.memory_limit
        pca.progress = sys.stderr.isatty()
        pca.missing = missing or pca.missing
        view = view_of(pca)  # which refuses a bad option before the input is opened
        fitted = None if reads_scores else view.schema
        source = inputs.open(color, fitted)
        options.check_outputs(given, source, **outputs)
        for note in source.origin.notes:
            say(note)
        usual = fitted.read_options.stated.keys() & source.origin.options.stated.keys() if fitted else set()
        if flags := sorted(f"--{name}" for name in usual - {"na_values"} if getattr(inputs, name) is None):
            say(f"As in the fit, the input is read with {', '.join(flags).replace('_', '-')}")
        if fitted and fitted.na_values:
            say(f"As in the fit, these mark a missing value: {', '.join(fitted.na_values)}")
        return pca, source


def transform(
    saved: SavedModel,
    inputs: Inputs,
    output: options.TablePath,
    diagnostics: Annotated[
        bool, Option("--diagnostics", help="Add each row's T2 and squared prediction error, and their alarms.")
    ] = False,
    alpha: Annotated[
        float | None, Option(metavar="RATE", help="The false-alarm rate of each alarm. By default, 0.01.")
    ] = None,
    missing: options.MissingRule = None,
    dtype: options.Dtype = None,
    unit_length: options.UnitLength = False,
    unshrink: Annotated[
        bool, Option("--unshrink", help="For rows that were not fitted: undo the shrinkage of wide data's scores.")
    ] = False,
) -> None:
    """Write the scores of some files under a saved model."""
    if alpha is not None and not (diagnostics and 0 < alpha < 1):
        raise BadParameter("it is a rate between 0 and 1, and goes with --diagnostics.", param_hint="--alpha")
    pca, source = saved.with_input(inputs, missing, table=output)
    scaling: dict[str, Any] = {"dtype": dtype, "unit_length": unit_length, "unshrink": unshrink}
    show_written(pca.transform_to(source, output, diagnostics=diagnostics, alpha=alpha or 0.01, **scaling))


def inverse(
    saved: SavedModel,
    inputs: Inputs,
    output: options.TablePath,
    missing: options.MissingRule = None,
    dtype: options.Dtype = None,
) -> None:
    """Turn files of scores back into rows, in the data's own units."""
    pca, source = saved.with_input(inputs, missing, reads_scores=True, table=output)
    show_written(pca.inverse_transform_to(source, output, dtype=dtype))


def impute(saved: SavedModel, inputs: Inputs, output: options.TablePath, dtype: options.Dtype = None) -> None:
    """Write some files again with their missing values filled from a saved model."""
    pca, source = saved.with_input(inputs, table=output)
    show_written(pca.impute(source, output, dtype=dtype))


@dataclass(frozen=True)
class PageOptions:
    """The options that are arguments of `write_report`."""

    color: options.Color = None
    labels: options.Labels = None
    categorical: Annotated[bool | None, Option("--categorical", help="Numbers in --color are classes.")] = None
    time: Annotated[str | None, Option(metavar="COLUMN", help="Order the control chart by this column.")] = None
    alpha: Annotated[float, Option(metavar="RATE", help="The false-alarm rate of each limit.")] = 0.01
    title: Annotated[str | None, Option(metavar="TEXT", help="The page's heading.")] = None


def report(
    saved: SavedModel,
    inputs: Inputs,
    page: PageOptions,
    output: Annotated[str, Option("--output", "-o", metavar="OUT.html", help="Where to write the page.")],
    missing: options.MissingRule = None,
) -> None:
    """Write a one-page report of some files under a saved model."""
    from pca_gpu.report import write_report

    pca, source = saved.with_input(inputs, missing, None if page.labels else page.color, report=output)
    write_report(pca, source, output, **vars(page))
    show_written([output])

"""The commands that fit a model: `fit` and `demo`."""

import sys
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from math import inf
from time import perf_counter
from typing import Annotated, Any, Literal, get_args

from typer import BadParameter, Option

from pca_gpu._util.atomic import together
from pca_gpu.cli import options
from pca_gpu.cli.options import Inputs
from pca_gpu.cli.terminal import as_given, say, show_written

Solver = Literal["auto", "covariance_eigh", "full", "randomized", "arpack"]
Scaling = Literal["unit", "pareto", "binomial"]
NORMALIZE_HELP = (
    "Scale each row to unit length (l2), to a total (10000) or to the median total (total), or take Pearson residuals "
    "of counts (pearson)."
)
STANDARDIZE_HELP = (
    "Give each column unit variance first. With pareto, divide it by the root of its standard deviation; with "
    "binomial, scale it as a genotype."
)
MISSING_HELP = (
    "What to do with a missing value: stop, drop its row, fill in the mean, compute covariances pairwise, or estimate "
    "it by EM."
)
WEIGHT_HELP = "Multiply this feature's variance by W; repeat it for others. coslat weights a grid by area."
DEMO_TITLE = "Breast cancer Wisconsin (diagnostic) data"


def expand_bare_standardize(args: Sequence[str]) -> list[str]:
    """Replace a bare --standardize with --standardize=unit, because Typer has no optional values."""
    return [
        f"{arg}=unit" if arg == "--standardize" and following not in get_args(Scaling) else arg
        for arg, following in zip(args, [*args[1:], ""], strict=False)
    ]


def _normalization(text: str) -> str | float:
    with suppress(ValueError):
        if text in ("l2", "total", "pearson"):
            return text
        if 0 < float(text) < inf:
            return float(text)
    raise BadParameter(f"{text!r} is not l2, total, pearson or a total such as 10000.")


def _feature_weight(given: list[str] | None) -> str | dict[str, float] | None:
    if not given:
        return None
    if given == ["coslat"]:
        return "coslat"
    with suppress(ValueError):
        return {name: float(weight) for name, weight in (text.rsplit("=", 1) for text in given)}
    raise BadParameter("give NAME=WEIGHT for each feature that has one, or coslat.", param_hint="--feature-weight")


@dataclass(frozen=True)
class ModelOptions:
    """The options that are parameters of `PCA`, under its names for them. `cli.places` makes each field an option."""

    n_components: Annotated[Any, options.components_option("keep", "all")] = None
    min_eigenvalue: Annotated[
        float | None, Option(metavar="X", help="Keep only components with at least this variance.")
    ] = None
    normalize: Annotated[Any, Option(metavar="HOW", parser=_normalization, help=NORMALIZE_HELP)] = None
    log1p: Annotated[bool, Option("--log1p", help="Then take log(1 + x).")] = False
    standardize: Annotated[Scaling | None, Option(metavar="[KIND]", help=STANDARDIZE_HELP)] = None
    clip: Annotated[float | None, Option(metavar="X", help="Limit the standardised values to plus or minus X.")] = None
    feature_weight: Annotated[list[str] | None, Option(metavar="NAME=W", help=WEIGHT_HELP)] = None
    center: Annotated[bool, Option(help="Subtract each column's mean.")] = True
    whiten: Annotated[bool, Option("--whiten", help="Give the scores unit variance.")] = False
    missing: Annotated[options.Missing, Option(help=MISSING_HELP)] = "raise"
    svd_solver: Annotated[Solver, Option("--solver", help="All are exact.")] = "auto"
    device: options.Device = "auto"
    memory_limit: options.MemoryLimit = None

    def parameters(self) -> dict[str, Any]:
        standardize = True if self.standardize == "unit" else self.standardize or False
        return vars(self) | {"standardize": standardize, "feature_weight": _feature_weight(self.feature_weight)}


def fit(
    inputs: Inputs,
    model_options: ModelOptions,
    output: Annotated[str | None, Option("--output", "-o", metavar="MODEL.npz", help="Save the model.")] = None,
    scores: Annotated[str | None, Option(metavar="OUT", help=f"Write the scores: {options.TABLE_HELP}")] = None,
    report: Annotated[str | None, Option(metavar="OUT.html", help="Write a one-page report with plots.")] = None,
    color: options.Color = None,
    labels: options.Labels = None,
    as_json: options.AsJson = False,
    weight_column: Annotated[
        str | None, Option(metavar="COLUMN", help="The column of the rows' weights. It is not used as a feature.")
    ] = None,
    dtype: options.Dtype = None,
    unit_length: options.UnitLength = False,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Read the files on the workers of this running Dask cluster.")
    ] = None,
) -> None:
    """Find the principal components of some files."""
    if (color or labels) and report is None:
        raise BadParameter(
            "it colours the report, so give --report too.", param_hint="--color" if color else "--labels"
        )
    if dtype is not None and scores is None:
        raise BadParameter("it is the type of the scores, so give --scores too.", param_hint="--dtype")
    if unit_length and scores is None:
        raise BadParameter("it scales the scores, so give --scores too.", param_hint="--unit-length")

    from pca_gpu.cli.summary import remarks, show_json, show_summary
    from pca_gpu.distributed import on_cluster
    from pca_gpu.estimator.core import Core
    from pca_gpu.sources.files.concatenated import cache_parsed_tables
    from pca_gpu.sources.weight_column import split_weights

    pca = Core(**model_options.parameters(), progress=sys.stderr.isatty())
    pca._options()  # so that a bad option is refused before the input is opened
    given = [*inputs.paths, *filter(None, [labels])]
    options.check_outputs(given, model=output, table=scores, report=report)
    source = inputs.open(None if labels else color)
    options.check_outputs(given, source, model=output, table=scores, report=report)
    if color or labels:
        from pca_gpu.plots.colours import colouring_for

        colouring_for(None, source, color, None, labels)  # so that a wrong name is refused before the fit
    source, weights = split_weights(source, weight_column)
    if (scores or report) and scheduler is None:
        cache_parsed_tables(source)

    with on_cluster(source, scheduler) if scheduler else nullcontext(source) as placed:
        started = perf_counter()
        pca.fit(placed, sample_weight=weights)
        seconds = perf_counter() - started

    written: list[list[Any]] = []
    with together():
        if scores is not None:
            written.append(pca.transform_to(source, scores, dtype=dtype, unit_length=unit_length))
        if report is not None:
            from pca_gpu.report import write_report

            write_report(pca, source, report, color=color, labels=labels)
            written.append([report])
        if output is not None:  # last, since an upload cannot be taken back
            pca.progress = False  # a bar is this run's choice, and not the model's
            pca.save(output)
            written.insert(0, [output])

    if as_json:
        files = [as_given(str(path)) for paths in written for path in paths]
        show_json(pca, seconds=seconds, notes=[*source.origin.notes, *remarks(pca)], written=files)
        return
    show_summary(pca, source.origin.notes, seconds)
    say()
    for paths in written:
        show_written(paths)
    if not written:
        say("Nothing was saved. Add -o model.npz, --scores scores.csv or --report report.html.")


def demo(
    report: Annotated[
        str, Option("--report", "--output", "-o", metavar="OUT.html", help="Where to write the report.")
    ] = "pca-gpu-demo.html",
    device: options.Device = "auto",
) -> None:
    """Analyse the breast cancer data that comes with scikit-learn."""
    options.check_outputs([], report=report)

    import polars as pl
    from sklearn.datasets import load_breast_cancer

    from pca_gpu import PCA, read
    from pca_gpu.cli.summary import show_summary
    from pca_gpu.report import write_report

    data = load_breast_cancer()
    frame = pl.from_numpy(data.data, data.feature_names.tolist())
    source = read(frame.with_columns(diagnosis=data.target_names[data.target]))
    pca = PCA(0.95, standardize=True, device=device).fit(source)
    say(f"{DEMO_TITLE}: the components that hold 95% of the variance")
    say()
    show_summary(pca)
    write_report(pca, source, report, color="diagnosis", title=DEMO_TITLE)
    say()
    show_written([report])

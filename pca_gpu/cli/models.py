"""The commands that need only a saved model: `info`, `loadings` and `select`."""

from typing import TYPE_CHECKING, Annotated, Literal

from typer import BadParameter, Option

from pca_gpu.cli import options
from pca_gpu.cli.terminal import say, show_table, show_written

if TYPE_CHECKING:
    import polars as pl

Kind = Literal["weights", "correlations", "covariances", "contributions", "varimax"]
MOST_PRINTED_COMPONENTS = 6  # so that the table fits 80 characters
MOST_PRINTED_FEATURES = 100
OUTPUT_HELP = "Write them to a .csv, .tsv, .parquet, .npy or .nc file. The last two hold the maps of a grid."
KIND_HELP = (
    "weights (the components' entries), correlations or covariances (of features with scores), contributions (squared "
    "weights) or varimax (rotated, with Kaiser's normalisation)."
)


def info(model: options.ModelPath, as_json: options.AsJson = False) -> None:
    """Describe a saved model."""
    from pca_gpu.cli.summary import show_json, show_summary

    pca = options.loaded(model)
    if as_json:
        show_json(pca)
    else:
        show_summary(pca)


def loadings(
    model: options.ModelPath,
    output: Annotated[str | None, Option("--output", "-o", metavar="OUT", help=OUTPUT_HELP)] = None,
    n_components: options.Components = None,
    kind: Annotated[Kind, Option("--kind", metavar="KIND", help=KIND_HELP)] = "weights",
) -> None:
    """Show what each component of a saved model is made of."""
    from pca_gpu.estimator.fitted import view_of
    from pca_gpu.estimator.outputs import write_maps

    options.check_outputs([model], table=output)
    pca = options.loaded(model, n_components)
    table = pca.varimax().loadings if kind == "varimax" else pca.loadings(kind)
    if output is None:
        _show(table)
    elif view_of(pca).schema.grid and str(output).lower().endswith((".nc", ".npy")):
        show_written(write_maps(view_of(pca), table[:, 1:].to_numpy().T, output))
    else:
        _write(table, output, model)


def _show(table: "pl.DataFrame") -> None:
    shown = table[:MOST_PRINTED_FEATURES, : 1 + MOST_PRINTED_COMPONENTS]
    show_table(shown.columns, [(name, *(f"{value:.3f}" for value in values)) for name, *values in shown.rows()])
    if shown.shape != table.shape:
        say(f"For all {table.width - 1:,} components and {table.height:,} features, add -o loadings.csv.")


def _write(table: "pl.DataFrame", output: str, model: str) -> None:
    """Write the table as scores are written, with the features' names in the place of ids."""
    from pca_gpu.core.arrays import Block
    from pca_gpu.sinks.layout import Layout
    from pca_gpu.sinks.writing import Output
    from pca_gpu.sources.memory.array import ArraySource

    numbers = table[:, 1:]
    block = Block(numbers.to_numpy(order="c"), carried=table[:, :1])
    layout = Layout(tuple(numbers.columns), block.values.dtype)
    show_written(Output(layout, lambda _: [block]).write(ArraySource(block.values), output, [model]))


def select(
    model: options.ModelPath,
    output: Annotated[str, Option("--output", "-o", metavar="NEW.npz", help="Where to save the new model.")],
    n_components: options.Components = None,
    skip: Annotated[
        int, Option(metavar="N", min=0, help="Leave out the first N of those components.", show_default=False)
    ] = 0,
    whiten: Annotated[bool | None, Option(help="Give the scores unit variance. By default, as fitted.")] = None,
    align_to: Annotated[
        str | None, Option(metavar="OLD.npz", help="Give the components the signs and places of an earlier model's.")
    ] = None,
    flip: Annotated[
        list[int] | None, Option(metavar="N", min=1, help="Reverse the sign of the new model's PCN. Can be repeated.")
    ] = None,
    moments: Annotated[bool, Option(help="Keep the moments, which more rows or components need.")] = True,
) -> None:
    """Make a new model from a saved one, without reading data."""
    options.check_outputs([model, *filter(None, [align_to])], model=output)
    pca = options.loaded(model, n_components)
    if skip >= pca.n_components_:
        raise BadParameter(f"it would leave none of the {pca.n_components_} components.", param_hint="--skip")
    if skip:
        pca = pca.select(slice(skip, None))
    if align_to is not None:
        pca = pca.align_to(options.loaded(align_to))
    if flip and max(flip) > pca.n_components_:
        raise BadParameter(f"the new model has only {pca.n_components_} components.", param_hint="--flip")
    pca.select(whiten=whiten, flip=[number - 1 for number in flip or []]).save(output, moments=moments)
    show_written([output])

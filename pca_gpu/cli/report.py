"""pca-gpu report"""

from typing import Annotated

from typer import Option

from pca_gpu.cli import shared
from pca_gpu.cli.inputs import Inputs, reads_files
from pca_gpu.cli.terminal import show_written


@reads_files
def report(
    model: shared.ModelPath,
    inputs: Inputs,
    output: Annotated[str, Option("--output", "-o", metavar="OUT.html", help="Where to write the page.")],
    color: shared.Color = None,
    title: Annotated[str | None, Option(metavar="TEXT", help="The page's heading.")] = None,
    missing: shared.MissingRule = None,
    device: shared.Device = "auto",
    memory_limit: shared.MemoryLimit = None,
) -> None:
    """Write a one-page report of some files under a saved model."""
    from pca_gpu.report import write_report

    pca, source = shared.prepared(
        model, inputs, device=device, memory_limit=memory_limit, missing=missing, color=color, report=output
    )
    write_report(pca, source, output, color=color, title=title)
    show_written([output])

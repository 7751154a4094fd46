"""pca-gpu demo"""

from typing import Annotated

from typer import Option

from pca_gpu.cli import shared
from pca_gpu.cli.summary import show_summary
from pca_gpu.cli.terminal import say, show_written

TITLE = "Breast cancer Wisconsin (diagnostic) data"


def demo(
    report: Annotated[
        str, Option("--report", "--output", "-o", metavar="OUT.html", help="Where to write the report.")
    ] = "pca-gpu-demo.html",
    device: shared.Device = "auto",
) -> None:
    """Analyse the breast cancer data that comes with scikit-learn."""
    shared.check_outputs([], report=report)

    import polars as pl
    from sklearn.datasets import load_breast_cancer

    from pca_gpu import PCA, read
    from pca_gpu.report import write_report

    data = load_breast_cancer()
    frame = pl.from_numpy(data.data, data.feature_names.tolist())
    source = read(frame.with_columns(diagnosis=data.target_names[data.target]))
    pca = PCA(0.95, standardize=True, device=device).fit(source)
    say(f"{TITLE}: the components that hold 95% of the variance")
    say()
    show_summary(pca)
    write_report(pca, source, report, color="diagnosis", title=TITLE)
    say()
    show_written([report])

"""Colouring by an AnnData's annotations, and by a separate table."""

import anndata
import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib.figure import Figure

from pca_gpu import PCA, plots
from pca_gpu.cli import main

X = np.random.default_rng(0).normal(size=(30, 4))
IDS = [f"s{row:02}" for row in range(30)]
GROUPS = np.array(["AFR", "EUR", "SAS"])[np.random.default_rng(1).integers(3, size=30)].tolist()
TABLE = pl.DataFrame(X, list("abcd")).with_columns(sample_id=pl.Series(IDS))
PANEL = pl.DataFrame({"family": ["f1", "f2"] * 15, "name": IDS, "pop": GROUPS}).reverse()


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TABLE.write_csv("x.csv")


def drawn_labels(data, **options):
    """Each row's label, read back from its point's place and colour."""
    pca = PCA(2).fit(data)
    ax = plots.scores(pca, data, Figure().add_subplot(), **options)
    legend = ax.get_legend()
    marks = zip(legend.legend_handles, legend.texts, strict=True)
    names = {tuple(mark.get_color()): text.get_text() for mark, text in marks}
    points = ax.collections[0]
    places = [np.abs(points.get_offsets() - row).sum(axis=1).argmin() for row in np.asarray(pca.transform(data))]
    return [names[tuple(colour[:3])] for colour in points.get_facecolors()[places]]


def cells():
    return anndata.AnnData(X, obs=pd.DataFrame({"pop": pd.Categorical(GROUPS)}, IDS))


def test_files_whose_labels_are_stored_differently():
    TABLE[:12].with_columns(pop=pl.Series(GROUPS[:12], dtype=pl.Categorical)).write_parquet("1.parquet")
    TABLE[12:].with_columns(pop=pl.Series(GROUPS[12:])).write_parquet("2.parquet")
    assert drawn_labels(["1.parquet", "2.parquet"], color="pop") == GROUPS


def test_a_feature_and_a_duration_as_colours():
    steps = np.arange(30) % 3
    assert drawn_labels(TABLE.select("a", "b", c=steps * 1.0), color="c") == [f"{step}.0" for step in steps]
    assert drawn_labels(X, color=steps.astype("timedelta64[m]")) == [str(60 * step) for step in steps]
    assert drawn_labels(X, color=[None] * 30) == ["missing"] * 30
    with pytest.raises(ValueError, match="not all numbers"):
        drawn_labels(X, color=GROUPS, categorical=False)
    with pytest.raises(ValueError, match="Choose text or numbers"):
        drawn_labels(X, color=pl.Series([[1]] * 30))


def test_a_column_of_obs():
    cells()[:12].copy().write_h5ad("1.h5ad")
    cells()[12:].copy().write_h5ad("2.h5ad")
    cells().write_zarr("cells.zarr")
    for data in cells(), ["1.h5ad", "2.h5ad"], "cells.zarr":
        assert drawn_labels(data, color="pop") == GROUPS
    with pytest.raises(ValueError, match=r"no column 'kind'.*'pop'"):
        drawn_labels(cells(), color="kind")


@pytest.mark.parametrize("separator", ["\t", ",", ";", " "])
def test_a_file_of_labels_is_matched_by_id(separator):
    PANEL.write_csv("panel.txt", separator=separator, include_bom=separator == ";")
    assert drawn_labels("x.csv", color="pop", labels="panel.txt") == GROUPS


def test_a_header_that_ends_in_tabs(tmp_path):
    (tmp_path / "a.panel").write_text(PANEL.write_csv(separator="\t").replace("pop\n", "pop\t\t\n"))
    assert drawn_labels("x.csv", color="pop", labels="a.panel") == GROUPS


def test_any_ids_and_any_table():
    PANEL.to_pandas().to_csv("numbered.csv")
    PANEL.write_parquet("panel.parquet")
    by_name = PANEL.select(other=pl.int_range(30), SAMPLE_ID="name", pop="pop")
    for labels in PANEL, PANEL.to_arrow(), cells().obs, "numbered.csv", "panel.parquet":
        for data in "x.csv", cells(), pd.DataFrame(X, IDS):
            assert drawn_labels(data, color="pop", labels=labels) == GROUPS
    assert drawn_labels("x.csv", color="pop", labels=by_name) == GROUPS
    assert drawn_labels("x.csv", color="pop", labels=PANEL[:20]) == ["missing"] * 10 + GROUPS[10:]


@pytest.mark.parametrize(
    ("data", "labels", "message"),
    [
        (X, PANEL, "no ids"),
        ("x.csv", PANEL.drop("pop"), "must name a column"),
        ("x.csv", PANEL.with_columns(pl.col("name").str.to_uppercase()), "None of the input's ids"),
        ("x.csv", PANEL.select("pop", sample_id=pl.lit("s00")), "'s00' has more than one pop"),
    ],
)
def test_labels_that_cannot_be_matched(data, labels, message):
    with pytest.raises(ValueError, match=message):
        drawn_labels(data, color="pop", labels=labels)


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("fit cells.h5ad -k 2 --report r.html --color pop", 0),
        ("fit x.csv -k 2 --report r.html --color pop --labels panel.csv", 0),
        ("report model.npz x.csv -o r.html --color pop --labels panel.csv", 0),
        ("fit x.csv --report r.html --color pop --labels panel.csv --scores panel.csv", 1),
    ],
)
def test_from_the_command_line(line, status, tmp_path):
    cells().write_h5ad("cells.h5ad")
    PANEL.write_csv("panel.csv")
    PCA(2).fit("x.csv").save("model.npz")
    with pytest.raises(SystemExit, match=str(status)):
        main(line.split())
    assert pl.read_csv("panel.csv").equals(PANEL)
    assert status or "a key for &#x27;pop&#x27;" in (tmp_path / "r.html").read_text("utf-8")

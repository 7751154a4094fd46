"""Tables from the file to the model and its output."""

import csv
import json
import multiprocessing
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from pca_gpu import PCA, load, read

ROWS = np.random.default_rng(0).normal(size=(40, 3))
TABLE = pl.DataFrame(ROWS, schema=["a", "b", "c"])


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_column_without_a_header_has_one_name():
    TABLE.select(pl.lit("site"), "a", "b", "c").write_csv("t.csv", include_header=False)
    PCA(1).fit(read("t.csv", exclude="column_3")).save("model.npz")
    pca = load("model.npz")
    assert pca.loadings()["feature"].to_list() == ["column_2", "column_4"]
    assert not hasattr(pca, "feature_names_in_")
    assert pca.transform(ROWS[:, ::2]).shape == (40, 1)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_an_empty_column_is_called_so(suffix):
    nearly_empty = pl.Series([None] * 39 + [1.5])
    getattr(TABLE.with_columns(b=pl.lit(None, pl.Float64), c=nearly_empty), f"write_{suffix}")(f"t.{suffix}")
    with pytest.raises(ValueError, match=r"column 'b' \(the whole column is empty.*--exclude"):
        PCA(1).fit(read(f"t.{suffix}", columns=["a", "b"]))
    with pytest.raises(ValueError, match=r"column 'c'\. "):
        PCA(1).fit(read(f"t.{suffix}", columns=["a", "c"]))


@pytest.mark.parametrize("name", ["out.csv", "out.tsv"])
def test_formulas_are_guarded_and_numbers_are_not(name):
    formulas = ["+A1+B1", "-A1*2", "-2+3", "+SUM (A1)", " =1", "@A1+B1", "-A1", "-(1)*2"]
    within = {"ok;=1+1": "ok;'=1+1", "-5;-A1": "-5;'-A1", "a\n=1": "a\n'=1", "a\t@F(1)": "a\t'@F(1)"}
    plain = ["-5", "+1.5", "-1e-3", "-1,5", "-12%", "-", "--", "a-b", "1;-2", "x@y.org", "-inf", "a = b"]
    cells = [*formulas, *within, *plain]
    table = read(TABLE.head(len(cells)).with_columns(pl.Series("-A1", cells)))
    with pytest.warns(UserWarning, match="formulas"):
        PCA(1).fit(table).transform_to(table, name)
    with open(name, newline="") as file:
        written = [row[0] for row in csv.reader(file, delimiter="," if name.endswith("csv") else "\t")]
    assert written == ["'-A1", *(f"'{cell}" for cell in formulas), *within.values(), *plain]


FORKING = """
import multiprocessing
import polars as pl
from pca_gpu import PCA, read

def in_child(job):
    child = multiprocessing.get_context("fork").Process(target=job, daemon=True)
    child.start()
    child.join(60)
    print(child.exitcode)
    child.kill()

in_child(lambda: read("t.csv").sample(5))
table = read("t.parquet")
pca = PCA(1).fit(table)
rows = table.sample(5)
in_child(lambda: read("t.csv"))
in_child(lambda: read("t.parquet"))
in_child(lambda: pca.fit(table))
in_child(lambda: pca.transform_to(rows, "out.csv"))
frame = pl.DataFrame(rows)
in_child(lambda: pca.fit(frame))
in_child(lambda: pca.fit(rows))
"""


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_a_forked_child_works_or_raises():
    TABLE.write_csv("t.csv")
    TABLE.write_parquet("t.parquet")
    done = subprocess.run([sys.executable, "-c", FORKING], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["0", "1", "1", "1", "1", "1", "0"]
    assert done.stderr.count("get_context('spawn')") == 5


def test_skip_footer_on_the_command_line():
    Path("t.csv").write_text(TABLE.write_csv() + "40,rows,exported\n")
    command = [sys.executable, "-m", "pca_gpu.cli", "fit", "t.csv", "--json", "--skip-footer", "1"]
    assert json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["n_samples"] == 40

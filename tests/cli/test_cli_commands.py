import csv
import json
import os
import pty
import select
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_wine

import pca_gpu

pl = pytest.importorskip("polars")
cli = pytest.importorskip("pca_gpu.cli")

WINE = load_wine()
TABLE = pl.from_numpy(WINE.data, WINE.feature_names).with_columns(
    id=pl.int_range(pl.len()).cast(pl.String).str.zfill(3), grower=WINE.target
)
CORRELATION_EIGENVALUES = np.linalg.eigvalsh(np.corrcoef(WINE.data.T))[::-1]


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TABLE.drop("grower").write_csv("wine.csv")


@pytest.fixture
def run(capsys):
    def run(line, *more, status=0):
        with pytest.raises(SystemExit) as stop:
            cli.main([*line.split(), *more])
        printed = capsys.readouterr()
        assert stop.value.code == status, printed.err
        return printed

    return run


def test_fit_transform_inverse_and_info(run):
    fitted = run("fit wine.csv --standardize --whiten -o model.npz --scores scores.parquet").out
    for part in ("178 used", "13: alcohol", "Not used  id", f"{CORRELATION_EIGENVALUES[0]:.4f}", "cpu", "rows/s"):
        assert part in fitted
    assert "--standardize" not in fitted
    assert f"{CORRELATION_EIGENVALUES[1]:.4f}" in run("info model.npz").out
    run("transform model.npz wine.csv -o scores.npy --dtype float32")
    scores = np.load("scores.npy")
    assert scores.dtype == np.float32
    np.testing.assert_allclose(np.cov(scores.T), np.eye(13), atol=1e-6)
    run("inverse model.npz scores.parquet -o rows.csv")
    rows = pl.read_csv("rows.csv", schema_overrides={"id": pl.String})
    assert rows["id"].equals(TABLE["id"])
    np.testing.assert_allclose(rows[WINE.feature_names].to_numpy(), WINE.data, rtol=1e-10)


def test_json_is_all_that_is_printed(run):
    found = json.loads(run("fit wine.csv -k 0.8 --standardize --json -o model.npz --scores scores.csv").out)
    assert (found["n_samples"], found["n_features"], found["feature_names"]) == (178, 13, WINE.feature_names)
    assert (found["device"], found["solver"], found["written"]) == ("cpu", "covariance", ["model.npz", "scores.csv"])
    np.testing.assert_allclose(found["explained_variance"], CORRELATION_EIGENVALUES[:5])
    np.testing.assert_allclose(found["explained_variance_ratio"], CORRELATION_EIGENVALUES[:5] / 13)
    assert json.loads(run("info model.npz --json").out).items() <= found.items()


def test_a_dominant_column_suggests_standardizing(run):
    printed = run("fit wine.csv -k 2").out
    assert "'proline'" in printed and "--standardize" in printed


def test_read_options_reach_the_reader(run):
    text = "Plant 7\na;b;c, d;e\n1,5;Offline;3;1\n2,5;4;1;7\n0,5;Bad;2;3\n4;1;-9;2\n3;5;2;4\n"
    Path("plant.txt").write_text(text, "utf-16")
    options = "--encoding utf-16 --skip-rows 1 --header --separator ; --decimal , --missing drop --json"
    found = json.loads(
        run(f"fit plant.txt {options} --na-values Offline,Bad --na-values -9 --columns", 'a,b,"c, d"').out
    )
    assert (found["feature_names"], found["n_samples"], found["n_rows_dropped"]) == (["a", "b", "c, d"], 2, 3)


def test_later_files_are_read_with_the_marks_of_the_fit(run):
    Path("in.csv").write_text("a,b\n1,2\n-999,1\n5,3\n3,7\n")
    assert "1 missing cell filled" in run("fit in.csv --na-values -999 --missing mean -o m.npz --scores a.npy").out
    assert "-999" in run("transform m.npz in.csv -o b.npy").out
    np.testing.assert_array_equal(np.load("b.npy"), np.load("a.npy"))
    run("transform m.npz in.csv -o b.npy --missing drop")
    assert np.isnan(np.load("b.npy")[:, 0]).tolist() == [False, True, False, False]


def test_a_missing_header_is_reported(run):
    np.savetxt("bare.csv", WINE.data, delimiter=",")
    assert "no header" in run("fit bare.csv -k 2 -o model.npz").out.lower()
    assert "no header" in run("transform model.npz bare.csv -o scores.csv").out.lower()


def test_diagnostics(run):
    run("fit wine.csv -k 3 --standardize -o model.npz")
    rates = []
    for alpha in ("", "--alpha 0.3"):
        run(f"transform model.npz wine.csv -o scores.csv --diagnostics {alpha}")
        rates.append(pl.read_csv("scores.csv")["spe_alarm"].mean())
    assert rates[0] < 0.1 < rates[1]


def test_reports_and_their_colour_column(run):
    TABLE.write_parquet("wine.parquet")
    found = json.loads(run("fit wine.parquet -k 2 -o model.npz --report a.html --color grower --json").out)
    assert found["feature_names"] == WINE.feature_names
    run("report model.npz wine.parquet -o b.html --color grower --title <b>")
    assert "grower" in Path("a.html").read_text() and "&lt;b&gt;" in Path("b.html").read_text()


def test_demo(run):
    printed = run("demo").out
    assert "13.2816" in printed and "5.6914" in printed and "cpu" in printed
    assert "mean radius" in Path("pca-gpu-demo.html").read_text()


@pytest.mark.parametrize(("essential", "status"), [(False, 0), (True, 1)])
def test_doctor_fails_only_for_what_is_essential(run, monkeypatch, essential, status):
    from pca_gpu import doctor

    finding = doctor.Finding("zarr", False, "not installed", 'pip install ".[zarr]"', essential)
    monkeypatch.setattr(doctor, "examine", lambda: [finding])
    assert 'pip install ".[zarr]"' in run("doctor", status=status).out


def test_names_stay_text(run):
    names = ["[red]", "\x1b]0;title\x07", ":smile:", "a\u202eb", "[/x]"]
    with open("odd.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([names, *(WINE.data[:, :5] * [1, 1e4, 1, 1, 1]).tolist()])
    printed = run("fit odd.csv -o model.npz").out + run("transform model.npz wine.csv -o s.csv", status=1).err
    assert r"[red], \x1b]0;title\x07, :smile:, a\u202eb, [/x]" in printed
    assert printed.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("fit absent.csv", 1, "No such file: absent.csv"),
        ("fit wine.csv -k 1.5", 2, "a share of the variance"),
        ("fit wine.csv -k 0", 2, "a count"),
        ("fit wine.csv -k 14", 1, "-k 14 must be between 0 and min(n_samples, n_features), but n_features=13."),
        ("fit wine.csv --missing em --no-center -k 1", 1, "Leave out --no-center, or pass --missing pairwise."),
        ("fit wine.csv --missing em --normalize l2", 1, "Error: --normalize needs"),
        ("fit wine.csv --standardize binomial", 1, "Error: --standardize binomial is for"),
        ("fit wine.csv --feature-weight coslat", 1, "Error: --feature-weight coslat needs"),
        ("fit wine.csv --clip 0", 1, "--clip must be a number over 0,"),
        ("fit wine.csv --device gpu", 1, "--device must be"),
        ("fit wine.csv --memory-limit lots", 1, "--memory-limit must be"),
        ("fit wine.csv --missing zero", 2, "'drop'"),
        ("fit wine.csv --exclude ash hue", 1, "use commas"),
        ("fit wine.csv --columns ash,colour", 1, "no column 'colour'"),
        ("fit wine.csv --na-values 99,999", 1, "one number or two"),
        ("fit wine.csv --color ash", 2, "--report"),
        ("fit wine.csv --report r.html --color kind", 1, "no column 'kind' to use as --color"),
        ("fit wine.csv --scores wine.csv", 1, "would replace the input"),
        ("fit . -o model.npz --scores wine.csv", 1, "would replace the input"),
        ("fit . -o model.npz --scores scores.csv", 1, "would become part of the input"),
        ("fit * -o model.npz", 1, "would become part of the input"),
        ("fit absent.csv -o scores.csv", 1, "use --scores"),
        ("fit absent.csv -o absent/model.npz", 1, "no folder"),
        ("fit absent.csv --scores scores.xlsx", 1, "End its name with"),
        ("fit absent.csv --report wine.csv", 1, ".html"),
        ("transform wine.csv wine.csv -o s.csv", 1, "not a pca_gpu model"),
        ("transform absent.npz wine.csv -o s.csv", 1, "No such file or directory: absent.npz"),
        ("transform absent.npz wine.csv -o s.csv --alpha 0.1", 2, "--diagnostics"),
    ],
)
def test_a_mistake_gets_a_short_message_and_writes_nothing(run, line, status, message):
    before = Path("wine.csv").read_bytes()
    printed = run(line, status=status)
    assert message in printed.err and len(printed.err) < 400 and not printed.out
    assert os.listdir() == ["wine.csv"] and Path("wine.csv").read_bytes() == before


def python(code, *arguments, **options):
    environment = os.environ | {"PYTHONPATH": str(Path(pca_gpu.__file__).parents[1]), "TERM": "xterm"}
    return subprocess.Popen([sys.executable, "-c", code, *arguments], env=environment, **options)


def test_help_loads_no_numerical_library():
    code = "import atexit, runpy, sys; atexit.register(lambda: print(*sys.modules)); runpy.run_module('pca_gpu.cli')"
    words = set(python(code, "fit", "--help", stdout=subprocess.PIPE, text=True).communicate()[0].split())
    assert "--standardize" in words and "typer" in words and words.isdisjoint({"numpy", "sklearn", "polars"})


def test_help_groups_the_options_and_ends_with_examples(run):
    printed = run("fit --help").out
    parts = [
        "Arguments:",
        "Preprocessing:",
        "--standardize [KIND]",
        "Running:",
        "--solver",
        "Examples:\n  pca-gpu fit ",
    ]
    assert sorted(parts, key=printed.index) == parts


def test_a_fit_and_its_outputs_need_no_scikit_learn(run):
    code = "import sys; sys.modules['sklearn'] = None; from pca_gpu.cli import main; main()"
    for arguments in ("fit wine.csv -k 2 -o model.npz --scores a.csv", "transform model.npz wine.csv -o b.csv"):
        assert python(code, *arguments.split()).wait() == 0
    assert Path("a.csv").read_text() == Path("b.csv").read_text()


def test_a_terminal_gets_a_progress_bar_and_a_stopped_run_leaves_no_file(run):
    run("fit wine.csv -k 2 -o model.npz")
    endless = """
import itertools
from pca_gpu import cli
from pca_gpu.sources.files.concatenated import Files
blocks = Files.blocks
Files.blocks = lambda *arguments: itertools.cycle(list(blocks(*arguments)))
cli.main()
"""
    ours, theirs = pty.openpty()
    process = python(endless, "transform", "model.npz", "wine.csv", "-o", "scores.parquet", stderr=theirs)
    os.close(theirs)
    try:
        shown = b""
        while b"rows/s" not in shown:
            shown += os.read(ours, 1024)
        process.terminate()
        while process.poll() is None and select.select([ours], [], [], 60)[0]:
            with suppress(OSError):  # the other end has closed
                os.read(ours, 1024)
        assert process.wait(60) == 128 + signal.SIGTERM
    finally:
        process.kill()
        os.close(ours)
    assert sorted(os.listdir()) == ["model.npz", "wine.csv"]


@pytest.mark.parametrize(("typed", "order"), [("1 10 2", [1, 2, 10]), ("2 1 10", [2, 1, 10])])
def test_shards_from_a_shell_glob_are_read_in_natural_order(run, typed, order):
    for number in order:
        np.save(f"{number}.npy", np.full((2, 1), float(number)))
    run("fit --scores scores.npy", *(f"{number}.npy" for number in typed.split()))
    np.testing.assert_allclose(np.load("scores.npy")[::2, 0], np.array(order) - np.mean(order))


def test_k_chooses_among_a_saved_models_components(run):
    run("fit wine.csv -k 3 --standardize -o model.npz")
    for k, count in (("2", 2), ("0.8", 5)):
        run(f"transform model.npz wine.csv -k {k} -o scores.npy")
        np.testing.assert_allclose(np.load("scores.npy").var(axis=0, ddof=1), CORRELATION_EIGENVALUES[:count])
    run("inverse model.npz scores.npy -k 5 -o rows.npy")
    np.testing.assert_allclose(np.load("rows.npy").mean(axis=0), WINE.data.mean(axis=0))


def test_loadings(run):
    run("fit wine.csv --standardize -o model.npz")
    pca = pca_gpu.load("model.npz")
    printed = run("loadings model.npz").out
    assert f"{pca.components_[0, 12]:.3f}" in printed and "proline" in printed and "all 13 components" in printed
    run("loadings model.npz -k 2 --kind correlations -o loadings.csv")
    assert pl.read_csv("loadings.csv").equals(pca.select(2).loadings("correlations"))
    run("loadings model.npz -k 3 --kind varimax -o loadings.parquet")
    assert pl.read_parquet("loadings.parquet").equals(pca.select(3).varimax().loadings)
    run("loadings model.npz -o loadings.npy")
    np.testing.assert_array_equal(np.load("loadings.npy"), pca.components_.T)


def test_select(run):
    run("fit wine.csv -k 3 --standardize -o model.npz")
    run("select model.npz -k 5 --skip 1 --whiten --flip 2 --no-moments -o new.npz")
    new = pca_gpu.load("new.npz")
    np.testing.assert_allclose(new.explained_variance_, CORRELATION_EIGENVALUES[1:5])
    np.testing.assert_allclose(new.components_[:2], pca_gpu.load("model.npz").components_[1:] * [[1], [-1]], atol=1e-9)
    assert new.whiten and new.moments_ is None
    run("select model.npz --skip 1 --align-to new.npz -o aligned.npz")
    np.testing.assert_allclose(pca_gpu.load("aligned.npz").components_, new.components_[:2], atol=1e-9)
    assert "only 3" in run("select model.npz --flip 4 -o new.npz", status=2).err
    run("select model.npz --no-moments -o small.npz")
    assert "Fit again with -k 6" in run("transform small.npz wine.csv -k 6 -o scores.csv", status=1).err


def test_a_model_from_arrays(run):
    pca_gpu.PCA.from_arrays([[0.6, 0.8]], [0, 0], [25], feature_names=["proline", "ash"]).save("model.npz")
    assert "25.0000" in run("info model.npz").out
    assert json.loads(run("info model.npz --json").out)["explained_variance_ratio"] is None
    run("transform model.npz wine.csv -o scores.npy")
    np.testing.assert_allclose(np.load("scores.npy")[:, 0], 0.6 * TABLE["proline"] + 0.8 * TABLE["ash"])
    assert "from_arrays" in run("transform model.npz wine.csv -o scores.csv --diagnostics", status=1).err


def test_a_weight_column(run):
    TABLE.write_csv("wine.csv")
    printed = run("fit wine.csv -k 2 --weight-column grower -o model.npz --scores scores.csv").out
    assert "119 used, of total weight 167" in printed
    wanted = np.linalg.eigvalsh(np.cov(WINE.data.T, fweights=WINE.target))[:-3:-1]
    np.testing.assert_allclose(pca_gpu.load("model.npz").explained_variance_, wanted)
    assert pl.read_csv("scores.csv").columns == ["id", "grower", "PC1", "PC2"]


def test_a_model_remembers_its_dataset(run):
    h5py = pytest.importorskip("h5py")
    with h5py.File("both.h5", "w") as both, h5py.File("one.h5", "w") as one:
        both.update(wine=WINE.data, doubled=2 * WINE.data)
        one["other"] = WINE.data
    np.save("wine.npy", WINE.data)
    run("fit both.h5 --dataset wine -k 2 -o model.npz --scores fitted.npy")
    for name in "both.h5", "one.h5", "wine.npy":
        run(f"transform model.npz {name} -o scores.npy")
        np.testing.assert_allclose(np.load("scores.npy"), np.load("fitted.npy"))
        np.testing.assert_allclose(pca_gpu.load("model.npz").transform(name), np.load("fitted.npy"))
    assert "'doubled'" in run("transform model.npz both.h5 --dataset doubled -o scores.npy").out
    assert "no dataset 'wine'" in run("transform model.npz one.h5 --dataset wine -o scores.npy", status=1).err


def test_later_files_need_no_column_of_colours(run):
    TABLE.write_csv("coloured.csv")
    run("fit coloured.csv -k 2 -o model.npz --report r.html --color grower")
    run("transform model.npz wine.csv -o scores.csv")
    assert pl.read_csv("scores.csv").columns == ["id", "PC1", "PC2"]

import base64
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy import sparse
from sklearn.datasets import load_breast_cancer

pl = pytest.importorskip("polars")

from pca_gpu import PCA, read  # noqa: E402
from pca_gpu.cli import main  # noqa: E402
from pca_gpu.report import write_report  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")
AWKWARD = ["<b>", "[red]", "cost $ per $", "</td><script>", "温度 &amp;"]
X = load_breast_cancer().data[:, :5]


class Page(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.texts, self.pictures = set(), [], {}
        self.feed(markup)
        self.text = "|".join(self.texts)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            kind, _, data = dict(attributes)["src"].partition(",")
            assert kind == "data:image/svg+xml;base64"
            self.pictures[dict(attributes)["alt"]] = "|".join(ElementTree.fromstring(base64.b64decode(data)).itertext())

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("private-folder")
    frame = pl.DataFrame(X, schema=AWKWARD).with_columns(
        sensor=0.5,
        email=pl.format("secret{}@", pl.int_range(569)),
        case_id=pl.int_range(569).cast(pl.String).str.zfill(5),
        kind=pl.Series(np.resize(["<i>", "_b\a"], 569)),
    )
    frame.write_csv(folder / "train.csv")
    pca = PCA(2, standardize=True).fit(folder / "train.csv")
    frame[123, "sensor"], frame[45, "[red]"] = 0.6, 1000
    frame.write_csv(folder / "later.csv")
    write_report(pca, folder / "later.csv", folder / "report.html", color="kind", title="<script>T")
    return pca, folder


def test_the_page_shows_what_was_read_the_plots_and_the_worst_rows(written):
    pca, folder = written
    page = Page((folder / "report.html").read_text("utf-8"))
    assert next(iter(page.pictures)) == "Control chart"
    assert list(page.pictures)[-6:] == ["Scree plot", "Scores", "Biplot", "Loadings", "Correlations", "Outlier map"]
    assert "later.csv|Rows|569|" in page.text
    assert f"PC1|{pca.explained_variance_[0]:.4f}|{pca.explained_variance_ratio_[0]:.2%}" in page.text
    assert "|123|00123|" in page.text and "sensor, constant in the fit" in page.text
    assert page.texts[page.texts.index("00045") + 3].startswith("[red] (")
    assert "One row holds" in page.text


def test_names_stay_text_and_other_data_stays_out(written):
    markup = (written[1] / "report.html").read_text("utf-8")
    page = Page(markup)
    assert not page.tags & {"script", "i", "link", "a"}
    assert all(name in page.text and name in page.pictures["Loadings"] for name in AWKWARD)
    assert "<i>" in page.pictures["Scores"]
    everything = page.text + "".join(page.pictures.values())
    assert "secret" not in everything and "private-folder" not in everything and "://" not in markup


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_sees_the_same_page(written, tmp_path):
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync dump-dom" + " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    path = written[1] / "report.html"
    command = ["chromium", *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path}", path.as_uri()]
    seen = Page(subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=120).stdout)
    assert "Outlier map" in seen.pictures and "script" not in seen.tags and all(name in seen.text for name in AWKWARD)


def test_a_failure_leaves_earlier_files_whole(written):
    pca, folder = written
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(ValueError, match="would replace the input"):
        write_report(pca, folder / "later.csv", folder / "later.csv")
    with pytest.raises(ValueError, match="no column 'knid'"):
        write_report(pca, folder / "later.csv", folder / "report.html", color="knid")
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_first_column_of_names_identifies_rows(tmp_path):
    pl.DataFrame({"town": [f"t{row}" for row in range(569)], "a": X[:, 0]}).write_parquet(tmp_path / "towns.parquet")
    write_report(PCA().fit(tmp_path / "towns.parquet"), tmp_path / "towns.parquet", tmp_path / "report.html")
    assert f"|t{X[:, 0].argmax()}|" in Page((tmp_path / "report.html").read_text("utf-8")).text


def process(n_rows, seed):
    mix = np.random.default_rng(0).normal(size=(2, 8))
    rng = np.random.default_rng(seed)
    return rng.normal(size=(n_rows, 2)) @ mix + 0.1 * rng.normal(size=(n_rows, 8))


def opening(pca, rows, path):
    write_report(pca, rows, path)
    markup = path.read_text("utf-8")
    return Page(markup).text.split("Control chart")[0], 'class="verdict raised"' in markup


def test_a_saved_model_reports_a_fault_first(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pca = PCA(2).fit(pl.DataFrame(process(2000, 1), schema=list("abcdefgh")))
    pca.save("model.npz")
    rows = process(960, 2)
    rows[160:, 3] += 2
    times = np.datetime64("2025-03-01T00:00", "ms") + np.arange(960) * np.timedelta64(1, "m")
    frame = pl.DataFrame(rows, schema=list("abcdefgh")).with_columns(logged=times, unit=np.arange(960) % 12)
    frame.reverse().write_csv("today.csv")
    flags = ["--time", "logged", "--alpha", "0.001", "--color", "unit", "--categorical"]
    with pytest.raises(SystemExit, match="0"):
        main(["report", "model.npz", "today.csv", "-o", "today.html", *flags])
    page = Page((tmp_path / "today.html").read_text("utf-8"))
    n_alarms = pca.diagnose("today.csv", 0.001).select(pl.col("t2_alarm") | pl.col("spe_alarm")).sum().item()
    first = page.text.split("Control chart")[0]
    assert f"{n_alarms / 960:.1%} of the rows raise an alarm ({n_alarms} of 960), against 0.2% expected" in first
    assert "began at 2025-03-01 02:40 and go on to the end" in first and "behind them: d (" in first
    assert "11" in page.pictures["Scores"].split("|")


def test_only_a_healthy_process_is_called_so(tmp_path):
    pca, rows = PCA(2).fit(process(2000, 1)), process(5000, 2)
    text, is_raised = opening(pca, rows, tmp_path / "report.html")
    assert "no clear excess" in text and not is_raised
    rows[1234, 5] += 50
    text, is_raised = opening(pca, rows, tmp_path / "report.html")
    assert "row 1,234 is far beyond a limit. The features: x5 (" in text and is_raised


def test_a_fault_with_no_start_is_called_so(tmp_path):
    rows = process(500, 2)
    rows[:, 3] += 2
    text, is_raised = opening(PCA(2).fit(process(2000, 1)), rows, tmp_path / "report.html")
    assert (
        "no clear start. The model does not describe these rows" in text and "behind them: x3 (" in text and is_raised
    )


def test_a_stream_of_short_blocks_gets_the_same_opening(tmp_path):
    pca, rows = PCA(2, log1p=True).fit(20 + process(2000, 1)), 20 + process(3000, 2)
    rows[1000:, 3] += 2
    in_blocks = opening(pca, iter(np.split(rows, 50)), tmp_path / "report.html")
    assert in_blocks == opening(pca, rows, tmp_path / "report.html") and "behind them: x3 (" in in_blocks[0]


def test_the_opening_says_how_many_rows_could_not_be_judged(tmp_path):
    rows = process(500, 2)
    rows[400:, 3] = np.nan
    text, _ = opening(PCA(2, missing="drop").fit(process(2000, 1)), rows, tmp_path / "report.html")
    assert "of 400)" in text and "missing values: 100 more rows" in text


def test_separate_faults_get_their_own_causes(tmp_path):
    rows = process(1900, 2)
    rows[300:400, 1] += 3
    rows[1500:1520, 6] += 3
    text, _ = opening(PCA(2).fit(process(2000, 1)), rows, tmp_path / "report.html")
    assert "|row 300|row 399|100|100.0%|x1 (" in text and "|row 1,500|row 1,519|20|100.0%|x6 (" in text


@pytest.mark.parametrize("missing", ["raise", "drop", "mean", "em"])
def test_the_fitted_rows_lead_with_alarms_only_if_they_have_times(missing, tmp_path):
    def first_picture(rows, **options):
        write_report(pca, rows, tmp_path / "report.html", **options)
        return next(iter(Page((tmp_path / "report.html").read_text("utf-8")).pictures))

    rows = process(500, 1)
    rows[::20, 3] = 0 if missing == "raise" else np.nan
    pca = PCA(2, missing=missing).fit(rows)
    assert first_picture(rows) == "Scree plot"
    if missing == "drop":
        assert first_picture(rows, time=np.arange(500)) == "Control chart"
        assert first_picture(process(475, 2)) == "Control chart"
    if missing == "em":
        rows[450:, 5] += 0.6  # a fault that hardly changes the variance
        assert first_picture(rows) == "Control chart"


def test_a_cube_gets_score_images_and_no_control_chart(tmp_path):
    cube = process(20 * 30, 1).reshape(20, 30, 8)
    cube[4, 7, 3] += 5
    pca = PCA(2).fit(read(cube, sample_dims=(0, 1)))
    for scene, is_new in (cube, False), (cube[:10], True):
        write_report(pca, read(scene, sample_dims=(0, 1)), tmp_path / "report.html")
        page = Page((tmp_path / "report.html").read_text("utf-8"))
        assert "Score images" in page.pictures and "Control chart" not in page.pictures
        assert ("raise an alarm (" in page.text) == is_new
        assert "Not used" not in page.text
        assert "|127|axis_0=4 axis_1=7|" in page.text


def test_a_noisy_sensor_is_not_blamed_for_a_weak_fault(tmp_path):
    rows = process(6000, 1)
    rows[:, 3] += 0.5 * np.random.default_rng(5).normal(size=6000)
    pca = PCA(2).fit(rows[:3000])
    rows[4500:, 1] += 0.9
    largest = pca.contributions(rows[4500:], pca.diagnose(rows[4500:])["spe_alarm"]).group_by("feature").sum()
    assert largest.sort("spe")["feature"][-1] == "x3"
    text, _ = opening(pca, rows[3000:], tmp_path / "report.html")
    assert "behind them: x1 (" in text and re.search(r"began at about row 1,\d{3} and go on to the end", text)


def test_a_fault_in_spectra_is_a_band(tmp_path):
    rng, nm = np.random.default_rng(0), np.arange(1000, 1400, 2)
    peaks = np.exp(-(((nm - np.array([[1100], [1200]])) / 30) ** 2))
    spectra = rng.normal(size=(900, 2)) @ peaks + 0.001 * rng.normal(size=(900, 200))
    spectra[800:, (nm >= 1300) & (nm <= 1360)] += 0.05
    frame = pl.DataFrame(spectra, schema=[f"{number}nm" for number in nm])
    text, _ = opening(PCA(2).fit(frame[:600]), frame[600:], tmp_path / "report.html")
    pictures = Page((tmp_path / "report.html").read_text("utf-8")).pictures
    assert "behind them: 1300nm to 1360nm (" in text and "Biplot" not in pictures and "|nm|" in pictures["Loadings"]


HOLED = np.where(np.arange(X.size).reshape(X.shape) % 50 == 0, np.nan, X)
CASES = {
    "no components": (PCA(0), X, X, "0 components keep"),
    "all constant": (PCA(), np.ones((9, 3)), np.ones((9, 3)), "3 columns are constant"),
    "wide": (PCA(), X.T, X.T, "5 rows for 569 features"),
    "sparse": (PCA(2, svd_solver="randomized", center=False), X, sparse.csr_array(X), "not centred"),
    "incomplete": (PCA(2, missing="drop", whiten=True), HOLED, iter([HOLED]), "57 are incomplete"),
    "one huge row": (PCA(2), X, X[:1] * 1e100, "The 1 most outlying row"),
}


@pytest.mark.parametrize("case", CASES)
def test_odd_models_and_inputs_still_get_a_page(case, tmp_path):
    pca, train, rows, phrase = CASES[case]
    write_report(pca.fit(train), rows, tmp_path / "report.html")
    page = Page((tmp_path / "report.html").read_text("utf-8"))
    assert phrase in page.text and "nan" not in page.texts and "Outlier map" in page.pictures

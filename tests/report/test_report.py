import base64
import os
import shutil
import subprocess
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy import sparse
from sklearn.datasets import load_breast_cancer

pl = pytest.importorskip("polars")

from pca_gpu import PCA  # noqa: E402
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
    assert list(page.pictures) == ["Scree plot", "Scores", "Biplot", "Loadings", "Correlations", "Outlier map"]
    assert "later.csv|Rows|569|" in page.text
    assert f"PC1|{pca.explained_variance_[0]:.5g}|{pca.explained_variance_ratio_[0]:.1%}" in page.text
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
    assert len(seen.pictures) == 6 and "script" not in seen.tags and all(name in seen.text for name in AWKWARD)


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

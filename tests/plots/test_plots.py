import io
import tracemalloc

import numpy as np
import pytest
from matplotlib.collections import QuadMesh
from matplotlib.figure import Figure
from matplotlib.text import Text
from sklearn.datasets import load_breast_cancer, load_digits

pl = pytest.importorskip("polars")

from pca_gpu import PCA, plots, read  # noqa: E402
from pca_gpu.backends import open_backend  # noqa: E402
from pca_gpu.plots import survey  # noqa: E402
from pca_gpu.plots.colours import Colouring  # noqa: E402

CANCER = load_breast_cancer()
AWKWARD = ["<b>", "[red]", "cost $ per $", r"$\frac{$", "_hidden"]


@pytest.fixture
def ax():
    return Figure((7, 6), layout="constrained").add_subplot()


@pytest.fixture(scope="module")
def pca():
    return PCA(min_eigenvalue=1, standardize=True).fit(CANCER.data)


def drawn_texts(ax):
    ax.figure.savefig(io.BytesIO())
    return {text.get_text() for text in ax.figure.findobj(Text)}


def legend_of(ax):
    legend = ax.get_legend()
    return {text.get_text(): mark.get_color() for text, mark in zip(legend.texts, legend.legend_handles, strict=True)}


def test_scree_shows_all_eigenvalues_the_threshold_and_the_running_share(pca, ax):
    eigenvalues = np.linalg.eigvalsh(np.corrcoef(CANCER.data.T))[::-1]
    assert plots.scree(pca, ax) is ax
    np.testing.assert_allclose([bar.get_height() for bar in ax.patches], eigenvalues)
    assert [len(bars) for bars in ax.containers] == [6, 24]
    assert ax.lines[0].get_ydata() == [1, 1]
    np.testing.assert_allclose(ax.figure.axes[1].lines[0].get_ydata(), eigenvalues.cumsum() / 30)
    assert ax.get_yscale() == "linear" and plots.scree(pca, Figure().add_subplot(), log=True).get_yscale() == "log"


@pytest.mark.parametrize("plot, reference", [(plots.covariance, np.cov), (plots.correlation, np.corrcoef)])
def test_heatmaps_show_the_datas_matrix(pca, ax, plot, reference):
    assert plot(pca, ax) is ax
    np.testing.assert_allclose(ax.images[0].get_array(), reference(CANCER.data.T), rtol=1e-8)


@pytest.mark.parametrize("n_features, solver", [(30, "auto"), (350, "covariance_eigh"), (350, "full")])
@pytest.mark.parametrize("plot", [plots.correlation, plots.loadings])
def test_names_match_their_cells_and_never_overlap(ax, plot, n_features, solver):
    X = np.random.default_rng(0).normal(size=(400, n_features))
    pca = PCA(5, svd_solver=solver).fit(X)
    plot(pca, ax).figure.savefig(io.BytesIO())
    labels = ax.get_yticklabels()
    columns, places = [int(label.get_text()[1:]) for label in labels], ax.get_yticks().astype(int)
    cells = ax.images[0].get_array()[places]
    if plot is plots.loadings:
        np.testing.assert_array_equal(cells, pca.components_.T[columns])
        assert set(np.abs(pca.components_).argmax(axis=1)) <= set(columns)
    else:
        np.testing.assert_allclose(cells[:, places], np.corrcoef(X[:, columns].T), atol=1e-9)
    boxes = [label.get_window_extent() for label in labels]
    assert len(boxes) >= 20 and all(box.count_overlaps(boxes) == 1 for box in boxes)


def test_each_score_has_its_labels_colour(pca, ax):
    labels = CANCER.target_names[CANCER.target]
    assert plots.scores(pca, CANCER.data, ax, color=labels, components=(3, 1)) is ax
    points, colors = np.asarray(ax.collections[0].get_offsets()), ax.collections[0].get_facecolors()[:, :3]
    for name, color in legend_of(ax).items():
        expected = pca.transform(CANCER.data[labels == name])[:, [2, 0]]
        np.testing.assert_allclose(np.sort(points[(colors == color).all(axis=1)], axis=0), np.sort(expected, axis=0))
    assert ax.get_xlabel() == "PC3 (9.4%)"


@pytest.mark.parametrize(
    "labels, legend",
    [
        ([10, 9, 2], ["2", "9", "10"]),
        ([True, False], ["false", "true"]),
        (["a", None, ""], ["a", "missing"]),
        ([0.5, np.nan], ["0.5", "missing"]),
        (list("abcdefghijklmnopqrstuv"), [*"abcdefghijklmnopqrst", "other"]),
        (np.linspace(0, 1, 50), None),
        ([*map(str, range(50)), "NA"], None),
        (np.arange("2020-01", "2020-03", dtype="datetime64[D]"), None),
    ],
)
def test_classes_get_a_legend_and_amounts_a_colour_bar(pca, ax, labels, legend):
    plots.scores(pca, CANCER.data, ax, color=np.resize(labels, 569)).figure.savefig(io.BytesIO())
    assert (list(legend_of(ax)) == legend) if legend else (ax.get_legend() is None and len(ax.figure.axes) == 2)


def test_numbers_can_be_classes_or_amounts(pca, ax):
    clusters = np.arange(569) % 14
    legend = legend_of(plots.scores(pca, CANCER.data, ax, color=clusters, categorical=True))
    assert list(legend) == list(map(str, range(14))) and len(set(map(tuple, legend.values()))) == 14
    by_dtype = pytest.importorskip("pandas").Series(clusters, dtype="category")
    assert list(legend_of(plots.biplot(pca, CANCER.data, Figure().add_subplot(), color=by_dtype))) == list(legend)
    amounts = plots.scores(pca, CANCER.data, Figure().add_subplot(), color=clusters % 3, categorical=False)
    assert amounts.get_legend() is None and len(amounts.figure.axes) == 2


@pytest.mark.parametrize(
    "names, places, title",
    [
        ([f"{1100 + 2.5 * step}nm" for step in range(30)], 1100 + 2.5 * np.arange(30), "nm"),
        ([f"band={400 + step}" for step in range(30)], 400 + np.arange(30), "band"),
        ([str(4000 - step) for step in range(30)], 4000 - np.arange(30), "Feature"),
        (list(CANCER.feature_names), np.arange(30), "Feature"),
    ],
)
def test_curves_run_along_the_numbers_in_the_names(ax, names, places, title):
    pca = PCA(5, standardize=True).fit(pl.DataFrame(CANCER.data, schema=names))
    assert plots.curves(pca, ax, max_components=3) is ax and ax.get_xlabel() == title
    for line, component in zip(ax.lines[:-1], pca.components_[:3], strict=True):
        np.testing.assert_array_equal(line.get_xydata(), np.c_[places, component][np.argsort(places)])
    with pytest.raises(ValueError, match="each of the 30 features"):
        plots.curves(pca, ax, x=[1, 2])


def test_many_rows_become_a_density_in_flat_memory(ax, monkeypatch):
    monkeypatch.setattr(survey, "SAMPLE_ROWS", 20_000)
    monkeypatch.setattr(survey, "BLOCK_ROWS", 20_000)
    X = np.random.default_rng(0).normal(size=(1_000_000, 3)) * [3, 2, 1]
    pca, peaks = PCA(2).fit(X), []
    X[500_000:, 0] += 40
    X[777_777, 2] = 1e6
    for rows in (X[:200_000], X):
        tracemalloc.start()
        found = survey.Survey(pca, rows)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0]
    assert np.mean(found.sample["x"] > 20) == pytest.approx(0.5, abs=0.02)
    assert found.outliers["row"][0] == 777_777
    assert isinstance(plots.scores(pca, X, ax).collections[0], QuadMesh)
    assert "density of 1,000,000 rows, from a random 20,000" in ax.get_title("right")


def test_biplot_arrows_follow_the_loadings(pca, ax):
    assert plots.biplot(pca, CANCER.data, ax, max_features=6) is ax
    tips = np.array([arrow.xy for arrow in ax.texts[::2]])
    columns = [int(text.get_text()[1:]) for text in ax.texts[1::2]]
    ratios = tips / pca.loadings("correlations")[columns, 1:3].to_numpy()
    assert ratios.shape == (6, 2) and ratios.min() > 0 and np.ptp(ratios) < 1e-8


def test_the_outlier_map_holds_every_row_and_both_limits(pca, ax):
    assert plots.outliers(pca, CANCER.data, ax, alpha=0.05) is ax
    found, limits = pca.diagnose(CANCER.data, 0.05), pca.control_limits(0.05)
    quiet, loud = (np.asarray(points.get_offsets()) for points in ax.collections)
    alarms = found.filter(pl.col("t2_alarm") | pl.col("spe_alarm"))
    np.testing.assert_allclose(np.sort(loud, axis=0), np.sort(alarms[:, :2].to_numpy(), axis=0))
    assert len(quiet) + len(loud) == 569
    assert (ax.lines[0].get_xdata()[0], ax.lines[1].get_ydata()[0]) == (limits.t2, limits.spe)


def test_rows_on_a_gpu_are_surveyed_as_on_the_host(pca, device):
    backend = open_backend(device)
    with backend.active():
        resident = backend.put(CANCER.data)
    colouring = Colouring(None, read(CANCER.data), CANCER.target, None, None)
    found, expected = (survey.Survey(pca, rows, colouring=colouring) for rows in (resident, CANCER.data))
    for name in ("x", "t2", "spe", "label"):
        np.testing.assert_allclose(found.sample[name], expected.sample[name], atol=1e-9)
    np.testing.assert_array_equal(found.outliers["values"], CANCER.data[expected.outliers["row"]])


def test_components_as_images(ax):
    pca = PCA(5).fit(load_digits().data)
    assert len(plots.images(pca, (8, 8), ax).child_axes) == 5
    assert np.corrcoef(ax.child_axes[3].images[0].get_array().ravel(), pca.components_[3])[0, 1] == pytest.approx(1)
    with pytest.raises(ValueError, match="with 64 cells"):
        plots.images(pca, (8, 9), ax)


@pytest.mark.parametrize("plot", [plots.correlation, plots.loadings, plots.biplot])
def test_awkward_names_stay_text(ax, plot):
    frame = pl.DataFrame(CANCER.data[:, :5], schema=AWKWARD).with_columns(pl.Series("$^$", np.resize(AWKWARD, 569)))
    pca = PCA(2, standardize=True).fit(read(frame))
    if plot is plots.biplot:
        assert set(legend_of(plot(pca, read(frame), ax, color="$^$"))) == set(AWKWARD)
    else:
        plot(pca, ax)
    assert set(AWKWARD) <= drawn_texts(ax)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"color": [1, 2]}, "one for each row"),
        ({"color": np.zeros(600)}, "one for each row"),
        ({"color": "kind"}, "no column 'kind'"),
        ({"components": (0, 1)}, "from 1 to 6"),
    ],
)
def test_bad_arguments_are_named(pca, ax, options, message):
    with pytest.raises(ValueError, match=message):
        plots.scores(pca, CANCER.data, ax, **options)

"""Diagnostics, likelihoods, plots and the report, against our own transform, scikit-learn and plain matplotlib."""

import io

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import sparse
from sklearn import decomposition

from benchmarks import data
from pca_gpu import PCA, plots
from pca_gpu.report import write_report

SHAPES = [(8_000_000, 16, 4), (500_000, 256, 32), (150_000, 768, 64)]
MOST_TRANSFORMS = 2.5
CHECKED = 2000


def both_fitted(X, k):
    return PCA(k, device="cpu").fit(X), decomposition.PCA(k, svd_solver="covariance_eigh").fit(X.astype(np.float32))


def race_transform(race, job, pca, X):
    centred = (X[:CHECKED].toarray() if sparse.issparse(X) else X[:CHECKED]) - pca.mean_
    scores = centred @ pca.components_.T
    spe = ((centred - scores @ pca.components_) ** 2).sum(axis=1)

    def error(result):
        if isinstance(result, np.ndarray):
            return np.abs(result[:CHECKED] - scores).max() / np.abs(scores).max()
        return np.abs(result["spe"][:CHECKED].to_numpy() / spe - 1).max()

    race(job, lambda: pca.diagnose(X), {"our transform": lambda: pca.transform(X)}, error, 1e-4, 1 / MOST_TRANSFORMS)


@pytest.mark.parametrize(
    "n_rows, n_features, k, dtype", [*((*s, np.float32) for s in SHAPES), (10**6, 64, 10, np.float64)]
)
def test_diagnose(race, n_rows, n_features, k, dtype):
    X = data.dense(n_rows, n_features, dtype)
    race_transform(race, f"diagnose {n_rows:,} x {n_features} {X.dtype}, k={k}", PCA(k, device="cpu").fit(X), X)


def test_diagnose_sparse(race):
    X = data.counts(100_000, 1000, 0.05)
    race_transform(race, "diagnose sparse 100,000 x 1,000, 5% filled, k=50", PCA(50, device="cpu").fit(X), X)


@pytest.mark.parametrize("n_rows, n_features, k", SHAPES[::2])
def test_score_samples(race, n_rows, n_features, k):
    X = data.dense(n_rows // 2, n_features)
    ours, theirs = both_fitted(X, k)
    exact = (
        decomposition.PCA(k, svd_solver="covariance_eigh").fit(X.astype(float)).score_samples(X[:CHECKED].astype(float))
    )
    race(
        f"score_samples {len(X):,} x {n_features}, k={k}",
        lambda: ours.score_samples(X),
        {"scikit-learn": lambda: theirs.score_samples(X)},
        lambda result: np.abs(result[:CHECKED] - exact).max() / np.abs(exact).max(),
        1e-4,
    )


def distances_by_hand(pca, X):
    scores = pca.transform(X)
    residuals = X - pca.inverse_transform(scores)
    return {"t2": scores**2 @ (1 / pca.explained_variance_), "spe": np.einsum("ij,ij->i", residuals, residuals)}


@pytest.mark.parametrize(
    "n_rows, n_features, k, dtype", [(1000, 17, 5, "f4"), (150_000, 3, 2, "f4"), (100_000, 100, 10, "f2")]
)
def test_diagnose_against_scikit_learn(race, n_rows, n_features, k, dtype):
    X = data.dense(n_rows, n_features, dtype)
    ours, theirs = both_fitted(X, k)
    exact = distances_by_hand(ours, X[:CHECKED].astype(float))["spe"]
    race(
        f"diagnose {n_rows:,} x {n_features} {X.dtype}, k={k}",
        lambda: ours.diagnose(X),
        {"scikit-learn + NumPy": lambda: distances_by_hand(theirs, X)},
        lambda found: np.abs(np.asarray(found["spe"][:CHECKED]) - exact).max() / exact.max(),
        1e-4,
        target=1,
    )


def picture(draw, form="png", **options):
    canvas, drawing = Figure(**options), io.BytesIO()
    draw(canvas.add_subplot())
    canvas.savefig(drawing, format=form, dpi=150)
    return drawing.getvalue()


def points_by_hand(ax, x, y, labels=None):
    """A scatter plot, or past 100,000 rows the quicker histogram, which cannot show the labels."""
    ax.set(xlabel="PC1", ylabel="PC2")
    if len(x) > 100_000:
        ax.hist2d(x, y, (220, 160), rasterized=True)
    elif labels is None:
        ax.scatter(x, y, 4, rasterized=True)
    else:
        ax.legend(*ax.scatter(x, y, 4, labels, rasterized=True).legend_elements())


@pytest.mark.parametrize("n_rows, n_features", [(1000, 100), (2_000_000, 17)])
def test_plot_of_scores(race, n_rows, n_features):
    X, labels = data.dense(n_rows, n_features), np.arange(n_rows) % 5
    ours, theirs = both_fitted(X, 5)

    def by_hand(ax):
        points_by_hand(ax, *theirs.transform(X).T[:2], labels)

    race(
        f"plot the scores of {n_rows:,} x {n_features} by class",
        lambda: picture(lambda ax: plots.scores(ours, X, ax, color=labels)),
        {"scikit-learn + matplotlib": lambda: picture(by_hand)},
        target=1,
    )


def pictures_by_hand(pca, X):
    """The report's six pictures, with none of its tables or remarks."""
    scores, found = pca.transform(X), distances_by_hand(pca, X)
    names = [f"x{column}" for column in range(X.shape[1])][:40]

    def scree(ax):
        ax.bar(np.arange(pca.n_components_), pca.explained_variance_)
        ax.twinx().plot(pca.explained_variance_ratio_.cumsum())

    def biplot(ax):
        points_by_hand(ax, *scores.T[:2])
        for name, tip in zip(names[:10], pca.components_[:2].T, strict=False):
            ax.annotate(name, (0, 0), tip, arrowprops={"arrowstyle": "<-"})

    def heatmap(ax, matrix):
        ax.figure.colorbar(ax.imshow(matrix, aspect="auto"))
        ax.set_yticks(range(len(names)), names)
        ax.set_xticks(range(matrix.shape[1]), names[: matrix.shape[1]], rotation=90)

    drawings = [
        scree,
        lambda ax: points_by_hand(ax, *scores.T[:2]),
        biplot,
        lambda ax: heatmap(ax, pca.components_.T[:40]),
        lambda ax: heatmap(ax, np.corrcoef(X.T)[:40, :40]),
        lambda ax: points_by_hand(ax, found["t2"], found["spe"]),
    ]
    return [picture(draw, "svg", layout="constrained") for draw in drawings]


@pytest.mark.parametrize("n_rows, n_features", [(1000, 17), (200_000, 100)])
def test_report(race, tmp_path, n_rows, n_features):
    X = data.dense(n_rows, n_features)
    ours, theirs = both_fitted(X, 10)
    race(
        f"report on {n_rows:,} x {n_features}, k=10",
        lambda: write_report(ours, X, tmp_path / "report.html"),
        {"its pictures by scikit-learn + matplotlib": lambda: pictures_by_hand(theirs, X)},
        target=1,
    )

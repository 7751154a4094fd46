"""Draws overview.png, the README's picture, beside this file, from the Wisconsin breast cancer data."""

import io
from pathlib import Path

import polars as pl
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from PIL import Image
from sklearn.datasets import load_breast_cancer

from pca_gpu import PCA, plots

data = load_breast_cancer()
X = pl.DataFrame(data.data, schema=list(data.feature_names))
pca = PCA(min_eigenvalue=1, standardize=True).fit(X)

figure = Figure((12, 3.6), layout=ConstrainedLayoutEngine(wspace=0.05))
left, middle, right = figure.subplots(1, 3, width_ratios=(1, 1.25, 1))
plots.scree(pca, left).set_title("How many components")
plots.biplot(pca, X, middle, color=data.target_names[data.target], max_features=4).set_title("What they show")
middle.get_legend().set(loc="upper left", bbox_to_anchor=(0, 1))
plots.outliers(pca, X, right).set_title("", loc="right")
right.set_title("Which rows stand out")

drawing = io.BytesIO()
figure.savefig(drawing, dpi=130)
picture = Image.open(drawing).convert("RGB").quantize(128, Image.Quantize.MAXCOVERAGE)
picture.save(Path(__file__).with_name("overview.png"), optimize=True)

"""From standardising to the scatter plot, on the Wisconsin breast cancer data (Wolberg, Street and Mangasarian)."""

import matplotlib.pyplot as plt
import polars as pl
from sklearn.datasets import load_breast_cancer

from pca_gpu import PCA, plots

data = load_breast_cancer()
X = pl.DataFrame(data.data, schema=list(data.feature_names))
diagnosis = pl.Series("diagnosis", data.target_names[data.target])

# Areas run to thousands and smoothness to tenths, so unscaled, the first component is little but area.
print(f"Unscaled, PC1 has {PCA().fit(X).explained_variance_ratio_[0]:.0%} of the variance.")

# Standardised, each column has variance 1. Keep the components that have more than that.
pca = PCA(min_eigenvalue=1, standardize=True).fit(X)
print(pca.summary())
print(pca.loadings("correlations").sort("PC1", descending=True).head(5))

# The fit never saw the diagnosis, yet the first component nearly separates it.
figure, axes = plt.subplots(2, 2, figsize=(13, 10), layout="constrained")
plots.correlation(pca, axes[0, 0])
plots.scree(pca, axes[0, 1])
plots.loadings(pca, axes[1, 0])
plots.scores(pca, X, axes[1, 1], color=diagnosis)
figure.savefig("breast_cancer.png")
print("Wrote breast_cancer.png")

"""Four measurements of three species in one biplot, on Anderson's and Fisher's iris data."""

import polars as pl
from sklearn.datasets import load_iris

from pca_gpu import PCA, plots

data = load_iris()
X = pl.DataFrame(data.data, schema=list(data.feature_names))

pca = PCA(2, standardize=True).fit(X)
print(pca.summary())
print(pca.loadings("correlations"))

ax = plots.biplot(pca, X, color=pl.Series("species", data.target_names[data.target]))
ax.figure.savefig("iris.png", dpi=150)
print("Wrote iris.png")

"""Pictures of a fitted `PCA`, on matplotlib. Each draws on `ax`, or on a new figure, and returns the axes."""

from pca_gpu.plots.components import correlation, covariance, curves, loadings, scree
from pca_gpu.plots.fields import images, maps
from pca_gpu.plots.monitoring import contributions, control
from pca_gpu.plots.rows import biplot, outliers, scores

__all__ = [
    "biplot",
    "contributions",
    "control",
    "correlation",
    "covariance",
    "curves",
    "images",
    "loadings",
    "maps",
    "outliers",
    "scores",
    "scree",
]

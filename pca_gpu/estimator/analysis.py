"""The methods of `PCA` that explain a fit."""

from pca_gpu.estimator.fitted import FittedState


class AnalysisMethods(FittedState):
    pass

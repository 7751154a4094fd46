"""The methods of `PCA` that write files."""

from pca_gpu.estimator.fitted import FittedState


class FileMethods(FittedState):
    pass

"""`PCA`: the scikit-learn face of the engine."""

from typing import Any

from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin

from pca_gpu._util.atomic import StrPath
from pca_gpu.estimator.core import Core
from pca_gpu.estimator.model_file import load_as


class PCA(Core, ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    __doc__ = Core.__doc__
    # `set_output` wraps only the methods that a class names itself.
    transform = Core.transform
    fit_transform = Core.fit_transform

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = self.missing != "raise"
        return tags


def load(path: StrPath) -> PCA:
    """Read a model that `PCA.save` wrote. Nothing in the file is run: it holds no pickle."""
    return load_as(PCA, path)

"""`PCA`: the scikit-learn face of the engine."""

from typing import Any

from sklearn import get_config
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin

from pca_gpu._util.paths import StorageOptions
from pca_gpu.core.gap_rules import RAISE
from pca_gpu.estimator.core import Core
from pca_gpu.estimator.storage.model_file import ModelPlace
from pca_gpu.estimator.storage.old_pickles import offer_old_names
from pca_gpu.sources.base import Source

offer_old_names()


class PCA(Core, ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    __doc__ = Core.__doc__
    __module__ = "pca_gpu"  # which is all that a pickle names
    # `set_output` wraps only the methods that a class names itself.
    transform = Core.transform
    fit_transform = Core.fit_transform

    def _shaped_scores(self, scores: Any, source: Source) -> Any:
        """The scores, left flat for a data frame. scikit-learn finds a bare frame's index, but not through `read`."""
        container = getattr(self, "_sklearn_output_config", {}).get("transform", get_config()["transform_output"])
        if container == "pandas" and source.origin.index is not None:
            import pandas as pd

            return pd.DataFrame(scores, source.origin.index, copy=False)
        return super()._shaped_scores(scores, source) if container == "default" else scores

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = self.missing != RAISE.name
        return tags


def load(path: ModelPlace, *, storage_options: StorageOptions = None) -> PCA:
    """Read a model that `PCA.save` wrote. Nothing in the file is run: it holds no pickle.

    Parameters
    ----------
    path : path, URL or binary file object
    storage_options : dict, optional
        For a URL, the arguments of its fsspec file system.

    Returns
    -------
    PCA

    Examples
    --------
    >>> from pca_gpu import PCA, load
    >>> PCA(1).fit([[0, 0], [3, 4], [6, 8]]).save("model.npz")
    >>> load("model.npz").components_
    array([[0.6, 0.8]])
    """
    return PCA._load(path, storage_options)

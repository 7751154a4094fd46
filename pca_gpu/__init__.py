"""Exact, streaming principal component analysis on the GPU and the CPU."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from pca_gpu.estimator.storage.old_pickles import OldModules

if TYPE_CHECKING:
    from pca_gpu.accel import patch_sklearn, unpatch_sklearn
    from pca_gpu.core.moments import Moments
    from pca_gpu.estimator.core import plan
    from pca_gpu.estimator.scikit import PCA, load
    from pca_gpu.estimator.warm_up import warm_up
    from pca_gpu.sources.reading import read

__version__ = "0.3.0"
__all__ = ["PCA", "Moments", "load", "patch_sklearn", "plan", "read", "unpatch_sklearn", "warm_up"]

_HOMES = {
    "PCA": "estimator.scikit",
    "load": "estimator.scikit",
    "plan": "estimator.core",
    "warm_up": "estimator.warm_up",
    "Moments": "core.moments",
    "read": "sources.reading",
    "patch_sklearn": "accel",
    "unpatch_sklearn": "accel",
}
_SUBMODULES = ("anndata", "distributed", "plots", "report")

sys.meta_path.append(OldModules())


def __getattr__(name: str) -> Any:
    # Imported at first use, so that the command line answers --help without loading scikit-learn.
    if name in _SUBMODULES:
        return import_module(f"pca_gpu.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'pca_gpu' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"pca_gpu.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

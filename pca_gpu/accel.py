"""scikit-learn's own `PCA` class, computing with our engine. `python -m pca_gpu.accel script.py` runs a script so.

scikit-learn still checks the parameters and the input, and chooses its solver. Only its two solving methods are
replaced, so the object keeps its class, attributes, errors and pickles.
"""

import runpy
import sys
from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn.decomposition import PCA as SklearnPCA

from pca_gpu.estimator.core import Core

USAGE = "usage: python -m pca_gpu.accel (SCRIPT | -m MODULE) [ARGUMENT ...]"
SHARE_ROUNDINGS = 8  # by how many two fits' shares of the variance may differ
Method = Callable[..., Any]

_originals: dict[str, Method] = {}  # by name, while the patch is on
_wants_scores = ContextVar("wants_scores", default=False)


def patch_sklearn() -> None:
    """Make `sklearn.decomposition.PCA` fit with pca_gpu in this process, also where it was imported before.

    Examples
    --------
    >>> from sklearn.decomposition import PCA
    >>> import pca_gpu
    >>> pca_gpu.patch_sklearn()
    >>> PCA(1).fit([[0, 0], [3, 4], [6, 8]]).components_
    array([[0.6, 0.8]])
    >>> pca_gpu.unpatch_sklearn()
    """
    for name, replace in (("_fit_full", _on_engine), ("_fit_truncated", _on_engine), ("fit_transform", _with_scores)):
        original = _originals.setdefault(name, getattr(SklearnPCA, name))
        setattr(SklearnPCA, name, replace(original))


def unpatch_sklearn() -> None:
    """Undo `patch_sklearn`. Models that were fitted meanwhile keep working.

    Examples
    --------
    >>> import pca_gpu
    >>> pca_gpu.patch_sklearn()
    >>> pca_gpu.unpatch_sklearn()
    """
    while _originals:
        setattr(SklearnPCA, *_originals.popitem())


def _with_scores(fit_transform: Method) -> Method:
    """Tell the solver that scores are wanted, so that a plain fit need not compute them."""

    @wraps(fit_transform)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        token = _wants_scores.set(True)
        try:
            return fit_transform(*args, **kwargs)
        finally:
            _wants_scores.reset(token)

    return replacement


def _on_engine(solve: Method) -> Method:
    """A solving method that tries our engine first. What that refuses gets scikit-learn's own result or error."""

    @wraps(solve)
    def replacement(pca: SklearnPCA, X: Any, n_components: Any, xp: Any, *others: Any) -> Any:
        decomposition = _decomposed(pca, X, n_components) if _can_match(pca, X, n_components) else None
        if decomposition is None:
            return solve(pca, X, n_components, xp, *others)
        x_is_centered = False
        return *decomposition, X, x_is_centered, xp

    return replacement


def _can_match(pca: SklearnPCA, X: Any, n_components: Any) -> bool:
    """Whether the result is to be NumPy arrays, and the chosen solver would accept this `n_components`."""
    if not (isinstance(X, np.ndarray) or issparse(X)):
        return False
    if pca._fit_svd_solver in ("arpack", "randomized"):
        return isinstance(n_components, Integral) and 0 < int(n_components) < min(X.shape)
    return n_components != 0


def _decomposed(pca: SklearnPCA, X: Any, n_components: Any) -> tuple[Any, Any, Any] | None:
    """Set the fitted attributes, and give U, S and Vt. U is None unless scores are wanted."""
    if isinstance(n_components, float | np.floating) and 0 < n_components < 1:
        # The components must exceed this share by more than rounding, as it may be a sum from an earlier fit.
        margin = SHARE_ROUNDINGS * float(np.finfo(X.dtype).eps)
        n_components = min(float(n_components) + margin, np.nextafter(1, 0))
    engine = Core(n_components)
    try:
        scores = engine.fit_transform(X) if _wants_scores.get() else None
        fitted = engine.fit(X) if scores is None else engine
    except (ValueError, MemoryError):
        return None
    # Where we give a variance of 0, an SVD leaves its rounding error, which whitening and `score` divide by.
    rounding = np.finfo(X.dtype).eps ** 2 * fitted.explained_variance_[0]
    variances = np.maximum(fitted.explained_variance_, rounding)
    singular_values = np.sqrt(variances * (X.shape[0] - 1))
    if not (np.finfo(X.dtype).tiny < rounding and singular_values[0] ** 2 < np.finfo(X.dtype).max):
        return None  # constant data, or variances that its dtype cannot hold

    keeps_all = fitted.n_components_ == min(X.shape)
    pca.n_samples_ = X.shape[0]
    pca.n_components_ = fitted.n_components_
    pca.mean_ = fitted.mean_.astype(X.dtype)
    pca.components_ = fitted.components_.astype(X.dtype)
    pca.explained_variance_ = variances.astype(X.dtype)
    pca.explained_variance_ratio_ = fitted.explained_variance_ratio_.astype(X.dtype)
    pca.singular_values_ = singular_values.astype(X.dtype)
    pca.noise_variance_ = 0.0 if keeps_all else X.dtype.type(max(fitted.noise_variance_, rounding))
    if scores is not None:
        scores /= pca.singular_values_
    return scores, pca.singular_values_, pca.components_


def run_patched(arguments: list[str]) -> None:
    """Run a script or a module under the patch, with the `sys.argv` and `sys.path` that `python` would give it."""
    match arguments:
        case ["-m", module, *others]:
            patch_sklearn()
            sys.argv = [module, *others]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *_] if Path(script).exists():
            patch_sklearn()
            sys.argv = arguments
            sys.path[0] = str(Path(script).resolve().parent)
            runpy.run_path(script, run_name="__main__")
        case [script, *_] if not script.startswith("-"):
            sys.exit(f"There is no script {script!r}.\n{USAGE}")
        case _:
            sys.exit(USAGE)


if __name__ == "__main__":
    from pca_gpu import accel  # the copy that the script would import, so that it can undo the patch

    accel.run_patched(sys.argv[1:])

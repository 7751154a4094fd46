"""Starting the compiled kernels and the GPU now, so that no later call waits for them."""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from scipy import sparse

from pca_gpu.backends import NoGpuError
from pca_gpu.estimator.core import Core
from pca_gpu.planning.devices import WARM_VARIABLE

SHAPE = (16_384, 160)  # about the least data that takes every kernel of a large fit
NARROW_FEATURES = 4
N_COMPONENTS = 2


def warm_up(dtype: DTypeLike | None = None) -> None:
    """Start the compiled CPU kernels and the GPU now, and use them for jobs of any size from here on.

    By default a process starts them by itself, once the time that they would have saved passes their cost. Call this
    in a server, so that no request waits for that, or before timing the library. Results keep the same accuracy, but
    their last bits differ. Processes that are started afterwards inherit the setting, which is the environment
    variable ``PCA_GPU_WARM=1``.

    Parameters
    ----------
    dtype : dtype, optional
        The dtype of your data. By default the kernels for both float32 and float64 are loaded.

    Examples
    --------
    >>> import pca_gpu
    >>> pca_gpu.warm_up("float32")
    """
    os.environ[WARM_VARIABLE] = "1"
    values = 100 * np.random.default_rng(0).random(SHAPE)
    values[:, N_COMPONENTS:] /= 4  # so that an iteration ends soon
    for each in ["float32", "float64"] if dtype is None else [dtype]:
        for device in "cpu", "cuda":
            with suppress(NoGpuError):
                _make_common_calls(values.astype(each), device)


def _make_common_calls(rows: np.ndarray, device: str) -> None:
    for X in _kinds_of_input(rows):
        pca = Core(N_COMPONENTS, device=device)
        pca.fit_transform(X)
        pca.diagnose(X)
        Core(N_COMPONENTS, device=device, matmul_precision="float32").fit(X)
        Core(N_COMPONENTS, device=device, matmul_precision="float64").fit(X)
    Core(N_COMPONENTS, device=device, svd_solver="arpack").fit(rows)
    Core(N_COMPONENTS, device=device, missing="mean").fit_transform(np.where(rows < 1, np.nan, rows))
    pca = Core(device=device).fit(rows)
    pca.inverse_transform(pca.transform(rows))


def _kinds_of_input(rows: np.ndarray) -> Iterator[Any]:
    """The same values as tall, narrow, wide and sparse data."""
    yield rows
    yield rows.reshape(-1, NARROW_FEATURES)
    yield rows.T
    if rows.dtype.itemsize >= 4:  # SciPy has no sparse float16
        yield sparse.csr_array(rows * (rows < 5))

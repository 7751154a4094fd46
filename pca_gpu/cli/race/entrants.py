"""The libraries in the race. Each runs with its default settings, as a user would call it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

from pca_gpu.backends.base import Backend

OURS = "pca_gpu"
SCIKIT_LEARN = "scikit-learn"
CUML = "cuML"


@dataclass(frozen=True)
class Entrant:
    library: str
    fit: Callable[[Any, int], Any]  # from the matrix and the number of components to a fitted model
    gpu: Backend | None = None
    resident: bool = False  # whether the matrix is on the GPU before the clock starts

    @property
    def device(self) -> str:
        return self.gpu.name if self.gpu else "cpu"

    @property
    def data_in(self) -> str:
        return "GPU" if self.resident else "host"

    @contextmanager
    def placed(self, values: np.ndarray) -> Iterator[Any]:
        """The matrix where this entrant takes it, with its GPU as the current one."""
        if self.gpu is None:
            yield values
            return
        cupy = self.gpu.xp
        with cupy.cuda.Device(int(self.gpu.name.removeprefix("cuda:"))):
            # Memory that earlier entrants left in CuPy's pool is of no use to another allocator.
            cupy.get_default_memory_pool().free_all_blocks()
            yield cupy.asarray(values) if self.resident else values

    def synchronize(self) -> None:
        """Wait for all work on the GPU, on any library's streams."""
        if self.gpu:
            self.gpu.xp.cuda.Device().synchronize()


def has_cuml() -> bool:
    return find_spec("cuml") is not None


def entrants(gpu: Backend | None) -> list[Entrant]:
    """cuML is last, because importing it replaces CuPy's memory allocator."""
    chosen = [Entrant(OURS, partial(_fit_ours, "cpu")), Entrant(SCIKIT_LEARN, _fit_scikit_learn)]
    if gpu:
        chosen += [Entrant(OURS, partial(_fit_ours, gpu.name), gpu, resident) for resident in (False, True)]
    if gpu and has_cuml():
        chosen += [Entrant(CUML, _fit_cuml, gpu, resident) for resident in (False, True)]
    return chosen


def _fit_ours(device: str, X: Any, n_components: int) -> Any:
    from pca_gpu import PCA

    return PCA(n_components, device=device).fit(X)


def _fit_scikit_learn(X: Any, n_components: int) -> Any:
    from sklearn.decomposition import PCA

    return PCA(n_components, random_state=0).fit(X)


def _fit_cuml(X: Any, n_components: int) -> Any:
    from cuml.decomposition import PCA

    return PCA(n_components=n_components, output_type="numpy").fit(X)

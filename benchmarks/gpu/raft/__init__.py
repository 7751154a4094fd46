"""cuML's PCA for a machine that lacks cuML: its own C++, which `build` compiles, and the steps of its Python.

Those steps are a column-major float32 copy and a search for values that are not finite, in `fit` and again in
`transform`. An array that is column-major already is centred in place and restored, which changes its last bits.
"""

import ctypes
from functools import cache
from pathlib import Path

import cupy
import numpy as np

LIBRARY = Path(__file__).parents[3] / "build" / "raft" / "libpca.so"


@cache
def library():
    from cuda.pathfinder import load_nvidia_dynamic_lib

    for name in ("cublasLt", "cublas", "cusparse", "cusolver"):
        load_nvidia_dynamic_lib(name)
    loaded = ctypes.CDLL(LIBRARY)
    loaded.fit.restype = loaded.transform.restype = ctypes.c_char_p
    return loaded


@cache
def _has_bad_value():
    return cupy.ReductionKernel("float32 value", "bool found", "!isfinite(value)", "a || b", "found = a", "false")


class PCA:
    def __init__(self, n_components):
        self.n_components = n_components

    def fit(self, X):
        rows = _checked(X)
        k, d = self.n_components, rows.shape[1]
        self._model = [cupy.zeros(size, np.float32) for size in (k * d, k, k, k, d, 1)]  # as Model, in pca.cu
        self.explained_variance_ = self._model[1]
        self._call(library().fit, rows)
        return self

    def fit_transform(self, X):
        self.fit(X)
        scores = cupy.zeros((len(X), self.n_components), np.float32, order="F")
        self._call(library().transform, _checked(X), ctypes.c_void_p(scores.data.ptr))
        return scores.get(order="F") if isinstance(X, np.ndarray) else scores

    def _call(self, function, rows, *outputs):
        sizes = (ctypes.c_size_t * 3)(*rows.shape, self.n_components)
        model = (ctypes.c_void_p * 6)(*(part.data.ptr for part in self._model))
        if message := function(ctypes.c_void_p(rows.data.ptr), sizes, model, *outputs):
            raise RuntimeError(message.decode(errors="replace"))


def _checked(X):
    rows = cupy.asarray(X, np.float32, order="F")
    if _has_bad_value()(rows):
        raise ValueError("The input has a value that is not finite.")
    return rows

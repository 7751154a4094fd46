"""Small calls that between them take every path through every kernel, for sanitizers to watch."""

from contextlib import nullcontext
from unittest.mock import patch

import numpy as np
from scipy import sparse

from pca_gpu import PCA
from pca_gpu.backends import open_backend
from pca_gpu.core.arrays import Block
from pca_gpu.core.maps import Affine, Centring, Subspace
from pca_gpu.core.precision import Precision


def use_every_kernel(gpu):
    """Ragged shapes, both layouts, aligned or not, and more than one chunk of rows for a block."""
    rng = np.random.default_rng(0)
    for dtype, shape in [("f4", (2500, 3)), ("f4", (700, 20)), ("f4", (90, 127)), ("f8", (300, 34)), ("f8", (9, 131))]:
        X = gpu.put(rng.standard_normal(shape).astype(dtype))
        for values in (X, X.T.copy().T[::-1]):
            gpu.moments([Block(values)], Precision.FLOAT32)
            affine = Affine(np.zeros(shape[1], dtype), np.ones((shape[1], 35), dtype), np.zeros(35, dtype))
            gpu.project(values[:300], affine, gpu.xp.empty((min(300, shape[0]), 35), dtype))
            ones, axes = np.ones(shape[1]), np.ones((min(35, shape[1] - 1), shape[1]))
            parts = (Centring(ones, ones, ones), axes.T, axes, ones, np.arange(1), ones[:1], X.dtype.name, False)
            gpu.distances(values[:300], Subspace(ones, ones, *parts), gpu.xp.empty((3, min(300, shape[0]))))
    X = rng.standard_normal((260, 23))
    gpu.moments([Block(gpu.put(X.astype("f4").ravel())[1:4001].reshape(200, 20))], Precision.FLOAT32)
    centring = Centring(*gpu.put(X[:3]))
    gpu.panel(Block(sparse.csr_array(X * (X > 0)), weights=np.ones(260)), centring, np.dtype("f8"))
    gappy = gpu.put(np.where(X > 1, np.nan, X).astype("f4"))
    for values in (gappy, gappy.T.copy().T):
        gpu.observed_sums(Block(values[::-1], weights=np.ones(260)), centring.origin)
        for normalize in ("l2", "total"):
            PCA(2, normalize=normalize, log1p=True, clip=2, missing="mean").fit(abs(values))
    PCA(2, normalize="l2", clip=20, device=gpu.name).fit(sparse.csr_array(X * (X > 0)))
    PCA(2, normalize="pearson", device=gpu.name).fit(abs(X))
    _use_integer_kernels(gpu, rng)

    thin = sparse.random_array((70, 3_000), density=0.03, format="csr", dtype="f4", rng=rng)
    gpu.column_moments(Block(thin[:, :90]))
    gpu.project(thin, Affine(np.zeros(3_000), np.ones((3_000, 19)), np.zeros(19)), np.empty((70, 19)))


def _use_integer_kernels(gpu, rng):
    long = rng.standard_normal((8_300, 3)).astype("f4")
    long[-1, 1] = 50  # beyond the sample's peak, so that this column is rounded again
    gpu.moments([Block(gpu.put(long))], Precision.INT8X2)
    X = gpu.put(rng.standard_normal((21, 300)))
    gpu.moments([Block(X.T), Block(X.T[::-1].astype("f4")), Block(X.astype("f4").T)], Precision.INT8X4)
    gpu.moments([Block((X.T > 0).astype("u1"))], Precision.INT8)


if __name__ == "__main__":
    backend = open_backend("cuda")
    backend.xp.cuda.set_allocator(None)  # within a pool's large blocks, an overrun would go unseen
    with patch("pca_gpu.backends.cuda.memory.pooled", lambda *_: nullcontext()):
        use_every_kernel(backend)
    print(f"Ran every kernel on {backend.description}")

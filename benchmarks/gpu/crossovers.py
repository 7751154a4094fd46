"""Both sides of each choice that the plan and the back end make. The first entrant is what they choose today."""

from functools import partial
from unittest.mock import patch

import numpy as np
from cupyx.scipy import sparse as cupyx_sparse

from benchmarks.gpu.races import sparse_rows, variances
from pca_gpu import PCA
from pca_gpu.backends.cuda import backend, eigen, gram, launches, projection, transfers
from pca_gpu.core.blocks import Block
from pca_gpu.solvers import symmetric
from pca_gpu.sources import foreign

TODAY = "as chosen"


def with_settings(call, module, name, choices):
    """`call` as it is, and with `module.name` set to each of `choices`."""

    def changed(value):
        with patch.object(module, name, value):
            return call()

    return {TODAY: call} | {label: partial(changed, value) for label, value in choices.items()}


def _options(bench, data, place, name, choices, n_components=None):
    X = data.on(place)
    entrants = {
        f"{name}={choice}": partial(variances, X, n_components=n_components, **{name: choice}) for choice in choices
    }
    result = bench.compare(f"{name}: fit {data} on the {place}", entrants, data.variance_error())
    chosen = PCA(n_components or len(variances(X)), **{"device": "cuda", name: choices[0]}).fit(X).plan_
    result.notes.append(f"chosen: {chosen}")
    return result


def device(bench, n_rows, n_columns):
    return _options(bench, bench.dataset(n_columns, n_rows=n_rows), "host", "device", ("auto", "cpu", "cuda"))


def device_to_transform(bench, n_rows, n_columns):
    data = bench.dataset(n_columns, n_rows=n_rows)
    X = data.on("host")
    models = {f"device={name}": PCA(10, device=name).fit(X[:5000]) for name in ("auto", "cpu", "cuda")}
    return bench.compare(f"device: transform {data}", {name: partial(pca.transform, X) for name, pca in models.items()})


def device_for_sparse(bench, n_rows, n_columns, density):
    X = sparse_rows(bench, n_rows, n_columns, density)
    entrants = {f"device={name}": partial(variances, X, name, 10) for name in ("auto", "cpu", "cuda")}
    return bench.compare(f"device: sparse fit {X.shape[0]:,} x {X.shape[1]:,}, {density:.2%} filled", entrants)


def cupy_sparse(bench, n_rows, n_columns, density):
    X = cupyx_sparse.csr_matrix(sparse_rows(bench, n_rows, n_columns, density))
    choices = {"in place": 0, "through the host": 1}
    entrants = with_settings(
        lambda: variances(foreign.cupy_sparse_source(X), "auto", 10), foreign, "LEAST_DENSITY", choices
    )
    return bench.compare(f"CuPy sparse fit {X.shape[0]:,} x {X.shape[1]:,}, {density:.2%} filled", entrants)


def precision(bench, n_columns, gigabytes):
    return _options(
        bench, bench.dataset(n_columns, gigabytes), "device", "matmul_precision", ("auto", "float32", "float64")
    )


def solver(bench, n_rows, n_columns):
    choices = ("auto", "covariance_eigh", "randomized")
    return _options(bench, bench.dataset(n_columns, n_rows=n_rows), "device", "svd_solver", choices, 10)


def qr(bench, n_columns):
    return _options(bench, bench.dataset(n_columns, 0.25), "device", "svd_solver", ("auto", "full"))


def eigh_or_lanczos(bench, n_columns):
    data = bench.dataset(n_columns, n_rows=2 * n_columns)
    call = partial(variances, data.on("device"), n_components=10, svd_solver="covariance_eigh")
    costs = {"eigh": (0, 1, 1), "Lanczos on the host": (99, 0, 1), "block Lanczos": (99, 1, 0.1)}
    choices = {name: lambda *_, cost=cost: cost for name, cost in costs.items()}
    entrants = with_settings(call, symmetric, "_seconds", choices)
    return bench.compare(f"eigensolver: fit {data}", entrants, data.variance_error())


def lapack_or_cusolver(bench, size):
    size = bench.size(size)
    call = partial(bench.backend.eigh, np.cov(np.random.default_rng(0).standard_normal((size, 2 * size))))
    choices = {"LAPACK": range(0), "cuSOLVER": range(2**31)}
    return bench.compare(f"eigh of {size} x {size}", with_settings(call, eigen, "GPU_SIZES", choices))


def _moments(bench, n_columns, precision, module, name, choices):
    data = bench.dataset(n_columns, 2)
    X = data.on("device")
    entrants = with_settings(lambda: bench.backend.moments([Block(X)], precision), module, name, choices)
    least = X.nbytes / bench.limits["device_bytes"]
    return bench.compare(f"moments of {data}, {precision} products", entrants, limit=least)


def fused_gram(bench, n_columns, precision):
    return _moments(bench, n_columns, precision, launches, "NARROW_TILES", {"cuBLAS": 0})


def wide_products(bench, n_columns):
    """On a card that is as quick in float64, `matmul_precision` alone cannot reach the float32 side."""
    choices = {name: lambda *_, name=name: np.dtype(name) for name in ("float32", "float64")}
    return _moments(bench, n_columns, "float32", gram, "product_dtype", choices)


def strips(bench, n_columns):
    choices = {f"strips of {rows}": rows for rows in (64, 256)}
    return _moments(bench, n_columns, "float64", gram, "STRIP_ROWS", choices)


def fused_projection(bench, n_columns, n_components):
    data = bench.dataset(n_columns, 1)
    X = data.on("device")
    call = partial(PCA(n_components, device="cuda").fit(X).transform, X)
    entrants = with_settings(call, projection, "is_narrow", {"fused": lambda _: True, "cuBLAS": lambda _: False})
    return bench.compare(f"transform {data}, k={n_components}", entrants)


def staging(bench, name, *values):
    data = bench.dataset(64, 2)
    X, module = data.on("host"), transfers if name == "COPY_THREADS" else backend
    entrants = with_settings(partial(variances, X), module, name, {f"{name}={value}": value for value in values})
    least = X.nbytes / bench.limits["upload_bytes"]
    return bench.compare(f"staging: fit {data}", entrants, data.variance_error(), limit=least)


JOBS = [
    *((fused_gram, n_columns, "float32") for n_columns in (16, 64, 128)),
    *((fused_gram, n_columns, "float64") for n_columns in (16, 32, 64)),
    *((precision, n_columns, 2) for n_columns in (16, 64, 128, 256)),
    (precision, 16, 0.002),
    *((lapack_or_cusolver, size) for size in (64, 128, 256)),
    *((device, *shape) for shape in [(100_000, 64), (1_000_000, 64), (20_000_000, 8), (20_000, 512), (5_000, 2_000)]),
    *((device_to_transform, *shape) for shape in [(100_000, 256), (1_000_000, 256)]),
    *((device_for_sparse, 200_000, 2_000, density) for density in (0.002, 0.05)),
    *((cupy_sparse, 200_000, 4_000, density) for density in (0.0005, 0.01)),
    (staging, "COPY_THREADS", 4, 16),
    (staging, "TRANSFER_BYTES", 8 << 20, 128 << 20),
    (staging, "BLOCK_BYTES", 32 << 20, 512 << 20),
    *((fused_projection, *shape) for shape in [(64, 10), (256, 64), (256, 96), (1024, 32), (2048, 32)]),
    *((wide_products, n_columns) for n_columns in (256, 1024)),
    *((strips, n_columns) for n_columns in (256, 1024)),
    *((solver, *shape) for shape in [(100_000, 256), (1_000, 2_000), (2_000, 1_000), (20_000, 6_000)]),
    *((eigh_or_lanczos, n_columns) for n_columns in (1_000, 4_000)),
    (qr, 128),
]

"""Both sides of each choice that the plan and the back end make. The first entrant is what they choose today."""

from functools import cache, partial
from unittest.mock import patch

import numpy as np

from benchmarks.gpu.races import sparse_rows, variances
from pca_gpu import PCA
from pca_gpu.backends.cuda import backend, eigen, gram, projection, sizes, transfers
from pca_gpu.core.arrays import Block
from pca_gpu.core.precision import Precision
from pca_gpu.solvers import symmetric

TODAY = "as chosen"


def with_settings(call, module, name, choices):
    """`call` as it is, and with `module.name` set to each of `choices`."""

    def changed(value):
        cuts = cache(sizes.Slabs.of_digits.__wrapped__)  # of its own, or it would get those of the usual settings

        def changed_call():
            with patch.object(module, name, value), patch.object(sizes.Slabs, "of_digits", cuts):
                return call()

        return changed_call

    return {TODAY: call} | {label: changed(value) for label, value in choices.items()}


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


def sparse_or_dense(bench, n_rows, n_columns, density):
    X = sparse_rows(bench, n_rows, n_columns, density)
    choices = {"sparse products": np.inf, "dense panels": 0}
    call = partial(variances, X, n_components=10, svd_solver="arpack")
    job = f"Krylov on {X.shape[0]:,} x {X.shape[1]:,}, {density:.2%} filled"
    return bench.compare(job, with_settings(call, backend, "MOST_GATHERED_BYTES", choices))


def precision(bench, n_columns):
    data = bench.dataset(n_columns, 2)
    X = data.on("device")
    precisions = [each for each in Precision if each not in (Precision.INT8, Precision.INT16)]
    entrants = {each: partial(bench.backend.moments, [Block(X)], each) for each in precisions}
    return bench.compare(f"moments of {data}", entrants, limit=X.nbytes / bench.limits.memory)


def solver(bench, n_rows, n_columns):
    choices = ("auto", "covariance_eigh", "randomized")
    return _options(bench, bench.dataset(n_columns, n_rows=n_rows), "device", "svd_solver", choices, 10)


def qr(bench, n_columns):
    return _options(bench, bench.dataset(n_columns, 0.25), "device", "svd_solver", ("auto", "full"))


def eigh_or_lanczos(bench, n_columns):
    data = bench.dataset(n_columns, n_rows=2 * n_columns)
    call = partial(variances, data.on("device"), n_components=10, svd_solver="covariance_eigh")
    entrants = with_settings(call, symmetric, "iterates", {"eigh": lambda *_: False, "iteration": lambda *_: True})
    return bench.compare(f"eigensolver: fit {data}", entrants, data.variance_error())


def lapack_or_cusolver(bench, size):
    size = bench.size(size)
    call = partial(bench.backend.leading_eigh, np.cov(np.random.default_rng(0).standard_normal((size, 2 * size))), None)
    choices = {"LAPACK": range(0), "cuSOLVER": range(2**31)}
    return bench.compare(f"eigh of {size} x {size}", with_settings(call, eigen, "GPU_EIGH_SIZES", choices))


def _moments(bench, n_columns, precision, module, name, choices):
    data = bench.dataset(n_columns, 2)
    X = data.on("device")
    entrants = with_settings(lambda: bench.backend.moments([Block(X)], precision), module, name, choices)
    least = X.nbytes / bench.limits.memory
    return bench.compare(f"moments of {data}, {precision} products", entrants, limit=least)


def fused_gram(bench, n_columns, precision):
    return _moments(bench, n_columns, precision, sizes, "NARROW_TILES", {"cuBLAS": 0})


def digit_sizes(bench, n_columns, name, *values):
    module = gram if name == "HEADROOM" else sizes
    return _moments(bench, n_columns, Precision.INT8X2, module, name, {f"{name}={value}": value for value in values})


def fused_projection(bench, n_columns, n_components):
    data = bench.dataset(n_columns, 1)
    X = data.on("device")
    call = partial(PCA(n_components, device="cuda").fit(X).transform, X)
    entrants = with_settings(call, projection, "is_narrow", {"fused": lambda _: True, "cuBLAS": lambda _: False})
    return bench.compare(f"transform {data}, k={n_components}", entrants)


def staging(bench, name, *values):
    data = bench.dataset(64, 2)
    X, module = data.on("host"), transfers if name == "COPY_THREADS" else sizes
    entrants = with_settings(partial(variances, X), module, name, {f"{name}={value}": value for value in values})
    least = X.nbytes / bench.limits.link
    return bench.compare(f"staging: fit {data}", entrants, data.variance_error(), limit=least)


JOBS = [
    *((precision, n_columns) for n_columns in (64, 128, 256, 1024)),
    *((digit_sizes, n_columns, "MOST_STRIPS", 4, 16) for n_columns in (1024, 4096)),
    (digit_sizes, 512, "SLAB_ROWS_PER_COLUMN", 16, 256),
    (digit_sizes, 512, "HEADROOM", 1, 3),
    *((eigh_or_lanczos, n_columns) for n_columns in (1_000, 2_000, 4_000)),
    *((sparse_or_dense, 200_000, 4_000, density) for density in (0.01, 0.1)),
    *((fused_gram, n_columns, Precision.FLOAT32) for n_columns in (16, 64, 128)),
    *((fused_gram, n_columns, Precision.FLOAT64) for n_columns in (16, 64)),
    *((lapack_or_cusolver, size) for size in (64, 128, 256)),
    *((device, *shape) for shape in [(100_000, 64), (1_000_000, 64), (20_000_000, 8), (20_000, 512), (5_000, 2_000)]),
    *((device_to_transform, *shape) for shape in [(100_000, 256), (1_000_000, 256)]),
    *((device_for_sparse, 200_000, 2_000, density) for density in (0.002, 0.05)),
    (staging, "COPY_THREADS", 4, 16),
    (staging, "TRANSFER_BYTES", 8 << 20, 128 << 20),
    (staging, "BLOCK_BYTES", 32 << 20, 512 << 20),
    *((fused_projection, *shape) for shape in [(64, 10), (256, 64), (256, 96), (1024, 32), (2048, 32)]),
    *((solver, *shape) for shape in [(100_000, 256), (1_000, 2_000), (2_000, 1_000), (20_000, 6_000)]),
    (qr, 128),
]

"""pca_gpu against its peers, and against what the card's memory, bus and arithmetic allow."""

from functools import partial

import numpy as np
from scipy import sparse

from benchmarks.gpu import peers
from benchmarks.gpu.bench import OURS
from pca_gpu import PCA
from pca_gpu.core.arrays import to_host

WITH_LIBRARIES = (16, 256, 1024)  # the widths at which the slower peers run too


def components_for(n_columns):
    return min(max(n_columns // 4, 1), 50)


def variances(X, device="cuda", n_components=None, **options):
    return PCA(n_components or components_for(X.shape[1]), device=device, **options).fit(X).explained_variance_


def stepwise_variances(batches, n_components, device="cuda"):
    pca = PCA(n_components, device=device)
    for batch in batches:
        pca.partial_fit(batch)
    return pca.explained_variance_


def least_seconds(bench, place, bytes_in, bytes_out, operations):
    limits = bench.limits
    if place == "host":
        moving = max(bytes_in / limits["upload_bytes"], bytes_out / limits["download_bytes"])
    else:
        moving = (bytes_in + bytes_out) / limits["device_bytes"]
    return max(moving, operations / limits["float32"])


def fit(bench, place, n_columns, order="C", dtype="float32", memory_limit=None):
    data = bench.dataset(n_columns, 4 if place == "device" else 2, dtype)
    X, k = data.on(place, order), components_for(data.shape[1])
    return bench.compare(
        f"fit {data} on the {place}, order {order}" + f", memory_limit {memory_limit}" * bool(memory_limit),
        {OURS: lambda: variances(X, memory_limit=memory_limit)},
        data.variance_error(),
        peers.fits(X, k, n_columns in WITH_LIBRARIES and (order, dtype, memory_limit) == ("C", "float32", None)),
        least_seconds(bench, place, X.nbytes, 0, X.size * X.shape[1]),
    )


def transform(bench, place, n_columns, inverse=False):
    data = bench.dataset(n_columns, 2 if place == "device" else 1)
    X = data.on(place)
    pca = PCA(components_for(X.shape[1]), device="cuda").fit(X)
    ours, affine = pca.transform, (pca.mean_, pca.components_.T)
    if inverse:
        X, ours, affine = (
            pca.transform(X),
            pca.inverse_transform,
            (np.zeros(pca.n_components_), pca.components_, pca.mean_),
        )
    exact = peers.baseline_map(to_host(X[-100:]).astype(np.float64), *affine)
    return bench.compare(
        f"{'inverse_' * inverse}transform {data} on the {place}, k={pca.n_components_}",
        {OURS: lambda: ours(X)},
        lambda result: np.abs(to_host(result[-100:]) - exact).max() / np.abs(exact).max(),
        {peers.BASELINE: lambda: peers.baseline_map(X, *affine)},
        least_seconds(bench, place, X.nbytes, 4 * len(X) * exact.shape[1], 2 * X.size * exact.shape[1]),
    )


def partial_fit(bench, place, batch_rows):
    data = bench.dataset(256, n_rows=400_000)
    X, batch_rows = data.on(place), bench.size(batch_rows)
    batches = [X[first : first + batch_rows] for first in range(0, len(X), batch_rows)]
    devices = {OURS: "cuda"} | ({f"{OURS} on the CPU": "cpu"} if place == "host" else {})
    return bench.compare(
        f"partial_fit {data} on the {place}, {batch_rows:,} rows at a time",
        {name: partial(stepwise_variances, batches, 32, device) for name, device in devices.items()},
        data.variance_error(),
        {peers.BASELINE: lambda: peers.baseline_partial_fit(batches, 32)},
    )


def wide(bench, place):
    data = bench.dataset(50_000, n_rows=2_000)
    X = data.on(place)
    rivals = peers.fits(X, components_for(X.shape[1]), with_libraries=True)
    return bench.compare(f"wide fit {data} on the {place}", {OURS: lambda: variances(X)}, data.variance_error(), rivals)


def sparse_rows(bench, n_rows, n_columns, density):
    shape, rng = (bench.size(n_rows), bench.size(n_columns)), np.random.default_rng(0)
    X = sparse.random_array(shape, density=0.1 if bench.tiny else density, format="csr", dtype=np.float32, rng=rng)
    X.data *= (1 + X.indices).astype(np.float32) ** -0.3
    return X


def sparse_fit(bench, n_rows, n_columns, density):
    X = sparse_rows(bench, n_rows, n_columns, density)
    on_cpu = variances(X, "cpu")
    return bench.compare(
        f"sparse fit {X.shape[0]:,} x {X.shape[1]:,}, {density:.1%} filled; errors are against the CPU",
        {OURS: lambda: variances(X), f"{OURS} on the CPU": lambda: variances(X, "cpu")},
        lambda found: np.abs(found / on_cpu - 1).max(),
        {"scikit-learn": lambda: peers.scikit_learn_fit(X, len(on_cpu))},
    )


MAIN = [
    *((fit, "device", n_columns) for n_columns in (16, 32, 64, 128, 256, 1024, 4096)),
    *((fit, "host", n_columns) for n_columns in (16, 256, 1024)),
    (fit, "host", 256, "C", "float32", "256MB"),
    *((transform, place, n_columns) for place in ("device", "host") for n_columns in (16, 256)),
    (partial_fit, "host", 1_000),
    (partial_fit, "device", 50_000),
    (wide, "host"),
    (sparse_fit, 100_000, 2_000, 0.09),
]
OTHERS = [
    *((fit, "device", n_columns) for n_columns in (3, 17, 100)),
    *((fit, place, n_columns, "F") for place, n_columns in [("device", 32), ("device", 256)]),
    (fit, "device", 16, "C", "float64"),
    (transform, "device", 1536),
    *((transform, place, 256, True) for place in ("device", "host")),
    (wide, "device"),
    (sparse_fit, 100_000, 20_000, 0.002),
]

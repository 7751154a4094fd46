"""pca_gpu against its peers, and against what the card's memory, bus and arithmetic allow."""

from functools import partial

import numpy as np
from scipy import sparse

from benchmarks.gpu import peers
from benchmarks.gpu.bench import OURS
from pca_gpu import PCA
from pca_gpu.core.arrays import to_host

WITH_LIBRARIES = (16, 256, 1024)  # the widths at which the slower peers run too
BATCH_ROWS = 4096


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
    moving = (bytes_in + bytes_out) / limits.memory if place == "device" else max(bytes_in, bytes_out) / limits.link
    return max(moving, operations / limits.float32)


def fit(bench, place, n_columns, k=50, order="C", dtype="float32"):
    """With a `k` of None, all components are kept."""
    data = bench.dataset(n_columns, 4 if place == "device" else 2, dtype)
    X = data.on(place, order)
    count = min(k or n_columns, X.shape[1])
    pca = PCA(k and count, device="cuda")
    result = bench.compare(
        f"fit {data} on the {place}, order {order}, k={count}",
        {OURS: lambda: pca.fit(X).explained_variance_},
        data.variance_error(),
        peers.fits(X, count, n_columns in WITH_LIBRARIES and (order, dtype) == ("C", "float32"), bench.cuml),
        least_seconds(bench, place, X.nbytes, 0, 0),
    )
    result.notes.append(str(pca.plan_))
    return result


def fit_transform(bench, place, fits_on_card=True):
    data = bench.dataset(768, 2)
    X = data.on(place)
    limit = None if fits_on_card else max(X.nbytes, 2**23)
    pca = PCA(min(50, X.shape[1]), device="cuda", memory_limit=limit)

    def ours():
        pca.fit_transform(X)
        return pca.explained_variance_

    rivals = {peers.BASELINE: lambda: peers.baseline_fit_transform(X, pca.n_components)}
    if bench.cuml:
        rivals["cuML"] = lambda: peers.cuml_fit_transform(bench.cuml, X, pca.n_components)
    crossing = X.nbytes + (4 * len(X) * pca.n_components if fits_on_card else X.nbytes)
    return bench.compare(
        f"fit_transform {data} from {place} memory" + ", beyond memory_limit" * (not fits_on_card),
        {OURS: ours},
        data.variance_error(),
        rivals,
        crossing / bench.limits.link,
    )


def activations(bench, n_columns):
    """Batches of bfloat16 tensors."""
    bench.require_torch()
    import torch

    batch_rows = 16 if bench.tiny else BATCH_ROWS
    data = bench.dataset(
        n_columns, n_rows=batch_rows * (8 if bench.tiny else 2 * bench.gigabyte // 4 // n_columns // batch_rows)
    )
    X = torch.from_numpy(data.on("host")) if bench.tiny else torch.from_dlpack(data.rows)
    X = (X - 10).bfloat16()
    batches, k = X.split(batch_rows), min(50, X.shape[1])
    exact = torch.linalg.eigvalsh(X.double().T.cov()).flip(0)[:k].cpu().numpy()
    return bench.compare(
        f"partial_fit of {len(batches)} bfloat16 batches, {batch_rows:,} x {X.shape[1]:,}",
        {OURS: lambda: stepwise_variances(batches, k)},
        lambda found: np.abs(found / exact - 1).max(),
        {peers.ADDMM: lambda: peers.addmm_loop(batches, k)},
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


def wide(bench, place, n_rows, n_columns):
    data = bench.dataset(n_columns, n_rows=min(n_rows, 130) if bench.tiny else n_rows * bench.gigabyte // 2**30)
    X = data.on(place)
    return bench.compare(
        f"wide fit {data} on the {place}, k=10",
        {OURS: lambda: variances(X, n_components=10)},
        data.variance_error(),
        peers.fits(X, 10, with_libraries=place == "host", cuml=bench.cuml),
    )


def sparse_rows(bench, n_rows, n_columns, density):
    """Each row has one entry at a random place in each of some equal runs of columns, which is quick to draw."""
    n_rows, n_columns = bench.size(n_rows), bench.size(n_columns)
    run = round(1 / (max(density, 0.02) if bench.tiny else density))
    rng = np.random.default_rng(0)
    columns = rng.integers(0, run, (n_rows, n_columns // run), np.int32)
    columns += np.arange(0, n_columns // run * run, run, np.int32)
    entries = rng.random(columns.size, np.float32)
    entries *= (np.arange(1, n_columns + 1, dtype=np.float32) ** -0.3)[columns.ravel()]
    row_starts = np.arange(n_rows + 1, dtype=np.int32) * columns.shape[1]
    return sparse.csr_array((entries, columns.ravel(), row_starts), (n_rows, n_columns))


def sparse_fit(bench, n_rows, n_columns, density):
    X = sparse_rows(bench, n_rows, n_columns, density)
    on_cpu = variances(X, "cpu")
    return bench.compare(
        f"sparse fit {X.shape[0]:,} x {X.shape[1]:,}, {density:.1%} filled; errors are against the CPU",
        {OURS: lambda: variances(X), f"{OURS} on the CPU": lambda: variances(X, "cpu")},
        lambda found: np.abs(found / on_cpu - 1).max(),
    )


# The speed targets, with one job of each kind first.
MAIN = [
    *((fit, "device", *case) for case in [(768,), (768, 50, "F"), (16, 8), (256,), (4096,)]),
    *((activations, n_columns) for n_columns in (768, 4096)),
    (fit_transform, "host"),
    (wide, "device", 2_500, 400_000),
    (sparse_fit, 1_000_000, 2_000, 0.05),
    *((fit, "device", *case) for case in [(1024, None), (32, 8), (64,), (128,), (512,), (1024,), (2048,), (256, None)]),
    (fit_transform, "pinned"),
    (fit_transform, "host", False),
    (sparse_fit, 1_000_000, 30_000, 0.01),
]
OTHERS = [
    *((fit, "host", n_columns, components_for(n_columns)) for n_columns in (16, 256, 1024)),
    *((transform, place, n_columns) for place in ("device", "host") for n_columns in (16, 256)),
    (partial_fit, "host", 1_000),
    (partial_fit, "device", 50_000),
    (wide, "host", 2_000, 50_000),
    *((fit, "device", n_columns, components_for(n_columns)) for n_columns in (3, 17, 100)),
    *((fit, "device", n_columns, 8, "F") for n_columns in (32, 256)),
    *((fit, "device", n_columns, 4, "C", "float64") for n_columns in (16, 256)),
    (transform, "device", 1536),
    *((transform, place, 256, True) for place in ("device", "host")),
]

"""What a user would otherwise run. Each fit returns the leading variances."""

from importlib import import_module
from importlib.util import find_spec

import cupy
import numpy as np
from sklearn import decomposition

from benchmarks.gpu import raft

BASELINE = "plain CuPy"
TF32 = "torch, TF32 and eigh"
ADDMM = "torch addmm_"
SUMS_TO_FILL_A_GPU = 1 << 18


def has_torch(on_gpu):
    if not find_spec("torch"):
        return False
    import torch

    return not on_gpu or torch.cuda.is_available()


def column_means(X, dtype=None):
    """In two stages. ``X.mean(axis=0)`` would leave a narrow matrix to a few multiprocessors, which cuML does not."""
    n_rows, n_columns = X.shape
    n_groups = min(n_rows, max(1, SUMS_TO_FILL_A_GPU // n_columns))
    n_grouped = n_rows - n_rows % n_groups
    group_sums = X[:n_grouped].reshape(-1, n_groups, n_columns).sum(axis=0, dtype=dtype)
    return (group_sums.sum(axis=0) + X[n_grouped:].sum(axis=0, dtype=dtype)) / n_rows


def baseline_fit(X, n_components):
    """cuML's algorithm in plain CuPy, not cuML itself: mean, centre in place, a full GEMM, a full eigh, restore."""
    X = cupy.asarray(X)
    mean = column_means(X)
    X -= mean
    values, _ = cupy.linalg.eigh((X.T @ X if len(X) >= X.shape[1] else X @ X.T) / (len(X) - 1))
    X += mean
    return values[::-1][:n_components]


def baseline_genotypes(calls, n_components):
    """Fill the gaps, divide by the binomial deviations, and go on as `baseline_fit`."""
    calls = cupy.asarray(calls)
    gaps = cupy.isnan(calls)
    mean = cupy.where(gaps, 0, calls).sum(axis=0) / (len(calls) - gaps.sum(axis=0)).astype(calls.dtype)
    calls = cupy.where(gaps, mean, calls)
    calls /= cupy.sqrt(cupy.maximum(mean * (1 - mean / 2), 1e-30))
    return baseline_fit(calls, n_components)


def baseline_fit_transform(X, n_components):
    """From host memory and back, with one upload."""
    X = cupy.asarray(X)
    X -= column_means(X)
    values, vectors = cupy.linalg.eigh(X.T @ X / (len(X) - 1))
    (X @ vectors[:, -n_components:]).get()
    return values[::-1][:n_components]


def baseline_map(X, shift, matrix, bias=None):
    """Scores or reconstructions, returned to where `X` came from."""
    result = (cupy.asarray(X) - cupy.asarray(shift, X.dtype)) @ cupy.asarray(matrix, X.dtype)
    if bias is not None:
        result += cupy.asarray(bias, X.dtype)
    return result if isinstance(X, cupy.ndarray) else result.get()


def baseline_distances(X, mean, components, variances):
    """T² and SPE, as two columns on the host."""
    mean, components, variances = (cupy.asarray(part, X.dtype) for part in (mean, components, variances))
    centred = cupy.asarray(X) - mean
    scores = centred @ components.T
    centred -= scores @ components
    return cupy.stack([(scores * scores / variances).sum(axis=1), (centred * centred).sum(axis=1)]).get().T


def baseline_partial_fit(batches, n_components):
    """Raw sums in float64, which is the least that anyone could do for each batch."""
    count = sums = products = 0
    for batch in batches:
        batch = cupy.asarray(batch).astype(np.float64)
        count += len(batch)
        sums = sums + batch.sum(axis=0)
        products = products + batch.T @ batch
    return cupy.linalg.eigh((products - sums[:, None] * sums / count) / (count - 1))[0][::-1][:n_components]


def scikit_learn_fit(X, n_components):
    return decomposition.PCA(n_components).fit(X).explained_variance_


def torch_fit(X, n_components):
    import torch

    X = torch.from_dlpack(X).cuda()
    singular_values = torch.pca_lowrank(X, min(n_components + 10, *X.shape))[1][:n_components]
    return (singular_values**2 / (len(X) - 1)).cpu().numpy()


def tf32_fit(X, n_components):
    """Inexact, but what people write."""
    import torch

    X = torch.from_dlpack(X).cuda()
    X = X - X.mean(0)
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        gram = X.T @ X if len(X) >= X.shape[1] else X @ X.T
    finally:
        torch.set_float32_matmul_precision(before)
    return torch.linalg.eigh(gram / (len(X) - 1))[0].flip(0)[:n_components].cpu().numpy()


def addmm_loop(batches, n_components):
    import torch

    size = batches[0].shape[1]
    sums, products = (torch.zeros(shape, device=batches[0].device) for shape in [size, (size, size)])
    for batch in batches:
        batch = batch.float()
        sums += batch.sum(0)
        products.addmm_(batch.T, batch)
    count = sum(map(len, batches))
    covariance = (products - sums[:, None] * sums / count) / (count - 1)
    return torch.linalg.eigh(covariance)[0].flip(0)[:n_components].cpu().numpy()


def find_cuml(may_use_raft):
    """cuML's PCA class, or else ours around its C++ if that has been built, or else None."""
    if find_spec("cuml"):
        return import_module("cuml").PCA
    return raft.PCA if may_use_raft and raft.LIBRARY.exists() else None


def cuml_fit_transform(cuml, X, n_components):
    pca = cuml(n_components=n_components)
    pca.fit_transform(X)
    return pca.explained_variance_


def fits(X, n_components, with_libraries, cuml):
    """The peers that are installed, for this dense `X`. Those that round `X` in place come last."""
    chosen = {}
    if with_libraries and isinstance(X, np.ndarray):
        chosen["scikit-learn"] = scikit_learn_fit
    if with_libraries and has_torch(on_gpu=True):
        chosen["torch.pca_lowrank"] = torch_fit
    if has_torch(on_gpu=True) and not isinstance(X, np.ndarray):
        chosen[TF32] = tf32_fit
    if cuml and X.shape[1] <= len(X):  # it would form the d x d matrix of wide data
        chosen["cuML"] = lambda X, k: cuml(n_components=k).fit(X).explained_variance_
    return {name: lambda fit=fit: fit(X, n_components) for name, fit in (chosen | {BASELINE: baseline_fit}).items()}

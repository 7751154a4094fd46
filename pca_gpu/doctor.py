"""What is installed and usable here, whether it gives right answers, and how to mend what is missing."""

import platform
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import import_module, metadata
from typing import Any

CORE = ("numpy", "scipy", "numba", "scikit-learn", "threadpoolctl", "polars", "narwhals", "matplotlib")
EXTRAS = {"hdf5": "h5py", "zarr": "zarr", "anndata": "anndata", "dask": "dask"}
MODULES = {"scikit-learn": "sklearn", "dask": "dask.array"}  # to import, where that is not the package's own name
CUPY_BUILDS = ("cupy", "cupy-cuda11x", "cupy-cuda12x", "cupy-cuda13x")
REINSTALL = "In the pca_gpu checkout, run: pip install ."

# The standardised breast cancer data that comes with scikit-learn.
KNOWN_EIGENVALUES = (13.2816077, 5.69135461, 2.81794898)
TOLERANCE = 1e-5
SCORE_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Finding:
    """One line of the doctor's report."""

    subject: str
    ok: bool
    detail: str
    remedy: str = ""
    essential: bool = False  # whether a failure means wrong answers or none, not just a missing feature


def examine() -> list[Finding]:
    """Look at the libraries, then check the CPU and each GPU on problems whose answers are known."""
    from pca_gpu import __version__

    findings = [Finding("pca_gpu", True, f"{__version__} on Python {platform.python_version()}")]
    findings += [_library(package, package, REINSTALL, essential=True) for package in CORE]
    findings += [
        _library(f"{extra} extra", package, f'In the pca_gpu checkout, run: pip install ".[{extra}]"')
        for extra, package in EXTRAS.items()
    ]
    if all(finding.ok for finding in findings if finding.subject in ("numpy", "scipy", "threadpoolctl")):
        findings += [_blas(), _device("cpu"), *_gpus()]
    return findings


def _library(subject: str, package: str, remedy: str, essential: bool = False) -> Finding:
    module = MODULES.get(package, package)
    try:
        import_module(module)
        return Finding(subject, True, metadata.version(package), essential=essential)
    except Exception as error:  # a library built for another NumPy may raise anything
        absent = isinstance(error, ModuleNotFoundError) and error.name == module.partition(".")[0]
        return Finding(subject, False, "not installed" if absent else _summary(error), remedy, essential)


def _blas() -> Finding:
    from threadpoolctl import threadpool_info

    found = {
        f"{library['internal_api']} {library['version']}, {library['num_threads']} threads"
        for library in threadpool_info()
        if library["user_api"] == "blas"
    }
    return Finding("BLAS", True, "; ".join(sorted(found)) or "the system's own, which chooses its number of threads")


def _gpus() -> Iterator[Finding]:
    from pca_gpu.backends import NoGpuError, cuda, nvidia

    driver = nvidia.driver_version()
    if driver is None:
        yield Finding("NVIDIA driver", False, "not found, so pca_gpu runs on the CPU", nvidia.INSTALL_DRIVER)
    else:
        yield Finding("NVIDIA driver", True, f"supports CUDA {driver}")

    builds = [name for name in CUPY_BUILDS if any(metadata.distributions(name=name))]
    if len(builds) > 1:
        remedy = f"Run: pip uninstall {' '.join(builds)}. {nvidia.INSTALL_CUPY}"
        yield Finding("CuPy", False, f"{' and '.join(builds)} have overwritten each other", remedy)
    elif builds:
        yield Finding("CuPy", True, f"{builds[0]} {metadata.version(builds[0])}")
    else:
        yield Finding("CuPy", False, "not installed", nvidia.INSTALL_CUPY if driver else "")

    try:
        count = cuda.count_gpus()
    except NoGpuError as error:
        if driver and builds:  # otherwise the cause has been given
            yield Finding("GPU", False, "none can be used", str(error))
    else:
        for index in range(count):
            yield _device(f"cuda:{index}")


def _device(device: str) -> Finding:
    from pca_gpu.backends import open_backend

    remedy = f"{REINSTALL} --force-reinstall" if device == "cpu" else 'Pass device="cpu" until this is mended.'
    name = "loading"
    try:
        description = open_backend(device).description
        for name, share_of_tolerance in _known_answers(device).items():
            if not (share := share_of_tolerance()) <= 1:
                return Finding(device, False, f"{name}: wrong by {share:.1g} times the tolerance", remedy, True)
    except Exception as error:  # whatever went wrong is the finding
        return Finding(device, False, f"{name}: {_summary(error)}", remedy, True)
    return Finding(device, True, f"right on known answers: {description}", essential=True)


def _known_answers(device: str) -> dict[str, Callable[[], float]]:
    """Between them these use every kernel. The planted answers are the same for each device, the CPU included."""
    import numpy as np
    from scipy.sparse import csr_array, diags_array
    from sklearn.datasets import load_breast_cancer

    from pca_gpu import PCA
    from pca_gpu.backends import open_backend
    from pca_gpu.core.arrays import Block, to_host
    from pca_gpu.core.precision import Precision

    def breast_cancer() -> float:
        pca = PCA(3, standardize=True, clip=100, device=device).fit(load_breast_cancer().data)
        return np.abs(pca.explained_variance_ / KNOWN_EIGENVALUES - 1).max() / TOLERANCE

    def likelihood() -> float:
        X = load_breast_cancer().data
        X = ((X - X.mean(axis=0)) / X.std(axis=0, ddof=1)).astype(np.float32)
        variances = np.append(KNOWN_EIGENVALUES, np.full(27, (30 - sum(KNOWN_EIGENVALUES)) / 27))
        known = -0.5 * (np.log(2 * np.pi * variances).sum() + 30 * (1 - 1 / len(X)))
        return abs(PCA(3, device=device).fit(X).score(X) / known - 1) / TOLERANCE

    def planted(n_rows: int, n_columns: int, n_components: int, form: Callable[..., Any] = np.asarray) -> float:
        rng, deviations = np.random.default_rng(0), np.linspace(3, 1, n_components)
        noise = rng.standard_normal((n_rows, n_components))
        scores = np.linalg.qr(noise - noise.mean(axis=0))[0] * deviations * np.sqrt(n_rows - 1)
        X = (scores @ np.linalg.qr(rng.standard_normal((n_columns, n_components)))[0].T + 5).astype(np.float32)
        pca = PCA(n_components, device=device, matmul_precision="float32").fit(form(X))
        found = pca.transform(form(X))
        score_errors = np.abs(np.abs(found) - np.abs(scores)).max(), np.abs(pca.inverse_transform(found) - X).max()
        variance_error = np.abs(pca.explained_variance_ / deviations**2 - 1).max()
        return np.max([variance_error / TOLERANCE, *np.divide(score_errors, SCORE_TOLERANCE)])

    def integer_products() -> float:
        """A CPU, or a card without them, multiplies in floating point."""
        X = np.random.default_rng(0).standard_t(5, (9_000, 40)).astype(np.float32)
        precision = Precision.FLOAT32 if device == "cpu" else Precision.INT8X3
        found = to_host(open_backend(device).moments([Block(X)], precision).covariance())
        return np.abs(found - np.cov(X.T)).max() / TOLERANCE

    def sparse_products() -> float:
        sizes = 0.8 ** np.arange(500)
        X = csr_array(diags_array(sizes))
        found = PCA(3, center=False, svd_solver="arpack", device=device).fit_transform(X)
        return np.abs(np.abs(found[:3]) - np.diag(sizes[:3])).max() / TOLERANCE

    def batches() -> float:
        backend, pca = open_backend(device), PCA(3, standardize=True, device=device)
        for batch in np.array_split(load_breast_cancer().data, 4):
            pca.partial_fit(backend.put(batch))
        return np.abs(pca.explained_variance_ / KNOWN_EIGENVALUES - 1).max() / TOLERANCE

    return {
        "the breast cancer data": breast_cancer,
        "its likelihood": likelihood,
        "20 columns": lambda: planted(20_000, 20, 5),
        "200 columns": lambda: planted(5_000, 200, 70),
        "400 columns": lambda: planted(2_000, 400, 5),
        "integer products": integer_products,
        "wide data": lambda: planted(100, 3_000, 5),
        "sparse data": lambda: planted(1_000, 40, 5, csr_array),
        "sparse products": sparse_products,
        "batches": batches,
    }


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"

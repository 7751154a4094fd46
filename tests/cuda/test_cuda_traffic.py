"""What crosses the link in a whole fit."""

from importlib import import_module

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from pca_gpu import PCA, plan
from pca_gpu.backends import open_backend
from tests.cuda.stand_in import installed
from tests.reference import assert_exact, planted

ROUTES = {
    "covariance": ((8_000, 150), "covariance_eigh"),
    "gram": ((150, 8_000), "auto"),
    "krylov": ((8_000, 150), "arpack"),
}


@pytest.mark.parametrize(
    "form", [np.asarray, np.asfortranarray, lambda X: np.array_split(X, 3)], ids=["C", "F", "list"]
)
@pytest.mark.parametrize("route", ROUTES)
def test_each_row_crosses_once(route, form):
    shape, solver = ROUTES[route]
    X = planted(*shape, 0.7, "f4")
    with installed() as machine:
        pca = PCA(3, svd_solver=solver, device="cuda")
        scores = pca.fit_transform(form(X))
        assert pca.plan_.solver == route
        assert X.nbytes <= machine.counts["bytes up"] < 1.1 * X.nbytes
        assert isinstance(scores, np.ndarray)
        assert_allclose(scores, assert_exact(pca, X).rows @ pca.components_.T, atol=1e-5)


def test_sparse_rows_cross_once():
    X = sparse.random_array((20_000, 300), density=0.03, rng=np.random.default_rng(0))
    X = sparse.csr_array(X @ sparse.diags_array(0.7 ** np.arange(300)))
    with installed() as machine:
        pca = PCA(3, svd_solver="arpack", device="cuda")
        pca.fit_transform(X)
        assert pca.plan_.passes > 2
        assert machine.counts["bytes up"] < 1.2 * 12 * X.nnz


@pytest.mark.parametrize("capped_by", ["memory_limit", "someone else"])
def test_rows_that_do_not_fit_are_streamed(monkeypatch, capped_by):
    X = planted(20_000, 64, 0.7, "f4")
    with installed(memory=2**31 if capped_by == "memory_limit" else X.nbytes * 3 // 4) as machine:
        monkeypatch.setattr("cupy.cuda.runtime.memGetInfo", lambda: (2**31, 2**31))
        pca = PCA(3, device="cuda", memory_limit=X.nbytes if capped_by == "memory_limit" else None)
        scores = pca.fit_transform(X)
        assert machine.counts["bytes up"] >= 2 * X.nbytes > 2 * machine.usage["peak"]
        assert_allclose(scores, assert_exact(pca, X).rows @ pca.components_.T, atol=1e-5)


@pytest.mark.parametrize(
    ("shape", "k", "params"),
    [
        ((2_000, 190), 13, {"standardize": True}),
        ((3_000, 700), 4, {"center": False}),
        ((400, 4_000), 4, {"svd_solver": "auto"}),
        ((1_000, 3_000), 4, {"svd_solver": "arpack"}),
    ],
    ids=["eigh", "few", "wide", "Krylov"],
)
def test_only_results_come_back(shape, k, params, monkeypatch):
    monkeypatch.setattr("pca_gpu.fitting.run.outlook_for", lambda *_: None)  # the plan's sample has the next test
    X = planted(*shape, 0.8, "f4")
    X[:, 1] = 0
    with installed() as machine:
        pca = PCA(k, **{"svd_solver": "covariance_eigh"} | params).fit(import_module("cupy").asarray(X))
        assert machine.counts.largest_download <= 8 * shape[1] * max(k, 8)
        assert machine.counts["bytes down"] < 8 * min(shape) ** 2 / 2
        assert_exact(pca, X)


def test_a_plan_downloads_only_a_small_sample():
    X = planted(3_000, 700, 0.8, "f4")
    with installed() as machine:
        plan(import_module("cupy").asarray(X), 4)
        assert 0 < machine.counts["bytes down"] < X.nbytes / 10


def test_pinned_input_is_not_copied_again_and_may_be_refilled():
    X = planted(4_000, 16, dtype="f4")
    with installed() as machine:
        buffer = import_module("cupyx").empty_pinned((1_000, 16), "f4")

        def refill():
            for rows in np.split(X, 4):
                buffer[:] = rows
                yield buffer

        pca = PCA(3, device="cuda", memory_limit=2**18).fit(refill())
        assert machine.counts["pinned allocations"] == 1
        assert_exact(pca, X)


@pytest.mark.parametrize("params", [{"svd_solver": "full"}, {"normalize": "l2"}, {"missing": "drop"}], ids=str)
def test_small_pinned_batches_may_be_refilled_on_any_route(params):
    X = planted(4_000, 16, dtype="f4")
    with installed():
        buffer = import_module("cupyx").empty_pinned((1_000, 16), "f4")

        def refill():
            for rows in np.split(X, 4):
                buffer[:] = rows
                yield buffer

        found, expected = PCA(3, device="cuda", **params).fit(refill()), PCA(3, device="cpu", **params).fit(X)
        assert_allclose(found.explained_variance_, expected.explained_variance_, rtol=1e-5)


def test_pinned_memory_may_be_refilled_once_it_has_been_put():
    with installed():
        gpu, buffer = open_backend("cuda"), import_module("cupyx").empty_pinned(4)
        with gpu.active():
            buffer[:] = 1
            copy = gpu.put(buffer)
            buffer[:] = 2
        assert (copy.get() == 1).all()

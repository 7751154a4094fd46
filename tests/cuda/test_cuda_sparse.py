"""Sparse rows on the GPU: CuPy's matrices, read where they are, and products that keep them sparse."""

from importlib import import_module

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import clone

from pca_gpu import PCA
from pca_gpu.backends import open_backend
from pca_gpu.core.arrays import Block, to_host
from pca_gpu.core.maps import Affine, Centring
from pca_gpu.sources import as_source
from tests.cuda.stand_in import installed
from tests.reference import assert_exact, assert_same_model


def entries(shape, density=0.2):
    return sparse.csr_matrix(sparse.random_array(shape, density=density, rng=np.random.default_rng(0)))


def resident(matrix):
    return getattr(import_module("cupyx.scipy.sparse"), f"{matrix.format}_matrix")(matrix)


@pytest.mark.parametrize("form", ["csr", "csc"])
@pytest.mark.parametrize("shape", [(400, 30), (20, 900)])
def test_fit_and_transform(device, shape, form):
    X = entries(shape).asformat(form)
    source = as_source(resident(X))
    pca = PCA(3).fit(source)
    assert pca.plan_.device == "cuda:0"
    assert_exact(pca, X)
    assert_allclose(pca.transform(source).get(), (X.toarray() - pca.mean_) @ pca.components_.T, atol=1e-12)


def test_repeated_entries_add_up_and_stay_as_they_were(device):
    X = entries((200, 12))
    twice = resident(sparse.csr_matrix((X.data.repeat(2), X.indices.repeat(2), 2 * X.indptr), X.shape))
    assert_exact(PCA(3).fit(as_source(twice)), 2 * X)
    assert twice.nnz == 2 * X.nnz


@pytest.mark.parametrize("density", [0.2, 5e-4])
def test_of_a_resident_matrix_only_a_sample_of_fixed_size_goes_to_the_host(density):
    traffic = []
    for n_rows in (20_000, 80_000):
        with installed() as machine:
            source = as_source(resident(entries((n_rows, 10), density)))
            assert (source.device, machine.counts["bytes down"]) == ("cuda:0", 0)
            machine.counts.clear()
            PCA(2).fit(source)
            traffic.append(machine.counts["bytes up"] + machine.counts["bytes down"])
    assert traffic[1] < 1.2 * traffic[0] < 50_000


@pytest.mark.parametrize("place", [sparse.csr_array, resident])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_an_iteration_keeps_the_rows_sparse_and_repeats_its_bits(place, dtype):
    X = (entries((3_000, 700), 0.01) @ sparse.diags_array(0.9 ** np.arange(700) + 0.01)).astype(dtype).tocsr()
    with installed() as machine:
        rows = place(sparse.csr_matrix(X))
        pca = PCA(4, svd_solver="arpack", matmul_precision=X.dtype.name, device="cuda", memory_limit="40MB")
        scores = to_host(pca.fit_transform(rows))
        assert (pca.plan_.solver, pca.plan_.precision) == ("krylov", np.dtype(dtype).name)
        assert machine.counts["gather"] >= 2 * 16 * X.nnz * X.dtype.itemsize * (pca.plan_.passes - 1)
        assert machine.usage["peak"] < 3_000 * 700 * 4 / 2
        exact = assert_exact(pca, X)
        assert_allclose(scores, exact.rows @ pca.components_.T, atol=1e-6)
        assert_array_equal(clone(pca).fit(rows).components_, pca.components_)


@settings(max_examples=25)
@given(
    shape=st.tuples(st.integers(1, 300), st.integers(40, 200)),
    n_vectors=st.integers(1, 20),
    dtype=st.sampled_from(["f4", "f8", "i8", "u1"]),
    weighted=st.booleans(),
    n_blocks=st.integers(1, 3),
)
def test_sparse_products_equal_dense_ones(gpu, shape, n_vectors, dtype, weighted, n_blocks):
    rng = np.random.default_rng(shape)
    X = rng.integers(1, 99, shape) * (rng.random(shape) < 0.01)
    X[:, 5] = rng.integers(100, 109, len(X)) + {"f4": 10**6, "f8": 10**12, "i8": 10**15, "u1": 0}[dtype]
    weights = rng.uniform(0.5, 2, len(X)) if weighted else np.ones(len(X))
    block = Block(sparse.csr_array(X.astype(dtype)), weights=weights if weighted else None)
    origin = X[0] * (np.arange(shape[1]) == 5) * 1.0
    centring = Centring(origin, np.average(X - origin, 0, weights), rng.uniform(1, 2, shape[1]))
    vectors = rng.standard_normal((shape[1], n_vectors))

    Z = centring.apply(X) * np.sqrt(weights)[:, None]
    product = gpu.normal_product(block.pieces(-(-len(X) // n_blocks)), centring, vectors).get()
    assert_allclose(product, Z.T @ (Z @ vectors), rtol=1e-10, atol=1e-7)
    squares = gpu.column_moments(block).squares.get()
    assert_allclose(squares, (Z**2).sum(axis=0) / centring.gain**2, rtol=1e-12, atol=1e-9)
    out = np.empty((len(X), n_vectors))
    assert gpu.project(block.values, Affine(origin, vectors, vectors[0]), out)
    assert_allclose(out, (X - origin) @ vectors + vectors[0], atol=1e-10)


@pytest.mark.parametrize("missing", ["drop", "mean"])
def test_gaps_in_a_resident_matrix(device, missing):
    X = entries((300, 20))
    X.data[::50] = np.nan
    pca, known = PCA(3, missing=missing).fit(resident(X)), PCA(3, missing=missing, device="cpu").fit(X.toarray())
    assert_same_model(pca, known)
    assert_allclose(pca.transform(resident(X)).get(), known.transform(X), atol=1e-9)
    with pytest.raises(ValueError, match=rf"NaN.* row 0, column {X.indices[0]}"):
        PCA(3).fit(resident(X))


def test_the_parts_of_a_resident_matrix_may_be_strided(gpu):
    X = entries((400, 30))
    rows = resident(X)
    rows.data = gpu.xp.asarray(X.data.repeat(2))[::2]
    rows.indices = gpu.xp.asarray(X.indices.repeat(2))[::2]
    assert_exact(PCA(3).fit(rows), X)


def test_pieces_shrink_when_the_sort_has_no_room():
    X = entries((4_000, 400), 0.01)
    with installed() as machine:
        gpu = open_backend("cuda")
        (block,) = gpu.keep([Block(sparse.csr_array(X))], X.shape[0], X.dtype, dense=False)
        assert gpu.memory > 0  # as planned before someone else takes it
        machine.memory = machine.usage["now"] + 20 * X.nnz
        assert_allclose(gpu.column_moments(block).variance().get(), X.toarray().var(axis=0, ddof=1), rtol=1e-12)

"""CuPy's sparse matrices, read where they are."""

from importlib import import_module

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from pca_gpu import PCA
from pca_gpu.sources import as_source
from tests.cuda.stand_in import installed
from tests.reference import assert_exact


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


@pytest.mark.parametrize(("density", "stays"), [(0.2, True), (5e-4, False)])
def test_only_a_nearly_empty_matrix_goes_to_the_host(density, stays):
    with installed() as machine:
        X = entries((20_000, 10), density)
        source = as_source(resident(X))
        assert (source.device == "cuda:0") == stays
        assert (machine.counts["bytes down"] == 0) == stays
        machine.counts.clear()
        PCA(2).fit(source)
        assert machine.counts["bytes up"] + machine.counts["bytes down"] < 5000

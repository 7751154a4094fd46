"""One model, added to from several threads."""

import copy
import doctest
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from sklearn.base import clone

from pca_gpu import PCA
from pca_gpu.estimator import core
from tests.reference import assert_exact, planted

X = planted(48_000, 12, offset=100)


@pytest.mark.parametrize("n_batches", [16, 400], ids=["long", "short"])
@pytest.mark.parametrize("merged_every", [1, 2, 1000], ids=["merge", "both", "partial_fit"])
def test_every_row_counts(n_batches, merged_every):
    pca = PCA(3)

    def add(number, batch):
        if number % merged_every:
            pca.partial_fit(batch)
        else:
            pca.merge(PCA().partial_fit(batch))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, range(1, n_batches + 1), np.split(X, n_batches)))
    assert pca.n_samples_ == len(X)
    assert_exact(pca, X)


def test_a_batch_that_arrives_during_the_first_is_kept():
    reading, go_on = threading.Event(), threading.Event()

    def slow_blocks():
        yield X[:100]
        reading.set()
        go_on.wait()
        yield X[100:200]

    pca = PCA(3)
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(pca.partial_fit, slow_blocks())
        reading.wait()
        second = pool.submit(pca.partial_fit, X[200:300])
        # Other models, copies included, do not wait for this one.
        for other in copy.copy(pca), copy.deepcopy(pca), pickle.loads(pickle.dumps(pca)), clone(pca):
            assert other.partial_fit(X[:50]).n_samples_ == 50
        go_on.set()
    assert first.result() is second.result() is pca
    assert_exact(pca, X[:300])


def test_two_models_can_merge_each_other_at_once():
    left, right = PCA(2).fit(X[:10]), PCA(2).fit(X[10:20])
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(PCA.merge, [left, right] * 10, [right, left] * 10))
    assert min(left.n_samples_, right.n_samples_) >= 110


def test_the_example_in_the_docstring():
    results = doctest.testmod(core)
    assert results.attempted and not results.failed

"""What each kind of source can do, and that a wrapper can do none of it by accident."""

import inspect
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array

from pca_gpu import PCA, read
from pca_gpu.sources import as_source, base
from pca_gpu.sources.base import ColumnReadable, Rereadable, Source
from pca_gpu.sources.spool import looked_ahead
from pca_gpu.sources.wrappers import Wrapper

X = np.random.default_rng(0).normal(size=(30, 40))
ABILITIES = [kind for _, kind in inspect.getmembers(base, inspect.isclass) if Source in kind.__mro__[1:]]
FILES = {"Selectable", "Carrier", "Sharded", "Reopenable"}
EXPECTED = {
    "array": {"Rereadable", "ColumnReadable", "InMemory"},
    "sparse": {"Rereadable", "ColumnReadable"},
    "list": {"Rereadable", "Selectable", "Alignable"},
    "iterator": {"Selectable", "Alignable"},
    "npy": {"Rereadable", "ColumnReadable", "Reopenable"},
    "parquet": {"Rereadable", *FILES},
    "reader": FILES,
}


class Squared(Wrapper, Rereadable):
    def blocks(self, max_rows):
        for block in self._inner.blocks(max_rows):
            yield replace(block, values=block.values**2)


def opened(kind, folder):
    np.save(folder / "x.npy", X)
    pl.from_numpy(X).write_parquet(folder / "x.parquet")
    inputs = {
        "array": X,
        "sparse": csr_array(X),
        "list": [X[:10], X[10:]],
        "iterator": iter([X]),
        "npy": folder / "x.npy",
        "parquet": folder / "x.parquet",
        "reader": pl.from_numpy(X).to_arrow().to_reader(),
    }
    return as_source(inputs[kind])


def abilities_of(source):
    return {kind.__name__ for kind in ABILITIES if isinstance(source, kind)}


@pytest.mark.parametrize("kind", EXPECTED)
def test_each_kind_has_its_abilities_and_they_give_its_rows(tmp_path, kind):
    source = opened(kind, tmp_path)
    assert abilities_of(source) == EXPECTED[kind]
    if isinstance(source, Rereadable):
        assert {tuple(row) for row in source.sample(8)} <= {tuple(row) for row in X}
    if isinstance(source, ColumnReadable):
        columns = [csr_array(block.values).toarray() for block in source.column_blocks(7)]
        assert_array_equal(np.vstack(columns), X.T)


@pytest.mark.parametrize("solver", ["covariance_eigh", "auto", "arpack"])
@pytest.mark.parametrize("kind", ["array", "sparse", "npy", "parquet"])
def test_no_route_reads_around_a_wrapper(tmp_path, kind, solver):
    source = Squared(opened(kind, tmp_path))
    assert abilities_of(source) == {"Rereadable"}
    centred = X**2 - (X**2).mean(axis=0)
    variances = np.linalg.svd(centred, compute_uv=False)[:3] ** 2 / (len(X) - 1)
    pca = PCA(3, svd_solver=solver, device="cpu")
    scores = pca.fit_transform(source)
    assert_allclose(pca.explained_variance_, variances)
    assert_allclose(scores, centred @ pca.components_.T, atol=1e-9)


def test_a_wrapped_batch_is_not_buffered_raw():
    pca = PCA(3, device="cpu").partial_fit(X[:10] ** 2).partial_fit(Squared(as_source(X[10:])))
    assert_allclose(pca.mean_, (X**2).mean(axis=0))


def test_a_wrapper_still_names_the_files_behind_it(tmp_path):
    np.save(tmp_path / "x.npy", X)
    source = Squared(read(tmp_path / "x.npy"))
    with pytest.raises(ValueError, match="input"):
        PCA(2).fit(X).transform_to(source, tmp_path / "x.npy")
    assert_array_equal(np.load(tmp_path / "x.npy"), X)


@pytest.mark.parametrize(("n_features", "is_held_whole"), [(40, True), (12, False)])
def test_a_stream_can_be_read_again_only_if_looking_ahead_held_all_of_it(n_features, is_held_whole):
    rows = X[:, :n_features]
    source = looked_ahead(as_source(iter(np.split(rows, 3))), 10)
    assert isinstance(source, Rereadable) == is_held_whole
    assert source.n_rows == (len(X) if is_held_whole else None)
    assert_array_equal(np.vstack([block.values.copy() for block in source.blocks(10)]), rows)

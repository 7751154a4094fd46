"""No row of the data is in a saved or pickled model, or in anything made from one, and yet it can take more rows."""

import io
import pickle
from copy import deepcopy

import numpy as np
import pytest
from scipy.sparse import csr_array

from pca_gpu import PCA, load
from tests.reference import assert_same_model

random = np.random.default_rng(0)
TALL = random.standard_normal((60, 12)) + 5
WIDE = random.standard_normal((30, 4_200)) * np.where(np.arange(4_200) < 3, 40, 1) + 200
HEAVY = np.where(np.arange(60) == 7, 1e3, 1)


def with_constants(rows):
    """As the corner of an image is. A QR decomposition passes over such columns."""
    return np.where(np.arange(rows.shape[1]) < 3, 1.0, rows)


def with_gaps(rows):
    """Two rows lack each of two columns. Were it one, exact moments would give it away."""
    rows = rows.copy()
    rows[[1, 5], 4] = rows[[2, 6], 7] = np.nan
    return rows


def batches(rows, **params):
    pca = PCA(3, **params)
    for batch in np.array_split(rows, 4):
        pca.partial_fit(batch)
    return pca


WIDE_CASES = {
    "plain": (WIDE, {}),
    "float32": (WIDE.astype("f4"), {}),
    "filled": (with_gaps(WIDE), {"missing": "mean"}),
    "dropped": (with_gaps(WIDE), {"missing": "drop"}),
    "logged": (with_constants(WIDE), {"log1p": True, "normalize": 1e4}),
    "offset": (WIDE + 1e9, {"standardize": True}),
    "uncentred": (WIDE, {"normalize": "l2", "center": False}),
}
MODELS = {
    "weighted": (TALL, lambda: PCA(3).fit(TALL, sample_weight=HEAVY)),
    "weighted_batch": (TALL, lambda: PCA(3).partial_fit(TALL, sample_weight=HEAVY)),
    "pending": (TALL, lambda: batches(TALL)),
    "factor": (with_constants(TALL), lambda: PCA(3, svd_solver="full").fit(with_constants(TALL))),
    "filled": (TALL, lambda: PCA(3, missing="mean").fit(with_gaps(TALL))),
    "pairwise": (TALL, lambda: PCA(3, missing="pairwise").fit(with_gaps(TALL), sample_weight=HEAVY)),
    "em": (TALL, lambda: PCA(3, missing="em").fit(with_gaps(TALL))),
    "clipped": (TALL, lambda: PCA(3, standardize=True, clip=2).fit(TALL)),
    "wide": (WIDE, lambda: batches(WIDE)),
    "wide_sparse": (WIDE, lambda: PCA(3).partial_fit(csr_array(WIDE))),
    "wide_filled": (with_constants(WIDE), lambda: batches(with_gaps(with_constants(WIDE)), missing="mean")),
}


def arrays_in(value):
    """Every array that a pickle of it holds."""
    arrays = []

    class Collector(pickle.Pickler):
        def persistent_id(self, item):
            if isinstance(item, np.ndarray):
                arrays.append(item)

    Collector(io.BytesIO()).dump(value)
    return arrays


def saved(pca, **options):
    pca.save(file := io.BytesIO(), **options)
    return io.BytesIO(file.getvalue())


def rows_shown(arrays, rows):
    """The rows that some vector among the arrays matches, as they are or less their mean."""
    width = rows.shape[1]
    wide_enough = [array for array in arrays if array.dtype.kind == "f" and array.ndim and array.shape[-1] >= width]
    vectors = np.vstack([array[..., :width].reshape(-1, width) for array in wide_enough])
    return [
        number
        for number, row in enumerate(rows)
        for form in (row, row - rows.mean(axis=0), rows.mean(axis=0) - row)
        if np.isclose(vectors[:, 8:], form[8:], rtol=1e-6, atol=0).all(axis=1).any()
    ]


@pytest.mark.parametrize("name", MODELS)
def test_no_row_is_stored(name):
    rows, fitted = MODELS[name]
    pca = fitted()
    made = [pca, deepcopy(pca), pca.select(2), pca.varimax(), pca.to_sklearn()]
    if name not in ("em", "clipped"):
        made.append(deepcopy(pca).merge(pca))
    if rows.shape[1] < 100 and name != "em":
        made.append(pca.moments_)
    for each in made:
        assert not rows_shown(arrays_in(each), rows)
    assert not rows_shown(np.load(saved(pca)).values(), rows)


def test_the_search_finds_rows_that_were_asked_for():
    assert len(rows_shown(np.load(saved(batches(WIDE), rows=True)).values(), WIDE)) == len(WIDE)


@pytest.mark.parametrize("is_solved", [False, True])
@pytest.mark.parametrize("name", WIDE_CASES)
def test_wide_batches_go_on_from_a_pickle_a_file_and_a_merge(name, is_solved):
    rows, params = WIDE_CASES[name]
    params = params | {"memory_limit": "60MB"}  # too little for d x d moments

    def sent(pca):
        if is_solved:
            assert pca.n_components_ == 3
        return pickle.loads(pickle.dumps(pca))

    expected = PCA(3, **params).fit(rows)
    first, second, third = np.split(rows, [12, 21])
    chained = load(saved(sent(batches(first, **params)).partial_fit(second), rows=True)).partial_fit(third)
    merged = sent(batches(first, **params)).merge(sent(batches(second, **params))).merge(batches(third, **params))
    for pca in chained, merged:
        assert_same_model(pca, expected, 1e-5 if name == "float32" else 1e-7)
        assert pca.n_samples_seen_ == expected.n_samples_
        assert (pca.n_rows_dropped_, pca.n_cells_filled_) == (expected.n_rows_dropped_, expected.n_cells_filled_)


@pytest.mark.parametrize("name", ["plain", "filled"])
def test_the_same_rows_give_the_same_pickle(name):
    rows, params = WIDE_CASES[name]
    assert pickle.dumps(batches(rows, **params)) == pickle.dumps(batches(rows, **params))


def test_a_pickle_that_could_go_on_only_with_the_rows_warns_and_still_scores():
    pca = batches(WIDE, log1p=True, memory_limit="5MB")
    with pytest.warns(UserWarning, match="rows=True"):
        pickled = pickle.dumps(pca)
    assert len(pickled) < WIDE.nbytes / 2
    np.testing.assert_array_equal(pickle.loads(pickled).transform(WIDE), pca.transform(WIDE))

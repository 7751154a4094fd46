"""Results where two features meet."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from pca_gpu import PCA, load, read
from tests.reference import planted, with_holes

pd = pytest.importorskip("pandas")
NAMES = list("abcdef")
FRAME = pd.DataFrame(planted(80, 6, offset=10), columns=NAMES)


@pytest.fixture
def shards(tmp_path):
    """Column c is empty in the first."""
    paths = [tmp_path / "1.csv", tmp_path / "2.csv"]
    FRAME[:40].assign(c=np.nan).to_csv(paths[0], index=False)
    FRAME[40:].to_csv(paths[1], index=False)
    return paths


def test_a_column_that_starts_empty_keeps_its_place(shards):
    assert list(PCA(2, missing="mean").fit(shards).feature_names_in_) == NAMES


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_column_that_starts_empty_is_not_lost_between_batches(shards, is_loaded, tmp_path):
    pca = PCA(2, missing="mean").partial_fit(shards[0])
    if is_loaded:
        pca.save(tmp_path / "model.npz")
        pca = load(tmp_path / "model.npz")
    with pytest.raises(ValueError, match="'c' held no numbers in the first batch"):
        pca.partial_fit(shards[1])
    assert pca.partial_fit(read(shards[1], exclude="c")).n_samples_ == 80
    named = PCA(2, missing="mean").partial_fit(read(shards[0], columns=NAMES)).partial_fit(shards[1])
    assert_allclose(named.explained_variance_, PCA(2, missing="mean").fit(shards).explained_variance_)


def test_marks_of_missing_values_hold_for_frames_and_after_more_rows():
    gappy = pd.DataFrame(with_holes(FRAME.to_numpy(), 0.1), columns=NAMES)
    marked = gappy.fillna(-999)
    alone = PCA(2, missing="mean").fit(read(marked, na_values=-999))
    merged = PCA(2, missing="mean").fit(FRAME).merge(alone)
    continued = PCA(2, missing="mean").fit(FRAME).partial_fit(read(marked, na_values=-999))
    for pca in alone, merged, continued:
        assert_allclose(pca.transform(marked), pca.transform(gappy))
        assert_allclose(pca.impute(marked), pca.impute(gappy))


def test_a_column_of_vectors():
    vectors = FRAME.to_numpy()
    frame = pd.DataFrame({"text": "word", "vector": list(vectors)})
    expected = PCA(2).fit_transform(vectors)
    assert_allclose(PCA(2).fit_transform(frame["vector"]), expected)
    assert_allclose(PCA(2).fit(read(frame)).transform(frame), expected)
    with pytest.raises(ValueError, match="'vector' holds vectors"):
        PCA(2).fit(frame[["vector"]])


def test_imputed_counts_are_not_negative(device):
    counts = with_holes(np.expm1(planted(200, 8, decay=0.4).clip(0)), 0.3)
    assert PCA(2, log1p=True, missing="pairwise", device=device).fit(counts).impute(counts).min() == 0


def test_varimax_signs_for_rows_of_one_total():
    rows = FRAME.to_numpy()
    scores = [PCA(3, normalize=100).fit(np.roll(rows, shift, 0)).varimax().transform(rows) for shift in range(6)]
    assert_allclose(scores[1:], scores[:-1], atol=1e-6)


def test_scores_out_of_order_are_refused():
    pca = PCA(2).fit(FRAME)
    scores = pd.DataFrame(pca.transform(FRAME), columns=["PC1", "PC2"])
    with pytest.raises(ValueError, match="out of order"):
        pca.inverse_transform(scores[["PC2", "PC1"]])


def test_a_mapped_model_is_not_merged_into_a_plain_one():
    rows = FRAME.to_numpy()
    with pytest.raises(ValueError, match="map"):
        PCA(2).fit(rows).merge(PCA(2).fit(read(rows).map(np.log1p)))


def test_a_feature_cannot_hold_the_weights(shards):
    with pytest.raises(ValueError, match="'a' is a feature"):
        PCA(2).partial_fit(shards[1]).partial_fit(shards[1], sample_weight="a")

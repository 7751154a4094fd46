"""Integers beyond 2^53 beside decimals: their differences are kept to the promised accuracy, or refused."""

import numpy as np
import polars as pl
import pytest

from pca_gpu import PCA, read

EPOCH = 17 * 10**17  # a date, in nanoseconds
random = np.random.default_rng(0)
START, OTHER = random.integers(0, 10**13, (2, 300))
JITTER = random.integers(0, 100, 300)
DECIMALS = random.standard_normal(300)


def table(epoch=EPOCH, **stamps):
    return pl.DataFrame({name: values + epoch for name, values in stamps.items()}).with_columns(x=DECIMALS)


@pytest.fixture(params=["frame", "csv", "parquet"])
def given(request, tmp_path):
    def as_input(frame):
        if request.param == "frame":
            return frame
        getattr(frame, f"write_{request.param}")(path := tmp_path / f"events.{request.param}")
        return path

    return as_input


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_a_short_duration_is_refused_by_its_columns(given, method):
    with pytest.raises(ValueError, match=r"Column 'start', 'end' holds integers near 1.7e\+18"):
        getattr(PCA(), method)(given(table(start=START, other=OTHER, end=START + JITTER)))


def test_so_is_any_other_narrow_combination_and_one_with_gaps():
    with pytest.raises(ValueError, match="differ by too little"):
        PCA().fit(table(a=START, b=OTHER, c=START - OTHER + JITTER))
    gappy = table(start=START, end=START + JITTER).with_columns(pl.col("end").shift(-1).shift(1))
    with pytest.raises(ValueError, match="'start', 'end'"):
        PCA(missing="drop").fit(gappy)


def test_a_long_duration_keeps_the_promise(given):
    stamps = {"start": START, "end": START + OTHER // 100}
    exact = np.column_stack([*stamps.values(), DECIMALS])
    expected = np.linalg.svd(exact - exact.mean(axis=0), compute_uv=False)[:2] ** 2 / 299
    np.testing.assert_allclose(PCA(2).fit(given(table(**stamps))).explained_variance_, expected, rtol=1e-8)


def test_equal_columns_lose_nothing():
    pca = PCA(1).fit(table(start=START, copy=START))
    np.testing.assert_allclose(pca.explained_variance_, 2 * START.var(ddof=1), rtol=1e-8)


def test_the_remedy_works():
    pca = PCA(2).fit(table(epoch=0, start=START // 10**4, end=START // 10**4 + JITTER))
    np.testing.assert_allclose(pca.explained_variance_[1], JITTER.var(ddof=1) / 2, rtol=0.05)


@pytest.mark.parametrize(
    "opened",
    [
        lambda stamps: read(stamps, na_values=-1),
        lambda stamps: read(stamps[:, None], na_values=-1),
        lambda stamps: read(np.ma.masked_equal(stamps, -1)[:, None]),
    ],
    ids=["matrix", "cube", "masked cube"],
)
def test_a_gap_in_an_array_does_not_round_them_unnoticed(opened):
    stamps = EPOCH + JITTER.reshape(-1, 2)
    stamps[5, 0] = -1
    with pytest.raises(ValueError, match="differ by too little"):
        PCA(1, missing="drop").fit(opened(stamps))


def test_marks_that_do_not_occur_cost_no_digits():
    offsets = 1000 * JITTER.reshape(-1, 2)
    pca = PCA().fit(read(EPOCH + offsets, na_values=-1))
    np.testing.assert_allclose(pca.explained_variance_, PCA().fit(offsets).explained_variance_)

"""The compiled kernels against NumPy, at sizes that leave every kind of partial tile."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from pca_gpu.backends.cpu import plain
from pca_gpu.kernels import cross
from pca_gpu.kernels.columnwise import centre, column_sums
from pca_gpu.kernels.gram import add_gram, new_gram
from pca_gpu.kernels.project import project, strips_of


@st.composite
def matrices(draw):
    """A view with NaN all around it, so that reading a cell too many spoils the result."""
    n, d = draw(st.integers(1, 600)), draw(st.integers(1, 40) | st.integers(250, 300))
    margin, order, dtype = draw(st.integers(0, 1)), draw(st.sampled_from("CF")), draw(st.sampled_from(["f4", "f8"]))
    values = np.full((n + 2, d + margin), np.nan, dtype, order)[1:-1, :d]
    values[:] = np.random.default_rng(n).integers(-9, 9, (n, d))
    return values[::-1] if draw(st.booleans()) else values


@settings(max_examples=150)
@given(matrices(), st.booleans())
def test_gram(values, weighted):
    n, d = values.shape
    weights, shift, gram = (np.arange(n) % 3) ** 2.0 if weighted else None, np.arange(d) % 4.0, new_gram(d)
    sums, squares = add_gram(values, shift, weights, values.dtype.name, gram)
    rows = values - shift
    counted = rows * weights[:, None] if weighted else rows
    assert_allclose(np.tril(gram[:d, :d]), np.tril(counted.T @ rows), rtol=0)
    for found in (sums, squares), column_sums(values, shift, weights):
        assert_allclose(found, [counted.sum(axis=0), (counted * rows).sum(axis=0)], rtol=0)


@settings(max_examples=60)
@given(matrices(), st.sampled_from(["u1", "i1", "?"]))
def test_gram_of_bytes_at_the_ends_of_their_range(values, dtype):
    d = values.shape[1]
    values = np.where(values > 0, *{"u1": (255, 0), "i1": (127, -128), "?": (1, 0)}[dtype]).astype(dtype)
    shift, gram = values[0].astype("f8"), new_gram(d)
    add_gram(values, shift, None, "float64", gram)
    assert_allclose(np.tril(gram[:d, :d]), np.tril((values - shift).T @ (values - shift)), rtol=0)


@pytest.mark.parametrize("code", [cross, plain], ids=["compiled", "NumPy"])
@settings(max_examples=100)
@given(matrices(), st.integers(1, 18), st.booleans())
def test_cross_and_normal(code, values, k, weighted):
    n, d = values.shape
    vectors = np.random.default_rng(k).integers(-1, 2, (d, k)).astype(values.dtype)
    shift, bias, weights = np.arange(d) % 4.0, np.arange(k), np.arange(n) % 3.0 if weighted else None
    scores = ((values - shift) @ vectors + bias) * (weights[:, None] if weighted else 1)
    given_scores, own_scores = code.new_total(k, d), code.new_total(k, d)
    code.add_cross(values, shift, scores.astype(values.dtype), given_scores)
    code.normal_adder(shift, vectors, bias)(values, weights, own_scores)
    for total in given_scores, own_scores:
        assert_allclose(total[:k, :d], scores.T @ (values - shift), rtol=0)
        assert_allclose(total[:k, -1], scores.sum(axis=0), rtol=0)


@settings(max_examples=150)
@given(matrices(), st.integers(1, 40))
def test_project(values, k):
    n, d = values.shape
    matrix = np.random.default_rng(k).integers(-3, 3, (d, k)).astype(values.dtype)
    shift, bias, out = np.arange(d) % 4.0, np.arange(k), np.full((n + 20, k), 7, values.dtype)
    assert project(values, shift, strips_of(matrix), bias, out[:n])
    assert_allclose(out[:n], (values - shift) @ matrix + bias, rtol=0)
    assert (out[n:] == 7).all()
    values[n // 2, -1] = np.inf
    assert not project(values, shift, strips_of(matrix), bias, out[:n])


@settings(max_examples=50)
@given(matrices())
def test_centre(values):
    origin, offset, gain = np.random.default_rng(0).random((3, values.shape[1]))
    assert_allclose(centre(values, origin, offset, gain, "float64"), (values - origin - offset) * gain, rtol=1e-15)

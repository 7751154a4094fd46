"""Calls that cannot give a right answer, and the advice that each gets."""

import io

import numpy as np
import pytest

import pca_gpu
from pca_gpu import PCA
from tests.reference import planted, with_holes

X = planted(40, 6)


def pairwise_moments():
    return PCA(missing="pairwise").fit(with_holes(X, 0.1)).moments_


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: PCA("mle").fit(X.T), "n_samples >= n_features"),
        (lambda: pca_gpu.plan(iter([X])), "use up the iterator"),
        (lambda: PCA(2).fit(X).merge(X), "only merge another pca_gpu.PCA"),
        (lambda: PCA(2).fit(X).inverse_transform(X[:, :3]), "3 columns, but this PCA has 2"),
        (lambda: PCA(2).fit(X).impute(X, dtype="float32"), "Pass out too"),
        (lambda: PCA(2).fit(X).varimax().maps("weights"), "kind must be 'loadings'"),
        (lambda: PCA(2).fit(X).save(io.StringIO()), "A model is not text"),
        (lambda: PCA().fit(X).moments_.merge(PCA().fit(X[:, :2]).moments_), "of 6 and of 2 columns"),
        (lambda: pairwise_moments().merge(pairwise_moments()), "Merge the models"),
    ],
)
def test_the_message_says_what_is_wrong(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_pairwise_moments_are_refused_on_either_side_of_a_merge():
    with pytest.raises(ValueError, match="Merge the models"):
        PCA().fit(X).moments_.merge(pairwise_moments())


def test_latitudes_are_degrees_or_marked_as_radians():
    xr = pytest.importorskip("xarray")

    def variances(latitudes, **attrs):
        field = xr.DataArray(X.reshape(-1, 2, 3), {"lat": ("lat", latitudes, attrs)}, ("time", "lat", "lon"))
        return PCA(2, feature_weight="coslat").fit(field).explained_variance_

    np.testing.assert_allclose(variances(np.deg2rad([10, 60]), units="radians"), variances([10, 60]))
    with pytest.raises(ValueError, match="from -90 to 90"):
        variances([10, 160])

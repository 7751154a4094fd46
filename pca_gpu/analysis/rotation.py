"""Varimax (Kaiser, 1958): the rotation that makes the squared loadings in each column as unequal as it can."""

import warnings

import numpy as np

from pca_gpu.core.arrays import Floats

SETTLED = 1e-8  # radians; a smaller turn changes the criterion by less than rounding does
MOST_STEPS = 5000
NO_LOADING = 1e-10  # of the longest row; a shorter one is rounding, which Kaiser's normalisation would magnify
NO_SUM = 1e-4  # of the magnitudes of its terms


def varimax(loadings: Floats, kaiser: bool) -> Floats:
    """The orthogonal matrix to multiply by. The columns come out by falling variance, each with a positive sum.

    Features with no loading, such as constant ones, are left out, so that they change nothing.
    """
    lengths = np.linalg.norm(loadings, axis=1, keepdims=True)
    has_loading = lengths[:, 0] > NO_LOADING * lengths.max()
    rotation = _best_rotation(loadings[has_loading] / (lengths[has_loading] if kaiser else lengths.max()))
    rotated = loadings @ rotation
    rotation *= _signs(rotated)
    return rotation[:, np.argsort(-(rotated**2).sum(axis=0), kind="stable")]


def _signs(loadings: Floats) -> Floats:
    """The sign of each column's sum, or of its largest entry if the sum is only rounding."""
    sums = loadings.sum(axis=0)
    largest = np.take_along_axis(loadings, np.abs(loadings).argmax(axis=0)[None], axis=0)[0]
    is_balanced = np.abs(sums) < NO_SUM * np.abs(loadings).sum(axis=0)
    return np.where(np.where(is_balanced, largest, sums) < 0, -1.0, 1.0)


def _best_rotation(rows: Floats) -> Floats:
    """Turn every pair of columns at once, each by the angle that would be best for it alone, or by a part of that."""
    identity = np.eye(rows.shape[1])
    rotation = identity.copy()
    rotated = rows
    best = _criterion(rows)
    for _ in range(MOST_STEPS):
        angles = _pair_angles(rotated)
        while np.abs(angles).max() > SETTLED:
            trial = rotation @ np.linalg.solve(identity - angles / 2, identity + angles / 2)  # Cayley's transform
            rotated = rows @ trial
            if (found := _criterion(rotated)) > best:
                break
            angles /= 2
        else:
            return rotation
        rotation = trial
        best = found
    warnings.warn("The rotation has not settled: the components have no simple structure. Try fewer.", stacklevel=4)
    return rotation


def _criterion(loadings: Floats) -> float:
    return float((loadings * loadings).var(axis=0).sum())


def _pair_angles(loadings: Floats) -> Floats:
    """Kaiser's angle for each pair of columns x and y, as a skew-symmetric matrix.

    With u = x² - y² and v = 2xy, the tangent of four times the angle is 2 cov(u, v) / (var(u) - var(v)).
    """
    n_rows = len(loadings)
    squares = loadings * loadings
    cubes_by_firsts = (squares * loadings).T @ loadings / n_rows
    square_products = squares.T @ squares / n_rows
    products = loadings.T @ loadings / n_rows
    mean_u = products.diagonal()[:, None] - products.diagonal()
    mean_v = 2 * products
    covariance = 2 * (cubes_by_firsts - cubes_by_firsts.T) - mean_u * mean_v
    fourths = square_products.diagonal()
    variance_gap = fourths[:, None] + fourths - 6 * square_products - mean_u**2 + mean_v**2
    angles = np.triu(np.arctan2(2 * covariance, variance_gap) / 4, 1)
    return angles.T - angles

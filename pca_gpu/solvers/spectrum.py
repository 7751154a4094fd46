"""The last step of every solver: order the eigenpairs, keep those wanted, and estimate how far they can be trusted."""

from dataclasses import dataclass

import numpy as np

from pca_gpu.core.accuracy import EIGH_ERROR, READ_ONCE_FLOOR, SVD_FLOOR
from pca_gpu.core.arrays import TINY, Array, Floats, to_host
from pca_gpu.core.linalg import Eigenpairs
from pca_gpu.core.rounding import correlated_squares
from pca_gpu.core.variation import RowSample
from pca_gpu.solvers.problem import Problem

TIE = 1e-6  # entries this close to a component's largest compete with it to set the sign
TAIL_SLACK = 100  # the variance left over is held to a looser bound than the eigenvalues kept
FLOAT64_TAIL_NOISE = 1e-12  # of the total; with less noise than this, no finer products could improve the tail
NULL_MARGIN = 4  # a value is called null this far under the level at which the promise allows that


@dataclass(frozen=True)
class Spectrum:
    """The kept eigenpairs of a problem's scatter matrix, in order."""

    problem: Problem
    values: Floats
    vectors: Floats  # in rows
    tail: float  # the sum of the other eigenvalues
    tail_shape: Floats  # the sums of their squares and of their cubes, as shares of `tail`
    error: float  # the estimated relative error of the worst
    accurate: bool  # whether that keeps the promise
    accurate_if_read_once: bool  # whether it keeps the wider one for rows that cannot be read again
    excess: float = 0.0  # what each of the other eigenvalues lost on joining the tail; see covariance.py
    sample: RowSample | None = None  # for the control limits, from a solver that takes no totals


@dataclass(frozen=True)
class _Estimates:
    """The eigenvalues in descending order, with what is known of their errors."""

    values: Floats
    errors: Floats  # absolute
    largest: Floats  # what the largest eigenvalue would be if all columns had the scale of this one's


def spectrum_of(problem: Problem, pairs: Eigenpairs, noisy: bool = False) -> Spectrum:
    """The spectrum that these eigenpairs give. If `noisy`, the rounding in the moments counts as error too."""
    vectors = problem.on_all_columns(to_host(pairs.vectors))
    found, order = _estimates(problem, pairs, vectors, noisy)
    count = min(problem.n_kept(found.values), len(found.values))
    is_complete = len(found.values) >= problem.most_components
    tail = float(found.values[count:].sum() if is_complete else max(problem.total - found.values[:count].sum(), 0))
    tail_error = _tail_error(problem, found, count, tail) if noisy else 0.0

    tolerance = problem.accuracy.tolerance
    error = _worst_error(problem, found, count)
    accurate = error <= tolerance
    if not accurate:  # the promise also allows any error that an SVD would make
        svd_floor = 2 * SVD_FLOOR * np.sqrt(found.values) * np.sqrt(found.largest)
        accurate = _worst_error(problem, found, count, svd_floor) <= tolerance
    accurate_if_read_once = accurate
    if not accurate:
        accurate_if_read_once = _worst_error(problem, found, count, READ_ONCE_FLOOR * found.values[0]) <= tolerance
    return Spectrum(
        problem=problem,
        values=found.values[:count],
        vectors=_components(problem, vectors, order[:count], count),
        tail=tail,
        tail_shape=tail_shape(np.concatenate([found.values[count:], pairs.later]), pairs.rest_norm, tail),
        error=min(max(error, tail_error), 1.0),
        accurate=accurate and tail_error <= tolerance,
        accurate_if_read_once=accurate_if_read_once,
    )


def _tail_error(problem: Problem, found: _Estimates, count: int, tail: float) -> float:
    """The relative error that the moments' rounding leaves in the variance not kept, over its slack."""
    noise = float((problem.moments.noise / problem.scale**2).sum())
    if count >= problem.most_components or not noise > FLOAT64_TAIL_NOISE * problem.total:
        return 0.0
    is_complete = len(found.values) >= problem.most_components
    absolute = (float(found.errors[count:].sum()) if is_complete else noise) / TAIL_SLACK
    return 1.0 if absolute > tail else absolute / max(tail, TINY)


def _estimates(problem: Problem, pairs: Eigenpairs, vectors: Floats, noisy: bool) -> tuple[_Estimates, Array]:
    """The values with the null ones made 0, and the order that sorts them."""
    moments = problem.moments
    values = pairs.values
    # Each of these is averaged over the columns, weighted by the squares of a vector's entries.
    per_column = [problem.null_scales]
    if noisy:
        per_column.append(moments.noise / problem.scale**2)
    if noisy and moments.rounding is not None:
        per_column.append(correlated_squares(moments.rounding, moments.squares, moments.n_rows) / problem.scale**2)
    typical, *sources_of_error = np.array(per_column) @ (vectors * vectors).T

    boost = max(1, values[0] / typical[0]) if problem.options.center and len(values) and typical[0] else 1
    largest = boost * typical
    noise = sources_of_error[0] if noisy else 0.0
    # No solver knows a singular value better than float64 knows the largest.
    errors = pairs.uncertainty + noise + EIGH_ERROR * np.sqrt(np.maximum(values, 0)) * np.sqrt(largest)
    if noisy and moments.rounding is not None:  # the values were rounded to integers; see core/rounding.py
        correlated = sources_of_error[1] + _shared_squares(problem, vectors)
        errors += 2 * np.sqrt(np.maximum(values, 0)) * np.sqrt(correlated * (1 + _cluster_sizes(problem, pairs)) / 2)

    level = problem.accuracy.null_ratio * largest
    if moments.form == "factor":  # a part of it may have come from a scatter matrix
        level = np.maximum(level, NULL_MARGIN * noise)
    is_beyond_rank = np.arange(len(values)) >= problem.most_rank
    is_null = (values <= level / NULL_MARGIN) | is_beyond_rank
    values = np.where(is_null, 0, values)
    errors = np.where(is_beyond_rank | (is_null & (errors <= level)), 0, errors)

    order = (-values).argsort(kind="stable")
    arrays = [array[order] for array in (values, errors, largest)]
    most = problem.most_components
    if min(most, problem.n_live) <= len(values) < most:  # each constant column is a null component
        arrays = [np.pad(array, (0, most - len(values))) for array in arrays]
    return _Estimates(*arrays), order


def _shared_squares(problem: Problem, vectors: Floats) -> Floats | float:
    """What the errors of deflated scores add to those of the columns, for each vector."""
    shared = problem.moments.shared_errors
    if shared is None:
        return 0.0
    return (((shared / problem.scale) @ vectors.T) ** 2).sum(axis=0)


def _cluster_sizes(problem: Problem, pairs: Eigenpairs) -> Array:
    """How many eigenvalues nearly equal each.

    Random errors that move one eigenvalue by t deviations move m equal ones by up to about t + sqrt(2m) - sqrt(2), as
    the norm of a random symmetric matrix grows. With the margin in core/rounding.py, sqrt((m + 1) / 2) * t covers that.
    """
    ordered = np.sort(np.concatenate([pairs.values, pairs.later]))
    reach = problem.accuracy.tolerance * np.abs(pairs.values)
    return np.searchsorted(ordered, pairs.values + reach, "right") - np.searchsorted(ordered, pairs.values - reach)


@np.errstate(over="ignore")
def _worst_error(problem: Problem, found: _Estimates, count: int, allowed: Floats | float = 0.0) -> float:
    """The relative error of the values kept, and of any other that might belong among them, where over `allowed`."""
    options = problem.options
    if options.fixed_count == 0:
        return 0.0
    least_kept = found.values[count - 1] if count and not options.keeps_all else 0.0
    if options.min_eigenvalue is not None and count != options.fixed_count:
        least_kept = problem.threshold
    relative = found.errors / np.maximum(found.values, max(least_kept, TINY))
    matters = (found.values + found.errors >= least_kept) & (found.errors > allowed)
    return float(relative.max(where=matters, initial=0))


def _components(problem: Problem, vectors: Floats, order: Array, count: int) -> Floats:
    """The kept vectors, followed if need be by those of the constant columns."""
    kept = np.ascontiguousarray(vectors[order])
    _fix_signs(kept)
    if count == len(kept):
        return kept
    units = np.zeros((count - len(kept), len(problem.live)))
    units[np.arange(len(units)), np.flatnonzero(problem.used & ~problem.live)[: len(units)]] = 1
    return np.concatenate([kept, units])


def _fix_signs(vectors: Floats) -> None:
    """Make each row's first entry of the largest magnitude, to within a tie, positive."""
    highest = vectors.max(axis=1, initial=0)
    deepest = -vectors.min(axis=1, initial=0)
    signs = np.where(highest >= deepest, 1.0, -1.0)
    least_leading = (1 - TIE) * np.maximum(highest, deepest)
    for row in np.flatnonzero(np.minimum(highest, deepest) >= least_leading):
        leader = (np.abs(vectors[row]) >= least_leading[row]).argmax()
        signs[row] = np.sign(vectors[row, leader])
    vectors *= signs[:, None]


def tail_shape(known: Floats, rest_norm: float, tail: float) -> Floats:
    """The eigenvalues that are not `known` are taken as equal ones with the right sum and sum of squares."""
    if not tail:
        return np.ones(2)
    shares = known / tail
    rest = max(1 - float(shares.sum()), TINY)
    rest_squares = min(rest_norm / tail, rest) ** 2
    return np.array([shares @ shares + rest_squares, shares**2 @ shares + rest_squares**2 / rest])

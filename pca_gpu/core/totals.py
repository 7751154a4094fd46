"""All that a streaming fit remembers of the rows that it has seen."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
from numpy.typing import NDArray

from pca_gpu.core.arrays import TINY, Array, Floats, Mask, to_host
from pca_gpu.core.gap_rules import GAP_RULES
from pca_gpu.core.moments import Moments, split_sum
from pca_gpu.core.pairs import Pairs
from pca_gpu.core.precision import Precision
from pca_gpu.core.variation import NO_SAMPLE, RowSample


@dataclass(frozen=True)
class Observed:
    """Each column's mean over the cells that are not missing, and their total weight."""

    mean: Floats
    weight: Floats
    n_missing: int = 0
    n_rows: int = 0
    count: float = 0.0  # the rows' total weight
    squares: Floats | float = 0.0  # of those cells, about their mean
    sample: RowSample = NO_SAMPLE

    @np.errstate(over="ignore", invalid="ignore")
    def merge(self, other: "Observed") -> "Observed":
        weight = self.weight + other.weight
        share = other.weight / np.maximum(weight, TINY)
        step = np.where((self.weight > 0) & (other.weight > 0), other.mean - self.mean, 0)
        return Observed(
            mean=np.where(self.weight > 0, self.mean + step * share, other.mean),
            weight=weight,
            n_missing=self.n_missing + other.n_missing,
            n_rows=self.n_rows + other.n_rows,
            count=self.count + other.count,
            squares=self.squares + other.squares + step * step * self.weight * share,
            sample=self.sample.merge(other.sample),
        )

    @property
    def empty(self) -> Mask:
        """The columns with no value at all. Their mean is 0."""
        return self.weight == 0

    @property
    def n_filled(self) -> int:
        """The missing cells of the other columns."""
        return self.n_missing - self.n_rows * int(self.empty.sum())


@dataclass(frozen=True, eq=False)
class Totals:
    """Moments, and what became of missing cells.

    The mean that fills a gap is known only after the last row. So gaps hold a stand-in, `fill`, and `joint` gains
    a 0/1 column for each feature that marks them. Changing the stand-in is then a linear map of `joint`.

    Columns that are `empty` in all of the rows so far count as zeros, and not as gaps. They become gaps once other rows
    bring them a value.
    """

    joint: Moments | None = None  # None until a row has been counted
    fill: Floats | None = None  # None, and no marker columns, until a gap has been filled
    n_dropped: int = 0
    n_filled: int = 0
    has_wild_values: bool = False  # if so, `joint` is a factor
    empty: Mask | None = None  # None if no column is
    missing: str = "mean"  # the name of the rule that its gaps went by
    pairs: Pairs | None = None  # under "pairwise", of all the rows once any has a gap, on the host
    sample: RowSample = NO_SAMPLE

    @property
    def n_rows(self) -> int:
        return sum(part.n_rows for part in (self.joint, self.pairs) if part)

    def merge(self, other: "Totals") -> "Totals":
        if not other.n_rows and not other.n_dropped:
            return self
        if not self.n_rows and not self.n_dropped:
            return other
        empty = empty_in_both(self.empty, other.empty)
        first = self._with_empty(empty)
        second = other._with_empty(empty)
        joint, fill = first._merged_joint(second)
        pairs = first.pairs.merge(second.pairs) if first.pairs and second.pairs else first.pairs or second.pairs
        if pairs and fill is not None:
            raise ValueError("Rows under missing='mean' and under 'pairwise' cannot be merged. Fit all in one way.")
        return Totals(
            joint,
            fill,
            n_dropped=first.n_dropped + second.n_dropped,
            n_filled=first.n_filled + second.n_filled,
            has_wild_values=first.has_wild_values or second.has_wild_values,
            empty=empty,
            missing=other.missing,
            pairs=pairs,
            sample=first.sample.merge(second.sample),
        ).in_pairs()

    def _with_empty(self, empty: Mask | None) -> "Totals":
        """The totals with only these columns still empty. In the others that were, every row now has a gap."""
        if self.empty is None or not self.n_rows or are_same_columns(self.empty, empty):
            return self
        rule = GAP_RULES[self.missing]
        if rule.drops_rows:
            return Totals(n_dropped=self.n_dropped + self.n_rows)
        gaps = self.empty if empty is None else self.empty & ~empty
        if self.pairs or rule.keeps_pairs:
            return replace(self, joint=None, pairs=self._all_pairs().with_gaps(gaps))
        joint, fill = self._marked()
        origin = joint.origin + np.concatenate([np.zeros(len(gaps)), gaps])
        n_filled = self.n_filled + joint.n_rows * int(gaps.sum())
        return replace(self, joint=replace(joint, origin=origin), fill=fill, n_filled=n_filled)

    def in_pairs(self) -> "Totals":
        """The totals with all rows in `pairs`, if any are. Kept apart, a lone incomplete row would show there."""
        return replace(self, joint=None, pairs=self._all_pairs()) if self.pairs and self.joint else self

    def _all_pairs(self) -> Pairs:
        """The pairs' moments of all the rows, the complete ones too."""
        complete = self.joint and Pairs.of_complete(self.joint)
        return reduce(Pairs.merge, [part for part in (complete, self.pairs) if part])

    def _merged_joint(self, other: "Totals") -> tuple[Moments | None, Floats | None]:
        """The `joint` and the `fill` of both sets of rows."""
        if self.joint is None:
            return other.joint, other.fill
        if other.joint is None:
            return self.joint, self.fill
        if self.fill is None and other.fill is None:
            return self.joint.merge(other.joint), None
        # Both must have the same stand-in before they merge, and the mean of all their values is the best one.
        first, first_fill = self._marked()
        second, second_fill = other._marked()
        fill = _observed(first, first_fill).merge(_observed(second, second_fill)).mean
        return _refilled(first, fill - first_fill).merge(_refilled(second, fill - second_fill)), fill

    @property
    def moments(self) -> Moments | None:
        """The moments with each gap filled by its column's mean, or pairwise. Only their matrix may be on a GPU."""
        if self.pairs:
            return self._all_pairs().moments()
        if self.joint is None or self.fill is None:
            return self.joint
        n_features = len(self.fill)
        mean = _observed(self.joint, self.fill).mean
        joint = _refilled(self.joint, mean - self.fill)
        return _map_columns(joint, lambda array: array[..., :n_features].copy("K"))

    @property
    def precision(self) -> Precision:
        return self.joint.precision if self.joint else Precision.FLOAT64

    def moved(self, move: Callable[[Array], Array]) -> "Totals":
        """The same totals with their matrix where `move` puts it. Those with marker columns stay on the host."""
        if self.joint is None or self.fill is not None:
            return self
        return replace(self, joint=self.joint.with_spread(move))

    def _marked(self) -> tuple[Moments, Floats]:
        """`joint` with marker columns, and `fill`. Rows with no gaps get markers that are all 0."""
        assert self.joint is not None
        if self.fill is not None:
            return self.joint, self.fill
        joint = self.joint.moved(to_host)
        return with_all_markers(joint, np.empty(0, np.intp)), joint.mean


def are_same_columns(first: Mask | None, second: Mask | None) -> bool:
    if first is None or second is None:
        return first is second
    return np.array_equal(first, second)


def empty_in_both(first: Mask | None, second: Mask | None) -> Mask | None:
    if first is None or second is None or not (first & second).any():
        return None
    return first & second


def with_all_markers(joint: Moments, marked: NDArray[np.intp]) -> Moments:
    """Moments that end in markers for the `marked` features only, with a marker for every feature."""
    n_features = len(joint.origin) - len(marked)
    if len(marked) == n_features:
        return joint
    places = np.concatenate([np.arange(n_features), n_features + marked])

    def widen(array: Floats) -> Floats:
        wide = np.zeros_like(array, shape=(*array.shape[:-1], 2 * n_features))
        wide[..., places] = array
        return wide

    return _map_columns(joint, widen)


def _observed(joint: Moments, fill: Floats) -> Observed:
    """The means of the cells that are not gaps. A marker's mean is the share of its column that is."""
    n_features = len(fill)
    present = np.maximum((1 - joint.origin[n_features:]) - joint.offset[n_features:], 0)
    # A filled cell adds nothing to the mean's distance from `fill`, so all of that comes from the cells present.
    distance = (joint.origin[:n_features] - fill) + joint.offset[:n_features]
    mean = fill + np.divide(distance, present, out=np.zeros(n_features), where=present > 0)
    return Observed(mean, present * joint.count)


def _refilled(joint: Moments, change: Floats) -> Moments:
    """The moments with `change` added to every filled cell."""
    n_features = len(change)

    def add_markers(array: Floats) -> Floats:
        result = array.copy("K")
        result[..., :n_features] += array[..., n_features:] * change
        return result

    nothing = np.zeros(n_features)
    origin, lost = split_sum(joint.origin, np.concatenate([joint.mean[n_features:] * change, nothing]))
    noise = joint.noise + np.concatenate([joint.noise[n_features:] * change**2, nothing])
    return replace(_map_columns(joint, add_markers), origin=origin, offset=joint.offset + lost, noise=noise)


def _map_columns(moments: Moments, linear: Callable[[Floats], Floats]) -> Moments:
    """The moments of rows that went through `linear`, which acts on the last axis."""
    mapped = moments.moved(linear)
    if moments.form != "scatter":
        return mapped
    # It has columns on both axes. If `linear` keeps the memory order, neither transposition is a copy.
    return replace(mapped, spread=np.ascontiguousarray(linear(mapped.spread.T).T))

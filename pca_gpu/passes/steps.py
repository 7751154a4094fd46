"""What is done to each block between the source and the arithmetic. `steps_for` lists the steps in their order."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from pca_gpu.backends.base import Backend
from pca_gpu.core.arrays import Block, Floats, Mask, to_host
from pca_gpu.core.options import Options
from pca_gpu.passes.missing import empty_columns, empty_rows, filled, incomplete_rows, zeroed
from pca_gpu.sources.base import Source
from pca_gpu.sources.wrappers import first_row


class Step(ABC):
    """A map from a block to a block of the same shape, on whichever device holds it. It must pickle.

    A step leaves a row out by clearing its place in `Block.keep`, so that later steps still know each row's number.
    The wide solver passes blocks of all the rows and only some `Block.columns`, and a probe passes a sample.
    """

    copies = False  # whether it copies the values, so that blocks should be small and spread over threads
    suits_samples = True  # False if it needs to know where a block stands in the input
    counts_rows = False  # whether it needs that exactly, which may cost a cluster a pass

    @abstractmethod
    def __call__(self, block: Block, source: Source) -> Block: ...

    def placed(self, block: Block, backend: Backend) -> Block:
        """The block where this step is best done. By default that is where it lies."""
        return block

    def row_bytes(self, source: Source) -> float:
        """The size of a row afterwards."""
        return source.row_bytes

    def finish(self, n_rows: int) -> None:  # noqa: B027 (most steps have nothing to check)
        """Called with the number of rows in the whole input, once that is known."""

    def for_samples(self) -> "Step | None":
        """The step that does about the same to a sample of the rows."""
        return self if self.suits_samples else None

    def for_columns(self, keep: Mask | None) -> "Step | None":
        """The step that does the same to blocks of columns, given which rows a pass over the rows has kept."""
        return self


def steps_for(
    options: Options,
    weights: Floats | None = None,
    fill: "FillGaps | None" = None,
    checks: bool = True,
    empty: Step | None = None,
    preprocess: Step | None = None,
) -> list[Step]:
    """The steps of a fit or a transform.

    Without `checks`, no time is spent on values that are not finite. They then show in the results, and the pass goes
    back to them with `checks`.
    """
    steps: list[Step] = []
    if weights is not None:
        steps.append(Weigh(weights))
    if empty:
        steps.append(empty)
    if checks:
        steps.append(FindGaps(are_allowed=options.gaps.allows_gaps))
    if checks and options.gaps.drops_rows:
        steps.append(DropGaps())
    if preprocess:
        steps.append(preprocess)
    if checks and fill:
        steps.append(fill)
    return steps


def through(steps: list[Step], block: Block, source: Source, backend: Backend | None = None) -> Block:
    """The block after all the steps. With a `backend`, a step may move it to that device."""
    for step in steps:
        block = step(step.placed(block, backend) if backend else block, source)
    return block


@dataclass(frozen=True, eq=False)
class Weigh(Step):
    """Gives each row its weight, and leaves out those that have none."""

    weights: Floats
    suits_samples = False
    counts_rows = True

    @cached_property
    def copies(self) -> bool:  # type: ignore[override]
        return not self.weights.all()

    def __call__(self, block: Block, source: Source) -> Block:
        start = first_row(source) + block.start
        weights = self.weights[start : start + len(block)]
        if len(weights) < len(block):
            self.finish(start + len(block))
        return replace(block, weights=weights).keeping(weights > 0)

    def finish(self, n_rows: int) -> None:
        if n_rows != len(self.weights):
            raise ValueError("sample_weight needs one weight for each row, but its length differs from the row count.")


@dataclass(frozen=True, eq=False)
class LeaveOutEmpty(Step):
    """Puts zeros in the `empty` columns, whatever they hold.

    Until those are known, it takes the columns that have no value in each block. See `Totals`.
    """

    empty: Mask | None = None
    copies = True

    def __call__(self, block: Block, source: Source) -> Block:
        empty = empty_columns(block) if self.empty is None else self.empty
        return block if empty is None else replace(block, values=zeroed(block.values, empty), empty=empty)

    def for_columns(self, keep: Mask | None) -> Step | None:
        """A block of columns shows which are empty. Unless rows are dropped, it is filled where it is measured."""
        return None if keep is None else LeaveOutEmpty()


@dataclass(frozen=True)
class FindGaps(Step):
    """Marks the rows that have a missing cell. Infinity, or a missing cell that is not allowed, is an error."""

    are_allowed: bool
    suits_samples = False

    @property
    def copies(self) -> bool:  # type: ignore[override]
        return self.are_allowed

    def __call__(self, block: Block, source: Source) -> Block:
        return replace(block, gaps=incomplete_rows(block, source, self.are_allowed))

    def for_columns(self, keep: Mask | None) -> None:
        """A pass over the rows has looked for the gaps, or else they will show in the sums."""


@dataclass(frozen=True, eq=False)
class DropGaps(Step):
    """Leaves out the rows that `FindGaps` has marked, or all but the `complete` ones once those are known."""

    complete: Mask | None = None

    def __call__(self, block: Block, source: Source) -> Block:
        if self.complete is not None:
            return block.keeping(self.complete)
        return block if block.gaps is None else block.keeping(~block.gaps)

    def for_columns(self, keep: Mask | None) -> Step:
        return DropGaps(keep)


@dataclass(frozen=True, eq=False)
class FillGaps(Step):
    """Puts each column's mean in its gaps."""

    means: Floats
    # Distances leave a row with no values as a gap. Filled, it would lie at the centre and seem the most ordinary.
    fills_empty_rows: bool = True

    def __call__(self, block: Block, source: Source) -> Block:
        if block.gaps is None:
            return block
        left = None if self.fills_empty_rows else empty_rows(block)
        return replace(block, values=filled(block.values, self.means), gaps=left)


def checked_weights(sample_weight: Any, n_rows: int | None) -> Floats | None:
    """Frequency weights as a float64 host vector."""
    if sample_weight is None:
        return None
    if hasattr(sample_weight, "cpu"):  # a PyTorch tensor
        sample_weight = sample_weight.cpu()
    weights = np.asarray(to_host(sample_weight), np.float64)
    if weights.ndim == 0 and n_rows is not None:
        weights = np.full(n_rows, weights)
    if weights.ndim != 1 or n_rows not in (None, len(weights)):
        raise ValueError(
            f"sample_weight has shape {weights.shape}, but needs one weight for each of the {n_rows or 'input'} rows."
        )
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise ValueError(
            "sample_weight has a negative or non-finite entry. Weights are frequencies: rescale them so that each "
            "says how many times its row counts."
        )
    return weights

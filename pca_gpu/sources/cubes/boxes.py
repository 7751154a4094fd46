"""A run of the cells of an N-D array, counted in C order, as the few boxes that slicing can take.

Rows are read from an N-D input that way, and written to an N-D output.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np

from pca_gpu.core.arrays import Array, Block
from pca_gpu.core.grid import UNCOUNTED, Grid
from pca_gpu.sources.base import Source

Box = tuple[slice, ...]
Item = TypeVar("Item")


def boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[tuple[Box, slice]]:
    """The boxes that hold the cells from `start` to `stop`, in order, each with its place in the run."""
    done = 0
    for box in _boxes(shape, start, stop):
        size = math.prod(box_shape(box))
        yield box, slice(done, done + size)
        done += size


def box_shape(box: Box) -> tuple[int, ...]:
    return tuple(side.stop - side.start for side in box)


def contiguous_runs(shape: Sequence[int], box: Box, values: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """A box's contiguous `values` as views that are contiguous in the whole array too, each with its first cell."""
    last_cut = max((axis for axis, size in enumerate(box_shape(box)) if size < shape[axis]), default=0)
    sides = [np.arange(side.start, side.stop) for side in box[:last_cut]]
    corner = [np.array([side.start]) for side in box[last_cut:]]
    starts = np.ravel_multi_index(np.ix_(*sides, *corner), shape).ravel()
    return zip(starts.tolist(), values.reshape(len(starts), -1), strict=True)


def _boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[Box]:
    """The end of one line along the first axis, some whole lines, and the start of another."""
    if not shape:
        yield ()
        return
    line_size = math.prod(shape[1:])
    while start < stop:
        line, offset = divmod(start, line_size)
        n_whole = 0 if offset else (stop - start) // line_size
        if n_whole:
            yield slice(line, line + n_whole), *(slice(0, size) for size in shape[1:])
            start += n_whole * line_size
        else:
            end = min(line_size, offset + stop - start)
            yield from ((slice(line, line + 1), *inner) for inner in _boxes(shape[1:], offset, end))
            start += end - offset


def rows_of(source: Source) -> Grid | None:
    """The axes of a source's rows, if their number is known."""
    return source.sample_grid or (Grid(UNCOUNTED.dims, (source.n_rows,)) if source.n_rows else None)


@dataclass(frozen=True)
class Arrangement:
    """Where the rows of results go in an N-D output."""

    rows: Grid | None  # None if only reading would count them
    columns: Grid

    @cached_property
    def samples(self) -> Grid:
        return (self.rows or UNCOUNTED).apart_from(self.columns)

    @cached_property
    def order(self) -> tuple[int, ...]:
        return self.columns.axis_order(len(self.samples.dims))

    @property
    def dims(self) -> tuple[str, ...]:
        return self.ordered(self.samples.dims + self.columns.dims)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.ordered(self.samples.shape + self.columns.shape)

    def ordered(self, items: tuple[Item, ...]) -> tuple[Item, ...]:
        """An item for each axis of the samples and then of the columns, put in the order of the output's axes."""
        return tuple(items[axis] for axis in self.order)

    def placed(self, blocks: Iterable[Block]) -> Iterator[tuple[Box, Array]]:
        """Each box of the output, with its values."""
        whole_columns = tuple(slice(0, size) for size in self.columns.shape)
        stop = 0
        for block in filter(len, blocks):
            start = stop
            stop = start + len(block)
            for box, place in boxes(self.rows.shape if self.rows else (stop,), start, stop):
                values = block.values[place].reshape(box_shape(box) + self.columns.shape)
                yield self.ordered(box + whole_columns), values.transpose(self.order)
        if self.rows and stop != self.rows.size:
            raise ValueError(f"The input had {self.rows.size:,} rows when it was opened, but gave {stop:,}.")

"""Inputs whose blocks go through a function: a user's, from `read(x).map`, or the one that applies `na_values`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from pca_gpu.core.arrays import Array, Block, Matrix, float_dtype, on_device, row_range, to_dense, to_host, unpacked
from pca_gpu.sources import as_source
from pca_gpu.sources.base import (
    Carrier,
    Owner,
    Partitioned,
    Reopenable,
    Rereadable,
    Result,
    Sharded,
    Source,
    carrying,
    selected,
    shards,
)
from pca_gpu.sources.files.concatenated import Concatenated
from pca_gpu.sources.na_values import na_as_nan
from pca_gpu.sources.read_options import ReadOptions
from pca_gpu.sources.runs import BLOCK_BYTES
from pca_gpu.sources.wide_integers import is_wide, unrounded, wide_columns
from pca_gpu.sources.wrappers import Partition, Resumed, Wrapper, first_row

TRIED_ROWS = 64  # are mapped at once, to learn the width and dtype of a function's results
RETRIED_ROWS = 2  # of those are mapped again alone, to check that rows do not affect one another
ROW_TOLERANCE = 0.02  # a network in bfloat16 gives a row slightly different results in batches of other sizes
BYTES_PER_SECOND = 1e9  # a guess at the speed of a function


@dataclass
class BlockFunction:
    """What `Mapped` puts each block through, and the facts of its results."""

    function: Callable[[Any], Any]
    n_features: int
    dtype: np.dtype
    density: float | None
    device: str
    feature_names: tuple[str, ...] | None = None  # None if they stay as they are
    integer_columns: Sequence[int] = ()  # those of 64-bit integers, which it may round

    def __call__(self, values: Matrix) -> Source:
        with values.device if on_device(values) else nullcontext():
            return as_source(self.function(unpacked(values)))


class UsersFunction(BlockFunction):
    """A user's function, whose results are checked. A model does not save it, so later input must be mapped too."""

    def __init__(self, function: Callable[[Any], Any], first_rows: Matrix) -> None:
        self.function = function
        result = self._result(first_rows)
        super().__init__(function, result.n_features, result.dtype, result.density, result.device, result.feature_names)
        self._check_rows_alone(first_rows, result)

    def __call__(self, values: Matrix) -> Source:
        result = self._result(values)
        if (result.n_features, result.feature_names) != (self.n_features, self.feature_names):
            raise ValueError(
                f"The function given to `map` returned other columns ({result.n_features}) than for the first rows "
                f"({self.n_features}). It must return the same columns for every block."
            )
        if (result.density is None, result.device) != (self.density is None, self.device):
            raise ValueError("The function given to `map` must return the same kind of array for every block.")
        return result

    def _result(self, values: Matrix) -> Source:
        with values.device if on_device(values) else nullcontext():
            returned = self.function(unpacked(values).copy())  # so that it may work in place
        shape = getattr(returned, "shape", None)
        if shape is None or len(shape) != 2 or shape[0] != values.shape[0]:
            found = type(returned).__name__ if shape is None else f"shape {tuple(shape)}"
            raise ValueError(
                f"The function given to `map` must return a 2-D array, sparse matrix or data frame with a row for "
                f"each row. For {values.shape[0]} rows it returned {found}."
            )
        return as_source(returned)

    def _check_rows_alone(self, first_rows: Matrix, result: Source) -> None:
        """Refuse a function that uses a block's statistics, since blocks are cut wherever memory suggests."""
        n_rows = min(RETRIED_ROWS, first_rows.shape[0])
        among_others = _head(result, n_rows)
        with np.errstate(all="ignore"):
            alone = _head(self(row_range(first_rows, 0, n_rows)), n_rows)
            differs = np.linalg.norm(alone - among_others) > ROW_TOLERANCE * np.linalg.norm(among_others)
        if differs:
            raise ValueError(
                "The function given to `map` gave the first rows another result when they came alone. It sees one "
                "block at a time, so compute any statistics of columns beforehand, and leave out anything random."
            )


def _head(source: Source, n_rows: int) -> Array:
    """The first rows in float64, with 0 for what is not finite."""
    with source.owner.active():
        rows = to_dense(to_host(next(source.blocks(n_rows)).values))
    return np.nan_to_num(rows.astype(np.float64), posinf=0, neginf=0)


def mapped(source: Source, function: Callable[[Any], Any]) -> "Mapped":
    if not callable(function):
        raise TypeError(f"`map` takes a function of a block of rows, not a {type(function).__name__}.")
    with source.owner.active():
        source, first_rows = _with_first_rows(source)
        if first_rows is None or not first_rows.shape[0]:
            raise ValueError("`map` needs some rows to show what its function returns, but the input has none.")
        return wrapped(source, UsersFunction(function, first_rows))


def _with_first_rows(source: Source) -> tuple[Source, Matrix | None]:
    """A source that still has all its rows, even if it can be read only once, and a copy of the first few."""
    if isinstance(source, Rereadable):
        return source, next((unpacked(block.values).copy() for block in source.blocks(TRIED_ROWS)), None)
    if isinstance(source, Concatenated):  # an Arrow reader, which holds its first rows
        return source, source.parts[0].sample(TRIED_ROWS)
    blocks = source.blocks(max(1, int(BLOCK_BYTES / max(1, source.row_bytes))))
    first = next(blocks, None)
    if first is None:
        return source, None
    return Resumed(source, chain([first], blocks)), unpacked(row_range(first.values, 0, TRIED_ROWS))


def wrapped(source: Source, function: BlockFunction) -> "Mapped":
    """The kind of `Mapped` that keeps the source's abilities."""
    if isinstance(source, Partitioned):
        return _MappedPartitions(source, function)
    return _RereadableMapped(source, function) if isinstance(source, Rereadable) else Mapped(source, function)


class Mapped(Wrapper, Carrier, Sharded, Reopenable):
    """A source whose blocks go through a function."""

    def __init__(self, inner: Source, function: BlockFunction) -> None:
        super().__init__(inner)
        self._function = function
        self.n_features = function.n_features
        self.dtype = function.dtype
        self.density = function.density
        self.device = function.device
        self.bytes_per_second = min(inner.bytes_per_second, BYTES_PER_SECOND)
        self._has_same_columns = self.n_features == inner.n_features and function.feature_names is None
        if not self._has_same_columns:
            self.feature_names = function.feature_names
            self.columns = replace(inner.columns, numbered=None)
            self.grid = None
        if self.device != inner.device:
            self.owner = Owner(active=inner.owner.active)
        if isinstance(function, UsersFunction) and inner.origin.mapped_from is None:
            self.origin = replace(inner.origin, mapped_from=inner.feature_names or ())
        self.carried_columns = inner.carried_columns if isinstance(inner, Carrier) else None
        if isinstance(inner, Reopenable) and inner.reopen:
            self.reopen = partial(_reopened, inner.reopen, function.function)

    def blocks(self, max_rows: int) -> Iterator[Block]:
        return unrounded(self._results(max_rows), self, self._function.integer_columns)

    def _results(self, max_rows: int) -> Iterator[Block]:
        # Neither what the function is given nor what it returns may outgrow the room for a block.
        room = min(max_rows * self.row_bytes, BLOCK_BYTES)
        n_rows = max(1, min(max_rows, int(room / max(1, self.row_bytes, self._inner.row_bytes))))
        for block in self._inner.blocks(n_rows):
            result = self._function(block.values)
            self.dtype = np.result_type(self.dtype, result.dtype)  # the widest so far sets the accuracy to aim at
            for piece in result.blocks(max_rows):
                carried = None if block.carried is None else block.carried[piece.rows]
                yield Block(piece.values, block.start + piece.start, carried=carried)

    def locate(self, row: int, column: int) -> str:
        place = self._inner.locate(row, column) if self._has_same_columns else Source.locate(self, row, column)
        return f"{place} (after `map`)" if isinstance(self._function, UsersFunction) else place

    def over(self, inner: Source) -> "Mapped":
        """The same function of another input that has the same columns."""
        return wrapped(inner, self._function)

    def carrying(self) -> Source:
        return self.over(carrying(self._inner))

    def shards(self) -> list[Source]:
        return [self.over(shard) for shard in shards(self._inner)]

    def taking(self, names: Sequence[str]) -> Source:
        """The same function of these columns of the input, if they can be matched by name."""
        if not set(names) <= {*(self.origin.mapped_from or ()), *self.columns.unused}:
            return self
        inner = self._inner.taking(names) if isinstance(self._inner, Mapped) else selected(self._inner, names)
        if self.origin.mapped_from == tuple(names):
            return self.over(inner)
        return self if inner is self._inner else mapped(inner, self._function.function)


def _reopened(reopen: Callable[..., Source], function: Callable[[Any], Any], **arguments: Any) -> Source:
    return mapped(reopen(**arguments), function)


class _RereadableMapped(Mapped, Rereadable):
    _inner: Rereadable

    def __init__(self, inner: Rereadable, function: BlockFunction) -> None:
        super().__init__(inner, function)
        self.sample_seconds = inner.sample_seconds

    def sample(self, n_rows: int) -> Array:
        # The input's own sample is better spread, but it is dense and on the host, and may be far wider.
        inner = self._inner
        if inner.density is not None or inner.device != "cpu" or n_rows * inner.row_bytes > BLOCK_BYTES:
            return super().sample(n_rows)
        rows = inner.sample(n_rows)
        return to_dense(to_host(next(self._function(rows).blocks(len(rows))).values))


class _MappedPartitions(_RereadableMapped, Partitioned):
    """A source on a cluster, whose function is sent to the workers with each task."""

    _inner: Partitioned

    def reduce(self, task: Callable[[Source], Result], merge: Callable[[Result, Result], Result]) -> Result:
        return self._inner.reduce(partial(_on_partition, self._function, task), merge)

    def map_rows(self, task: Callable[[Source], Array], n_columns: int, dtype: np.dtype) -> Any:
        return self._inner.map_rows(partial(_on_partition, self._function, task), n_columns, dtype)

    def counted(self) -> Partitioned:
        return type(self)(self._inner.counted(), self._function)

    def on_gpus(self) -> Partitioned:
        return type(self)(self._inner.on_gpus(), self._function)

    def for_fitting(self) -> Source:
        return self.over(self._inner.for_fitting())

    def map_blocks(self, task: Callable[[Source], Iterable[Block]], n_columns: int) -> Iterator[Block]:
        return self._inner.map_blocks(partial(_on_partition, self._function, task), n_columns)


def _on_partition(function: BlockFunction, task: Callable[[Source], Result], partition: Source) -> Result:
    rows = wrapped(partition, function)
    return task(Partition(rows, first_row(partition), rows.locate))


def with_na_as_nan(source: Source, na_values: Sequence[str]) -> Source:
    """The source with NaN for the `na_values`. It is for what `read` cannot open again with them, such as an array."""
    new = tuple(word for word in na_values if word not in source.origin.na_values)
    marks = ReadOptions(na_values=new).na_numbers if new else ()
    if not marks:
        return source
    if isinstance(source, Mapped):  # the marks are in what the function is given
        return source.over(with_na_as_nan(source._inner, new))
    if source.density is not None and 0 in marks:
        raise ValueError(
            "`na_values` has 0, which would make a gap of every cell that this sparse matrix leaves out. "
            "Pass it as a dense array, or fit without that mark."
        )
    dtype = source.dtype if source.dtype.kind == "f" else float_dtype(source.dtype)
    function = BlockFunction(partial(_with_nan, marks, dtype), source.n_features, dtype, source.density, source.device)
    if source.density is None and source.device == "cpu":
        function.integer_columns = wide_columns(source)
    result = wrapped(source, function)
    result.origin = replace(result.origin, na_values=(*source.origin.na_values, *new))
    return result


def _with_nan(marks: Sequence[float], dtype: np.dtype, values: Matrix) -> Matrix:
    """Values in `dtype` or a wider one, with NaN for each of `marks`. 64-bit integers without one keep their digits."""
    values = na_as_nan(values, marks)
    return values if is_wide(values.dtype) else values.astype(np.result_type(dtype, values.dtype), copy=False)

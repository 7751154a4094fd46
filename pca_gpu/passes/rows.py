"""The one way in which data is read: from a source, through the steps, to a back end."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from math import ceil
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pca_gpu._util.progress import tracked
from pca_gpu.backends.base import Backend
from pca_gpu.core.arrays import MOST_CELLS, Array, Block, to_dense
from pca_gpu.core.errors import NotFiniteError
from pca_gpu.core.variation import NO_SAMPLE, RowSample
from pca_gpu.passes.missing import incomplete_rows, only_rows
from pca_gpu.passes.steps import Step, through
from pca_gpu.sources.base import ColumnReadable, InMemory, Rereadable, Source
from pca_gpu.sources.wide_integers import EXACT_UP_TO, is_wide
from pca_gpu.sources.wrappers import Wrapper

COPIED_BLOCK_BYTES = 16 << 20  # small enough that the allocator recycles the copies that steps make
SAMPLE_ROWS = 1024  # for the control limits; they give a distance's variance to about 10%
SAMPLE_BYTES = 16 << 20
GOLDEN_RATIO = (1 + 5**0.5) / 2  # the fractions of its multiples have no period


@dataclass
class Rows:
    """An input as the arithmetic sees it. An executor runs each pass over it."""

    source: Source
    steps: list[Step]
    backend_for: Callable[[Source], Backend]  # it must pickle, since each partition chooses its own
    progress_label: str | None = None  # it may have a place for the number of the pass
    is_whole: bool = True  # False for one partition of a larger input
    n_rows_before: int = 0  # that the model has had, if these are a batch to add to it
    n_passes: int = field(default=0, init=False)
    worker_device: str | None = field(default=None, init=False)  # a GPU, if any partition used one
    _kinds: set[str] = field(default_factory=set, init=False)  # of the dtypes of the blocks that were counted
    _readers: list[Any] = field(default_factory=list, init=False)

    @cached_property
    def backend(self) -> Backend:
        return self.backend_for(self.source)

    @property
    def device(self) -> str:
        """Where the passes ran."""
        return self.worker_device or self.backend.name

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the values read so far. A table of integers calls itself float64, in case it has gaps."""
        are_integers = bool(self._kinds) and self._kinds <= {"i", "u"}
        return np.dtype(np.int64) if are_integers and self.source.dtype == np.float64 else self.source.dtype

    @property
    def n_expected(self) -> int:
        """About how many rows the model will have had after these."""
        return self.n_rows_before + (self.source.expected_rows or 0)

    @property
    def row_bytes(self) -> float:
        """The size of a row where it is largest, before or after any step."""
        return max(8, self.source.row_bytes, *(step.row_bytes(self.source) for step in self.steps))

    @property
    def are_copied(self) -> bool:
        return any(step.copies for step in self.steps)

    @property
    def are_on_device(self) -> bool:
        """Whether the GPU that does the arithmetic holds them already, and so reads them in place."""
        return self.source.device != "cpu" and self.source.device == self.backend.name

    def block_rows(self, small: bool = False) -> int:
        """How many rows to hand to the back end at a time. Blocks that will be copied should be `small`."""
        source = self.source
        backend = self.backend
        if self.are_on_device and source.density is None and not small:
            return max(1, MOST_CELLS // source.n_features)
        if not small:
            return max(1, int(backend.block_bytes // max(8, source.row_bytes)))
        most_bytes = COPIED_BLOCK_BYTES if backend.name == "cpu" else backend.panel_bytes
        return max(1, int(min(backend.block_bytes, most_bytes) // self.row_bytes))

    @contextmanager
    def active(self) -> Iterator[None]:
        """The context in which to work on blocks."""
        with self.source.owner.active(), self.backend.active():
            yield

    @contextmanager
    def reading(self) -> Iterator[None]:
        """One pass of a fit. If its sums meet a value that is not finite, this says where that is."""
        self.n_passes += 1
        try:
            yield
        except NotFiniteError:
            if not self.is_whole and not isinstance(self.source, Rereadable):
                raise  # the pass over the whole input may still be able to look
            self._find_bad_value()
            raise ValueError("The values are too large to add up in float64. Divide the data by a constant.") from None
        finally:
            while self._readers:  # a traceback would keep a reader and its thread alive
                reader = self._readers.pop()
                if hasattr(reader, "close"):
                    reader.close()

    def stored_blocks(self, max_rows: int) -> Iterator[Block]:
        """The source's own blocks, for whoever copies them or hands them on to other `Rows`."""
        return self._watched(self.source.blocks(max_rows), self.source.expected_rows, "rows")

    def counted_blocks(self, max_rows: int | None = None) -> Iterator[Block]:
        """The stored blocks, after the last of which the steps are told how many rows there were."""
        n_rows = 0
        for block in self.stored_blocks(max_rows or self.block_rows()):
            n_rows += len(block)
            self._kinds.add(block.values.dtype.kind)
            yield block
        self.finish(n_rows)

    def blocks(self, max_rows: int | None = None) -> Iterator[Block]:
        """Every row, after the steps."""
        for block in self.counted_blocks(max_rows or self.block_rows(small=self.are_copied)):
            yield self.stepped(block.on_host() if self.backend.name == "cpu" else block)

    def stepped(self, stored: Block) -> Block:
        return through(self.steps, stored, self.source, self.backend)

    def kept_blocks(self) -> Iterator[Block]:
        """Only the rows that the steps keep. No block is empty."""
        for block in self.blocks():
            block = only_kept(block)
            if len(block):
                yield block

    def stored_column_blocks(self, max_columns: int) -> Iterator[Block]:
        """The blocks of the source's transpose, for `Columns`, which applies the steps to them."""
        assert isinstance(self.source, ColumnReadable)
        return self._watched(self.source.column_blocks(max_columns), self.source.n_features, "columns")

    def sample(self, n_rows: int) -> Array:
        """About so many rows, dense and on the host, after the steps that treat all rows alike."""
        assert isinstance(self.source, Rereadable)
        steps = [adapted for step in self.steps if (adapted := step.for_samples())]
        return through(steps, Block(self.source.sample(n_rows)), self.source).values

    def sample_of(self, stepped: Block, kept: Block, n_expected: int | None) -> RowSample:
        """A copy of a block's share of the `RowSample` of about `n_expected` rows. None asks for no sample."""
        if n_expected is None:
            return NO_SAMPLE
        size = int(min(SAMPLE_ROWS, min(SAMPLE_BYTES, self.backend.memory / 16) // self.row_bytes))
        count = min(len(kept), ceil(size * len(stepped) / max(n_expected, stepped.rows.stop)))
        if not count:
            return NO_SAMPLE
        values, chosen = self.backend.copy_of_rows(kept.values, _scattered(len(kept), count))
        weights = (np.ones(len(chosen)) if kept.weights is None else kept.weights[chosen]) * (len(kept) / len(chosen))
        part = Block(values, weights=weights, empty=kept.empty)
        return RowSample((part if self.is_whole else part.on_host(),), size)

    def finish(self, n_rows: int) -> None:
        """Tell the steps how many rows the whole input has."""
        if self.is_whole:
            for step in self.steps:
                step.finish(n_rows)

    def _watched(self, blocks: Iterator[Block], total: int | None, unit: str) -> Iterator[Block]:
        """`blocks`, with a progress bar if one is wanted. `reading` closes both."""
        self._readers.append(blocks)
        if self.progress_label:
            self._readers.append(tracked(blocks, total, self.progress_label.format(self.n_passes), unit))
        return self._readers[-1]

    def _find_bad_value(self) -> None:
        if isinstance(self.source, Rereadable):
            for block in self.blocks(self.block_rows(small=True)):
                if block.gaps is None:  # otherwise a step has looked already
                    incomplete_rows(block, self.source, allow_nan=False)


@lru_cache(maxsize=16)
def _scattered(n_rows: int, count: int) -> NDArray[np.intp]:
    """One row from each of `count` equal stretches. A fixed stride could keep step with a cycle in the data."""
    edges = np.arange(count + 1) * n_rows // count
    return edges[:-1] + (np.arange(count) * GOLDEN_RATIO % 1 * np.diff(edges)).astype(np.intp)


def only_kept(block: Block) -> Block:
    return block if block.keep is None else only_rows(block, block.keep)


class KeptRows(Wrapper, Rereadable):
    """A copy of a source of known length, on the device of its back end. The steps have yet to run."""

    def __init__(self, rows: Rows) -> None:
        super().__init__(rows.source)
        assert self.n_rows is not None
        self.device = rows.backend.name
        self.bytes_per_second = float("inf")
        if isinstance(rows.source, ColumnReadable) and rows.source.prefers_columns:
            columns = rows.stored_column_blocks(max(1, rows.block_rows() * self.n_features // self.n_rows))
            (transposed,) = rows.backend.keep(columns, self.n_features, self.dtype, dense=True)
            self._blocks = [Block(transposed.values.T)]
        else:
            blocks = map(self._unrounded, rows.stored_blocks(rows.block_rows()))
            self._blocks = rows.backend.keep(blocks, self.n_rows, self.dtype, dense=self.density is None)

    def _unrounded(self, block: Block) -> Block:
        """The block, unless the copy would round huge integers. That matters only if they are huge in every row."""
        is_converted = is_wide(block.values.dtype) and not is_wide(self.dtype)
        if is_converted and (np.abs(to_dense(block.values[:1]).astype(float)) > EXACT_UP_TO / 2).any():
            raise OverflowError
        return block

    def blocks(self, max_rows: int) -> Iterator[Block]:
        for block in self._blocks:
            yield from block.pieces(max_rows)


class KeptMatrix(KeptRows, InMemory):
    """A copy of a dense source, which is one array."""

    def __init__(self, rows: Rows) -> None:
        super().__init__(rows)
        self.matrix = self._blocks[0].values


def kept_on_device(rows: Rows) -> KeptRows:
    return KeptMatrix(rows) if rows.source.density is None else KeptRows(rows)

"""Cutting an input into runs of consecutive rows, and putting them together again."""

import math
from collections.abc import Generator, Iterable, Sequence
from dataclasses import replace

from pca_gpu._util.threads import thread_count
from pca_gpu.core.blocks import Block

BLOCK_BYTES = 32 * 2**20  # read at a time: enough to hide the fixed cost of a block
LARGEST_BLOCK_BYTES = 128 * 2**20  # read at a time from a GPU, or to take a tall chunk whole
SMALL_BYTES = 2**20  # an input this small is not worth a thread that reads ahead
SAMPLED_RUNS = 4


def sampled_runs(total: int, wanted: int, n_runs: int = SAMPLED_RUNS) -> list[slice]:
    """A few evenly spread runs that hold about `wanted` of `total` rows."""
    stride = max(1, math.ceil(total / n_runs))
    length = min(stride, math.ceil(wanted / n_runs))
    return [slice(start, start + length) for start in range(0, total or 1, stride)]


def rows_at_once(usual: float, max_rows: int) -> int:
    """The `usual` number for two threads and more for more threads, but no more than the caller takes."""
    return max(1, min(int(usual * max(1, thread_count() / 2)), max_rows))


def whole_chunks(wanted: int, chunk: int, line_bytes: float) -> int:
    """About `wanted` rows or columns in whole chunks, so that each is unpacked once, unless one is too tall to hold."""
    if chunk > wanted:
        return max(wanted, min(chunk, int(LARGEST_BLOCK_BYTES // line_bytes)))
    return wanted - wanted % chunk


def staggered(n_rows: int) -> int:
    """A length for columns that lie end to end. At a round one they would all compete for the same cache lines."""
    is_round = n_rows > 0 and n_rows % 256 == 0
    return n_rows + 16 if is_round else n_rows


def total_rows(counts: Sequence[int | None]) -> int | None:
    """The sum, if all are known."""
    return None if None in counts else sum(filter(None, counts))


def in_one_run(blocks: Iterable[Block]) -> Generator[Block, None, None]:
    """The blocks, numbered as the rows of one input."""
    start = 0
    for block in blocks:
        yield replace(block, start=start)
        start += len(block)

"""Threads that each run one job on their parts of all the blocks."""

import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from pca_gpu.backends.cpu.team import Team
from pca_gpu.core.arrays import Block
from pca_gpu.passes.executors import dealt
from pca_gpu.sources import as_source

WIDTH = 400
LENGTHS = [10, 9_000, 0, 3_000, 20_000, 7]  # which are split among different numbers of threads


def numbered_blocks():
    """Each row holds its number. All blocks are in one buffer, as a reader's may be."""
    buffer = np.empty((max(LENGTHS), WIDTH), "f4")
    for start, length in zip(np.cumsum([0, *LENGTHS]), LENGTHS, strict=False):
        buffer[:length] = np.arange(start, start + length)[:, None]
        yield Block(buffer[:length], start)


def run(task, blocks):
    with Team() as team:
        return dealt(as_source(np.empty((0, WIDTH))), blocks, task, 4, team)


def numbers_seen(parts):
    seen = []
    for block in parts.blocks(1_000):
        assert_array_equal(block.values[:, -1], np.arange(block.start, block.start + len(block)))
        seen.extend(block.values[:, 0])
    return seen


def test_each_row_goes_to_one_thread_and_always_the_same():
    results = run(numbers_seen, numbered_blocks())
    assert len(results) == 4
    assert sorted(np.concatenate(results)) == list(range(sum(LENGTHS)))
    assert run(numbers_seen, numbered_blocks()) == results


def test_no_rows_give_one_result():
    assert run(numbers_seen, iter([])) == [[]]


@pytest.mark.parametrize("bad_rows", [[15], [8_000], [31_000, 20_000], [32_016]])
def test_the_first_error_is_raised_and_ends_every_thread(bad_rows):
    def refuse(parts):
        for block in parts.blocks(1_000):
            for row in set(bad_rows).intersection(block.values[:, 0]):
                raise ValueError(f"row {row:.0f}")

    n_threads = threading.active_count()
    with pytest.raises(ValueError, match=f"row {min(bad_rows)}"):
        run(refuse, numbered_blocks())
    assert threading.active_count() == n_threads


def test_a_reader_runs_on_the_calling_thread_and_may_fail():
    def failing():
        for block in numbered_blocks():
            assert threading.current_thread() is caller
            yield block
        raise KeyboardInterrupt

    caller = threading.current_thread()
    n_threads = threading.active_count()
    with pytest.raises(KeyboardInterrupt):
        run(numbers_seen, failing())
    assert threading.active_count() == n_threads

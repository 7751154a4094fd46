"""Where a pass runs: on this thread, on a team of threads, or on the workers that hold the partitions of a cluster.

A job is a function of `Rows`, and is the same for all three. Within one job the back end may use threads of its own,
or a CUDA stream. Jobs and their results must pickle.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any

import numpy as np

from pca_gpu._util.threads import Result, on_all_threads, on_one_thread, thread_count
from pca_gpu.backends import open_backend
from pca_gpu.backends.base import Backend
from pca_gpu.backends.cpu.team import Team, result_of, split
from pca_gpu.core.arrays import Array, Block
from pca_gpu.passes.rows import COPIED_BLOCK_BYTES, Rows
from pca_gpu.passes.steps import Step
from pca_gpu.sources.base import Partitioned, Source
from pca_gpu.sources.wrappers import Partition, Resumed

PassJob = Callable[[Rows], Result]
Merge = Callable[[Result, Result], Result]
COPIES_PER_THREAD = 4  # of a block, while the steps work on it


def reduce(
    rows: Rows, job: PassJob[Result], merge: Merge[Result], state_bytes: int = 0, is_serial: bool = False
) -> Result:
    """One pass, whose results are merged in a fixed order.

    `state_bytes` is the memory that one job needs. If the job `is_serial`, or the steps copy, it runs on many threads.
    A job with a state is then given rows from all over the input. Any other has its results merged in the rows' order.
    """
    if isinstance(rows.source, Partitioned):
        return _on_cluster(rows, job, merge)
    with rows.active(), rows.reading():
        n_threads = _threads_for_steps(rows, state_bytes) if rows.are_copied or is_serial else 1
        if n_threads == 1:
            return job(rows)
        with Team() as team:
            if state_bytes:
                task = _task_for_thread(rows, job, n_threads)
                return team.reduce(merge, dealt(rows.source, rows.counted_blocks(), task, n_threads, team))
            return _block_by_block(rows, job, merge, n_threads, team)


def map_rows(rows: Rows, job: PassJob[Array], n_columns: int, dtype: np.dtype) -> Any:
    """The rows that `job` gives, one for each row, as the kind of array that the input was."""
    source = rows.source
    if isinstance(source, Partitioned):
        return source.map_rows(_Task(job, rows.steps, rows.backend_for), n_columns, dtype)
    with source.owner.active():
        return source.owner.hand_back(job(rows))


def map_blocks(rows: Rows, job: PassJob[Iterator[Block]], n_columns: int) -> Iterator[Block]:
    """The blocks that `job` gives, in order. From a cluster only these come here, and not its rows."""
    if isinstance(rows.source, Partitioned):
        return rows.source.map_blocks(_Task(partial(_listed, job), rows.steps, rows.backend_for), n_columns)
    return job(rows)


def _threads_for_steps(rows: Rows, state_bytes: int = 0) -> int:
    """How many host threads can each hold copies of their own rows, and some state."""
    if rows.backend.name != "cpu" or rows.source.device != "cpu":
        return 1
    thread_bytes = COPIES_PER_THREAD * COPIED_BLOCK_BYTES + state_bytes
    return max(1, min(thread_count(), rows.backend.memory // thread_bytes))


def _each_part(rows: Rows, block: Block, job: PassJob[Result], n_threads: int, team: Team) -> list[Result]:
    """Split a stored block among threads, so that the steps run in parallel too."""
    task = _task_for_thread(rows, job, n_threads)
    return team.map(task, [Partition.of_block(rows.source, part) for part in split(block, n_threads) or [block]])


def in_parts(rows: Rows, block: Block, job: PassJob[None]) -> None:
    """Run `job` on the rows of one stored block: on a team of threads where the host does the work."""
    n_threads = _threads_for_steps(rows)
    if n_threads > 1:
        with Team() as team:
            _each_part(rows, block, job, n_threads, team)
    else:
        job(Rows(Partition.of_block(rows.source, block), rows.steps, lambda _: rows.backend, is_whole=False))


@dataclass(frozen=True)
class _Task:
    """A job as one partition runs it: on one thread, and with no progress bar."""

    job: PassJob[Any]
    steps: list[Step]
    backend_for: Callable[[Source], Backend]

    def __call__(self, partition: Source) -> Any:
        return on_one_thread(self._run, Rows(partition, self.steps, self.backend_for, is_whole=False))

    def _run(self, rows: Rows) -> Any:
        with rows.active(), rows.reading():
            return self.job(rows)


def _task_for_thread(rows: Rows, job: PassJob[Any], n_threads: int) -> _Task:
    backend = rows.backend
    return _Task(job, rows.steps, lambda _: open_backend("cpu", backend.memory // n_threads, backend.compiled))


def _block_by_block(rows: Rows, job: PassJob[Result], merge: Merge[Result], n_threads: int, team: Team) -> Result:
    total: list[Result] = []  # empty until there is a result, which is then its one item
    for block in rows.counted_blocks():
        total = [team.reduce(merge, total + _each_part(rows, block, job, n_threads, team))]
    if total:
        return total[0]
    no_rows = Block(np.empty((0, rows.source.n_features)))
    return _each_part(rows, no_rows, job, 1, team)[0]


def _on_cluster(rows: Rows, job: PassJob[Result], merge: Merge[Result]) -> Result:
    assert isinstance(rows.source, Partitioned)
    rows.n_passes += 1
    if any(step.counts_rows for step in rows.steps):
        rows.source = rows.source.counted()
        rows.finish(rows.source.n_rows or 0)
    task = _Task(partial(_with_device, job), rows.steps, rows.backend_for)
    result, rows.worker_device = rows.source.reduce(task, partial(_merge_with_devices, merge))
    return result


def _listed(job: PassJob[Iterator[Block]], rows: Rows) -> list[Block]:
    return list(job(rows))


def _with_device(job: PassJob[Result], rows: Rows) -> tuple[Result, str]:
    return job(rows), rows.device


def _merge_with_devices(merge: Merge[Any], first: tuple[Any, str], second: tuple[Any, str]) -> tuple[Any, str]:
    """The merged results, and a GPU if either used one."""
    results, devices = zip(first, second, strict=True)
    return merge(*results), devices[1] if devices[0] == "cpu" else devices[0]


def dealt(
    whole: Source, blocks: Iterator[Block], task: Callable[[Source], Result], n_threads: int, team: Team
) -> list[Result]:
    """The result of `task` on each thread's parts. This thread reads the blocks, and takes the first part of each.

    Each thread runs one task for the whole pass. A task that keeps a large state, such as a scatter matrix, would spend
    most of its time on making and merging that if it started again for each block. A thread's parts are not
    consecutive, and count their rows in the whole.
    """
    followers: list[_Follower] = []

    def own_parts() -> Iterator[Block]:
        while (block := on_all_threads(next, blocks, None)) is not None:
            own, *others = split(block, n_threads) or [block]
            while len(followers) < len(others):
                follower = _Follower()
                followers.append(follower)  # first, so that even after Ctrl-C it is told to end
                team.start(len(followers) - 1, partial(task, Resumed(whole, follower.parts())), follower.replies)
            for follower, part in zip(followers, others, strict=False):
                follower.give(part)
            yield own
            for follower in followers[: len(others)]:  # a block is valid only until the next is read
                follower.wait()

    try:
        own_result = task(Resumed(whole, own_parts()))
    finally:
        for follower in followers:
            follower.give(None)
    return [own_result, *(follower.wait() for follower in followers)]


class _Follower:
    """The way to another thread that runs the task, and the way back."""

    def __init__(self) -> None:
        self._inbox: SimpleQueue[Block | None] = SimpleQueue()
        self.replies: SimpleQueue[Any] = SimpleQueue()

    def give(self, part: Block | None) -> None:
        """Hand it a part, or None to end the task."""
        self._inbox.put(part)

    def wait(self) -> Any:
        """Wait until it is done with the latest part, or after the end for its result. Raise any error that it met."""
        return result_of(self.replies)

    def parts(self) -> Iterator[Block]:
        while (part := self._inbox.get()) is not None:
            yield part
            self.replies.put((None, None))  # no result, and no error

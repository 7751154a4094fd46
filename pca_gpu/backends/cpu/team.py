"""Our own threads: sharing rows out among them, and adding up the Gram matrices that they fill."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from math import ceil, sqrt
from queue import SimpleQueue
from typing import Any

import numpy as np
from scipy.sparse import issparse

from pca_gpu._util.threads import Result, on_one_thread, serial_blas
from pca_gpu.backends.cpu.plain import is_small
from pca_gpu.core.arrays import Block, Floats

SPARSE_COST = 8  # of a stored entry, in dense cells
# Other costs, as the number of arithmetic operations that take as long:
READ_OPERATIONS = 50  # reading a cell
SHARE_OPERATIONS = 2e7  # handing a thread its share of the rows
STATE_OPERATIONS = 6  # making and merging a byte of a thread's state
BAND_ROWS = 128  # of the Gram matrices, which stay in the cache while they are added up and mirrored
BANDS_PER_THREAD = 4  # the fewest, over all the matrices, that are worth a thread
ABOVE_DIAGONAL = ~np.tri(BAND_ROWS, dtype=bool)


def split(block: Block, most: int, state_bytes: int = 0, cell_operations: float | None = None) -> list[Block]:
    """The block in at most `most` equal parts.

    The time is ``work / n_parts + overhead * n_parts``, which is least at the square root of their ratio. Unless
    `cell_operations` says otherwise, the work is taken to be a Gram matrix.
    """
    n_rows, n_features = block.values.shape
    if is_small(block.values):
        return list(block.pieces(max(1, n_rows)))
    cells = n_rows * n_features
    if issparse(block.values):
        cells = min(cells, SPARSE_COST * block.values.nnz)
    work = cells * (READ_OPERATIONS + (cell_operations or n_features))
    overhead = SHARE_OPERATIONS + STATE_OPERATIONS * state_bytes
    n_parts = min(most, max(1, round(sqrt(work / overhead))))
    return list(block.pieces(ceil(n_rows / n_parts)))


class Team:
    """Threads that start when first needed, and are all gone when the outermost ``with`` block ends."""

    def __init__(self) -> None:
        self._workers: list[tuple[threading.Thread, SimpleQueue[Any]]] = []
        self._depth = 0

    def __enter__(self) -> "Team":
        self._depth += 1
        return self

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._dismiss()

    def _dismiss(self) -> None:
        for _thread, inbox in self._workers:
            inbox.put(None)
        while self._workers:
            thread, _inbox = self._workers.pop()
            if thread.is_alive():
                thread.join()

    def map(self, function: Callable[..., Result], *arguments: Sequence[Any]) -> list[Result]:
        """Call `function` on each set of arguments, each call in a thread of its own. This thread takes the first."""
        calls = [partial(function, *call) for call in zip(*arguments, strict=False)]
        if len(calls) <= 1:
            return [call() for call in calls]
        replies: list[SimpleQueue[Any]] = [SimpleQueue() for _ in calls[1:]]  # Ctrl-C can leave a Future locked
        with serial_blas():
            try:
                for place, call in enumerate(calls[1:]):
                    self.start(place, call, replies[place])
                return [calls[0](), *map(result_of, replies)]
            except BaseException:
                self._dismiss()  # the others may be using buffers that the caller is about to free
                raise

    def start(self, place: int, call: Callable[[], Any], reply: SimpleQueue[Any]) -> None:
        """Have the thread at this place make a call, for which `result_of(reply)` then waits."""
        if place == len(self._workers):
            inbox: SimpleQueue[Any] = SimpleQueue()
            thread = threading.Thread(target=on_one_thread, args=(_serve, inbox), name=f"pca_gpu_{place}", daemon=True)
            self._workers.append((thread, inbox))  # first, as Ctrl-C often lands in `start`
            thread.start()
        self._workers[place][1].put((call, reply))

    def reduce(self, merge: Callable[[Result, Result], Result], items: list[Result]) -> Result:
        """Merge neighbours, side by side, until one is left."""
        while len(items) > 1:
            unpaired = items[-1:] if len(items) % 2 else []
            items = self.map(merge, items[::2], items[1::2]) + unpaired
        return items[0]


def _serve(inbox: SimpleQueue[Any]) -> None:
    for call, reply in iter(inbox.get, None):
        try:
            reply.put((call(), None))
        except BaseException as error:
            reply.put((None, error))
        del call, reply  # or an idle thread would keep its rows alive


def result_of(reply: SimpleQueue[Any]) -> Any:
    """Wait for a call from `Team.start`, and return its result or raise its error."""
    result, error = reply.get()
    if error is not None:
        raise error
    return result


def symmetric_sum(grams: Sequence[Floats], total: Floats, team: Team) -> Floats:
    """Fill `total`, which may be the first of `grams`, with the sum of their lower triangles and its mirror image."""
    size = len(total)

    @np.errstate(all="ignore")
    def fill(tops: Sequence[int]) -> None:
        """Add up the bands of rows that start at `tops`, as far as the diagonal, and mirror them above it."""
        for top in tops:
            end = min(top + BAND_ROWS, size)
            band = total[top:end, :end]
            band[...] = grams[0][top:end, :end]
            for gram in grams[1:]:
                band += gram[top:end, :end]
            np.copyto(band[:, top:], band[:, top:].T, where=ABOVE_DIAGONAL[: end - top, : end - top])
            total[:top, top:end] = band[:, :top].T

    tops = range(0, size, BAND_ROWS)
    n_threads = max(1, min(len(grams), len(tops), len(tops) * len(grams) // BANDS_PER_THREAD))
    team.map(fill, [tops[thread::n_threads] for thread in range(n_threads)])
    return total

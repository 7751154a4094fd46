"""Adding batches to a fit. Short ones are gathered first, because each update touches all d x d cells of the state."""

from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from pca_gpu.backends import open_backend
from pca_gpu.backends.base import LARGEST_GATHERED, RowBuffer
from pca_gpu.backends.cpu.plain import SMALL_CELLS
from pca_gpu.core.accuracy import accuracy_for
from pca_gpu.core.arrays import Floats, Matrix, device_of, on_device, rows_at, to_host, unpacked
from pca_gpu.core.options import Options
from pca_gpu.fitting.held import with_rows
from pca_gpu.fitting.state import Fit
from pca_gpu.sources.base import InMemory, Source
from pca_gpu.sources.memory.array import ArraySource

LEAST_ROWS = 2048  # in a buffer; or as many as there are features
USUAL_CELLS = 4 * SMALL_CELLS  # so that even half a buffer goes to the compiled kernels
BATCHES_FOR_A_GPU = 128  # an update there takes about a hundred calls, so it should serve many batches


class _Parts(NamedTuple):
    counted: Fit
    buffer: RowBuffer | None = None
    n_waiting: int = 0  # the buffer's first rows


class BatchedFit:
    """A fit, and rows that wait to be added to it. Adding gives a new object, so a failure leaves this one whole."""

    def __init__(self, counted: Fit, buffer: RowBuffer | None = None, n_waiting: int = 0) -> None:
        self._parts = _Parts(counted, buffer, n_waiting)  # one value, so that no thread sees half of a change

    @property
    def fit(self) -> Fit:
        """Of all the rows. Any that were waiting are added now, and their buffer is let go."""
        counted, buffer, n_waiting = self._parts
        if buffer is None:
            return counted
        try:
            self._parts = _Parts(_with_array(counted, buffer.filled()[:n_waiting]))
        except ValueError:
            if buffer.is_checked:
                raise
            self._add_good_rows(buffer)
        return self._parts.counted

    def _add_good_rows(self, buffer: RowBuffer) -> None:
        """Add the waiting batches one by one, less the rows that are refused, and then report those.

        The caller may no longer have these batches, so refusing a whole one would lose its good rows too.
        """
        counted, _, n_waiting = self._parts
        batches = [buffer.rows[start:end] for start, end in pairwise(buffer.ends) if end <= n_waiting]
        refusals = []
        n_left_out = 0
        for number, rows in enumerate(batches):
            try:
                counted = _with_array(counted, rows)
            except ValueError as error:
                refusals.append(f"In the batch given {len(batches) - number} before this call: {error}")
                n_left_out += len(rows)
                good = _good_rows(rows, counted.options)
                with suppress(ValueError):  # no row is left, or something else is wrong with them
                    counted = _with_array(counted, good)
                    n_left_out -= len(good)
        self._parts = _Parts(counted)
        if refusals:
            raise ValueError(
                f"{n_left_out:,} row(s), in {len(refusals)} of the last {len(batches)} batches, had a bad value and "
                "were left out. All the other rows count, so do not give those batches again. Batches on a GPU are "
                f"checked late, to spare a wait. This call was not at fault and did nothing: repeat it. {refusals[0]}"
            ) from None

    def with_batch(self, source: Source, options: Options, weights: Floats | None) -> "BatchedFit":
        if weights is None and isinstance(source, InMemory) and self._can_wait(source.matrix, options):
            with source.owner.active():
                gathered = self._with_waiting(source.matrix)
            if gathered:
                if not source.owner.shares_stream and gathered._parts.buffer:
                    gathered._parts.buffer.filled()  # after which the owner may reuse the batch's memory
                return gathered
        return BatchedFit(with_rows(self.fit, source, options, weights))

    def _can_wait(self, rows: Matrix, options: Options) -> bool:
        """Nothing may wait that would be refused later, except for its values on a GPU."""
        fit = self._parts.counted
        return (
            (isinstance(rows, np.ndarray) or on_device(rows))
            and len(rows) > 0
            and (":" not in options.device or device_of(rows) in ("cpu", options.device))
            and fit.totals is not None
            and options == fit.options
            and options.matmul_precision != "float32"
            and not (options.preprocessing and (options.preprocessing.takes_counts or options.preprocessing.clip))
            and accuracy_for(rows.dtype).is_single == fit.accuracy.is_single
        )

    def _with_waiting(self, rows: Matrix) -> "BatchedFit | None":
        """None if the rows are too many to be worth it, or have a value that needs a closer look."""
        counted, buffer, n_waiting = self._parts
        # A copy of the estimator, or a batch that was refused, may have used the buffer's next rows.
        if buffer is None or buffer.n_used != n_waiting or not buffer.takes(rows):
            del buffer  # so that its memory can serve the next
            counted = self.fit
            n_waiting = 0
            buffer = _new_buffer(counted, rows)
        if buffer is None or not buffer.append(rows):
            return None
        return BatchedFit(counted, buffer, n_waiting + len(rows))


def _with_array(fit: Fit, rows: Matrix) -> Fit:
    return with_rows(fit, ArraySource(rows), fit.options, None)


def _good_rows(rows: Matrix, options: Options) -> Matrix:
    """A copy of the rows on a GPU that have no infinite or huge value, nor a gap unless gaps are allowed."""
    with rows.device:
        sizes = abs(unpacked(rows).astype(np.float64))
        is_bad = sizes >= LARGEST_GATHERED if options.gaps.allows_gaps else ~(sizes < LARGEST_GATHERED)
        return rows_at(rows, np.flatnonzero(~to_host(is_bad.any(axis=1))))


def rows_for_a_gpu(batch_rows: int, row_bytes: int, most_bytes: int) -> int:
    return min(BATCHES_FOR_A_GPU * batch_rows, most_bytes // row_bytes)


def _new_buffer(fit: Fit, rows: Matrix) -> RowBuffer | None:
    """Room for batches like `rows`, on their device. None if it would not hold two of them."""
    backend = open_backend(device_of(rows), fit.options.memory_limit)
    usual_cells = min(USUAL_CELLS, backend.panel_bytes // rows.itemsize)
    n_rows = max(LEAST_ROWS, fit.n_features, usual_cells // fit.n_features)
    if fit.plan.device != "cpu":
        n_rows = max(n_rows, rows_for_a_gpu(len(rows), fit.n_features * rows.itemsize, backend.panel_bytes))
    return backend.new_buffer(rows, n_rows) if 2 * len(rows) <= n_rows else None

"""Counting what the pretended GPU is asked to do.

A launch is taken to read or write each byte of its arrays once, so the counts are those of a card with ideal caches.
"""

from collections import Counter
from math import ceil

import numpy as np

REDUCTIONS = ("sum", "mean", "max", "min", "any", "all", "argmax")
TILE = 128  # the side of the part of a product that one multiprocessor takes at a time


class Ledger(Counter):
    """Launches, array operations, copies, allocations and waits; bytes up, down and of device memory; the operations
    of matrix products, under their operands' dtype; and the bytes that sparse products gather.

    `kernels` has what a card would have compiled since the stand-in was installed: our own kernels and CuPy's, each
    with the types and layouts that make it a variant. `clear` leaves those.
    """

    largest_download = 0

    def __init__(self):
        super().__init__()
        self.kernels = set()

    @property
    def reductions(self):
        """The kernels for which CuPy may compile CUB, which takes over a second each."""
        return {kernel for kernel in self.kernels if kernel[0] in REDUCTIONS}

    def compiled_by_cupy(self, name, operands):
        """CuPy has a variant for each mix of dtypes, and for each number of axes that it cannot merge into one."""
        arrays = [operand for operand in operands if isinstance(operand, np.ndarray)]
        shape = max((array.shape for array in arrays), key=np.prod, default=())
        are_flat = [array.flags.c_contiguous and array.shape == shape for array in arrays]
        layout = () if all(are_flat) else (len(shape), *are_flat)
        kinds = [str(getattr(each, "dtype", each if isinstance(each, np.dtype) else "scalar")) for each in operands]
        self.kernels.add((name.strip("_"), *kinds, *layout))

    @property
    def calls(self):
        return self["launches"] + self["array operations"] + self["copies"]

    @property
    def waits(self):
        return self["synchronisations"] + self["event waits"]

    def clear(self):
        super().clear()
        self.largest_download = 0

    def copied(self, direction, n_bytes):
        self["copies"] += 1
        self[direction] += n_bytes
        if direction == "bytes down":
            self.largest_download = max(self.largest_download, n_bytes)

    def array_operation(self, read, written):
        self["array operations"] += 1
        self["device bytes"] += _bytes(read) + _bytes(written)

    def product(self, left, right, out, n_processors):
        """A batch of them in cuBLAS."""
        self["launches"] += 1
        self[left.dtype.name] += 2 * out.size * left.shape[-1]
        read = max(left.nbytes, right.nbytes) if np.may_share_memory(left, right) else left.nbytes + right.nbytes
        self["device bytes"] += read + out.nbytes
        if left.dtype == np.int8:
            n_tiles = len(out) * ceil(out.shape[1] / TILE) * ceil(out.shape[2] / TILE)
            self["busy"] += n_tiles * left.shape[-1]
            self["busy or idle"] += ceil(n_tiles / n_processors) * n_processors * left.shape[-1]

    @property
    def fill(self):
        """The share of the multiprocessors that have a tile, over the time that integer products take."""
        return self["busy"] / self["busy or idle"]

    def kernel(self, name, launch):
        moved = _bytes(list(vars(launch).values()))
        if name == "round_digits" and launch.mode == 2:
            moved *= _share_corrected(launch)
        if name == "sparse_product":
            n_entries = int(launch.row_starts[-1] - launch.row_starts[0])
            self["gather"] += n_entries * int(launch.n_results) * launch.matrix.itemsize
        self["device bytes"] += moved


def _bytes(arrays):
    return sum(map(_bytes, arrays)) if isinstance(arrays, list | tuple) else np.ndim(arrays) and arrays.nbytes


def _share_corrected(launch):
    """A correcting launch works only on the groups of 16 columns in which a peak was beyond its step's range."""
    n_digits = launch.digits.shape[1] // 16 // ceil(launch.n_columns / 16)
    beyond = launch.peaks.view(np.float64) > launch.steps * 127 * 256.0 ** (n_digits - 1)
    return np.logical_or.reduceat(beyond, np.arange(0, launch.n_columns, 16), axis=1).mean()

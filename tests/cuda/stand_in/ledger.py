"""Counting what the pretended GPU is asked to do.

A launch is taken to read or write each byte of its arrays once, so the counts are those of a card with ideal caches.
"""

from collections import Counter

import numpy as np

SORT_TRAFFIC = 96  # bytes for each key of a radix sort with 64-bit indices
REDUCTIONS = ("sum", "mean", "max", "min", "any", "all", "argmax")
SECTOR = 32  # bytes that a scattered write costs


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

    def product(self, left, right, out):
        self["launches"] += 1
        self[left.dtype.name] += 2 * out.size * left.shape[-1]
        read = max(left.nbytes, right.nbytes) if np.may_share_memory(left, right) else left.nbytes + right.nbytes
        self["device bytes"] += read + out.nbytes

    def kernel(self, name, is_single, arguments):
        counts = {"device bytes": _bytes(list(vars(arguments).values()))}
        if name in _SPECIAL:
            counts |= _SPECIAL[name](arguments, "float32" if is_single else "float64")
        self.update(counts)


def _bytes(arrays):
    return sum(map(_bytes, arrays)) if isinstance(arrays, list | tuple) else np.ndim(arrays) and arrays.nbytes


def _is_given(pointer):
    return isinstance(pointer, np.ndarray)


def _narrow_gram(launch, real):
    tile = 32 // np.dtype(real).itemsize
    n_tiles = -(-int(launch.n_columns) // tile)
    return {real: launch.n_rows * n_tiles * (n_tiles + 1) * tile**2}


def _narrow_project(launch, real):
    return {real: 2 * launch.values.size * int(launch.n_results)}


def _centre(launch, real):
    """Each float64 instruction takes as long as a multiply-add, which is two operations."""
    instructions = 5 * _is_given(launch.offsets) or 3 * _is_given(launch.slabs)
    return {"float64": 2 * launch.values.size * (8 if _is_given(launch.roots) else instructions)}


def _observed_sums(launch, real):
    return {"float64": 2 * launch.values.size * 6}


def _round_digits(launch, real):
    """A correcting launch works only on the groups of 16 columns in which a peak was beyond its step's range."""
    moved = _bytes([launch.values, launch.digits, launch.sums])
    if launch.mode != 2:
        return {"device bytes": moved}
    beyond = launch.peaks.view(np.float64) > launch.steps * 127 * 256.0 ** (launch.n_digits - 1)
    groups = np.logical_or.reduceat(beyond, np.arange(0, launch.n_columns, 16), axis=1)
    return {"device bytes": groups.mean() * moved}


def _add_digits(launch, real):
    return {"device bytes": launch.products.nbytes / 2 + launch.gram.nbytes}  # the lower triangles


def _add_slabs(launch, real):
    return {"device bytes": launch.slabs.nbytes + 2 * launch.total.nbytes}


def _entry_bytes(launch):
    n_entries = int(launch.row_starts[-1] - launch.row_starts[0])
    return n_entries, n_entries * (launch.entries.itemsize + 4)


def _densify(launch, real):
    n_entries, read = _entry_bytes(launch)
    return {"device bytes": read + SECTOR * n_entries}


def _sparse_product(launch, real):
    n_entries, read = _entry_bytes(launch)
    n_terms = n_entries * int(launch.n_results)
    moved = read * -(-int(launch.n_results) // 16) + launch.matrix.nbytes + launch.out.nbytes
    return {"device bytes": moved, "gather": n_terms * launch.matrix.itemsize, real: 2 * n_terms}


_SPECIAL = {
    function.__name__[1:]: function
    for function in (
        _narrow_gram,
        _narrow_project,
        _centre,
        _observed_sums,
        _round_digits,
        _add_digits,
        _add_slabs,
        _densify,
        _sparse_product,
    )
}

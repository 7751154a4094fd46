"""NumPy's .npy files, which hold the results alone, in the shape of the input."""

from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.lib import format as npy_format

from pca_gpu.core.arrays import Block
from pca_gpu.core.grid import Grid
from pca_gpu.sinks.layout import Layout
from pca_gpu.sources.cubes.boxes import Arrangement, contiguous_runs


def write(path: Path, blocks: Iterable[Block], layout: Layout) -> None:
    arrangement = Arrangement(layout.rows, layout.columns or Grid.of_shape([len(layout.names)]))
    shape = arrangement.shape
    if layout.rows is None and arrangement.order[0] != 0:
        raise ValueError("A .npy file whose first axis is not the samples' needs their number in advance. Write .nc.")
    with path.open("wb") as file:
        _write_header(file, shape, layout.dtype)
        start = file.tell()
        for box, values in arrangement.placed(blocks):
            if layout.rows is None:
                shape = box[0].stop, *shape[1:]
            for cell, run in contiguous_runs(shape, box, np.ascontiguousarray(values)):
                file.seek(start + cell * run.itemsize)
                file.write(run.data)
        # NumPy pads a header so that the row count can grow in place.
        file.seek(0)
        _write_header(file, shape, layout.dtype)


def _write_header(file: BinaryIO, shape: tuple[int, ...], dtype: np.dtype) -> None:
    npy_format.write_array_header_1_0(file, {"descr": dtype.str, "fortran_order": False, "shape": shape})

"""NumPy's .npy files, which hold the results alone."""

from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.lib import format as npy_format

from pca_gpu.core.blocks import Block
from pca_gpu.sinks.layout import Layout


def write(path: Path, blocks: Iterable[Block], layout: Layout) -> None:
    n_rows = 0
    with path.open("wb") as file:
        _write_header(file, n_rows, layout)
        for block in blocks:
            file.write(np.ascontiguousarray(block.values).data)
            n_rows += len(block)
        # NumPy pads a header so that the row count can grow in place.
        file.seek(0)
        _write_header(file, n_rows, layout)


def _write_header(file: BinaryIO, n_rows: int, layout: Layout) -> None:
    header = {"descr": layout.dtype.str, "fortran_order": False, "shape": (n_rows, len(layout.names))}
    npy_format.write_array_header_1_0(file, header)

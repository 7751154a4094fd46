"""CSV and TSV: UTF-8 with a header, and each number in the fewest digits that read back exactly."""

import gzip
import io
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import polars as pl

from pca_gpu.core.blocks import Block
from pca_gpu.sinks.formulas import as_text, without_formulas
from pca_gpu.sinks.layout import Layout
from pca_gpu.sources.runs import Workers

# One thread turns this many bytes of numbers into text at a time. Wide rows take more, as each column has a fixed cost.
LEAST_PIECE_BYTES = 2**20
MOST_PIECE_BYTES = 2**23
PIECE_BYTES_PER_COLUMN = 2**14
GZIP_LEVEL = 1  # digits hardly shrink further at the slow levels


def write(path: Path, blocks: Iterable[Block], layout: Layout, separator: str, compressed: bool = False) -> None:
    layout = replace(layout, vector_column=None)

    def encode(numbered: tuple[int, Block]) -> Any:
        index, block = numbered
        frame = without_formulas(layout.frame(block))
        if index == 0:
            _check_flat(frame)
            frame = frame.rename(as_text)
        text = io.BytesIO()
        frame.write_csv(text, separator=separator, include_header=index == 0)
        # Gzip files can be joined end to end.
        return gzip.compress(text.getbuffer(), GZIP_LEVEL, mtime=0) if compressed else text.getbuffer()

    piece_bytes = min(LEAST_PIECE_BYTES + len(layout.names) * PIECE_BYTES_PER_COLUMN, MOST_PIECE_BYTES)
    pieces = enumerate(layout.pieces(blocks, piece_bytes))
    with path.open("wb") as file, Workers() as workers:
        while some := list(islice(pieces, workers.count)):
            file.writelines(workers.each(encode, some))


def _check_flat(frame: pl.DataFrame) -> None:
    for name, dtype in frame.schema.items():
        if dtype.is_nested() or dtype in (pl.Binary, pl.Duration, pl.Object):
            raise ValueError(f"Column {name!r} holds {dtype}, which a text file cannot carry. Write .parquet or .npy.")

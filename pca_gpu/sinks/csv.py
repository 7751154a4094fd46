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
from pca_gpu.sources.prefetch import Workers

PIECE_BYTES = 2**20  # of numbers, which one thread turns into text; more of wide rows, as each column has a fixed cost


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
        # Gzip files can be joined end to end. Digits hardly shrink further at the slow levels.
        return gzip.compress(text.getbuffer(), 1, mtime=0) if compressed else text.getbuffer()

    pieces = enumerate(layout.pieces(blocks, PIECE_BYTES * min(1 + len(layout.names) // 64, 8)))
    with path.open("wb") as file, Workers() as workers:
        while some := list(islice(pieces, workers.count)):
            file.writelines(workers.each(encode, some))


def _check_flat(frame: pl.DataFrame) -> None:
    for name, dtype in frame.schema.items():
        if dtype.is_nested() or dtype in (pl.Binary, pl.Duration, pl.Object):
            raise ValueError(f"Column {name!r} holds {dtype}, which a text file cannot carry. Write .parquet or .npy.")

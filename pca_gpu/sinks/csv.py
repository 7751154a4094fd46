"""CSV and TSV: UTF-8 with a header, and each number in the fewest digits that read back exactly."""

import gzip
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

from pca_gpu.blocks import Block
from pca_gpu.sinks.layout import Layout

PIECE_CELLS = 2**21


def write(path: Path, blocks: Iterable[Block], layout: Layout, separator: str, compressed: bool = False) -> None:
    layout, is_first = replace(layout, vector_column=None), True
    file: Any
    # Digits hardly shrink further at gzip's slow levels.
    with path.open("wb") as raw, gzip.GzipFile("", "wb", 1, raw, mtime=0) if compressed else nullcontext(raw) as file:
        for block in blocks:
            _check_flat(block.carried)
            for piece in block.pieces(max(1, PIECE_CELLS // len(layout.names))) if len(block) else [block]:
                layout.frame(piece).write_csv(file, separator=separator, include_header=is_first)
                is_first = False


def _check_flat(carried: pl.DataFrame | None) -> None:
    for name, dtype in carried.schema.items() if carried is not None else ():
        if dtype.is_nested() or dtype in (pl.Binary, pl.Duration, pl.Object):
            raise ValueError(f"Column {name!r} holds {dtype}, which a text file cannot carry. Write .parquet or .npy.")

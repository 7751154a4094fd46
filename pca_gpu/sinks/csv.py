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


def write(path: Path, blocks: Iterable[Block], layout: Layout, separator: str, compressed: bool = False) -> None:
    file: Any
    # Digits hardly shrink further at gzip's slow levels.
    with path.open("wb") as raw, gzip.GzipFile("", "wb", 1, raw, mtime=0) if compressed else nullcontext(raw) as file:
        for index, frame in enumerate(replace(layout, vector_column=None).frames(blocks)):
            if index == 0:
                _check_flat(frame)
            frame.write_csv(file, separator=separator, include_header=index == 0)


def _check_flat(frame: pl.DataFrame) -> None:
    for name, dtype in frame.schema.items():
        if dtype.is_nested() or dtype in (pl.Binary, pl.Duration, pl.Object):
            raise ValueError(f"Column {name!r} holds {dtype}, which a text file cannot carry. Write .parquet or .npy.")

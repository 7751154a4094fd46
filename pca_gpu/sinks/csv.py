"""CSV and TSV: UTF-8 with a header, and each number in the fewest digits that read back exactly."""

import gzip
import io
import re
import warnings
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import polars as pl

from pca_gpu.core.blocks import Block
from pca_gpu.sinks.layout import Layout
from pca_gpu.sources.prefetch import Workers

# What a spreadsheet would run: "=" anything, or a call or link after a sign. "-5", "+44 (0) 20" and "@name" are safe.
FORMULA = r"^\s*(?:=.|[-+@](?s:.*)(?:[A-Za-z]\w*\(|\|.*!))"
PIECE_BYTES = 2**20  # of numbers, which one thread turns into text; more of wide rows, as each column has a fixed cost


def write(path: Path, blocks: Iterable[Block], layout: Layout, separator: str, compressed: bool = False) -> None:
    layout = replace(layout, vector_column=None)

    def encode(numbered: tuple[int, Block]) -> Any:
        frame, is_first, text = layout.frame(numbered[1]), numbered[0] == 0, io.BytesIO()
        if is_first:
            _check_flat(frame)
            frame = frame.rename(lambda name: "'" * bool(re.match(FORMULA, name)) + name)
        _without_formulas(frame).write_csv(text, separator=separator, include_header=is_first)
        # Gzip files can be joined end to end. Digits hardly shrink further at the slow levels.
        return gzip.compress(text.getbuffer(), 1, mtime=0) if compressed else text.getbuffer()

    pieces = enumerate(layout.pieces(blocks, PIECE_BYTES * min(1 + len(layout.names) // 64, 8)))
    with path.open("wb") as file, Workers() as workers:
        while some := list(islice(pieces, workers.count)):
            file.writelines(workers.each(encode, some))


def _without_formulas(frame: pl.DataFrame) -> pl.DataFrame:
    """Put an apostrophe, the spreadsheets' mark of text, before each cell that one would run."""
    for name, dtype in frame.schema.items():
        if dtype in (pl.String, pl.Categorical, pl.Enum):
            text = frame[name].cast(pl.String)
            if (runs := text.str.contains(FORMULA)).any():
                warnings.warn(
                    f"Cells of {name!r} that a spreadsheet would run as formulas now start with an apostrophe. "
                    "A .parquet output keeps them unchanged.",
                    stacklevel=2,
                )
                frame = frame.with_columns(("'" + text).zip_with(runs.fill_null(False), text).alias(name))
    return frame


def _check_flat(frame: pl.DataFrame) -> None:
    for name, dtype in frame.schema.items():
        if dtype.is_nested() or dtype in (pl.Binary, pl.Duration, pl.Object):
            raise ValueError(f"Column {name!r} holds {dtype}, which a text file cannot carry. Write .parquet or .npy.")

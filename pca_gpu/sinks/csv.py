"""CSV and TSV: UTF-8 with a header, and each number in the fewest digits that read back exactly."""

import gzip
import re
import warnings
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

from pca_gpu.blocks import Block
from pca_gpu.sinks.layout import Layout

# What a spreadsheet would run: "=" anything, or a call or link after a sign. "-5", "+44 (0) 20" and "@name" are safe.
FORMULA = r"^\s*(?:=.|[-+@](?s:.*)(?:[A-Za-z]\w*\(|\|.*!))"


def write(path: Path, blocks: Iterable[Block], layout: Layout, separator: str, compressed: bool = False) -> None:
    file: Any
    # Digits hardly shrink further at gzip's slow levels.
    with path.open("wb") as raw, gzip.GzipFile("", "wb", 1, raw, mtime=0) if compressed else nullcontext(raw) as file:
        for index, frame in enumerate(replace(layout, vector_column=None).frames(blocks)):
            if index == 0:
                _check_flat(frame)
                frame = frame.rename(lambda name: "'" * bool(re.match(FORMULA, name)) + name)
            _without_formulas(frame).write_csv(file, separator=separator, include_header=index == 0)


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

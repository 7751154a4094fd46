"""CSV and TSV: UTF-8 with a header, numbers that read back exactly, and no text that a spreadsheet would run."""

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

from pca_gpu.core.arrays import Block
from pca_gpu.sinks.layout import Layout
from pca_gpu.sources.runs import Workers

# One thread turns this many bytes of numbers into text at a time. Wide rows take more, as each column has a fixed cost.
LEAST_PIECE_BYTES = 2**20
MOST_PIECE_BYTES = 2**23
PIECE_BYTES_PER_COLUMN = 2**14
GZIP_LEVEL = 1  # digits hardly shrink further at the slow levels
# Where decimal commas are usual, a spreadsheet starts a cell after any semicolon or line break, quoted or not.
_BREAKS = r";\t\r\n"
_PLAIN_NUMBER = r"(?:[\d.,]++(?:[eE][-+]?\d+)?%?|[\d ()]++|inf|[-+]*)"  # or a telephone number, or dashes
FORMULA = re.compile(
    rf"""(?<![^{_BREAKS}])
    (?=[^\S{_BREAKS}]*+"*+
      (?: =(?!\Z)
        | [-+](?!{_PLAIN_NUMBER}[ ]*+(?:[{_BREAKS}]|\Z))
        | @[^{_BREAKS}]*?[-+*/^&=(|!]  # but not a mention, such as @name
      )
    )""",
    re.VERBOSE,
)
# What polars can find quickly: every formula, and little else. It passes over a cell that is one negative number.
_SUSPECT = rf'(^|[{_BREAKS}])[\s"]*([=+@]|-[\d.]*[^\d.])'


def write(path: Path, blocks: Iterable[Block], layout: Layout, separator: str, compressed: bool = False) -> None:
    layout = replace(layout, vector_column=None)

    def encode(numbered: tuple[int, Block]) -> Any:
        index, block = numbered
        frame = _without_formulas(layout.frame(block))
        if index == 0:
            _check_flat(frame)
            frame = frame.rename(_as_text)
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


def _as_text(cell: str) -> str:
    """The cell with an apostrophe, the spreadsheets' mark of text, before each part that one would run."""
    return FORMULA.sub("'", cell)


def _without_formulas(frame: pl.DataFrame) -> pl.DataFrame:
    for name, dtype in frame.schema.items():
        if dtype not in (pl.String, pl.Categorical, pl.Enum):
            continue
        column = frame[name].cast(pl.String)
        suspects = column.filter(column.str.contains(_SUSPECT)).unique()
        guarded = {cell: _as_text(cell) for cell in suspects if FORMULA.search(cell)}
        if guarded:
            warnings.warn(
                f"Cells of {name!r} that a spreadsheet would run as formulas now have an apostrophe before them. "
                "A .parquet output keeps them unchanged.",
                stacklevel=2,
            )
            frame = frame.with_columns(column.replace(guarded))
    return frame

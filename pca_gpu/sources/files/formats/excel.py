"""A sheet of an Excel or OpenDocument workbook. It is turned into CSV in memory, so the rules for text all apply."""

import io
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import polars as pl

from pca_gpu._util.extras import require
from pca_gpu.sources.base import Origin
from pca_gpu.sources.files.formats.csv import CsvFile
from pca_gpu.sources.part import naming
from pca_gpu.sources.read_options import NoDatasetError, ReadOptions, listing, option

OPTIONS = ("dataset", "columns", "exclude", "na_values", "header", "skip_rows", "skip_footer")
PRINTED_NUMBER = r"^-?(0|[1-9]\d*)(\.\d*[1-9])?$"  # as fastexcel prints one, unlike the text 007 or 1.10


def open_file(path: Path, options: ReadOptions) -> CsvFile:
    fastexcel = require("fastexcel", "excel", f"Reading the workbook {path}")
    with naming(path, fastexcel.FastExcelError, pl.exceptions.PanicException):
        book = fastexcel.read_excel(path.read_bytes())  # by its contents, as a .xls file is often a renamed .xlsx
        name, cells = _chosen_sheet(book, options.dataset, path)
        text = _as_csv(cells, _loaded(book, name, "float").to_polars())
    sheet = _SheetText(f"{path}, sheet {name!r}", text)
    table = CsvFile(cast(Path, sheet), replace(options, separator=",", decimal="."))
    table.origin = Origin(paths=(path,), notes=(f"sheet {name!r}", *table.origin.notes))
    return table


def _loaded(book: Any, name: str, dtype: str) -> Any:
    """Every row from the first, so that lines are numbered as the sheet's rows are."""
    return book.load_sheet(name, header_row=None, skip_rows=0, schema_sample_rows=None, dtypes=dtype)


def _chosen_sheet(book: Any, wanted: str | None, path: Path) -> tuple[str, pl.DataFrame]:
    """The sheet that was asked for, or else the only visible one that holds anything, with its cells as text."""
    if wanted is not None and wanted not in book.sheet_names:
        raise NoDatasetError(f"{path} has no sheet {wanted!r}. It has {listing(book.sheet_names)}.")
    sheets = {name: _loaded(book, name, "string") for name in book.sheet_names if wanted in (None, name)}
    filled = [name for name, sheet in sheets.items() if sheet.width and (wanted or sheet.visible == "visible")]
    if len(filled) > 1:
        raise ValueError(f"{path} has several sheets: {listing(filled)}. Choose one with {option('dataset')}.")
    if not filled:
        raise ValueError(f"{path} has no cells in sheet {listing(sheets)}.")
    return filled[0], sheets[filled[0]].to_polars()


def _as_csv(cells: pl.DataFrame, numbers: pl.DataFrame) -> bytes:
    """fastexcel prints only nine decimals, so a number with a fraction is printed again with all of its digits."""
    columns = [
        pl.when(text.str.contains(PRINTED_NUMBER) & (number % 1 != 0))
        .then(number.cast(pl.String))
        .otherwise(text)
        .alias(text.name)
        for text, number in zip(cells, numbers, strict=True)
    ]
    text = pl.select(columns).write_csv(include_header=False).encode()
    return re.sub(rb'(?m)("[^"]*")|^,+$', rb"\1", text)  # an empty row is a blank line, and no sample


@dataclass(frozen=True)
class _SheetText:
    """As much of a `Path` as the reader of text uses."""

    label: str
    text: bytes = field(repr=False)
    suffix = ".csv"

    def __str__(self) -> str:
        return self.label

    def open(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(io.BytesIO(self.text))

    def stat(self) -> Any:
        return SimpleNamespace(st_size=len(self.text))

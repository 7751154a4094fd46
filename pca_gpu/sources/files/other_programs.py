"""The files of spreadsheets and statistics programs, which are not read, but recognised so as to say what to do."""

from pathlib import Path
from typing import NamedTuple


class _Format(NamedTuple):
    description: str
    suffixes: tuple[str, ...]
    starts: tuple[bytes, ...]  # how such a file begins, whatever it is called
    pandas_reader: str


_FORMATS = (
    _Format("an Excel workbook", (".xlsx", ".xlsm", ".xlsb", ".xls"), (b"\xd0\xcf\x11\xe0",), "read_excel"),
    _Format("a zip archive, such as an Excel workbook", (), (b"PK\x03\x04",), "read_excel"),
    _Format("an OpenDocument spreadsheet", (".ods",), (), "read_excel"),
    _Format("a Stata file", (".dta",), (b"<stata_dta>",), "read_stata"),
    _Format("an SPSS file", (".sav", ".zsav"), (b"$FL2@", b"$FL3@"), "read_spss"),
    _Format("a SAS file", (".sas7bdat", ".xpt"), (b"HEADER RECORD*******",), "read_sas"),
)
START_BYTES = 32


def refuse_by_suffix(path: Path) -> None:
    for kind in _FORMATS:
        if path.suffix.lower() in kind.suffixes:
            raise _not_read(path, kind)


def refuse_by_content(path: Path) -> None:
    """For a file that is about to be read as text, since renaming a workbook to .csv does not convert it."""
    with path.open("rb") as file:
        start = file.read(START_BYTES)
    for kind in _FORMATS:
        if start.startswith(kind.starts):
            raise _not_read(path, kind)


def _not_read(path: Path, kind: _Format) -> ValueError:
    return ValueError(
        f"{path} is {kind.description}, which is not read directly. Save the table as CSV or, in Python, "
        f"pass read(pandas.{kind.pandas_reader}(path))."
    )

"""Keeping text that looks like a formula from being run by the spreadsheet that opens a CSV file."""

import re
import warnings

import polars as pl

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


def as_text(cell: str) -> str:
    """The cell with an apostrophe, the spreadsheets' mark of text, before each part that one would run."""
    return FORMULA.sub("'", cell)


def without_formulas(frame: pl.DataFrame) -> pl.DataFrame:
    for name, dtype in frame.schema.items():
        if dtype not in (pl.String, pl.Categorical, pl.Enum):
            continue
        column = frame[name].cast(pl.String)
        suspects = column.filter(column.str.contains(_SUSPECT)).unique()
        guarded = {cell: as_text(cell) for cell in suspects if FORMULA.search(cell)}
        if guarded:
            warnings.warn(
                f"Cells of {name!r} that a spreadsheet would run as formulas now have an apostrophe before them. "
                "A .parquet output keeps them unchanged.",
                stacklevel=2,
            )
            frame = frame.with_columns(column.replace(guarded))
    return frame

"""Working out from its first lines how a text table is written."""

import csv
import io
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path

import polars as pl

from pca_gpu.sources.delimited.header import has_names, is_header
from pca_gpu.sources.delimited.text import Chunk, Record, TextFile, records
from pca_gpu.sources.numerals import THOUSANDS, Cells, Numerals
from pca_gpu.sources.read_options import ReadOptions, listing, option
from pca_gpu.sources.table import HEAD_ROWS

SEPARATORS = "\t;|, "  # the earlier wins a tie, as commas and spaces have other uses
HEAD_BYTES = 2**19
FEWEST_LINES = 8
TOP_ROWS = 50  # where titles and the header are looked for
GLANCED_LINES = 60
NUMBER = re.compile(r"\s*[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?\s*")


@dataclass(frozen=True)
class Layout:
    separator: str
    padded: bool  # whether spaces after a separator are passed over
    numerals: Numerals
    names: tuple[str, ...]
    has_header: bool
    skip_lines: int  # those above the first row of data
    notes: tuple[str, ...]


def ragged(path: Path, record: Record, width: int, advice: str = "") -> ValueError:
    return ValueError(
        f"{path}, line {record.line} has {len(record.cells)} fields, but the table has {width}. "
        + (advice or "The row is ragged, or the file is truncated.")
    )


def read_head(file: TextFile, skip_lines: int) -> Chunk:
    """The start of a file, with a few lines however long they are."""
    size = HEAD_BYTES
    while True:
        head = next(file.chunks(size, skip_lines), None)
        if head is None or not head.data.strip():
            raise ValueError(f"{file.path} is empty" + (f" after line {skip_lines}." if skip_lines else "."))
        if head.n_lines >= FEWEST_LINES or head.share == 1:
            return head
        size = max(2 * size, len(head.data) * FEWEST_LINES // head.n_lines)


def glance(file: TextFile, head: Chunk, options: ReadOptions) -> tuple[Layout, Cells] | None:
    """`sniff` of a few lines, if those leave no doubt: a header, then rows of one width with decimal points in them."""
    top = b"".join(islice(io.BytesIO(head.data), GLANCED_LINES))
    if len(top) < len(head.data) and b"." in top:
        with suppress(ValueError):
            layout, cells = sniff(file, replace(head, data=top), options)
            if not layout.notes and len(cells.values) == GLANCED_LINES - 1 and cells.fractions.any():
                return layout, cells
    return None


def sniff(file: TextFile, head: Chunk, options: ReadOptions) -> tuple[Layout, Cells]:
    """The layout, and the first rows of data."""
    lines = file.lines(head)
    separator = options.separator or _separator(lines)
    padded = separator == " " or any(_pads_quotes(line, separator) for line in lines[:TOP_ROWS])
    rows = list(islice(records(lines, head.line, separator, padded, file.path), HEAD_ROWS))
    rows = _without_comments(rows, separator)
    width = _common_width([row.cells for row in rows])
    numerals = Numerals(options.decimal or _decimal_mark(rows[1:], separator), options.na_values)

    def cells(some: list[Record]) -> Cells:
        return Cells(list(chain.from_iterable(row.cells for row in some if len(row.cells) == width)), width, numerals)

    if options.header is not False:
        top = next((index for index, row in enumerate(rows[:TOP_ROWS]) if not _is_title(row, width)), 0)
        # Only above a header can a line be known for a title, and not for a ragged row.
        if top and len(rows[top].cells) == width and has_names(cells([rows[top]]), cells(rows[top + 1 :])):
            rows = rows[top:]
    first, body = rows[0], cells(rows[1:])
    has_header = options.header
    if len(first.cells) != width:
        is_bare = separator == "," and not lines[first.line - head.line].startswith('"')
        first = _uneven_header(first, body, may_name_rows=not is_bare, header=has_header, path=file.path)
        has_header = True
    elif has_header is None and _is_lone_title(first_cells := cells([first]), body):
        raise ValueError(
            f"{file.path}, line {first.line} looks like a title, but no header follows. "
            f"Skip to the data with {option('skip_rows')}, or if it is the header, say so with {option('header')}."
        )
    elif has_header is None and (has_header := is_header(first_cells, body)) is None:
        raise ValueError(
            f"{file.path}, line {first.line} could be column names or data: {listing(first.cells)}. "
            "Say which with header=True or header=False (--header or --no-header)."
        )
    if has_header:
        names = _names(first, file.path)
        skip_lines = first.line + sum(cell.count("\n") for cell in first.cells)
    else:
        names, skip_lines, body = tuple(f"column_{index + 1}" for index in range(width)), first.line - 1, cells(rows)
    notes = {
        f"skipped the lines above line {first.line}": first.line > head.line,
        "no header: the first row is data": not has_header,
        "the first row is a header, though it holds numbers": has_header
        and all(map(NUMBER.fullmatch, names[1:] or names)),
        "decimal commas": numerals.decimal == ",",
    }
    said = tuple(note for note, applies in notes.items() if applies)
    return Layout(separator, padded, numerals, names, has_header, skip_lines, said), body


def _common_width(rows: list[list[str]]) -> int:
    """The usual number of fields. Later rows win a tie, as what is odd is mostly at the top."""
    return Counter(map(len, reversed(rows))).most_common(1)[0][0] if len(rows) > 2 else len(rows[-1])


def _separator(lines: list[str]) -> str:
    filled = [
        line.strip(" \r\n") for line in lines[: 4 * TOP_ROWS] if line.strip() and not line.startswith(("# ", "##"))
    ]
    top = filled[:TOP_ROWS]
    seen = [mark for mark in SEPARATORS if mark == "," or any(mark in line for line in top)]
    return max(seen, key=lambda mark: _fitness(top, mark)) if len(seen) > 1 else ","


def _fitness(top: list[str], separator: str) -> tuple[bool, int, float]:
    """How well a separator cuts lines into equal rows of numbers."""
    try:
        rows = list(csv.reader(top, delimiter=separator, skipinitialspace=True))
    except csv.Error:
        rows = []
    if not rows or (width := _common_width(rows)) == 1:
        return False, len(rows) * (separator == ","), 0
    even = [row for row in rows if len(row) == width]
    cells = [cell for row in even for cell in row[:100]]
    share = sum(NUMBER.fullmatch(cell) is not None for cell in cells) / len(cells)
    return share > 0, len(even) + (separator != " "), share


def _pads_quotes(line: str, separator: str) -> bool:
    before, found, _ = line.partition(f'{separator} "')
    return bool(found) and before.count('"') % 2 == 0


def _without_comments(rows: list[Record], separator: str) -> list[Record]:
    """Drop the `#` lines at the top, but for a last one that holds names, as `numpy.savetxt` writes them."""
    top = next((index for index, row in enumerate(rows) if not _is_comment(row.cells, len(rows[-1].cells))), 0)
    if not top:
        return rows
    following, (line, cells) = rows[top].cells, rows[top - 1]
    cells = cells[1:] if separator == " " and cells[0] == "#" else [cells[0].removeprefix("#").strip(), *cells[1:]]
    names_columns = len(cells) == len(following) and any(map(NUMBER.fullmatch, following))
    return [Record(line, cells), *rows[top:]] if names_columns else rows[top:]


def _is_comment(cells: list[str], width: int) -> bool:
    """Data can start with `#` too: a colour, #N/A."""
    is_data = cells[0][1:2].strip() and len(cells) == width and any(map(NUMBER.fullmatch, cells))
    return cells[0].startswith("#") and not is_data


def _is_title(row: Record, width: int) -> bool:
    filled = sum(bool(cell.strip()) for cell in row.cells)
    is_sparse = filled <= width / 2 and bool(row.cells[0].strip() or not filled)
    return len(row.cells) != width or is_sparse


def _is_lone_title(first: Cells, body: Cells) -> bool:
    """Words in the first cell alone, over other columns of numbers."""
    return bool(first.is_word[0, 0] and not any(first.text[1:]) and body.numeric[1:].any())


def _decimal_mark(rows: list[Record], separator: str) -> str | None:
    cells = pl.Series(list(chain.from_iterable(row.cells for row in rows)), dtype=pl.String).str.strip_chars()
    telling = cells.filter(~cells.str.contains(THOUSANDS))
    points, commas = (telling.str.contains(rf"^[-+]?\d*[{mark}]\d+([eE][-+]?\d+)?$").sum() for mark in ".,")
    if points or commas:
        return "," if commas > points else "."
    # Semicolons come from places that write decimal commas, and 1.234 for a thousand and more.
    if separator == ";" and len(telling) < len(cells):
        return ","
    return "." if separator == "," or len(telling) < len(cells) else None


def _uneven_header(first: Record, body: Cells, *, may_name_rows: bool, header: bool | None, path: Path) -> Record:
    """A header that is one name short or long, for a known reason."""
    cells, extra = first.cells, len(first.cells) - body.width
    if header or (header is None and not any(map(NUMBER.fullmatch, cells))):
        if extra == 1 and not cells[-1].strip():
            return Record(first.line, cells[:-1])
        if extra == -1 and body.empty[-1]:
            return Record(first.line, [*cells, ""])
        labels = body.text.gather_every(body.width)
        if extra == -1 and may_name_rows and labels.is_unique().all() and (body.integers[0] or not body.numeric[0]):
            return Record(first.line, ["", *cells])  # R's write.table has no name over the row names
    advice = f"If it is a title, use {option('skip_rows')}; if not, check {option('separator')} and the rows below."
    raise ragged(path, first, body.width, advice)


def _names(header: Record, path: Path) -> tuple[str, ...]:
    names = tuple(cell.strip() or f"Unnamed: {index}" for index, cell in enumerate(header.cells))
    if repeated := [name for name, times in Counter(names).items() if times > 1]:
        raise ValueError(
            f"{path}, line {header.line} names more than one column {listing(repeated)}. Rename them, "
            f"or do without names: header=False, skip_rows={header.line} (--no-header --skip-rows {header.line})."
        )
    return names

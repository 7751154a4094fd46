"""Working out from its first lines how a text table is written, and where its data starts."""

from collections import Counter
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import polars as pl

from pca_gpu.sources.files.delimited.dialect import (
    NUMBER,
    TOP_ROWS,
    Dialect,
    Record,
    common_width,
    find_dialect,
    row_chunks,
)
from pca_gpu.sources.files.delimited.header import continues_header, has_names, is_axis, is_header
from pca_gpu.sources.files.delimited.text import Chunk, TextFile
from pca_gpu.sources.read_options import ReadOptions, listing, option
from pca_gpu.sources.tables.numerals import THOUSANDS, Numerals, TextCells
from pca_gpu.sources.tables.table import HEAD_ROWS

HEAD_BYTES = 2**19  # the start of a file, which shows how it is written
FEWEST_LINES = 8  # in the head, however long they are
MOST_HEADER_ROWS = 4  # a data logger writes names, units and kinds of average


@dataclass(frozen=True)
class Layout:
    """How a text table is written, and where its data starts."""

    file: TextFile
    dialect: Dialect
    numerals: Numerals
    names: tuple[str, ...]
    has_header: bool
    skip_lines: int  # those above the first row of data
    notes: tuple[str, ...]  # what was notable, for a summary

    def chunks(self, size: int, from_line: int | None = None) -> Generator[Chunk, None, None]:
        """The rows of data, about `size` bytes at a time."""
        return row_chunks(self.file, self.dialect, size, from_line - 1 if from_line else self.skip_lines)

    def records(self, chunk: Chunk) -> Iterator[Record]:
        return self.dialect.records(self.file, chunk)

    def advice_under_header(self, line: int) -> str:
        """What to do if a faulty line is more of the header, as Orange's types and roles are, or else nothing."""
        if not self.has_header or line > self.skip_lines + MOST_HEADER_ROWS:
            return ""
        top = islice(self.records(next(self.chunks(HEAD_BYTES))), MOST_HEADER_ROWS + 1)
        first_data = next((row.line for row in top if any(map(NUMBER.fullmatch, row.cells))), 0)
        if first_data <= line and line > self.skip_lines + 1:
            return ""
        last = max(line, first_data - 1)
        return (
            "If this line holds units or types, skip to the data, "
            f"with header=False, skip_rows={last} (--no-header --skip-rows {last})."
        )


def ragged(path: Path, record: Record, width: int, advice: str = "") -> ValueError:
    usual = f"The row is ragged, or the file is truncated. If the table ends above it, use {option('skip_footer')}."
    return ValueError(
        f"{path}, line {record.line} has {len(record.cells)} fields, but the table has {width}. {advice or usual}"
    )


def read_head(file: TextFile, skip_lines: int, dialect: Dialect | None = None) -> Chunk:
    """The start of a file: whole rows if the dialect is known, and otherwise whole lines."""
    size = HEAD_BYTES
    while True:
        head = next(row_chunks(file, dialect, size, skip_lines) if dialect else file.chunks(size, skip_lines), None)
        if head is None or not head.data.strip():
            skips = skip_lines or file.skip_footer
            raise ValueError(f"{file.path} is empty" + (", apart from the skipped lines." if skips else "."))
        if head.n_lines >= FEWEST_LINES or head.is_last:
            return head
        size = max(2 * size, len(head.data) * FEWEST_LINES // head.n_lines)


def sniff(file: TextFile, head: Chunk, options: ReadOptions) -> tuple[Layout, TextCells]:
    """The layout of a file that starts with `head`, and its first rows of data."""
    dialect = find_dialect(file, head, options.separator)
    head = read_head(file, options.skip_rows, dialect)
    rows = _without_comments(list(islice(dialect.records(file, head), HEAD_ROWS)), dialect.separator)
    numerals = _numerals(rows[1:], dialect.separator, options)
    top = _Top(file.path, rows, numerals)
    if options.header is not False:
        top.drop_titles()
    first = top.rows[0]
    if len(first.cells) != top.width:
        # R names no column over its row names, but between commas it quotes the other names.
        may_name_rows = dialect.separator != "," or head.data.split(b"\n")[first.line - head.line].startswith(b'"')
        top.even_out_header(options.header, may_name_rows)
        has_header = True
    else:
        has_header = top.starts_with_header() if options.header is None else options.header

    header = top.take_header() if has_header else []
    names = _names(header, file.path) if header else tuple(f"column_{index + 1}" for index in range(top.width))
    skip_lines = _last_line(header[-1]) if header else first.line - 1
    notes = {
        f"skipped the lines above line {first.line}": first.line > head.line,
        "no header: the first row is data": not header,
        f"the header has {len(header)} rows": len(header) > 1,
        "the first row is a header, though it holds numbers": header and all(map(NUMBER.fullmatch, names[1:] or names)),
        "decimal commas": numerals.decimal == ",",
    }
    said = tuple(note for note, applies in notes.items() if applies)
    return Layout(file, dialect, numerals, names, has_header, skip_lines, said), top.cells(0)


class _Top:
    """The first rows of a file, from which titles and the header are taken until only data is left."""

    def __init__(self, path: Path, rows: list[Record], numerals: Numerals) -> None:
        self.path = path
        self.rows = rows
        self.numerals = numerals
        self.width = common_width(rows)
        self._cells: dict[tuple[int, ...], TextCells] = {}  # by their lines, as wide rows are slow to study

    def cells(self, start: int, stop: int | None = None) -> TextCells:
        """These rows, leaving out any ragged one."""
        rows = [row for row in self.rows[start:stop] if len(row.cells) == self.width]
        lines = tuple(row.line for row in rows)
        if lines not in self._cells:
            self._cells[lines] = TextCells([cell for row in rows for cell in row.cells], self.width, self.numerals)
        return self._cells[lines]

    def drop_titles(self) -> None:
        first = self.rows[0].cells
        if self.width > 2 and len(first) == 2 and first[0].isdigit() and first[1] == str(self.width - 1):
            del self.rows[0]  # word2vec starts with the number of words and the length of their vectors
            return
        start = next((index for index, row in enumerate(self.rows[:TOP_ROWS]) if not self._may_be_title(row)), 0)
        # Only above a header can a line be known for a title, and not for a ragged row.
        if start and has_names(self.cells(start, start + 1), self.cells(start + 1)):
            del self.rows[:start]

    def _may_be_title(self, row: Record) -> bool:
        n_filled = sum(bool(cell.strip()) for cell in row.cells)
        starts_at_left = bool(row.cells[0].strip()) or not n_filled
        return len(row.cells) != self.width or (n_filled <= self.width / 2 and starts_at_left)

    def even_out_header(self, header: bool | None, may_name_rows: bool) -> None:
        """Mend a header that is one name short or long for a known reason. Any other is an error."""
        first = self.rows[0]
        body = self.cells(1)
        extra = len(first.cells) - self.width
        is_header = not any(map(NUMBER.fullmatch, first.cells)) if header is None else header
        row_names = body.text.gather_every(self.width)
        has_row_names = may_name_rows and row_names.is_unique().all() and (body.integers[0] or not body.numeric[0])
        if is_header and extra == 1 and not first.cells[-1].strip():
            first.cells.pop()
        elif is_header and extra == -1 and body.empty[-1]:
            first.cells.append("")
        elif is_header and extra == -1 and has_row_names:
            first.cells.insert(0, "")
        else:
            advice = (
                f"If it is a title, use {option('skip_rows')}; if not, check {option('separator')} and the rows below."
            )
            raise ragged(self.path, first, self.width, advice)

    def starts_with_header(self) -> bool:
        line = self.rows[0].line
        first = self.cells(0, 1)
        body = self.cells(1)
        if first.is_word[0, 0] and not any(first.text[1:]) and body.numeric[1:].any():
            raise ValueError(
                f"{self.path}, line {line} looks like a title, but no header follows. "
                f"Skip to the data with {option('skip_rows')}, or if it is the header, say so with {option('header')}."
            )
        if is_axis(body):
            second = self.rows[1]
            raise ValueError(
                f"{self.path}, line {second.line} could be a second row of column names, or data: "
                f"{listing(second.cells)}. To use it as the names, give skip_rows={second.line - 1} "
                f"(--skip-rows {second.line - 1}). If it is data, say whether line {line} holds names "
                "with header=True or header=False (--header or --no-header)."
            )
        verdict = is_header(first, body)
        if verdict is None:
            raise ValueError(
                f"{self.path}, line {line} could be column names or data: {listing(self.rows[0].cells)}. "
                "Say which with header=True or header=False (--header or --no-header)."
            )
        return verdict

    def take_header(self) -> list[Record]:
        """Remove the row of names, and the rows of units or further names under it."""
        count = 1
        while count < MOST_HEADER_ROWS and self._continues_header(count):
            count += 1
        header = self.rows[:count]
        del self.rows[:count]
        return header

    def _continues_header(self, index: int) -> bool:
        if index + 1 >= len(self.rows) or len(self.rows[index].cells) != self.width:
            return False
        cells = self.rows[index].cells
        if any(map(NUMBER.fullmatch, cells)):
            return False
        if index > 1 and cells[0] and not any(cells[1:]) and not self.rows[index - 1].cells[0]:
            return True  # under several rows of names, pandas writes the name of the index in a row of its own
        # The next rows may be part of the header too, so the data is judged without them where there is enough.
        body = self.cells(MOST_HEADER_ROWS if len(self.rows) > 2 * MOST_HEADER_ROWS else index + 1)
        return continues_header(self.cells(index, index + 1), body, is_second=index == 1)


def _without_comments(rows: list[Record], separator: str) -> list[Record]:
    """Drop the `#` lines at the top, but for a last one that holds names, as `numpy.savetxt` writes them."""
    width = len(rows[-1].cells)
    start = next((index for index, row in enumerate(rows) if not _is_comment(row.cells, width)), 0)
    if not start:
        return rows
    line, names = rows[start - 1]
    names = [names[0].removeprefix("#").strip(), *names[1:]]
    if separator == " " and not names[0]:
        del names[0]
    following = rows[start].cells
    names_columns = len(names) == len(following) and any(map(NUMBER.fullmatch, following))
    return [Record(line, names), *rows[start:]] if names_columns else rows[start:]


def _is_comment(cells: list[str], width: int) -> bool:
    """Data can start with `#` too: a colour, #N/A."""
    is_data = cells[0][1:2].strip() and len(cells) == width and any(map(NUMBER.fullmatch, cells))
    return cells[0].startswith("#") and not is_data


def _numerals(rows: list[Record], separator: str, options: ReadOptions) -> Numerals:
    """How the numbers are spelled. The decimal mark is left open if these rows have none."""
    if options.decimal:
        return Numerals(options.decimal, options.na_values, has_thousands=True)
    cells = pl.Series([cell for row in rows for cell in row.cells], dtype=pl.String).str.strip_chars()
    shown = Numerals.shown_by(cells, options.na_values)
    if shown.decimal or (separator != "," and not cells.str.contains(THOUSANDS).any()):
        return shown
    # Semicolons come from places that write decimal commas, and 1.234 for a thousand and more.
    return Numerals("," if separator == ";" else ".", options.na_values)


def _last_line(row: Record) -> int:
    return row.line + sum(cell.count("\n") for cell in row.cells)


def _names(header: list[Record], path: Path) -> tuple[str, ...]:
    """The first row of the header or, where that only names groups of columns, as many rows as tell them apart."""
    rows = [[cell.strip() for cell in row.cells] for row in header]
    names = rows[0]
    for below in rows[1:]:
        has_gaps = any(lower and not name for name, lower in zip(names[1:], below[1:], strict=True))
        if not has_gaps and not _repeated(names):
            break
        group = ""
        for column, lower in enumerate(below):
            group = names[column] or group  # a merged cell is saved in its first column
            names[column] = f"{group} {lower}".strip()
    names = [name or f"Unnamed: {index}" for index, name in enumerate(names)]
    if repeated := _repeated(names):
        last = _last_line(header[-1])
        raise ValueError(
            f"{path}, line {header[0].line} names more than one column {listing(repeated)}. Rename them, "
            f"or do without names: header=False, skip_rows={last} (--no-header --skip-rows {last})."
        )
    return tuple(names)


def _repeated(names: list[str]) -> list[str]:
    return [name for name, times in Counter(names).items() if name and times > 1]

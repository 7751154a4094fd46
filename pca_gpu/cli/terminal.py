"""Printing. Names from a user's files are never taken for markup or for terminal commands."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TextIO

STAND_INS: dict[str, str] = {}  # the temporary files behind `-`, and what to call them
# The flag for each parameter of the library that has one.
FLAGS = {"n_components": "-k", "svd_solver": "--solver", "sample_weight": "--weight-column"} | {
    name: "--" + name.replace("_", "-")
    for name in (
        "alpha", "center", "clip", "color", "columns", "dataset", "decimal", "device", "dtype", "encoding", "exclude",
        "feature_weight", "header", "labels", "log1p", "memory_limit", "min_eigenvalue", "missing", "moments",
        "na_values", "normalize", "sample_dims", "separator", "skip_footer", "skip_rows", "standardize", "transpose",
        "whiten",
    )
}  # fmt: skip
# The ways in which a message may mention a parameter. A name in quotes or in a path is the user's own.
MENTION = re.compile(
    r"""(?:`\w+`|\w+=\w+(?:(?:,|\ or)\ \w+=\w+)*)\ \((?P<flags>--[^)]+)\)  # with its flags beside it
    | `(?P<quoted>\w+)` | The\ '(?P<checked>\w+)'\ parameter\ of\ PCA  # as code, or as scikit-learn words it
    | (?<![\w'"/\\.-]) (?P<name>\w+)  # or bare, and perhaps with a value
      (?:=(?P<value>'[\w:]+'|"[\w:]+"|True|False|\d[\d.e+-]*(?<!\.)))? (?![\w'"/\\=-]|\.\w)
    """,
    re.VERBOSE,
)


def in_options(message: str) -> str:
    """One of the library's messages, with its parameters spelled as flags. Its other words stay as they are."""
    return MENTION.sub(_as_flag, message)


def _as_flag(mention: re.Match[str]) -> str:
    name = mention["quoted"] or mention["checked"] or mention["name"]
    value = mention["value"]
    is_ordinary_word = mention["name"] and not value and "_" not in name and name != "normalize"
    if name not in FLAGS or is_ordinary_word:
        return mention["flags"] or mention[0]
    if value == "False":
        return FLAGS[name].replace("--", "--no-")
    return FLAGS[name] if value in (None, "True") else FLAGS[name] + " " + value.strip("'\"")


def as_given(text: str) -> str:
    for file, name in STAND_INS.items():
        text = text.replace(file, name)
    return text


def printable(text: str, encoding: str | None = None) -> str:
    """Text with control characters, and whatever the terminal cannot encode, as backslash escapes."""
    text = "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in as_given(text))
    encoding = encoding or sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


@contextmanager
def until_closed(stream: TextIO) -> Iterator[None]:
    """Writing to a stream whose reader, such as `head`, may have had enough. That is no reason to stop."""
    try:
        yield
        stream.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def say(text: str = "") -> None:
    with until_closed(sys.stdout):
        print(printable(text))


def complain(label: str, message: str) -> None:
    lines = [printable(line, sys.stderr.encoding) for line in in_options(message).strip().split("\n")]
    with until_closed(sys.stderr):
        print(f"{label}: " + "\n  ".join(lines), file=sys.stderr)


def show_facts(facts: Iterable[tuple[str, str]]) -> None:
    """Labelled lines. The terminal wraps them, so that a long path can be copied whole."""
    facts = list(facts)
    width = max((len(label) for label, _ in facts), default=0)
    for label, text in facts:
        say(f"{label:<{width}}  {text}")


def show_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    columns = (Column(heading, justify="right", overflow="fold") for heading in headings)
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    table.columns[0].justify = "left"
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console()
    with console.capture() as drawn:  # rich itself would exit at a closed pipe
        console.print(table)
    with until_closed(sys.stdout):
        print(drawn.get(), end="")


def show_written(paths: Sequence[object]) -> None:
    say(f"Wrote {paths[0]}" if len(paths) == 1 else f"Wrote {len(paths):,} files, {paths[0]} to {paths[-1]}")

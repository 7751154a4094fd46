"""How the user wants files read."""

import codecs
from collections.abc import Collection, Iterable
from dataclasses import dataclass, fields
from itertools import islice
from typing import Any


class InapplicableError(ValueError):
    """An option of `read` means nothing for this input. `name` is the option's."""

    name: str


class NoDatasetError(InapplicableError):
    """The input has no array or sheet of the name that was asked for."""

    name = "dataset"


def option(name: str) -> str:
    """An option as Python and the command line spell it."""
    return f"`{name}` (--{name.replace('_', '-')})"


def listing(names: Iterable[object], most: int = 8) -> str:
    """The first few names, quoted so that no control character reaches a terminal."""
    first = [repr(name) for name in islice(names, most + 1)]
    return ", ".join(first if len(first) <= most else [*first[:most], "..."])


def as_words(given: object) -> tuple[str, ...]:
    """An argument that is None, one value or several, as text."""
    if given is None:
        return ()
    if isinstance(given, str) or not isinstance(given, Iterable):
        return (str(given),)
    return tuple(map(str, given))


@dataclass(frozen=True)
class ReadOptions:
    """The arguments of `read`, which describes them."""

    columns: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    dataset: str | None = None
    na_values: tuple[str, ...] = ()
    header: bool | None = None
    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    skip_rows: int = 0
    skip_footer: int = 0
    sample_dims: tuple[str, ...] = ()
    transpose: bool = False

    def __post_init__(self) -> None:
        if not (self.header is None or isinstance(self.header, bool)):
            raise ValueError(f"`header` must be True, False or None (work it out), not {self.header!r}.")
        if self.separator is not None and (len(self.separator.encode()) != 1 or self.separator in '"\r\n'):
            raise ValueError(f"`separator` must be one ASCII character, such as ';', not {self.separator!r}.")
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"`decimal` must be '.' or ',', not {self.decimal!r}.")
        for name, count in (("skip_rows", self.skip_rows), ("skip_footer", self.skip_footer)):
            if not isinstance(count, int) or count < 0:
                raise ValueError(f"{option(name)} must be a number of lines, not {count!r}.")
        if len(set(self.columns)) < len(self.columns):
            raise ValueError("`columns` names a column twice.")
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise ValueError(f"Unknown `encoding` {self.encoding!r}. Try 'cp1252' or 'utf-16'.") from None

    @property
    def stated(self) -> dict[str, Any]:
        """The options that are not at their defaults, as arguments for `read`."""
        return {item.name: value for item in fields(self) if (value := getattr(self, item.name)) != item.default}

    def allow(self, names: Collection[str], label: str) -> None:
        """Refuse the options that an input would otherwise ignore."""
        for name in self.stated:
            if name not in names:
                error = InapplicableError(f"{option(name)} does not apply to {label}.")
                error.name = name
                raise error

    @property
    def na_numbers(self) -> list[float]:
        """The missing-value marks that are numbers, such as -999, which match however they are spelled."""
        numbers = []
        for word in self.na_values:
            try:
                numbers.append(float(word.replace(",", ".")))
            except ValueError:
                continue
        return numbers


NO_OPTIONS = ReadOptions()

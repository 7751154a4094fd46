"""Paths that may be URLs. A `RemotePath` acts as a `Path`, so the code that reads a file need not know where it is."""

import io
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from glob import has_magic
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeAlias, cast

from pca_gpu._util.stores import BUCKETS, KEPT, WEB, Item, Key, RangeReader, Store, Url, concurrently

StrPath: TypeAlias = str | os.PathLike[str]
StorageOptions: TypeAlias = Mapping[str, Any] | None


def located(given: StrPath, storage_options: StorageOptions = None) -> StrPath:
    """A local path as it is, and a URL as a `RemotePath`, which is safe to show and sees the store as it is now."""
    if isinstance(given, RemotePath):
        return replace(given, store=Store(given.store.url, storage_options or given.store.options))
    url = Url.parse(os.fspath(given))
    if url is None:
        return given
    if url.scheme in ("file", "local"):
        return os.fspath(given).partition("://")[2]
    return RemotePath(Store(url, storage_options or {}), url.key, url.place.endswith("/"))


def as_path(given: StrPath) -> Path:
    """The `Path`, with ~ expanded, or for a URL a `RemotePath` that passes for one."""
    path = given if isinstance(given, RemotePath) else located(given)
    return cast(Path, path) if isinstance(path, RemotePath) else Path(path).expanduser()


def is_remote(path: object) -> bool:
    return isinstance(path, RemotePath)


def map_for(paths: Iterable[StrPath]) -> Callable[..., Iterable[Any]]:
    """The `map` for work on these paths. For URLs it makes its calls side by side, as each waits for a store."""
    return concurrently if any(map(is_remote, paths)) else map


def for_each(function: Callable[[Any], Item], paths: Sequence[StrPath]) -> list[Item]:
    """The function of each path, by `map_for`."""
    return list(map_for(paths)(function, paths))


def as_they_are_now(paths: Sequence[Path]) -> list[Path]:
    """The same paths, with any store asked again about its objects."""
    keys: dict[Store, list[Key]] = defaultdict(list)
    for path in paths:
        if isinstance(path, RemotePath):
            keys[path.store].append(path.key)
    stores = {store: store.anew(own) for store, own in keys.items()}
    return [cast(Path, RemotePath(stores[at.store], at.key)) if isinstance(at, RemotePath) else at for at in paths]


def absolute(path: Path) -> Path:
    """The absolute path without "..", and with links left as they are."""
    return path if is_remote(path) else Path(os.path.abspath(path))


def is_below(path: Path, folder: Path) -> bool:
    return is_remote(path) == is_remote(folder) and path.is_relative_to(folder)


def names_folder(given: StrPath) -> bool:
    """Whether it ends in a slash."""
    return given.has_slash if isinstance(given, RemotePath) else os.fspath(given).endswith(("/", os.sep))


@dataclass(frozen=True, eq=False, repr=False)
class RemotePath:
    """An object or folder behind a URL, with those methods of `Path` that this package uses.

    `open` streams the object. `os.fspath` downloads it, for a library that takes only the name of a local file.
    `str` gives the URL without its credentials.
    """

    store: Store
    key: Key
    has_slash: bool = False

    def __str__(self) -> str:
        return self.store.shown(self.key) + "/" * self.has_slash

    def __repr__(self) -> str:
        return f"RemotePath({str(self)!r})"

    def __fspath__(self) -> str:
        return str(self.store.local_copy(self.key))

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, RemotePath) or self.key != other.key or not self.is_relative_to(other):
            return False
        ours, theirs = self.store.url, other.store.url
        return (ours.login, ours.query) == (theirs.login, theirs.query)

    def __truediv__(self, name: StrPath) -> "RemotePath":
        return self._at(self.key / name)

    def _at(self, key: Key) -> "RemotePath":
        return RemotePath(self.store, key)

    # What its name tells.

    name = property(lambda self: self.key.name)
    stem = property(lambda self: self.key.stem)
    suffix = property(lambda self: self.key.suffix)
    suffixes = property(lambda self: self.key.suffixes)
    parts = property(lambda self: self.key.parts)
    parent = property(lambda self: self._at(self.key.parent))
    parents = property(lambda self: tuple(map(self._at, self.key.parents)))

    def with_name(self, name: str) -> "RemotePath":
        return self._at(self.key.with_name(name))

    def with_suffix(self, suffix: str) -> "RemotePath":
        return self._at(self.key.with_suffix(suffix))

    def absolute(self) -> "RemotePath":
        return self._at(self.key)

    resolve = absolute

    def is_relative_to(self, other: object) -> bool:
        if not isinstance(other, RemotePath) or not self.key.is_relative_to(other.key):
            return False
        scheme = other.store.url.scheme
        return scheme == self.store.url.scheme or scheme in self.store.protocols

    def relative_to(self, other: "RemotePath") -> Key:
        return Key(str(self.key.relative_to(other.key)).replace(KEPT + ".", ".").replace(KEPT + "/", ""))

    def samefile(self, other: object) -> bool:
        """Whether writing to one may replace the other, as it may if they differ only in their logins or queries."""
        return self.is_relative_to(other) and self.key == cast(RemotePath, other).key

    # What only the store can tell.

    def exists(self) -> bool:
        return self.store.info(self.key) is not None

    def is_dir(self) -> bool:
        return (self.store.info(self.key) or {}).get("type") == "directory"

    def is_file(self) -> bool:
        return self.exists() and not self.is_dir()

    def check_writable(self) -> None:
        """Refuse a web address, a name that may mean another file, and a bucket that does not exist."""
        if self.store.url.scheme in WEB:
            raise ValueError(
                f"Cannot write {self}: a web address can only be read. Give a path, or a URL such as s3://."
            )
        if BUCKETS.isdisjoint(self.store.protocols):
            if KEPT in str(self.key) or ".." in self.parts:
                raise ValueError(
                    f"Cannot write {self}: with //, /./ or /../ in it, it may name another file. Remove them."
                )
        elif not (bucket := self.parents[-1] / "".join(self.parts[1:2])).exists():
            raise FileNotFoundError(f"Cannot write {self}: there is no bucket {bucket}.")

    def is_symlink(self) -> bool:
        return False

    def stat(self) -> Any:
        return SimpleNamespace(st_size=self.store.size(self.key))

    def iterdir(self) -> Iterator["RemotePath"]:
        return map(self._at, self.store.listing(self.key))

    def glob(self, pattern: str) -> Iterator["RemotePath"]:
        return (self / pattern).matches()

    @property
    def is_pattern(self) -> bool:
        return has_magic(self._pattern(str(self.key)).replace("[[]", ""))

    def _pattern(self, name: str) -> str:
        """In a web address, brackets stand for themselves."""
        return name.replace("[", "[[]") if self.store.url.scheme in WEB else name

    def matches(self) -> Iterator["RemotePath"]:
        """What this path matches as a glob. Only the folders that may hold a match are listed."""
        parent = self.parent
        is_one_folder = not parent.is_pattern or ("[" in str(parent.key) and parent.is_dir())
        for folder in [parent] if is_one_folder else parent.matches():
            if self.name == "**":
                yield from folder._walk()
            elif is_one_folder or folder.is_dir():
                yield from (path for path in folder.iterdir() if fnmatchcase(path.name, self._pattern(self.name)))

    def _walk(self) -> Iterator["RemotePath"]:
        yield self
        for path in self.iterdir() if self.is_dir() else ():
            yield from path._walk()

    def open(self, mode: str = "rb", buffering: int = -1) -> Any:
        """The object as a file. If `buffering` is positive, so many bytes are fetched at a time."""
        if mode != "rb":
            raise ValueError(f"{self} can be opened only to read bytes, with mode 'rb'.")
        return io.BufferedReader(RangeReader(self.store, self.key, buffering))

    def read_bytes(self) -> bytes:
        return self.downloaded or self.store.fetch(self.key, 0, self.store.size(self.key))

    @property
    def downloaded(self) -> bytes | None:
        return self.store.downloaded.get(self.key)

    @contextmanager
    def served_from(self, data: bytes) -> Iterator[None]:
        """Within this, the object is read from these bytes, and with no request."""
        self.store.downloaded[self.key] = data
        try:
            yield
        finally:
            self.store.downloaded.pop(self.key, None)

"""URLs, and requests to an object store or any other file system of fsspec. No other module makes any."""

import io
import re
import secrets
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath
from threading import Lock, RLock
from typing import Any, TypeAlias, TypeVar
from urllib.parse import unquote

from pca_gpu._util.extras import require

WEB = ("http", "https")
HIDDEN = "***"
SHORTEST_SECRET = 4  # characters; to hide a shorter value, such as "1", would garble a message

# `Path` turns "s3://bucket" into "s3:/bucket". A scheme of one letter is a Windows drive. fsspec chains with "::".
_START = re.compile(r"([a-z][\w+.-]*::)*[a-z][\w+.-]+:[/\\]", re.IGNORECASE)
# People paste passwords that hold "/" or "@". Digits alone after the colon are a port.
_LOGIN = r"(?:[^/:@]*:(?!\d+(?:[/?]|$))[^@]*@)?(?:[^/?]*@)?"
_CHAINED = re.compile(r"^[\w+.-]+::|::[a-z][\w+.-]+://", re.IGNORECASE)
_URL = re.compile(rf"(?P<scheme>[\w+.-]+)://(?P<login>{_LOGIN})(?P<rest>.*)", re.DOTALL)
Key: TypeAlias = PurePosixPath  # /bucket/folder/file
Item = TypeVar("Item")

REQUESTS_AT_ONCE = 16  # a request mostly waits, so this does not depend on the number of cores
RANGE_BYTES = 2**23  # in one request: enough to hide the wait for its first byte
LEAST_AHEAD_BYTES = 2**16  # a header or footer is usually whole in this
MOST_AHEAD_BYTES = 2**25
BUCKETS = {"s3", "gs", "gcs", "abfs", "az"}  # the stores in which an upload appears only once it is complete
VERSION_FIELDS = ("ETag", "etag", "generation", "mtime", "created", "modify", "Last-Modified")
FOLDER = {"type": "directory", "size": 0}
_ONE_AT_A_TIME = RLock()  # for the file systems that are not made for threads, such as FTP


@dataclass(frozen=True)
class Url:
    """scheme://login@host/path?query. The login and the query may be secret, and keep their "@" and "?"."""

    scheme: str
    place: str  # the host or bucket, and the path
    login: str = field(repr=False)
    query: str = field(repr=False)

    @classmethod
    def parse(cls, text: str) -> "Url | None":
        """None for a local path."""
        start = _START.match(text)
        if start is None:
            return None
        if _CHAINED.search(text):
            raise ValueError("A chained URL, with '::' in it, is not supported. Give the URL of the data itself.")
        found = _URL.fullmatch(text)
        if found is None:
            raise ValueError(f"A path starts like a URL ({start[0][:-1]}//). Give a URL as a string, not as a Path.")
        scheme = found["scheme"].lower()
        # Off the web, a question mark on its own belongs to a glob.
        query = re.search(r"\?.*" if scheme in WEB else r"\?[\w.-]+=.*", found["rest"], re.DOTALL)
        tail = query[0] if query else ""
        return cls(scheme, found["rest"].removesuffix(tail), found["login"], tail)


def without_secrets(message: str, url: Url, options: Mapping[str, object]) -> str:
    """A library's message, less the logins and queries of URLs and whatever else it may repeat of these."""
    message = re.sub(r"(?<=://)[^/\s]*@", "", message)
    message = re.sub(r"\?[\w.%-]+=[^\s'\"]*", "", message)
    values = [pair.partition("=")[2] or pair for pair in url.query[1:].split("&")]
    secrets = {*re.split("[:@/]", url.login), *values, *_texts(options)}
    for secret in sorted(secrets | set(map(unquote, secrets)), key=len, reverse=True):
        if len(secret) >= SHORTEST_SECRET:
            message = message.replace(secret, HIDDEN)
    return message


def _texts(value: object) -> Iterator[str]:
    """The words of all the text in nested options. A library may quote a value with its line breaks escaped."""
    if isinstance(value, str):
        yield from value.split()
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item)


def concurrently(function: Callable[[Any], Item], items: Iterable[Any]) -> list[Item]:
    """As `map`, for a function that waits for a store."""
    items = list(items)
    if len(items) <= 1:
        return list(map(function, items))
    with ThreadPoolExecutor(REQUESTS_AT_ONCE, "pca_gpu-request") as pool:
        return list(pool.map(function, items))


class Store:
    """A file system and its credentials. It asks about each object once, so make a new one to see what has changed."""

    def __init__(self, url: Url, options: Mapping[str, Any]) -> None:
        self.url = url
        self.options = dict(options)
        self._slashes = "/" * url.place.startswith("/")  # as in hdfs:///data, which names no host
        self._known: dict[Key, Mapping[str, Any] | None] = {}
        self._listings: dict[Key, list[Key]] = {}
        self._copies: dict[Key, Path] = {}
        self._lock = Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker of a cluster makes its own connection and its own copies."""
        return Store, (self.url, self.options)

    def shown(self, key: Key) -> str:
        return f"{self.url.scheme}://{self._slashes}{str(key)[1:]}"

    def address(self, key: Key) -> str:
        """The whole URL, which must never be shown."""
        return f"{self.url.scheme}://{self.url.login}{self._slashes}{str(key)[1:]}{self.url.query}"

    @cached_property
    def protocols(self) -> frozenset[str]:
        """Its schemes, such as s3 and s3a."""
        names = self._system.protocol
        return frozenset([names] if isinstance(names, str) else names)

    @cached_property
    def _system(self) -> Any:
        import fsspec

        if self.url.scheme in ("s3", "s3a"):
            require("s3fs", "s3", "An s3:// URL")
        fsspec.get_filesystem_class(self.url.scheme)  # whose errors say which package to install
        key = Key("/", self.url.place)
        with self.explained(key):
            return fsspec.url_to_fs(self.address(key), **self.options)[0]

    @contextmanager
    def explained(self, key: Key) -> Iterator[None]:
        """Replace a library's error, which may hold credentials, with one that names the object and the cause."""
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:
            cause = error
            if self.url.scheme in WEB and isinstance(error.__cause__, Exception):
                cause = error.__cause__  # fsspec says "not found" whatever went wrong
            status = getattr(cause, "status", None)
            if isinstance(cause, FileNotFoundError) or status == 404:
                raise FileNotFoundError(f"No such file: {self.shown(key)}") from None
            reason = without_secrets(str(cause) or type(cause).__name__, self.url, self.options)
            options = "`storage_options` (--storage-option)"
            if isinstance(cause, PermissionError) or status in (401, 403) or "Credentials" in type(cause).__name__:
                advice = f"Check the credentials, which come from {options} or the environment."
                raise PermissionError(f"Access to {self.shown(key)} was refused ({reason}). {advice}") from None
            advice = f"Check the URL, the network and {options}."
            raise ConnectionError(f"A request for {self.shown(key)} failed ({reason}). {advice}") from None

    @contextmanager
    def _asking(self, key: Key) -> Iterator[tuple[Any, str]]:
        """The file system, and its name for the object."""
        system = self._system
        with self.explained(key), nullcontext() if system.async_impl else _ONE_AT_A_TIME:
            name = system._strip_protocol(self.address(key))
            system.invalidate_cache(name)  # fsspec would otherwise answer from a listing of any age
            yield system, name

    def info(self, key: Key) -> Mapping[str, Any] | None:
        """The type and size of an object or folder, or None if there is none."""
        if key not in self._known:
            found = None
            if key.parent not in self._listings:
                with suppress(FileNotFoundError), self._asking(key) as (system, name):
                    found = system.info(name)
            self._known[key] = found
            if found:
                self._known |= dict.fromkeys(key.parents, FOLDER)
        return self._known[key]

    def listing(self, folder: Key) -> list[Key]:
        if folder not in self._listings:
            entries = []
            with suppress(FileNotFoundError), self._asking(folder) as (system, name):
                # A store's console marks a folder with an empty object of the same name.
                entries = [entry for entry in system.ls(name, detail=True) if entry["name"].rstrip("/") != name]
            found = {folder / Key(entry["name"]).name: entry for entry in entries}
            self._known |= found
            if found:
                self._known |= dict.fromkeys([folder, *folder.parents], FOLDER)
            self._listings[folder] = list(found)
        return self._listings[folder]

    def version(self, key: Key, now: bool) -> str:
        """Text that changes whenever an object, or one in a folder, does. Unless `now`, it may be as first seen."""
        seen = self.info(key) or {}
        if not now and "ETag" in seen:  # other fields are spelled differently in a listing
            return _version(seen)
        with self._asking(key) as (system, name):
            entries = (
                system.find(name, detail=True).values() if seen.get("type") == "directory" else [system.info(name)]
            )
        return "\n".join(sorted(map(_version, entries)))

    def fetch(self, key: Key, start: int, into: memoryview) -> None:
        """Fill a buffer with the bytes from `start` on."""

        def fetch_range(offset: int) -> None:
            part = into[offset : offset + RANGE_BYTES]
            with self._asking(key) as (system, name):
                data = system.cat_file(name, start=start + offset, end=start + offset + len(part))
            if len(data) != len(part):
                raise ConnectionError(
                    f"{self.shown(key)} gave {len(data):,} bytes where {len(part):,} were asked for. It is changing, "
                    "or its server cannot send a part of a file. Download it, and pass the copy."
                )
            part[:] = data

        concurrently(fetch_range, range(0, len(into), RANGE_BYTES))

    def size(self, key: Key) -> int:
        info = self.info(key)
        if info is None:
            raise FileNotFoundError(f"No such file: {self.shown(key)}")
        if info["size"] is None:
            raise ConnectionError(
                f"The server of {self.shown(key)} does not tell its size. Download it, and pass that."
            )
        return int(info["size"])

    def local_copy(self, key: Key) -> Path:
        """The object in a temporary file of the same name, which lasts as long as this store."""
        with self._lock:
            if key not in self._copies:
                folder = tempfile.mkdtemp(prefix="pca-gpu-")
                weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
                with RangeReader(self, key) as stored, open(Path(folder, key.name), "wb") as file:
                    shutil.copyfileobj(stored, file, MOST_AHEAD_BYTES)
                self._copies[key] = Path(folder, key.name)
            return self._copies[key]

    def upload(self, file: Path, key: Key) -> None:
        """The object appears whole or not at all."""
        hidden = key.with_name(f".pca-gpu-{secrets.token_hex(8)}.tmp")
        with self._asking(key) as (system, name):
            if not BUCKETS.isdisjoint(self.protocols):
                system.put_file(str(file), name)
                return
            hidden_name = system._strip_protocol(self.address(hidden))
            system.makedirs(system._parent(name), exist_ok=True)
            try:
                system.put_file(str(file), hidden_name)
                system.mv(hidden_name, name)
            finally:
                if system.exists(hidden_name):
                    system.rm_file(hidden_name)


def _version(info: Mapping[str, Any]) -> str:
    return f"{info['size']} {next((info[field] for field in VERSION_FIELDS if field in info), '')}"


class RangeReader(io.RawIOBase):
    """An object as a file. As a disk does, it fetches further ahead for as long as it is read in order."""

    def __init__(self, store: Store, key: Key) -> None:
        self.most_ahead_bytes = MOST_AHEAD_BYTES  # a reader with little memory may lower it
        self._store = store
        self._key = key
        self._size = store.size(key)
        self._position = 0
        self._held = memoryview(b"")
        self._held_from = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}[whence]
        if origin + offset < 0:
            raise OSError("Cannot seek to before the start of a file.")
        self._position = origin + offset
        return self._position

    def readall(self) -> bytes:
        rest = bytearray(max(0, self._size - self._position))
        filled = self.readinto(rest)
        self.readinto(memoryview(rest)[filled:])
        return bytes(rest)

    def readinto(self, buffer: Any) -> int:
        left = max(0, self._size - self._position)
        wanted = memoryview(buffer).cast("B")[:left]
        offset = self._position - self._held_from
        if not 0 <= offset < len(self._held):
            is_in_order = offset == len(self._held)
            ahead = min(max(4 * len(self._held) * is_in_order, LEAST_AHEAD_BYTES), self.most_ahead_bytes, left)
            if len(wanted) >= max(ahead, RANGE_BYTES) or not left:
                self._store.fetch(self._key, self._position, wanted)
                self._position += len(wanted)
                return len(wanted)
            self._held = memoryview(b"")  # so that two buffers are never held at once
            fetched = memoryview(bytearray(max(ahead, len(wanted))))
            self._store.fetch(self._key, self._position, fetched)
            self._held = fetched
            self._held_from = self._position
            offset = 0
        found = self._held[offset : offset + len(wanted)]
        wanted[: len(found)] = found
        self._position += len(found)
        return len(found)

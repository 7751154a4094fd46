"""URLs, and requests to an object store or any other file system of fsspec. No other module makes any."""

import io
import re
import secrets
import shutil
import tempfile
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath
from threading import Lock, RLock, Semaphore
from typing import Any, Self, TypeAlias, TypeVar
from urllib.parse import quote, unquote

from pca_gpu._util.extras import require

WEB = ("http", "https")
HIDDEN = "***"
SHORTEST_SECRET = 4  # characters; to hide a shorter value, such as "1", would garble a message

# `Path` turns "s3://bucket" into "s3:/bucket". A scheme of one letter is a Windows drive. fsspec chains with "::".
_START = re.compile(r"""[\s"'<]*([a-z][\w+.-]*::)*[a-z][\w+.-]+:[/\\]""", re.IGNORECASE)
_CHAINED = re.compile(r"^[\w+.-]+::|::[a-z][\w+.-]+://", re.IGNORECASE)
_URL = re.compile(r"(?P<scheme>[\w+.-]+)://(?P<login>[^/?#]*@)?(?P<host>[^/?#]*)(?P<rest>.*)", re.DOTALL)
_SURE_HOST = re.compile(r"(localhost|\d+(\.\d+){3}|\[[\da-f:.]+\])(:\d+)?", re.IGNORECASE)  # no part of a login
# A path drops the empty and "." parts of a name, which a store does not. In a key they start with this.
KEPT = "\0"
Key: TypeAlias = PurePosixPath  # /bucket/folder/file
Item = TypeVar("Item")

REQUESTS_AT_ONCE = 64  # a request mostly waits, so this does not depend on the number of cores
RANGE_BYTES = 2**23  # in one request: enough to hide the wait for its first byte
SMALL_OBJECT_BYTES = 2**24  # an object this small is fetched whole, whichever of its bytes are wanted
LEAST_AHEAD_BYTES = 2**16  # a header or footer is usually whole in this
MOST_AHEAD_BYTES = 2**25
BUCKETS = {"s3", "gs", "gcs", "abfs", "az"}  # the stores in which an upload appears only once it is complete
TAG_FIELDS = ("ETag", "etag", "generation")  # the versions that a listing spells as a request for one object does
VERSION_FIELDS = (*TAG_FIELDS, "mtime", "created", "modify", "Last-Modified")
LISTED_PER_REQUEST = 100  # objects that cost about as much to list as one does to ask about
PART_BYTES = 2**23  # of an upload that waits to be committed
MOST_PARTS = 9000  # S3 allows 10,000
UPLOADS_AT_ONCE = 8
URL_MARKS = "%/:?#[]@!$&'()*+,;="  # which are sent as they were typed
FOLDER = {"type": "directory", "size": 0}
_UPLOADS = Semaphore(UPLOADS_AT_ONCE)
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
            raise ValueError(
                f"A path starts like a URL ({start[0][:-1]}//). Give a URL as a string, not as a Path, "
                "and with nothing before it."
            )
        scheme, login, host, rest = found.groups("")
        _check_login(login, host, rest)
        # Off the web, a question mark on its own belongs to a glob.
        query = re.search(r"[?#].*" if scheme.lower() in WEB else r"\?[\w.-]+=.*", rest, re.DOTALL)
        tail = query[0] if query else ""
        return cls(scheme.lower(), host + rest.removesuffix(tail), login, tail)

    @property
    def key(self) -> Key:
        names = self.place.strip("/").split("/") if self.place.strip("/") else []
        return Key("/", *(KEPT + name if name in ("", ".") else name for name in names))


def _check_login(login: str, host: str, rest: str) -> None:
    """Refuse a URL in which a part of a pasted password may be taken for the host, and so be shown or looked up."""
    is_host = re.fullmatch(r"[^:]*(:\d+)?", host) is not None
    path = re.sub(r"/[^?]*\?[\w.%-]+=.*", lambda found: found[0].partition("?")[0], rest) if is_host else rest
    may_go_on = ":" in login + host and "@" in path and not _SURE_HOST.fullmatch(host)
    if may_go_on or re.search(r"[\[\]\\\s]", login):
        raise ValueError(
            "A URL's login cannot be told from its host. Give the user and password in `storage_options` "
            "(--storage-option). In a web address you can also write / as %2F, @ as %40, and so on."
        ) from None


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


def in_background(function: Callable[[], Item]) -> Future[Item]:
    """Start a function that waits for a store, on a thread that ends with it, and so needs no owner."""
    pool = ThreadPoolExecutor(1, "pca_gpu-request")
    future = pool.submit(function)
    pool.shutdown(wait=False)
    return future


class Store:
    """A file system and its credentials. It asks about each object once, so make a new one to see what has changed."""

    def __init__(self, url: Url, options: Mapping[str, Any]) -> None:
        self.url = url
        self.options = {"encoded": True, **options} if url.scheme in WEB else dict(options)
        self.downloaded: dict[Key, bytes] = {}  # whole objects, which are read with no further request
        self._slashes = "/" * url.place.startswith("/")  # as in hdfs:///data, which names no host
        self._known: dict[Key, Mapping[str, Any] | None] = {}
        self._listings: dict[Key, list[Key]] = {}
        self._copies: dict[Key, Path] = {}
        self._lock = Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker of a cluster makes its own connection and its own copies."""
        return Store, (self.url, self.options)

    def shown(self, key: Key) -> str:
        return f"{self.url.scheme}://{self._slashes}{str(key)[1:]}".replace(KEPT, "")

    def address(self, key: Key) -> str:
        """The whole URL, which must never be shown."""
        place = f"{self._slashes}{str(key)[1:]}{self.url.query}".replace(KEPT, "")
        if self.url.scheme in WEB:
            host, slash, rest = place.partition("/")
            place = host + slash + quote(rest.partition("#")[0], URL_MARKS)
        return f"{self.url.scheme}://{self.url.login}{place}"

    @cached_property
    def protocols(self) -> frozenset[str]:
        """Its schemes, such as s3 and s3a."""
        names = self._system.protocol
        return frozenset([names] if isinstance(names, str) else names)

    @cached_property
    def _system(self) -> Any:
        import fsspec

        options = dict(self.options)
        if self.url.scheme in ("s3", "s3a"):
            require("s3fs", "s3", "An s3:// URL")
            # botocore's default of 10 connections would hold our requests back.
            options["config_kwargs"] = {
                "max_pool_connections": REQUESTS_AT_ONCE,
                **(options.get("config_kwargs") or {}),
            }
        fsspec.get_filesystem_class(self.url.scheme)  # whose errors say which package to install
        with self.explained(self.url.key):
            return fsspec.url_to_fs(self.address(self.url.key), **options)[0]

    @contextmanager
    def explained(self, key: Key) -> Iterator[None]:
        """Replace a library's error, which may hold credentials, with one that names the object and the cause."""
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:
            plain = self._in_our_words(error, key)
            try:
                raise plain from None
            finally:
                plain.__context__ = None  # which error trackers show, even where a traceback does not

    def _in_our_words(self, error: Exception, key: Key) -> OSError:
        if self.url.scheme in WEB and isinstance(error.__cause__, Exception):
            error = error.__cause__  # fsspec says "not found" whatever went wrong
        status = getattr(error, "status", None)
        if isinstance(error, FileNotFoundError) or status == 404:
            return FileNotFoundError(f"No such file: {self.shown(key)}")
        reason = without_secrets(str(error) or type(error).__name__, self.url, self.options)
        options = "`storage_options` (--storage-option)"
        if isinstance(error, PermissionError) or status in (401, 403) or "Credentials" in type(error).__name__:
            advice = f"Check the credentials, which come from {options} or the environment."
            return PermissionError(f"Access to {self.shown(key)} was refused ({reason}). {advice}")
        advice = f"Check the URL, the network and {options}."
        return ConnectionError(f"A request for {self.shown(key)} failed ({reason}). {advice}")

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
            if key.parent not in self._listings or self.url.scheme in WEB:  # whose index pages tell only names
                with suppress(FileNotFoundError), self._asking(key) as (system, name):
                    found = system.info(name)
            if not found and key.suffix == ".zarr" and self.url.scheme in WEB:  # a folder need not have an index page
                found = FOLDER if any(self.info(key / name) for name in ("zarr.json", ".zgroup", ".zarray")) else None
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
            self._known |= {} if self.url.scheme in WEB else found
            if found:
                self._known |= dict.fromkeys([folder, *folder.parents], FOLDER)
            self._listings[folder] = list(found)
        return self._listings[folder]

    def _existing(self, key: Key) -> Mapping[str, Any]:
        if (info := self.info(key)) is None:
            raise FileNotFoundError(f"No such file: {self.shown(key)}")
        return info

    def size(self, key: Key) -> int:
        if (size := self._existing(key)["size"]) is None:
            raise ConnectionError(f"The server of {self.shown(key)} does not tell its size. Pass a downloaded copy.")
        return int(size)

    def version(self, key: Key) -> str:
        """Text that changes whenever an object, or one in a folder, does."""
        seen = self._existing(key)
        is_folder = seen.get("type") == "directory"
        if not is_folder and (_has_tag(seen) or key.parent not in self._listings):
            return _version(seen)
        with self._asking(key) as (system, name):
            entries = system.find(name, detail=True).values() if is_folder else [system.info(name)]
        return "\n".join(sorted(map(_version, entries)))

    def anew(self, keys: Iterable[Key]) -> "Store":
        """The store as it is now. If listing these objects' folders is quicker than asking about each, that is done."""
        store = Store(self.url, self.options)
        tagged = Counter(key.parent for key in keys if _has_tag(self._known.get(key) or {}))
        listed = [folder for folder, count in tagged.items() if count > 1 and folder in self._listings]
        concurrently(store.listing, [at for at in listed if len(self._listings[at]) <= tagged[at] * LISTED_PER_REQUEST])
        return store

    def fetch(self, key: Key, start: int | None = None, stop: int | None = None) -> bytes:
        """A range of an object's bytes, or else all of them, in one request."""
        with self._asking(key) as (system, name):
            data: bytes = b"" if stop == 0 else system.cat_file(name, start=start, end=stop)
        if start is not None and stop is not None and len(data) != stop - start:
            raise ConnectionError(
                f"{self.shown(key)} gave {len(data):,} bytes where {stop - start:,} were asked for. It is changing, "
                "or its server cannot send a part of a file. Download it, and pass the copy."
            )
        return data

    def fill(self, key: Key, start: int, buffer: memoryview) -> None:
        """Fill a buffer with the bytes from `start` on, in requests side by side."""

        def fill_range(offset: int) -> None:
            part = buffer[offset : offset + RANGE_BYTES]
            part[:] = self.fetch(key, start + offset, start + offset + len(part))

        concurrently(fill_range, range(0, len(buffer), RANGE_BYTES))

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


class Upload:
    """A local file on its way to a store, where it appears whole at `commit`, or not at all.

    Leaving the ``with`` block removes whatever was sent and not committed.
    """

    def __init__(self, store: Store, file: Path, key: Key) -> None:
        self._store = store
        self._file = file
        self._key = key
        self._hidden = key.with_name(f".pca-gpu-{secrets.token_hex(8)}.tmp")
        self._is_bucket = not BUCKETS.isdisjoint(store.protocols)
        self._sending: Future[None] | None = None
        self._parts: Any = None  # an S3 upload that has not been completed

    def __enter__(self) -> Self:
        return self

    def start(self) -> None:
        """Send it in the background, if the store can keep it unseen until `commit`."""
        if self._sending is None and ("s3" in self._store.protocols or not self._is_bucket):
            _UPLOADS.acquire()
            self._sending = in_background(self._send)
            self._sending.add_done_callback(lambda _: _UPLOADS.release())

    def _send(self) -> None:
        with self._store._asking(self._key) as (system, name):
            if not self._is_bucket:
                system.makedirs(system._parent(name), exist_ok=True)
                system.put_file(str(self._file), self._hidden_name(system))
                return
            part_bytes = max(PART_BYTES, self._file.stat().st_size // MOST_PARTS)
            self._parts = system.open(name, "wb", block_size=part_bytes, autocommit=False)
            with self._parts, self._file.open("rb") as file:
                shutil.copyfileobj(file, self._parts, part_bytes)

    def commit(self) -> None:
        import fsspec

        if not self._is_bucket:
            self.start()
        if self._sending is not None:
            self._sending.result()
        with self._store._asking(self._key) as (system, name):
            if self._parts is not None:
                self._parts.commit()
                self._parts = None
            elif self._is_bucket:
                system.put_file(str(self._file), name)
            elif type(system).mv is fsspec.AbstractFileSystem.mv:  # which takes a name with brackets for a glob
                system.cp_file(self._hidden_name(system), name)
            else:
                system.mv(self._hidden_name(system), name)

    def __exit__(self, *_: object) -> None:
        if self._sending is None:
            return
        wait([self._sending])
        with self._store._asking(self._key) as (system, _name):
            if self._parts is not None:
                self._parts.discard()
            elif not self._is_bucket and system.exists(self._hidden_name(system)):
                system.rm_file(self._hidden_name(system))

    def _hidden_name(self, system: Any) -> str:
        return str(system._strip_protocol(self._store.address(self._hidden)))


def _has_tag(info: Mapping[str, Any]) -> bool:
    return not info.keys().isdisjoint(TAG_FIELDS)


def _version(info: Mapping[str, Any]) -> str:
    return f"{info['size']} {next((info[field] for field in VERSION_FIELDS if field in info), '')}"


class RangeReader(io.RawIOBase):
    """An object as a file. Unless it is told how far, it fetches further ahead for as long as it is read in order."""

    def __init__(self, store: Store, key: Key, ahead_bytes: int = 0) -> None:
        self._ahead_bytes = ahead_bytes
        self._store = store
        self._key = key
        self._size = store.size(key)
        self._position = 0
        self._held = memoryview(store.downloaded.get(key, b""))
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

    def readinto(self, buffer: Any) -> int:
        left = max(0, self._size - self._position)
        wanted = memoryview(buffer).cast("B")[:left]
        offset = self._position - self._held_from
        if not 0 <= offset < len(self._held):
            is_in_order = offset == len(self._held)
            growing = min(max(4 * len(self._held) * is_in_order, LEAST_AHEAD_BYTES), MOST_AHEAD_BYTES)
            ahead = min(self._ahead_bytes if self._ahead_bytes > 0 else growing, left)
            if len(wanted) >= max(ahead, RANGE_BYTES) or not left:
                self._store.fill(self._key, self._position, wanted)
                self._position += len(wanted)
                return len(wanted)
            self._held = memoryview(b"")  # so that two buffers are never held at once
            fetched = memoryview(bytearray(max(ahead, len(wanted))))
            self._store.fill(self._key, self._position, fetched)
            self._held = fetched
            self._held_from = self._position
            offset = 0
        found = self._held[offset : offset + len(wanted)]
        wanted[: len(found)] = found
        self._position += len(found)
        return len(found)

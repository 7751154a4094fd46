"""A Zarr array, alone or in a group, on disk or behind a URL."""

import asyncio
import math
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from pca_gpu._util.extras import require
from pca_gpu._util.paths import RemotePath, is_remote
from pca_gpu._util.stores import REQUESTS_AT_ONCE, WEB, concurrently
from pca_gpu.core.arrays import Array
from pca_gpu.core.grid import Grid
from pca_gpu.sources.cubes.labels import axis_names, grid_in_file, stored_grid
from pca_gpu.sources.files import hierarchy
from pca_gpu.sources.files.conventions import decoded
from pca_gpu.sources.files.hierarchy import choose_dataset, is_anndata
from pca_gpu.sources.files.stored import StoredArray
from pca_gpu.sources.part import Part, naming
from pca_gpu.sources.read_options import ReadOptions
from pca_gpu.sources.runs import LARGEST_BLOCK_BYTES

zarr = require("zarr", "zarr")

OPTIONS = hierarchy.OPTIONS
METADATA = ("zarr.json", ".zarray", ".zgroup", ".zattrs", ".zmetadata")
CHUNKS_AT_ONCE = 8  # in one slice, of which Zarr itself asks for 10 at a time


def open_file(path: Path, options: ReadOptions) -> Part:
    store = _store(path)
    with naming(path, ValueError):
        # A store's summary of itself may be out of date, but saves many requests, and a web server cannot be listed.
        root = zarr.open(store, mode="r", **({} if is_remote(path) else {"use_consolidated": False}))
    if isinstance(root, zarr.Array):
        options.allow(["na_values", "sample_dims"], f"{path}, which is a single array")
        if axis_names(root) and any((path.parent / name).exists() for name in ("zarr.json", ".zgroup")):
            root = zarr.open_array(_store(path.parent), path=path.name, mode="r")  # its coordinates lie beside it
        return ZarrArray(path, root, path)
    if is_anndata(root, options.dataset):
        from pca_gpu.sources.files.formats import h5ad

        return h5ad.open_file(path, options, _opened_group)
    options.allow(hierarchy.ARRAY_OPTIONS, str(path))
    arrays = {name: item for name, item in sorted(root.members(max_depth=None)) if isinstance(item, zarr.Array)}
    dataset = choose_dataset(root, arrays, options.dataset, path)
    return ZarrArray(path, arrays[dataset], path / dataset)


def _store(path: Path) -> Any:
    return RemoteStore(path) if isinstance(path, RemotePath) else path


def _opened_group(path: Path) -> AbstractContextManager[Any]:
    return nullcontext(zarr.open_group(_store(path), mode="r"))


class ZarrArray(StoredArray):
    """An array of a store. It holds no file open, and so is opened only once."""

    def __init__(self, path: Path, array: Any, folder: Path) -> None:
        self._array = array
        self._folder = folder
        self.has_labels = self._is_variable or stored_grid(array).is_labelled
        super().__init__(path, notes=(f"dataset {array.path!r}",) if array.path else ())

    @property
    def _is_variable(self) -> bool:
        """Whether xarray can open it, which takes named axes and a group."""
        return bool(self._array.path and axis_names(self._array))

    @property
    def watched_path(self) -> Path:
        """The array's own folder, as the others may be many and may change. On the web, only its metadata."""
        folder = self._folder
        if isinstance(folder, RemotePath) and folder.store.url.scheme in WEB:
            return folder / (".zarray" if self._array.metadata.zarr_format == 2 else "zarr.json")
        return folder

    def opened(self) -> AbstractContextManager[Any]:
        return nullcontext(decoded(self._array, SideBySide(self._array) if is_remote(self.path) else None))

    def whole_grid(self) -> Grid:
        if not self._is_variable:
            return stored_grid(self._array)
        consolidated = None if is_remote(self.path) else False
        return grid_in_file(self._array.store, self._array.path, engine="zarr", consolidated=consolidated)


class SideBySide:
    """A remote array whose slices are fetched in several parts at once, to keep many requests in flight."""

    def __init__(self, array: Any) -> None:
        self._array = array
        self.shape = array.shape
        self.dtype = array.dtype
        # A whole shard takes one request, and a part of one takes a request for each chunk.
        fits = array.shards and math.prod(array.shards) * array.dtype.itemsize <= LARGEST_BLOCK_BYTES
        self.chunks = array.shards if fits else array.chunks
        self._chunks_at_once = 1 if array.shards and not fits else CHUNKS_AT_ONCE

    def __getitem__(self, index: slice | tuple[slice, ...]) -> Array:
        sides = index if isinstance(index, tuple) else (index, slice(None))
        spans = [range(size)[side] for size, side in zip(self.shape, sides, strict=True)]
        counts = [math.ceil(len(span) / chunk) for span, chunk in zip(spans, self.chunks, strict=True)]
        axis = int(np.argmax(counts))
        span = spans[axis]
        step = self.chunks[axis] * max(1, self._chunks_at_once * counts[axis] // max(1, math.prod(counts)))
        values = np.empty([len(each) for each in spans], self.dtype)

        def fetch(start: int) -> None:
            first, stop = max(start, span.start), min(start + step, span.stop)
            part = self._array[(*sides[:axis], slice(first, stop), *sides[axis + 1 :])]
            values.swapaxes(0, axis)[first - span.start : stop - span.start] = part.swapaxes(0, axis)

        concurrently(fetch, range(span.start - span.start % step, span.stop, step))
        return values


class RemoteStore(zarr.abc.store.Store):  # type: ignore[name-defined]
    """A store behind a URL, as Zarr reads one. Our own requests serve it, so that no message shows a credential."""

    supports_listing = True
    supports_writes = supports_deletes = False

    def __init__(self, path: RemotePath) -> None:
        super().__init__(read_only=True)
        self._path = path
        self._metadata: dict[str, bytes | None] = {}  # which xarray asks for again
        self._requests = ThreadPoolExecutor(REQUESTS_AT_ONCE, "pca_gpu-request")

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteStore, (self._path,)

    def __repr__(self) -> str:
        return str(self._path)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemoteStore) and other._path == self._path

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        data = self._metadata[key] if key in self._metadata else await self._waiting(self._fetch, key, byte_range)
        if key.endswith(METADATA):
            self._metadata[key] = data
        return None if data is None else prototype.buffer.from_bytes(data)

    def _fetch(self, key: str, byte_range: Any) -> bytes | None:
        store, key_in_store = self._path.store, self._path.key / key
        try:
            if byte_range is None:
                return store.fetch(key_in_store)
            if hasattr(byte_range, "end"):
                return store.fetch(key_in_store, byte_range.start, byte_range.end)
            size = store.size(key_in_store)
            start = size - byte_range.suffix if hasattr(byte_range, "suffix") else byte_range.offset
            return store.fetch(key_in_store, start, size)
        except FileNotFoundError:  # a chunk of nothing but the fill value is not written
            return None

    async def exists(self, key: str) -> bool:
        return bool(await self._waiting((self._path / key).exists))

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        for entry in await self._waiting((self._path / prefix).iterdir):
            yield entry.name

    async def _waiting(self, request: Any, *arguments: Any) -> Any:
        return await asyncio.wrap_future(self._requests.submit(request, *arguments))

    def _unsupported(self, *_: Any) -> NoReturn:
        raise NotImplementedError("This store is only read, an object at a time.")

    set = delete = list = list_prefix = get_partial_values = _unsupported

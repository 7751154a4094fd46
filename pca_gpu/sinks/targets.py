"""Which files an output means, and whether they may be written."""

import gc
import os
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from operator import methodcaller
from pathlib import Path, PurePath
from types import FrameType, FunctionType, GeneratorType, ModuleType
from typing import Any

import numpy as np

from pca_gpu._util.atomic import check_output, replacing
from pca_gpu._util.paths import RemotePath, StrPath, absolute, as_path, for_each, is_below, is_remote, names_folder
from pca_gpu.sinks import format_for, known_suffix
from pca_gpu.sources.base import Source, shards
from pca_gpu.sources.files.formats import COMPRESSIONS
from pca_gpu.sources.files.paths import OUTPUT_LIST, common_folder, common_parent, format_of, grid_format
from pca_gpu.sources.recognise import is_from

NAME = "{name}"  # in an output, it stands for the name of each input file
MEMORY_MAPS = Path("/proc/self/maps")
NOT_DATA = (type, ModuleType, FunctionType, FrameType, GeneratorType, str, int, float)


def is_per_shard(out: StrPath) -> bool:
    return NAME in str(as_path(out)) or _is_folder(out)


def _is_folder(out: StrPath) -> bool:
    return names_folder(out) or (out != "" and as_path(out).is_dir())


def check_name(out: StrPath, inputs: Iterable[StrPath] = ()) -> None:
    """What can be checked of an output before its input is opened."""
    if isinstance(out, RemotePath):
        out.check_writable()
    if not _is_folder(out):
        format_for(as_path(out))
    if not is_per_shard(out):
        check_output(out, inputs)


def checked_targets(source: Source, out: StrPath, given: Sequence[StrPath] = ()) -> dict[Path, Source]:
    """Each file to write, with its rows. `source` was opened from the paths, folders and globs `given`."""
    for_each(methodcaller("exists"), list(map(as_path, given)))  # a store is asked side by side, and remembers
    check_name(out, source.origin.paths)
    targets = _per_shard(source, out, given) if is_per_shard(out) else {as_path(out): source}
    # Comparing each of many outputs with each of many inputs would be slow.
    files = {_identity(path): path for path in source.origin.paths if path.is_file()}
    folders = [path for path in source.origin.paths if path.is_dir()]
    for target, exists in zip(targets, for_each(methodcaller("exists"), list(targets)), strict=True):
        same = files.get(_identity(target)) if exists else None
        if is_remote(target) or target.parent.exists():
            check_output(target, [*folders, same] if same else folders)
        else:  # its first missing folder stands in for it
            check_output(min(folder for folder in target.parents if not folder.exists()), folders)
    check_apart(targets, given)
    return targets


def check_overwrite(source: Source, targets: Iterable[StrPath], overwrite: bool) -> None:
    """Refuse to replace a file that the input maps, or that may be behind a lazy one unless the user says it is not."""
    paths = list(map(as_path, targets))
    on_disk = [target for target in paths if not is_remote(target) and target.is_file()]
    mapped = {_identity(path): path for path in _mapped_files(source) if path.is_file()} if on_disk else {}
    for target in on_disk:
        if same := mapped.get(_identity(target)):
            check_output(target, [same])
    for target in paths:
        if source.origin.hides_files and not overwrite and target.is_file():
            raise FileExistsError(
                f"The output {target} exists, and may be one of the files that this lazy input reads. "
                "Choose another name or, if it is not, pass overwrite=True."
            )


def _mapped_files(source: Source) -> set[Path]:
    """The files that any of the input's memory is a map of. Only Linux tells this of memory that is not NumPy's."""
    files = set()
    addresses = []
    for item in _held_by(source):
        if isinstance(item, np.memmap) and item.filename:
            files.add(Path(item.filename))
        addresses += _addresses(item)
    addresses.sort()
    for line in MEMORY_MAPS.read_bytes().splitlines() if addresses and MEMORY_MAPS.exists() else ():
        span, _, _, _, _, *name = line.split(maxsplit=5)
        start, stop = (bisect_left(addresses, int(end, 16)) for end in span.split(b"-"))
        if name and start < stop:
            files.add(Path(os.fsdecode(name[0])))
    return files


def _held_by(source: Source) -> Iterator[object]:
    """Every object that a source holds, however deep in a frame or a wrapper. Code, which leads everywhere, is not."""
    seen: dict[int, object] = {}
    waiting: list[Any] = [source]
    while waiting:
        item = waiting.pop()
        if id(item) not in seen and not isinstance(item, NOT_DATA):
            seen[id(item)] = item
            yield item
            waiting += [item.base] if isinstance(item, np.ndarray) else gc.get_referents(item)


def _addresses(data: Any) -> list[int]:
    """Where an array's or a table's values lie."""
    if isinstance(data, np.ndarray):
        return [data.ctypes.data]
    if is_from(data, "torch.Tensor"):
        return [data.data_ptr()] if str(data.layout) == "torch.strided" else []
    if is_from(data, "polars.DataFrame"):
        data = data[[name for name, kind in data.schema.items() if kind.is_numeric() or kind.is_nested()]].to_arrow()
    if is_from(data, "pyarrow.Table", "pyarrow.RecordBatch", "pyarrow.ChunkedArray"):
        chunks = [chunk for column in getattr(data, "columns", [data]) for chunk in getattr(column, "chunks", [column])]
        return [buffer.address for chunk in chunks for buffer in chunk.buffers() if buffer]
    return []


def _identity(path: Path) -> object:
    if isinstance(path, RemotePath):
        return path.key  # whatever its login and query
    status = path.stat()
    return status.st_dev, status.st_ino


def _per_shard(source: Source, out: StrPath, given: Sequence[StrPath]) -> dict[Path, Source]:
    parts = shards(source)
    if not all(len(shard.origin.paths) == 1 for shard in parts):
        raise ValueError(f"{out} means one output for each input file, but the input is no file. Give one file name.")
    root = _root([shard.origin.paths[0] for shard in parts], given)
    targets: dict[Path, Source] = {}
    for shard in parts:
        target = _target(shard, root, out)
        if target in targets:
            raise ValueError(
                f"{targets[target].origin.paths[0]} and {shard.origin.paths[0]} would both be written to {target}. "
                "Rename one, or write a single file."
            )
        targets[target] = shard
    return targets


def _root(files: list[Path], given: Sequence[StrPath]) -> Path:
    """The folder below which outputs keep their inputs' paths. Folders such as year=2024 are data, and are kept."""
    root = common_parent([absolute(file.parent) for file in files])
    while given and "=" in root.name and common_folder(given) in root.parents:
        root = root.parent
    return root


def _target(shard: Source, root: Path, out: StrPath) -> Path:
    path = as_path(out)
    whole = absolute(shard.origin.paths[0])
    file = Path(whole.relative_to(root) if is_below(whole, root) else whole.name)
    unpacked = file.with_suffix("") if file.suffix.lower() in COMPRESSIONS else file
    name = str(unpacked.with_suffix(""))
    if not _is_folder(out):
        top = path.parents[-1]
        return top / str(path.relative_to(top)).replace(NAME, name)
    usual_suffix = ".parquet" if shard.columns.names else ".npy"
    return path / (name + (known_suffix(file) or usual_suffix))


@contextmanager
def folders_for(targets: Iterable[Path]) -> Iterator[None]:
    """Make the folders that files need, and afterwards remove those of them that stayed empty."""
    on_disk = [target for target in targets if not is_remote(target)]
    missing = sorted({folder for target in on_disk for folder in target.parents if not folder.exists()})
    try:
        for folder in missing:
            folder.mkdir(exist_ok=True)
        yield
    finally:
        for folder in reversed(missing):
            with suppress(OSError):
                folder.rmdir()


def record_outputs(targets: Iterable[Path], given: Iterable[StrPath]) -> None:
    """List the outputs that lie in subfolders of an input folder, so that it is not thought to have more data there."""
    folders = [path.resolve() for item in given if (path := as_path(item)).is_dir()]
    inside = [target for target in targets if any(is_below(target.parent.resolve(), top) for top in folders)]
    for folder in {target.parent for target in inside}:
        record = folder / OUTPUT_LIST
        names = set(record.read_bytes().splitlines()) if record.is_file() else set()
        names.update(os.fsencode(target.name) for target in inside if target.parent == folder)
        with replacing(record) as temporary:
            temporary.write_bytes(b"\n".join(sorted(names)))


def check_apart(targets: Iterable[StrPath], inputs: Iterable[StrPath]) -> None:
    """Refuse an output that the input's folder or glob would take for data the next time it is read."""
    patterns = {given: path.resolve() for given in inputs if not (path := as_path(given)).is_file()}
    for target in map(as_path, targets):
        for given, pattern in patterns.items():
            if _would_read(pattern, target.absolute().parent.resolve() / target.name):
                raise ValueError(
                    f"The output {target} would become part of the input {given}, and be read as data next time. "
                    "Write it to another folder."
                )


def _would_read(pattern: Path, file: Path) -> bool:
    if not is_below(file, (pattern, *pattern.parents)[-1]):  # on another drive or store
        return False
    # A folder is read with the key=value folders in it, so look at the first one above those.
    folder = next(parent for parent in file.parents if "=" not in parent.name or parent == pattern)
    is_data = bool(format_of(file) or grid_format(file)) and not file.name.startswith((".", "_"))
    if pattern.is_dir():
        return is_data and folder == pattern
    return _matches(pattern, file) or (is_data and _matches(pattern, folder))


def _matches(pattern: Path, path: Path) -> bool:
    bare_path = PurePath(*path.parts)  # without a URL's scheme, of which one store may have several
    bare_pattern = str(PurePath(*pattern.parts))
    if "**" in pattern.parts:
        return fnmatch(str(bare_path), bare_pattern.replace(f"**{os.sep}", "*"))
    return bare_path.match(bare_pattern)

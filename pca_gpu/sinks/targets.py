"""Which files an output means, and whether they may be written."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path

from pca_gpu._util.atomic import StrPath, check_local, check_output
from pca_gpu.sinks import format_for, known_suffix
from pca_gpu.sources.abilities import shards
from pca_gpu.sources.base import Source
from pca_gpu.sources.files.folder_keys import common_folder
from pca_gpu.sources.files.formats import COMPRESSIONS
from pca_gpu.sources.files.paths import OUTPUT_LIST, format_of

NAME = "{name}"  # in an output, it stands for the name of each input file


def is_per_shard(out: StrPath) -> bool:
    return NAME in os.fspath(out) or _is_folder(out)


def _is_folder(out: StrPath) -> bool:
    return os.fspath(out).endswith(("/", os.sep)) or (bool(os.fspath(out)) and Path(out).expanduser().is_dir())


def check_name(out: StrPath, inputs: Iterable[StrPath] = ()) -> None:
    """What can be checked of an output before its input is opened."""
    check_local(out)
    if not _is_folder(out):
        format_for(Path(out))
    if not is_per_shard(out):
        check_output(out, inputs)


def checked_targets(source: Source, out: StrPath, given: Sequence[StrPath] = ()) -> dict[Path, Source]:
    """Each file to write, with its rows. `source` was opened from the paths, folders and globs `given`."""
    check_name(out, source.origin.paths)
    targets = _per_shard(source, out, given) if is_per_shard(out) else {Path(out).expanduser(): source}
    # Comparing each of many outputs with each of many inputs would be slow.
    files = {_identity(path): path for path in source.origin.paths if path.is_file()}
    folders = [path for path in source.origin.paths if path.is_dir()]
    for target in targets:
        same = files.get(_identity(target)) if target.exists() else None
        if target.parent.exists():
            check_output(target, [*folders, same] if same else folders)
        else:  # its first missing folder stands in for it
            check_output(min(folder for folder in target.parents if not folder.exists()), folders)
    check_apart(targets, given)
    return targets


def check_overwrite(source: Source, targets: Iterable[StrPath], overwrite: bool) -> None:
    """Refuse to replace a file that may be behind a lazy input, unless the user has said that it is not."""
    if overwrite or not source.origin.hides_files:
        return
    for target in targets:
        if Path(target).expanduser().is_file():
            raise FileExistsError(
                f"The output {target} exists, and may be one of the files that this lazy input reads. "
                "Choose another name or, if it is not, pass overwrite=True."
            )


def _identity(path: Path) -> tuple[int, int]:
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
    root = Path(os.path.commonpath([os.path.abspath(file.parent) for file in files]))
    while given and "=" in root.name and common_folder(given) in root.parents:
        root = root.parent
    return root


def _target(shard: Source, root: Path, out: StrPath) -> Path:
    path = Path(out).expanduser()
    file = Path(os.path.relpath(shard.origin.paths[0], root))
    unpacked = file.with_suffix("") if file.suffix.lower() in COMPRESSIONS else file
    name = str(unpacked.with_suffix(""))
    if not _is_folder(out):
        return Path(str(path).replace(NAME, name))
    usual_suffix = ".parquet" if shard.columns.names else ".npy"
    return path / (name + (known_suffix(file) or usual_suffix))


@contextmanager
def folders_for(targets: Iterable[Path]) -> Iterator[None]:
    """Make the folders that files need, and afterwards remove those of them that stayed empty."""
    missing = sorted({folder for target in targets for folder in target.parents if not folder.exists()})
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
    folders = [path.resolve() for item in given if (path := Path(item).expanduser()).is_dir()]
    inside = [target for target in targets if any(map(target.parent.resolve().is_relative_to, folders))]
    for folder in {target.parent for target in inside}:
        record = folder / OUTPUT_LIST
        names = set(record.read_bytes().splitlines()) if record.is_file() else set()
        names.update(os.fsencode(target.name) for target in inside if target.parent == folder)
        record.write_bytes(b"\n".join(sorted(names)))


def check_apart(targets: Iterable[Path], inputs: Iterable[StrPath]) -> None:
    """Refuse an output that the input's folder or glob would take for data the next time it is read."""
    patterns = {given: Path(given).expanduser().resolve() for given in inputs if not Path(given).expanduser().is_file()}
    for target in targets:
        for given, pattern in patterns.items():
            if _would_read(pattern, target.expanduser().absolute().parent.resolve() / target.name):
                raise ValueError(
                    f"The output {target} would become part of the input {given}, and be read as data next time. "
                    "Write it to another folder."
                )


def _would_read(pattern: Path, file: Path) -> bool:
    # A folder is read with the key=value folders in it, so look at the first one above those.
    folder = next(parent for parent in file.parents if "=" not in parent.name or parent == pattern)
    is_data = format_of(file) is not None and not file.name.startswith((".", "_"))
    if pattern.is_dir():
        return is_data and folder == pattern
    return _matches(pattern, file) or (is_data and _matches(pattern, folder))


def _matches(pattern: Path, path: Path) -> bool:
    if "**" in pattern.parts:
        return fnmatch(str(path), str(pattern).replace(f"**{os.sep}", "*"))
    return path.match(str(pattern))

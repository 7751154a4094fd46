"""Writing a file so that it appears whole or not at all, and never in place of an input."""

import os
import secrets
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pca_gpu._util.paths import RemotePath, StrPath, as_path, is_below, is_remote, located, names_folder


def check_output(path: StrPath, inputs: Iterable[StrPath] = ()) -> Path:
    """The file that writing to `path` would make, with links followed, or an error that says why it cannot be made."""
    if not is_remote(path):
        path = located(path)
    target = as_path(path) if is_remote(path) else Path(os.path.realpath(as_path(path)))
    if isinstance(path, RemotePath):
        path.check_writable()
    if names_folder(path) or target.is_dir():
        raise IsADirectoryError(f"The output {path} is a folder. Give the name of a file.")
    for given in map(as_path, inputs):
        if is_same_file(target, given):
            raise ValueError(f"The output {path} would replace the input {given}. Choose another name.")
        if is_below(target, given.resolve()) and given.is_dir():
            raise ValueError(f"The output {path} lies inside the input {given}. Choose another folder.")
    if not is_remote(target):
        _check_disk(path, target)
    return target


def is_same_file(first: Path, second: Path) -> bool:
    if is_remote(first) or is_remote(second):
        return is_remote(first) and first.samefile(second)
    return first.exists() and second.exists() and first.samefile(second)


def _check_disk(path: StrPath, target: Path) -> None:
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no folder {target.parent}. Make it first.")
    exists = os.path.lexists(target)
    if exists and not target.is_file():
        raise ValueError(f"The output {path} is not a regular file. Give the name of a file.")
    if not os.access(target.parent, os.W_OK | os.X_OK):
        raise PermissionError(f"Cannot write {path}: the folder {target.parent} is read-only.")
    if exists and not os.access(target, os.W_OK):
        raise PermissionError(f"Cannot write {path}: the file is read-only.")


@contextmanager
def replacing(path: StrPath, inputs: Iterable[StrPath] = ()) -> Iterator[Path]:
    """An empty hidden file to write to. It becomes `path` if the block ends well, and is removed if not.

    It has the permissions of the file that it replaces. Where `path` is a symbolic link, the link stays, and the
    file that it points to is replaced. For a URL, it is a local file that is uploaded at the end.
    """
    target: Any = check_output(path, inputs)
    if is_remote(target):
        with TemporaryDirectory(prefix="pca-gpu-") as folder:
            temporary = Path(folder, "output.tmp")
            temporary.touch()
            yield temporary
            target.store.upload(temporary, target.key)
        return
    temporary = target.with_name(f".pca-gpu-{secrets.token_hex(8)}.tmp")
    try:
        temporary.touch(exist_ok=False)
        if target.exists():
            temporary.chmod(stat.S_IMODE(target.stat().st_mode))
        yield temporary
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)

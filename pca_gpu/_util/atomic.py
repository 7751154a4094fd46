"""Writing a file so that it appears whole or not at all, and never in place of an input."""

import os
import secrets
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

from pca_gpu._util.urls import url_scheme

StrPath: TypeAlias = str | os.PathLike[str]


def check_local(path: StrPath) -> None:
    if scheme := url_scheme(path):
        raise ValueError(f"The output is a URL ({scheme}), but only local files are written. Upload one afterwards.")


def check_output(path: StrPath, inputs: Iterable[StrPath] = ()) -> Path:
    """The file that writing to `path` would make, with links followed, or an error that says why it cannot be made."""
    check_local(path)
    target = Path(os.path.realpath(Path(path).expanduser()))
    if target.is_dir() or os.fspath(path).endswith(("/", os.sep)):
        raise IsADirectoryError(f"The output {path} is a folder. Give the name of a file.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no folder {target.parent}. Make it first.")
    exists = os.path.lexists(target)
    if exists and not target.is_file():
        raise ValueError(f"The output {path} is not a regular file. Give the name of a file.")
    for given in map(Path, inputs):
        if exists and given.exists() and target.samefile(given):
            raise ValueError(f"The output {path} would replace the input {given}. Choose another name.")
        if given.is_dir() and target.is_relative_to(given.resolve()):
            raise ValueError(f"The output {path} lies inside the input {given}. Choose another folder.")
    if not os.access(target.parent, os.W_OK | os.X_OK):
        raise PermissionError(f"Cannot write {path}: the folder {target.parent} is read-only.")
    if exists and not os.access(target, os.W_OK):
        raise PermissionError(f"Cannot write {path}: the file is read-only.")
    return target


@contextmanager
def replacing(path: StrPath, inputs: Iterable[StrPath] = ()) -> Iterator[Path]:
    """An empty hidden file to write to. It becomes `path` if the block ends well, and is removed if not.

    It has the permissions of the file that it replaces. Where `path` is a symbolic link, the link stays, and the
    file that it points to is replaced.
    """
    target = check_output(path, inputs)
    temporary = target.with_name(f".pca-gpu-{secrets.token_hex(8)}.tmp")
    try:
        temporary.touch(exist_ok=False)
        if target.exists():
            temporary.chmod(stat.S_IMODE(target.stat().st_mode))
        yield temporary
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)

"""Writing files so that they appear whole or not at all, and never in place of an input."""

import os
import secrets
import stat
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import gettempdir
from typing import Any

from pca_gpu._util.paths import RemotePath, StrPath, as_path, is_below, is_remote, located, names_folder
from pca_gpu._util.stores import Upload, concurrently

PRIVATE = 0o600  # permissions, in the shared temporary folder
USUAL = 0o666  # which the umask narrows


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


@dataclass
class Staging:
    """Outputs that are whole but not yet in place."""

    cleanup: ExitStack  # which closes after they are put in place or given up
    moves: list[tuple[Path, Path]] = field(default_factory=list)  # each temporary file and its target on disk
    uploads: list[Upload] = field(default_factory=list)

    def put_in_place(self) -> None:
        """Uploads come first, since they are the likelier to fail. If a rename then fails, the others are undone."""
        for uploads in self.uploads[:-1], self.uploads[-1:]:  # none can be undone, so the last waits for the others
            concurrently(Upload.commit, uploads)
        with ExitStack() as undo:
            for temporary, target in self.moves:
                earlier = temporary.with_suffix(".old")
                self.cleanup.callback(earlier.unlink, missing_ok=True)
                if not target.exists():
                    undo.callback(target.unlink, missing_ok=True)
                elif len(self.moves) > 1:
                    with suppress(OSError):  # some file systems have no links
                        earlier.hardlink_to(target)
                        undo.callback(earlier.replace, target)
                temporary.replace(target)
            undo.pop_all()


_staging: ContextVar[Staging | None] = ContextVar("staging", default=None)


@contextmanager
def together() -> Iterator[Staging]:
    """All that `replacing` writes in this block appears at its end, or none does. An inner block joins the outer."""
    if outer := _staging.get():
        yield outer
        return
    with ExitStack() as cleanup:
        staging = Staging(cleanup)
        cleanup.callback(_staging.reset, _staging.set(staging))
        yield staging
        staging.put_in_place()


@contextmanager
def replacing(path: StrPath, inputs: Iterable[StrPath] = ()) -> Iterator[Path]:
    """An empty hidden file to write to. It becomes `path` if the block ends well, and is removed if not.

    It has the permissions of the file that it replaces. Where `path` is a symbolic link, the link stays, and the
    file that it points to is replaced. For a URL, it is a local file that is uploaded at the end.
    """
    target: Any = check_output(path, inputs)
    name = f".pca-gpu-{secrets.token_hex(8)}.tmp"
    temporary = Path(gettempdir(), name) if is_remote(target) else target.with_name(name)
    with together() as staging:
        staging.cleanup.callback(temporary.unlink, missing_ok=True)
        temporary.touch(PRIVATE if is_remote(target) else USUAL, exist_ok=False)
        if not is_remote(target) and target.exists():
            temporary.chmod(stat.S_IMODE(target.stat().st_mode))
        if staging.uploads:
            staging.uploads[-1].start()  # which is sent, unseen, while this one is written
        yield temporary
        if is_remote(target):
            staging.uploads.append(staging.cleanup.enter_context(Upload(target.store, temporary, target.key)))
        else:
            staging.moves.append((temporary, target))

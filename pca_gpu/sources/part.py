"""What `read` opens: one file or frame, which it then joins to the others."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from pca_gpu.core.arrays import Array
from pca_gpu.sources.base import Source
from pca_gpu.sources.read_options import ReadOptions

LONGEST_REASON = 200  # characters of a library's message


class Part(Source):
    """A `StoredArray` or a `Table`. It must not reuse the memory of its blocks, since they are read ahead."""

    is_table = False
    names: tuple[str, ...] = ()  # all of a table's columns
    carried: tuple[str, ...] = ()  # those that its blocks carry
    integer_columns: Sequence[int] = ()  # the features that may hold integers beyond 2^53
    sample_seconds: float = 0.0
    bytes_per_row: int = 0  # as stored, if that is known, which bounds what the carried columns add
    is_piece = False  # whether it is one of a file's `pieces`
    first_row: int = 0  # where it starts in that file

    @property
    def path(self) -> Path:
        """Only if it is a file."""
        return self.origin.paths[0]

    @property
    def watched_path(self) -> Path:
        """The file or folder that must not change while it is in use."""
        return self.path

    @abstractmethod
    def sample(self, n_rows: int) -> Array: ...

    def select(self, names: Sequence[str]) -> Self | None:
        """This part with exactly these features, or None if it has no names to match."""
        return None

    def carrying(self, names: Sequence[str]) -> Self:
        """This part with those of these columns that it has in each block's `carried`."""
        return self

    def sibling(self, path: Path, options: ReadOptions) -> "Part | None":
        """Another file of the same format, if what was learnt from this one makes it quicker to open."""
        return None

    def pieces(self, row_bytes: float, usual_bytes: float) -> Sequence["Part"] | None:
        """Its rows as parts of about `usual_bytes`, for a thread each. None if it cannot be cut, or need not."""
        return None

    def check_process(self) -> None:
        """Refuse to be read in this process, if that would hang."""


@contextmanager
def naming(place: object, *errors: type[Exception]) -> Iterator[None]:
    """Turn a library's complaint about a file into an error that says which file."""
    try:
        yield
    except (FileNotFoundError, PermissionError, ConnectionError):
        raise
    except errors as error:
        reason = str(error).partition("\n")[0][:LONGEST_REASON]
        raise ValueError(f"{place} cannot be read; it may be truncated or damaged ({reason}).") from error

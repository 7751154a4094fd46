"""From a path, glob, folder or list to the files it means, and their format."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from pca_gpu.sources.formats import COMPRESSIONS, MODULES
from pca_gpu.sources.read_options import listing

ZARR_MARKS = ("zarr.json", ".zarray", ".zgroup")


def natural_order(paths: Iterable[Path]) -> list[Path]:
    """Sorted with runs of digits as numbers, so that 2 comes before 10."""

    def key(path: Path) -> tuple[list[str | int], Path]:
        return [int(run) if index % 2 else run for index, run in enumerate(re.split(r"(\d+)", str(path)))], path

    return sorted(paths, key=key)


def format_of(path: Path) -> str | None:
    """The module under `formats` that reads a path."""
    if path.is_dir():
        return "zarr" if any((path / mark).exists() for mark in ZARR_MARKS) else None
    if path.suffix.lower() in COMPRESSIONS:
        inner = MODULES.get(path.with_suffix("").suffix.lower())
        return inner if inner in ("csv", "parquet") else None  # Parquet is compressed inside, whatever its name
    return MODULES.get(path.suffix.lower())


def find_files(given: str | os.PathLike[str]) -> list[Path]:
    path = Path(given).expanduser()
    if path.exists():
        matches = [path]
    elif "://" in os.fspath(given):
        raise ValueError("Only local files are read. Download the data, or pass a polars lazy frame that scans it.")
    else:
        found = natural_order(map(Path, glob.glob(str(path), recursive=True)))
        matches = [match for match in found if match.is_dir() or not _is_bookkeeping(match)]
        if not matches:
            raise FileNotFoundError(
                f"No file matches {given}" if glob.escape(str(path)) != str(path) else f"No such file: {given}"
            )
    # `**` matches a folder and then each file in it.
    return list(dict.fromkeys(file for match in matches for file in _files_at(match)))


def _files_at(path: Path) -> list[Path]:
    if path.is_file() or format_of(path) == "zarr":
        return [path]
    if not path.is_dir():
        raise ValueError(f"{path} is not a regular file, and cannot be read twice. Save the data to a file.")
    files = natural_order(_data_files(path))
    # Notes are often left beside the data.
    files = [file for file in files if file.suffix.lower() != ".txt"] or files
    if not files:
        raise FileNotFoundError(f"The folder {path} has no data files ({', '.join(MODULES)}).")
    if len(formats := {format_of(file): file.name for file in files}) > 1:
        raise ValueError(
            f"The folder {path} mixes formats ({listing(formats.values())}). "
            f"Choose with a glob such as '{path / ('*' + files[0].suffix)}'."
        )
    return files


def _data_files(folder: Path) -> Iterator[Path]:
    for path in folder.iterdir():
        if path.name.startswith((".", "_")):
            continue
        if path.is_dir() and "=" in path.name:  # a partition, such as year=2024
            yield from _data_files(path)
        elif format_of(path):
            yield path


def _is_bookkeeping(path: Path) -> bool:
    """Whether it is a marker that Spark or Dask leaves beside its shards."""
    return path.name.startswith("_") and format_of(path) is None

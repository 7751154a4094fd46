"""The columns that Hive, Spark and pandas keep in folder names, as in year=2024/part-0.parquet."""

import os
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import unquote

from pca_gpu.sources.files.paths import format_of

NULL_VALUE = "__HIVE_DEFAULT_PARTITION__"


def common_folder(given: Iterable[str | os.PathLike[str]]) -> Path:
    """The deepest folder that holds all of these paths, folders and globs. Its own name is no part of the data."""
    folders = []
    for item in given:
        path = Path(os.path.abspath(Path(item).expanduser()))
        folders.append(next(place for place in (path, *path.parents) if place.is_dir() and not format_of(place)))
    try:
        return Path(os.path.commonpath(folders))
    except ValueError:  # they are on different drives
        return folders[0]


def folder_keys(file: Path, root: Path) -> dict[str, str | None]:
    """The keys and values of the folders between `root` and a file."""
    folder = Path(os.path.abspath(file)).parent
    keys = {}
    for name in folder.relative_to(root).parts if folder.is_relative_to(root) else ():
        key, equals, value = name.partition("=")
        if key and equals:
            keys[unquote(key)] = None if value == NULL_VALUE else unquote(value)
    return keys

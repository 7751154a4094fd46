"""From a path, glob, folder or list to the files that it means, their format, and the keys in their folders' names."""

import glob
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatch
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from pca_gpu._util.extras import require
from pca_gpu._util.paths import RemotePath, StrPath, absolute, as_path, is_below, is_remote
from pca_gpu.sources.files.formats import COMPRESSIONS, IMAGES, MODULES, NETCDF
from pca_gpu.sources.part import naming
from pca_gpu.sources.read_options import listing

ZARR_MARKS = ("zarr.json", ".zarray", ".zgroup")
HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
CLASSIC_NETCDF_SIGNATURE = b"CDF"
MATLAB_HEADER_BYTES = 512
PLINK_SIGNATURE = b"\x6c\x1b"
LISTED_FORMATS = ("parquet", "arrow", "csv")  # those of Delta tables, Hugging Face datasets and Spark's streams
TABLE_SUBFOLDER = re.compile(r".*=.*|[a-zA-Z\d]{2}")  # a partition, or one of Delta's random prefixes
OUTPUT_LIST = ".pca-gpu-outputs"  # names the results that were written to a subfolder of their own input
NULL_VALUE = "__HIVE_DEFAULT_PARTITION__"
# Under any other of Delta's features, such as deletion vectors, a table is more than the rows of its files.
PLAIN_DELTA_FEATURES = {"timestampNtz", "v2Checkpoint", "vacuumProtocolCheck"}


def natural_order(paths: Iterable[Path]) -> list[Path]:
    """The paths sorted with runs of digits as numbers, so that 2 comes before 10."""

    def key(path: Path) -> tuple[list[str | int], str]:
        text = str(path)
        return [int(run) if index % 2 else run for index, run in enumerate(re.split(r"(\d+)", text))], text

    return sorted(paths, key=key)


def format_of(path: Path) -> str | None:
    """The module under `formats` that reads a path."""
    if path.is_dir():
        return "zarr" if any((path / mark).exists() for mark in ZARR_MARKS) else None
    suffix = path.suffix.lower()
    if suffix in COMPRESSIONS:
        inner = MODULES.get(path.with_suffix("").suffix.lower())
        return inner if inner in ("csv", "parquet") else None  # Parquet is compressed inside, whatever its name
    if suffix == ".bed" and path.is_file() and not _starts_with(path, PLINK_SIGNATURE):
        return None  # a genome browser's BED file is text
    return MODULES.get(suffix)


def _starts_with(path: Path, signature: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(len(signature)) == signature


def grid_format(path: Path) -> str | None:
    """The module for NetCDF or an image. These are often left beside the data, and count only where there is none."""
    if path.suffix.lower() in NETCDF:
        return "netcdf"
    return "image" if path.suffix.lower() in IMAGES else None


def is_classic_netcdf(path: Path) -> bool:
    return _starts_with(path, CLASSIC_NETCDF_SIGNATURE)


def check_hdf5(path: Path) -> None:
    """Refuse a MATLAB file from before that format was built on HDF5."""
    with path.open("rb") as file:
        head = file.read(MATLAB_HEADER_BYTES + len(HDF5_SIGNATURE))
    if not head.startswith(HDF5_SIGNATURE) and not head.startswith(HDF5_SIGNATURE, MATLAB_HEADER_BYTES):
        raise ValueError(
            f"{path} is neither NetCDF nor MATLAB 7.3. Open an older MATLAB file with scipy.io.loadmat, "
            "and pass the variable."
        )


def find_files(given: StrPath) -> list[Path]:
    path = as_path(given)
    if path.exists():
        return _files_at(path)
    is_glob = path.is_pattern if isinstance(path, RemotePath) else glob.has_magic(str(path))
    matches = _matches(path) if is_glob else []
    if path.name == "**":  # which matches each folder, and then each file in it
        matches = [match for match in matches if format_of(match)]
    if not matches:
        raise FileNotFoundError(f"No file matches {given}" if is_glob else f"No such file: {given}")
    return list(dict.fromkeys(file for match in matches for file in _files_at(match)))


def _matches(pattern: Path) -> list[Path]:
    """What a glob matches, less the markers, unfinished files and replaced files that writers leave."""
    asked_for = [part for part in pattern.parts if part.startswith((".", "_"))]

    def is_private(name: str) -> bool:
        return _is_private(name) and not any(name == part or fnmatch(name, part) for part in asked_for)

    top = next(folder for folder in pattern.parents if not glob.has_magic(str(folder)) or folder == folder.parent)
    listed_in = cache(listed_files)

    @cache
    def listed(folder: Path) -> dict[str | None, set[Path]]:
        """The files of the table or dataset that a folder is part of, if it is, under their format."""
        files = _listed_around(folder, top, listed_in)
        if files is None:
            return {}
        return {format_of(files[0]) if files else "parquet": set(files)}  # a Delta table may have been emptied

    def is_data(match: Path) -> bool:
        if any(map(is_private, match.parent.parts)):
            return False
        if is_private(match.name) and format_of(match) is None:
            return False
        current = listed(match.parent).get(format_of(match)) if format_of(match) in LISTED_FORMATS else None
        return current is None or match in current

    return natural_order(filter(is_data, _expanded(pattern)))


def _expanded(pattern: Any) -> Iterable[Any]:
    if isinstance(pattern, RemotePath):
        return (match for match in pattern.matches() if not match.name.startswith(".") or pattern.name.startswith("."))
    return map(Path, glob.glob(str(pattern), recursive=True))


def _files_at(path: Path) -> list[Path]:
    if path.is_file() or format_of(path) == "zarr":
        return [path]
    if not path.is_dir():
        raise ValueError(f"{path} is not a regular file, and cannot be read twice. Save the data to a file.")
    next(path.iterdir(), None)  # a store then answers all that follows from one listing
    files = listed_files(path)
    if files is None:
        around = _listed_around(path, path, listed_files)
        files = _ordinary_files(path) if around is None else [file for file in around if is_below(file, path)]
    if not files:
        raise FileNotFoundError(f"The folder {path} has no data files ({', '.join(MODULES)}, .nc or images).")
    return natural_order(files)


def _listed_around(folder: Path, top: Path, listed_in: Callable[[Path], list[Path] | None]) -> list[Path] | None:
    """The files of the table that a folder is part of. Above `top`, only a table's own kinds of subfolder count."""
    files = listed_in(folder)
    if files is None and (top in folder.parents or TABLE_SUBFOLDER.fullmatch(folder.name)):
        with suppress(PermissionError):  # the user may be allowed to read only this folder
            return _listed_around(folder.parent, top, listed_in)
    return files


def _ordinary_files(folder: Path) -> list[Path]:
    """The data files of a folder that has no list of them. They must be of one format."""
    kinds = {entry: format_of(entry) for entry in natural_order(_entries(folder))}
    files = [entry for entry, kind in kinds.items() if kind]
    # Notes are often left beside the data.
    files = [file for file in files if not _is_note(file)] or files
    if all(file.stem.upper() in ("README", "LICENSE") for file in files):
        grids = [entry for entry in kinds if grid_format(entry)]
        files = [file for file in grids if grid_format(file) == "netcdf"] or grids or files
    if len(formats := {kinds[file] or grid_format(file): file.name for file in files}) > 1:
        raise ValueError(
            f"The folder {folder} mixes formats ({listing(formats.values())}). "
            f"Choose with a glob such as '{folder / ('*' + files[0].suffix)}'."
        )
    # A subfolder may hold more of the rows, or a test set, a backup or results. Only the user knows.
    for subfolder in (entry for entry, kind in kinds.items() if not kind and entry.is_dir()):
        for file in _inputs_below(subfolder):
            kind = format_of(file) or grid_format(file)
            if not files or (kind in formats and _is_note(file) == _is_note(files[0])):
                names = f"*{file.suffix}"
                raise ValueError(
                    f"The folder {folder} has data in subfolders. Pass '{folder / '**' / names}' to read them too, "
                    f"or '{(folder if files else subfolder) / names}' for one folder. "
                    f"The first such subfolder is {subfolder.name!r}."
                )
    return files


def _entries(folder: Path) -> Iterator[Path]:
    """What is in a folder and in its partitions, such as year=2024."""
    for path in folder.iterdir():
        if _is_private(path.name):
            continue
        if "=" in path.name and path.is_dir() and not format_of(path):
            yield from _entries(path)
        else:
            yield path


def _inputs_below(folder: Path) -> Iterator[Path]:
    """The data files at any depth, less those that were written there as results."""
    if not is_remote(folder) and not os.access(folder, os.R_OK | os.X_OK):  # such as lost+found
        return
    record = folder / OUTPUT_LIST
    outputs = set(map(os.fsdecode, record.read_bytes().splitlines())) if record.is_file() else set()
    for path in folder.iterdir():
        if _is_private(path.name) or path.name in outputs:
            continue
        if format_of(path) or grid_format(path):
            yield path
        elif path.is_dir() and not path.is_symlink():
            yield from _inputs_below(path)


def _is_note(file: Path) -> bool:
    return file.suffix.lower() == ".txt"


def _is_private(name: str) -> bool:
    """Whether Spark, Hive and Arrow pass over it, as they do _SUCCESS and _temporary but not _key=value."""
    return name.startswith(".") or (name.startswith("_") and "=" not in name)


def common_folder(given: Iterable[StrPath]) -> Path:
    """The deepest folder that holds all of these paths, folders and globs. Its own name is no part of the data."""
    return common_parent([_folder_of(absolute(as_path(item))) for item in given])


def common_parent(folders: Sequence[Path]) -> Path:
    """The deepest folder that is or holds each of these. If they are on different drives or stores, the first."""
    distinct = set(folders)
    places = (folders[0], *folders[0].parents)
    return next((place for place in places if all(is_below(folder, place) for folder in distinct)), folders[0])


def _folder_of(path: Path) -> Path:
    if path.is_file():
        return path.parent
    return next(place for place in (path, *path.parents) if place.is_dir() and not format_of(place))


def folder_keys(file: Path, root: Path) -> dict[str, str | None]:
    """The keys and values of the folders between `root` and a file."""
    if "=" not in str(file.absolute()):  # which spares most files the slow comparison of paths
        return {}
    folder = absolute(file).parent
    keys = {}
    for name in folder.relative_to(root).parts if is_below(folder, root) else ():
        key, equals, value = name.partition("=")
        if key and equals:
            keys[unquote(key)] = None if value == NULL_VALUE else unquote(value)
    return keys


def listed_files(folder: Path) -> list[Path] | None:
    """The files of a Delta table, a Spark stream or a Hugging Face dataset, or None for an ordinary folder."""
    if (folder / "_delta_log").is_dir():
        return _delta_files(folder)
    if (folder / "_spark_metadata").is_dir():
        return _spark_stream_files(folder)
    if (folder / "dataset_info.json").is_file():
        return _hugging_face_files(folder)
    table = folder.parent if folder.name == "data" else folder  # Iceberg keeps its files there
    if (folder / ".hoodie").is_dir() or _is_iceberg(table):
        raise ValueError(
            f"{table} is an Iceberg or Hudi table, whose files include rows that were deleted. "
            "Pass a polars lazy frame or an Arrow reader of the table."
        )
    return None


def _is_iceberg(table: Path) -> bool:
    try:
        return (table / "metadata").is_dir() and any((table / "metadata").glob("*.metadata.json"))
    except PermissionError:  # it may lie above the folder that the user can read
        return False


def _delta_files(folder: Path) -> list[Path]:
    if is_remote(folder):
        raise ValueError(f"{folder} is a Delta table in an object store. Pass pca_gpu.read(polars.scan_delta(url)).")
    deltalake = require("deltalake", "delta", f"The Delta table {folder}")
    with naming(f"The Delta table {folder}", deltalake.exceptions.DeltaError, OSError):
        table = deltalake.DeltaTable(folder)
        features = set(table.protocol().reader_features or ()) - PLAIN_DELTA_FEATURES
        if table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
            features.add("columnMapping")
        files = [Path(name) for name in table.file_uris()]
    if features:
        raise ValueError(
            f"The Delta table {folder} uses {listing(sorted(features))}, so its files cannot be read as they are. "
            "Pass pca_gpu.read(polars.scan_delta(path))."
        )
    root = folder.resolve()  # as deltalake spells it
    return [folder / file.relative_to(root) if file.is_relative_to(root) else file for file in files]


def _spark_stream_files(folder: Path) -> list[Path]:
    """The files that a stream has committed. They are matched by name, since its log has the paths of the writer."""
    logs = [log for log in (folder / "_spark_metadata").iterdir() if re.fullmatch(r"\d+(\.compact)?", log.name)]
    committed = set()
    for log in reversed(natural_order(logs)):
        with naming(log, ValueError, KeyError, TypeError):
            entries = map(json.loads, log.read_bytes().splitlines()[1:])  # after a line with the version
            committed |= {unquote(entry["path"].rpartition("/")[2]) for entry in entries if entry["action"] == "add"}
        if log.suffix == ".compact":  # which repeats the earlier ones
            break
    return [file for file in _entries(folder) if file.name in committed]


def _hugging_face_files(folder: Path) -> list[Path] | None:
    state = folder / "state.json"
    if not state.is_file():  # the library's download cache, where `map` and `filter` leave their results too
        return [file for file in folder.glob("*.arrow") if not file.name.startswith("cache-")] or None
    with naming(state, ValueError, KeyError, TypeError):
        return [folder / entry["filename"] for entry in json.loads(state.read_bytes())["_data_files"]]


class _OtherFormat(NamedTuple):
    """The format of a statistics program, which is not read, but is recognised so as to say what to do."""

    description: str
    suffixes: tuple[str, ...]
    starts: tuple[bytes, ...]  # how such a file begins, whatever it is called
    pandas_reader: str


_OTHER_FORMATS = (
    _OtherFormat("a Stata file", (".dta",), (b"<stata_dta>",), "read_stata"),
    _OtherFormat("an SPSS file", (".sav", ".zsav"), (b"$FL2@", b"$FL3@"), "read_spss"),
    _OtherFormat("a SAS file", (".sas7bdat", ".xpt"), (b"HEADER RECORD*******",), "read_sas"),
)
WORKBOOK_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # of .xlsx, which is a zip archive, and of .xls
START_BYTES = 32


def refuse_by_suffix(path: Path) -> None:
    for kind in _OTHER_FORMATS:
        if path.suffix.lower() in kind.suffixes:
            raise _not_read(path, kind)


def refuse_by_content(path: Path) -> None:
    """For a file that is about to be read as text, since renaming a workbook to .csv does not convert it."""
    with path.open("rb") as file:
        start = file.read(START_BYTES)
    if start.startswith(WORKBOOK_STARTS):
        raise ValueError(
            f"{path} is a zip archive or an Excel workbook, not text. Unpack an archive. "
            "End a workbook's name with .xlsx, and give no separator."
        )
    for kind in _OTHER_FORMATS:
        if start.startswith(kind.starts):
            raise _not_read(path, kind)


def _not_read(path: Path, kind: _OtherFormat) -> ValueError:
    return ValueError(
        f"{path} is {kind.description}, which is not read directly. Save the table as CSV or, in Python, "
        f"pass read(pandas.{kind.pandas_reader}(path))."
    )

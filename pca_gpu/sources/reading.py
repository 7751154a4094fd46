"""`read`: files, or a data frame, as an input for PCA."""

from collections import deque
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from pca_gpu._util.paths import StorageOptions, for_each
from pca_gpu.core.features import Features
from pca_gpu.sources import as_source
from pca_gpu.sources.base import Reopenable, Rereadable, Source
from pca_gpu.sources.changes import Stamp, Stamps
from pca_gpu.sources.cubes import opening as cubes
from pca_gpu.sources.files.concatenated import Concatenated, Opening, concatenated
from pca_gpu.sources.files.formats import MODULES, SOMETIMES_HDF5, WORKBOOKS
from pca_gpu.sources.files.formats.npy import LoneNpy, NpyFile
from pca_gpu.sources.files.paths import (
    check_hdf5,
    common_folder,
    find_files,
    folder_keys,
    format_of,
    grid_format,
    is_classic_netcdf,
    refuse_by_suffix,
)
from pca_gpu.sources.mapped import Mapped, mapped, with_na_as_nan
from pca_gpu.sources.part import Part
from pca_gpu.sources.read_options import InapplicableError, ReadOptions, as_words, listing, option
from pca_gpu.sources.recognise import is_engine_table, is_from, is_table, named_paths, with_storage_options

SKIPPING = {"skip_rows", "skip_footer"}
# The sets of a fit's options to drop for a later file, which are tried in order until its features match.
LEFT_OUT: list[set[str]] = [set(), {"exclude"}, {"exclude", "columns"}]
LEFT_OUT += [names | SKIPPING for names in LEFT_OUT]
CUMULATIVE_OPTIONS = ("exclude", "na_values")  # the caller's values are added to the fit's, and do not replace them
EDGE_ROWS = 2**14  # that are read at a time, on the way to a table's last row


def read(
    path_or_frame: Any,
    *,
    columns: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
    dataset: str | None = None,
    na_values: str | float | Iterable[str | float] | None = None,
    header: bool | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    skip_rows: int | None = 0,
    skip_footer: int = 0,
    sample_dims: int | str | Iterable[int | str] | None = None,
    transpose: bool = False,
    storage_options: StorageOptions = None,
) -> Source:
    """Open data for `PCA.fit` or `PCA.transform`, which stream it in bounded memory.

    Parameters
    ----------
    path_or_frame : path, glob, folder, URL, list of these, data frame, or any other input to `PCA.fit`
        Files are .npy, CSV, TSV, Excel, Parquet, Arrow, HDF5, Zarr or .h5ad. Those of a glob or folder are read in
        natural order (2 before 10), and a list in the order given. Tables are matched by column name.
    columns : str or list of str, optional
        The features. By default a table's vector column, or else its numeric columns, less identifiers and labels.
    exclude : str or list of str, optional
        Columns that are not features. They are carried to the output with the other unused ones.
    dataset : str, optional
        Which array of an HDF5 file or Zarr group, if it has several. In an .h5ad file: "X", "raw/X" or "layers/NAME".
        In an Excel workbook, which sheet.
    na_values : str, number or list of these, optional
        Words or numbers that mean a missing value, besides an empty cell, NA, N/A, NaN and null.
    header : bool, optional
        Whether the first row of a text file holds names. By default this is worked out.
    separator, decimal : str, optional
        The field separator and the decimal mark of a text file. By default they are worked out.
    encoding : str, default "utf-8"
        The encoding of a text file.
    skip_rows, skip_footer : int, default 0
        Lines to skip at the top and at the bottom of a text file.
    sample_dims : int, str or list of these, optional
        For an N-D array, an xarray object, a list of images or a file of these: the axes that number the samples.
        The others hold the features. By default it is time if there is such an axis, and otherwise the first.
    transpose : bool
        Whether a table or matrix has one feature a row, and one sample a column.
    storage_options : dict, optional
        For a URL such as "s3://bucket/shards/", the arguments of its fsspec file system, such as credentials.

    Returns
    -------
    Source
        An input for any method of `PCA` that takes data. Its ``map(function)`` puts each block through a function.

    Examples
    --------
    >>> from pathlib import Path
    >>> from pca_gpu import PCA, read
    >>> _ = Path("plant.csv").write_text("batch,flow,heat\\n7,0,0\\n7,3,4\\n8,Offline,2\\n8,6,8\\n")
    >>> pca = PCA(1, missing="drop").fit(read("plant.csv", exclude="batch", na_values="Offline"))
    >>> pca.feature_names_in_.tolist(), pca.n_rows_dropped_
    (['flow', 'heat'], 1)
    """
    path_or_frame = with_storage_options(path_or_frame, storage_options)
    options = ReadOptions(
        columns=as_words(columns),
        exclude=as_words(exclude),
        dataset=dataset,
        na_values=as_words(na_values),
        header=header,
        separator="\t" if separator == r"\t" else separator,  # as a shell passes it
        decimal=decimal,
        encoding=encoding,
        skip_rows=skip_rows or 0,
        skip_footer=skip_footer,
        sample_dims=as_words(sample_dims),
    )
    if columns is not None and not options.columns:
        raise ValueError("`columns` is empty. Name the features, or leave it out to use the numeric columns.")
    source: Any = cubes.open_transposed(path_or_frame, options, _open) if transpose else _open(path_or_frame, options)
    options = replace(options, transpose=bool(transpose))
    source.origin = replace(
        source.origin, given=named_paths(path_or_frame), na_values=options.na_values, options=options
    )
    source.mapper = mapped
    again = path_or_frame
    if isinstance(source, Concatenated) and not isinstance(source, Rereadable):
        again = source.parts[0]  # opening an Arrow reader consumes its first rows, and this table has kept them
    if isinstance(source, Mapped) and not isinstance(source, Rereadable):
        return source  # opening an iterator again would lose its first block
    source.reopen = partial(read, again, **options.stated)
    return source


def read_as_fitted(given: Any, fitted: ReadOptions, features: Features, **stated: Any) -> Source:
    """Open later input with the options of a model's fit, except for those that are `stated` anew.

    A file may be saved in another way than the fit's was. So if it does not show the model's features, it is tried with
    fewer of the fit's options, down to `dataset` and `na_values`.
    """
    usual = {name: value for name, value in fitted.stated.items() if name in CUMULATIVE_OPTIONS or name not in stated}
    layout = frozenset(usual) - {"dataset", "na_values"}
    attempts: list[tuple[float, Source | ValueError]] = []
    for left_out in dict.fromkeys(layout & names for names in (*LEFT_OUT, layout)):
        try:
            source = _read_with_defaults(given, {name: usual[name] for name in usual.keys() - left_out}, stated)
            attempts.append((_likeness(source, features), source))
        except ValueError as error:
            attempts.append((0, error))
        if attempts[-1][0] == 1:
            break
    _, best = max(attempts, key=lambda attempt: attempt[0])
    if isinstance(best, ValueError):
        raise best
    for name in sorted(SKIPPING & layout & best.origin.options.stated.keys()):
        _check_skips_no_rows(best, name)
    return best


def _read_with_defaults(given: Any, defaults: dict[str, Any], stated: dict[str, Any]) -> Source:
    """`read`, without those of the defaults that mean nothing for this input."""
    while True:
        both = {
            name: [*stated[name], *defaults[name]] for name in CUMULATIVE_OPTIONS if name in stated and name in defaults
        }
        arguments: dict[str, Any] = defaults | stated | both
        try:
            return read(given, **arguments)
        except InapplicableError as error:
            if error.name not in defaults:
                raise
            del defaults[error.name]


def _likeness(source: Source, features: Features) -> float:
    """How well an input matches these features, from 0 to 1. Sharing any name scores more than an equal width."""
    is_as_wide = source.n_features == features.count
    if not features.names:
        return float(is_as_wide)
    wanted = set(features.names)
    share = len(wanted & {*(source.feature_names or ()), *source.columns.names}) / len(wanted)
    return (1 + share) / 2 if share else is_as_wide / 2


def _check_skips_no_rows(source: Any, name: str) -> None:
    """Raise if the fit's `skip_rows` or `skip_footer` would drop data here. A header vouches for `skip_rows`."""
    is_top = name == "skip_rows"
    if source.origin.options.transpose or (is_top and source.feature_names):
        return

    def edge_row(table: Source) -> np.ndarray:
        return next(table.blocks(1)).values[0] if is_top else deque(table.blocks(EDGE_ROWS), maxlen=1)[0].values[-1]

    try:
        skipped = edge_row(source.reopen(**{name: 0}))
    except (ValueError, IndexError, StopIteration):  # those lines are no rows
        return
    is_row = len(skipped) == source.n_features and np.isfinite(skipped).any()
    if is_row and not (is_top and np.array_equal(skipped, edge_row(source), equal_nan=True)):
        count = getattr(source.origin.options, name)
        raise ValueError(
            f"The model's own input was read with {name}={count}, but here that would leave out what looks like data. "
            f"Say which is meant, by reading this input with {option(name)} set to 0 or to {count}."
        )


def _open(given: Any, options: ReadOptions) -> Any:
    if is_engine_table(given):
        if is_from(given, "pyspark"):
            return import_module("pca_gpu.sources.engines.spark").SparkTable(given, options)
        return import_module("pca_gpu.sources.engines.ray").RayTable(given, options)
    if cubes.are_arrays(given, options):
        return cubes.open_arrays(given, options)
    if is_table(given):
        from pca_gpu.sources.tables.frames import open_frame

        return _combined([open_frame(given, options)], options, Opening(options.na_numbers))
    if not named_paths(given):
        options.allow(["na_values"], "an array or an iterator")
        return with_na_as_nan(as_source(given), options.na_values)
    paths = [path for found in for_each(find_files, given) for path in found]
    if any(format_of(path) == "bed" for path in paths):  # they add columns to one another, not rows
        from pca_gpu.sources.files.formats import bed

        return bed.open_files(paths, options)
    root = common_folder(given)
    keys = {path.absolute(): found for path in paths if (found := folder_keys(path, root))}
    stamps = Stamps.of(path.absolute() for path in paths if path.is_file())
    with stamps.checked_on_error():
        first = _open_file(paths[0], options)
        parts = [first, *for_each(partial(_open_file, options=options, first=first), paths[1:])]
        for part in parts:
            if part.path not in stamps:  # a store, which is a folder
                stamps[part.path] = Stamp.of(part.watched_path)
        return _combined(parts, options, Opening(options.na_numbers, stamps, keys))


def _combined(parts: list[Part], options: ReadOptions, opening: Opening) -> Reopenable:
    """The parts as one input, with the same features chosen in every table."""
    if cubes.are_cubes(parts, options):
        return cubes.open_parts(parts, options, opening.stamps)
    if any(part.is_table for part in parts):
        from pca_gpu.sources.tables.columns import choose_features

        # A folder's key is never a feature, so there is nothing to exclude unless the files have it too.
        only_keys = set().union(*opening.keys.values()).difference(*(part.names for part in parts))
        if asked := only_keys.intersection(options.columns):
            raise ValueError(f"{listing(sorted(asked))} comes from the folders' names, and cannot be a feature.")
        options = replace(options, exclude=tuple(name for name in options.exclude if name not in only_keys))
        tables, doubt = choose_features(parts, options)
        return concatenated(tables, opening, doubt)
    if len(parts) == 1 and isinstance(parts[0], NpyFile) and not options.na_values and not opening.keys:
        return LoneNpy(parts[0], opening.stamps)
    return concatenated(parts, opening)


def _format_to_read(path: Path, options: ReadOptions) -> str:
    """The module under `files.formats` for a file that the user has named."""
    if name := format_of(path):
        return name
    if options.separator:
        return "csv"
    if path.suffix.lower() in WORKBOOKS:
        return "excel"
    if grid_format(path) == "image":
        return "image"
    if grid_format(path) == "netcdf" and is_classic_netcdf(path):
        return "netcdf"
    if path.suffix.lower() in SOMETIMES_HDF5:
        check_hdf5(path)
        return "hdf5"
    refuse_by_suffix(path)
    raise ValueError(
        f"{path} is not of a known format ({', '.join(MODULES)}, .xlsx, .nc or an image). "
        "Save it as one of these or, if it is a text table, give its `separator` (--separator)."
    )


def _open_file(path: Path, options: ReadOptions, first: Part | None = None) -> Part:
    name = _format_to_read(path, options)
    module = import_module(f"pca_gpu.sources.files.formats.{name}")
    options.allow(module.OPTIONS, str(path))
    path = path.absolute()
    sibling = first.sibling(path, options) if first and format_of(first.path) == name else None
    return sibling or module.open_file(path, options)

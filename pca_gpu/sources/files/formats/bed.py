"""PLINK 1 genotypes: a .bed file of calls, with its variants in a .bim file and its samples in a .fam file.

A row is a sample, and a feature is how many copies it has of a variant's first allele. Several files hold more
variants of the same samples, so they are opened together, and are joined side by side.
"""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from pca_gpu._util.extras import require
from pca_gpu._util.threads import thread_count
from pca_gpu.core.arrays import Array
from pca_gpu.core.blocks import Block
from pca_gpu.core.features import ABSENT
from pca_gpu.sources.base import Carrier, ColumnReadable, Origin, Reopenable, Selectable, TableColumns
from pca_gpu.sources.changes import Stamps
from pca_gpu.sources.files.paths import format_of
from pca_gpu.sources.files.variants import Variant, are_autosomal, matched, names_of
from pca_gpu.sources.part import naming
from pca_gpu.sources.read_options import ReadOptions, listing, option
from pca_gpu.sources.runs import BLOCK_BYTES, rows_at_once

OPTIONS = ("columns", "exclude")
ID_COLUMNS = ("FID", "IID")  # as PLINK calls a sample's family and its own id
N_FIELDS = 6  # on a line of a .bim or .fam file
MISSING_CALL = -127  # in bed-reader's int8
AS_FLOAT = np.arange(256, dtype=np.float32)  # by a call's byte
AS_FLOAT[MISSING_CALL] = np.nan


def open_files(paths: Sequence[Path], options: ReadOptions) -> "Genotypes":
    require("bed_reader", "plink", "Reading a .bed file")
    for path in paths:
        _check_set(path, paths[0])
    options.allow(OPTIONS, str(paths[0]))
    return Genotypes([path.absolute() for path in paths], options)


def _check_set(path: Path, first: Path) -> None:
    if path.suffix.lower() != ".bed":
        raise ValueError(f"{path} cannot be read together with PLINK .bed files. Pass only those.")
    if format_of(path) != "bed":
        raise ValueError(f"{path} is not a PLINK 1 genotype file. Make one with plink2 --make-bed.")
    for suffix in ".bim", ".fam":
        if not path.with_suffix(suffix).is_file():
            raise FileNotFoundError(f"{path} needs {path.with_suffix(suffix).name} beside it, which is missing.")
    if path != first and _samples(path) != _samples(first):
        raise ValueError(
            f"{path} and {first} have different samples. Several .bed files must hold the same ones in the same order, "
            "as with one for each chromosome. To add samples to a model, use partial_fit."
        )


def _lines(path: Path) -> Iterator[list[str]]:
    """The fields of each line. bed-reader would pad every allele to the longest, which can take gigabytes."""
    with path.open("rb") as file:
        for number, line in enumerate(file, start=1):
            fields = line.decode("utf-8", "replace").split()
            if len(fields) == N_FIELDS:
                yield fields
            elif fields:
                raise ValueError(f"{path}, line {number}, has {len(fields)} fields, but should have {N_FIELDS}.")


def _samples(path: Path) -> list[tuple[str, str]]:
    return [(family, own) for family, own, *_ in _lines(path.with_suffix(".fam"))]


def _variants(path: Path) -> list[Variant]:
    return [
        Variant(sys.intern(chromosome.upper().removeprefix("CHR")), name, position, counted, other)
        for chromosome, name, _, position, counted, other in _lines(path.with_suffix(".bim"))
    ]


class Genotypes(ColumnReadable, Selectable, Carrier, Reopenable):
    """Variants are contiguous on disk, so the wide solver reads each file straight through."""

    dtype = np.dtype(np.float32)
    bytes_per_second = 2e9
    prefers_columns = True
    columns = TableColumns(names=ID_COLUMNS, unused=ID_COLUMNS)
    feature_names: tuple[str, ...]

    def __init__(self, paths: Sequence[Path], options: ReadOptions) -> None:
        files = tuple(path.with_suffix(suffix) for path in paths for suffix in (path.suffix, ".bim", ".fam"))
        self._paths = paths
        self._label = str(paths[0]) if len(paths) == 1 else f"{paths[0]} (with {len(paths) - 1} more)"
        self._stamps = Stamps.of(files)
        self._samples = _samples(paths[0])
        self.n_rows = len(self._samples)
        by_file = [_variants(path) for path in paths]
        if not (self._samples and all(by_file)):
            raise ValueError(f"{self._label} has no samples or no variants: a .fam or .bim file is empty.")
        # Even a few samples lie all over the files.
        self.sample_seconds = sum(self._stamps[path].size for path in paths) / self.bytes_per_second
        self._starts = np.cumsum([0, *map(len, by_file)])  # of each file's variants among all
        self._choose([variant for variants in by_file for variant in variants], options, files)
        with self._reader() as read:  # which finds a file of the wrong size
            read(slice(0, 1), self._starts[:-1], np.int8)

    def _choose(self, variants: list[Variant], options: ReadOptions, files: tuple[Path, ...]) -> None:
        """The features are the variants asked for or else, as in PLINK, those on the autosomes."""
        names = names_of(variants)

        def are_among(given: Sequence[str]) -> NDArray[np.bool_]:
            wanted = set(given)
            if unknown := wanted.difference(names, (variant.id for variant in variants)):
                raise ValueError(f"{self._label} has no variant {listing(sorted(unknown))}.")
            return np.array([name in wanted or each.id in wanted for name, each in zip(names, variants, strict=True)])

        is_used = are_among(options.columns) if options.columns else are_autosomal(variants)
        notes: tuple[str, ...] = ()
        if not options.columns and not is_used.all():
            notes = (f"{np.count_nonzero(~is_used):,} variants on X, Y or MT are left out",)
        if excluded := [name for name in options.exclude if name not in ID_COLUMNS]:
            is_used &= ~are_among(excluded)
        if not is_used.any():
            raise ValueError(f"{self._label} has no variants left. Name any on X, Y or MT with {option('columns')}.")
        self.origin = Origin(paths=files, notes=notes)
        places = np.flatnonzero(is_used)
        self._use([names[place] for place in places], places, np.zeros(len(places), bool))

    def _use(self, names: Sequence[str], places: NDArray[np.intp], is_swapped: NDArray[np.bool_]) -> None:
        self.feature_names = tuple(names)
        self.n_features = len(names)
        self._places = places
        self._is_swapped = is_swapped

    def select(self, names: Sequence[str]) -> Self:
        if tuple(names) == self.feature_names:
            return self
        with self._stamps.unchanged():
            variants = [variant for path in self._paths for variant in _variants(path)]
        selected = copy(self)
        selected.reopen = None
        selected._use(names, *matched(names, variants, self._label))
        return selected

    def carrying(self) -> Self:
        import polars as pl

        carrier = copy(self)
        carrier.carried_columns = pl.DataFrame(schema=dict.fromkeys(ID_COLUMNS, pl.String))
        return carrier

    def locate(self, row: int, column: int) -> str:
        if self._places[column] == ABSENT:
            return f"{self._label}, which lacks the variant {self.feature_names[column]!r}"
        path = self._paths[self._file_of(self._places[column])]
        return f"{path}, sample {self._samples[row][1]!r}, variant {self.feature_names[column]!r}"

    def column_blocks(self, max_columns: int) -> Iterator[Block]:
        with self._reader() as read:
            for start in range(0, self.n_features, max_columns):
                yield Block(self._calls(read, slice(None), slice(start, start + max_columns), np.float32).T, start)

    def blocks(self, max_rows: int) -> Iterator[Block]:
        # Any run of samples costs a seek for each variant. So runs are as long as bytes can make them in the same room.
        run_rows = max_rows * self.dtype.itemsize
        block_rows = rows_at_once(BLOCK_BYTES / self.row_bytes, max_rows)
        with self._reader() as read:
            for start in range(0, self.n_rows, run_rows):
                run = self._calls(read, slice(start, start + run_rows), slice(None), np.int8)
                for piece in Block(run.view(np.uint8), start).pieces(block_rows):
                    yield Block(AS_FLOAT[piece.values], piece.start, carried=self._ids(piece.rows))
                del run, piece  # before the next is read

    def sample(self, n_rows: int) -> Array:
        stride = max(1, self.n_rows // n_rows)  # a cohort is often sorted by population
        with self._reader() as read:
            return self._calls(read, slice(0, stride * n_rows, stride), slice(None), np.float32)

    def _ids(self, rows: slice) -> Any:
        if self.carried_columns is None:
            return None
        import polars as pl

        return pl.DataFrame(self._samples[rows], self.carried_columns.schema, orient="row")

    def _calls(self, read: Callable[..., Array], rows: slice, features: slice, dtype: type) -> Array:
        places = self._places[features]
        calls = read(rows, places.clip(0), dtype)
        calls[:, places == ABSENT] = MISSING_CALL if dtype is np.int8 else np.nan
        if (is_swapped := self._is_swapped[features]).any():
            np.subtract(2, calls, out=calls, where=is_swapped)  # in int8, a missing call wraps round to itself
        return calls

    def _file_of(self, places: Any) -> Any:
        return np.searchsorted(self._starts, places, side="right") - 1

    @contextmanager
    def _reader(self) -> Iterator[Callable[..., Array]]:
        """A function that reads some samples' calls of the variants at some places."""
        from bed_reader import open_bed

        with self._stamps.unchanged():
            beds = [
                open_bed(Path(os.fspath(path)), self.n_rows, int(n_variants), num_threads=thread_count())
                for path, n_variants in zip(self._paths, np.diff(self._starts), strict=True)
            ]
            yield partial(self._read, beds)

    def _read(self, beds: list[Any], rows: slice, places: NDArray[np.intp], dtype: type) -> Array:
        files = self._file_of(places)

        def read(file: int) -> Array:
            with naming(f"{self._paths[file]}, with its .bim and .fam files,", ValueError, OSError):
                return beds[file].read((rows, places[files == file] - self._starts[file]), dtype)

        if (files == files[0]).all():
            return read(files[0])
        calls: Array = np.empty((len(range(self.n_rows)[rows]), len(places)), dtype, order="F")
        for file in np.unique(files):
            calls[:, files == file] = read(file)
        return calls

"""PLINK 1 genotypes: a .bed file of calls, with its variants in a .bim file and its samples in a .fam file.

A row is a sample, and a feature is how many copies it has of a variant's first allele. Several files hold more
variants of the same samples, so they are opened together, and are joined side by side.
"""

import os
import re
import warnings
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import cache
from io import TextIOWrapper
from itertools import chain, compress, islice
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from pca_gpu.core.arrays import Array, Block
from pca_gpu.core.features import ABSENT, Places
from pca_gpu.sources.base import Carrier, ColumnReadable, Origin, Reopenable, Selectable, TableColumns
from pca_gpu.sources.changes import Stamps
from pca_gpu.sources.files.paths import format_of
from pca_gpu.sources.files.variants import Variant, matched, names_of
from pca_gpu.sources.read_options import ReadOptions, listing, option
from pca_gpu.sources.runs import BLOCK_BYTES, Workers, rows_at_once

OPTIONS = ("columns", "exclude")
ID_COLUMNS = ("FID", "IID")  # as PLINK calls a sample's family and its own id
N_FIELDS = 6  # on a line of a .bim or .fam file
# Which field tells a header from data, and what it holds in data: a variant's position, or a sample's sex.
DATA_FIELDS = {".bim": (3, r"[-+.\d].*|na"), ".fam": (4, r"[-+.\d].*|na|nan|[mfu?]|(fe)?male|unknown")}
HEADER_BYTES = 3  # of a .bed file; the last is 1 if it holds one variant after another, and 0 if one sample

# A byte holds the calls of four samples, the first in its lowest two bits. These tables have a row for each byte.
SHIFTS = np.arange(0, 8, 2, dtype=np.uint8)
CODES = np.arange(256, dtype=np.uint8)[:, None] >> SHIFTS & 3
CALLS = np.array([2, np.nan, 1, 0], np.float32)[CODES]
SWAPPED = (np.array([3, 1, 2, 0])[CODES] << SHIFTS).sum(axis=1).astype(np.uint8)  # with the other allele counted
ALL_MISSING = 0b01010101
DISK_BYTES_PER_SECOND = 2e9
DECODED_BYTES = 2**17  # at a time, so that NumPy's copy of them as indices stays in the cache

NOT_AUTOSOMES = ("X", "Y", "M", "MT")
HUMAN_CODES = ("23", "24", "26")  # of X, Y and MT
JUDGED_VARIANTS = 100  # whose calls show whether a chromosome comes in pairs
CHROMOSOMES = re.compile(r"chr(?:(\d+)-(\d+)|(\d+|[wxyz]+|mt?))", re.IGNORECASE)  # as in chrX or chr1-24

Mask = NDArray[np.bool_]


def open_files(paths: Sequence[Path], options: ReadOptions) -> "Genotypes":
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


def _records(path: Path) -> Iterator[list[str]]:
    """The fields of each line of a .bim or .fam file, without any header."""
    records = _lines(path)
    first = list(islice(records, 2))
    field, pattern = DATA_FIELDS[path.suffix]
    are_data = [bool(re.fullmatch(pattern, record[field].lower())) for record in first]
    if are_data == [False, False] and path.suffix == ".bim":
        raise ValueError(f"{path} needs the fields chromosome, id, centimorgans, position and two alleles, in order.")
    return chain(first[are_data == [False, True] :], records)


def _lines(path: Path) -> Iterator[list[str]]:
    with TextIOWrapper(path.open("rb"), "utf-8-sig", "replace") as file:
        for number, line in enumerate(file, start=1):
            fields = line.split()
            if len(fields) == N_FIELDS and line[:2] not in ("##", "# "):
                yield fields
            elif fields and line[0] != "#":
                raise ValueError(f"{path}, line {number}, has {len(fields)} fields, but should have {N_FIELDS}.")


def _samples(path: Path) -> list[tuple[str, str]]:
    return [(family, own) for family, own, *_ in _records(path.with_suffix(".fam"))]


def _variants(path: Path) -> list[Variant]:
    without_prefix = cache(lambda chromosome: chromosome.upper().removeprefix("CHR"))
    return [
        Variant(without_prefix(chromosome), name, position, counted, other)
        for chromosome, name, _, position, counted, other in _records(path.with_suffix(".bim"))
    ]


class PackedCalls:
    """The calls of one .bed file, four to a byte."""

    def __init__(self, path: Path, n_samples: int, n_variants: int) -> None:
        self.path = path
        self.n_variants = n_variants
        with path.open("rb") as file:
            self._is_by_sample = file.read(HEADER_BYTES)[-1] == 0  # as before PLINK 1.0
            n_bytes = file.seek(0, os.SEEK_END) - HEADER_BYTES
        n_lines, n_calls = (n_samples, n_variants) if self._is_by_sample else (n_variants, n_samples)
        self._shape = n_lines, -(-n_calls // 4)
        if n_bytes != n_lines * self._shape[1]:
            raise ValueError(
                f"{path} does not have the size for the {n_samples:,} samples and {n_variants:,} variants in its .fam "
                "and .bim files. One of the three may be truncated or damaged, or be from another set."
            )

    def read(self, places: Places, columns: slice) -> Array:
        """A row for each of these variants, with some of its bytes. The file's pages are let go of afterwards."""
        with open(os.fspath(self.path), "rb") as file:
            stored = np.memmap(file, np.uint8, "r", HEADER_BYTES, self._shape)
        if not self._is_by_sample:
            return stored[places, columns]
        codes = np.pad(CODES[stored[:, places // 4], places % 4].T, [(0, 0), (0, -len(stored) % 4)])
        return (codes.reshape(len(places), -1, 4)[:, columns] << SHIFTS).sum(axis=2, dtype=np.uint8)


def _decoded(packed: Array, workers: Workers) -> Array:
    """The calls in float32, with a row for each variant and four columns for each byte."""
    calls = np.empty((*packed.shape, 4), np.float32)
    step = max(1, DECODED_BYTES // packed.shape[1])

    def decode(start: int) -> None:
        CALLS.take(packed[start : start + step], axis=0, out=calls[start : start + step], mode="clip")

    list(workers.each(decode, range(0, len(packed), step)))
    return calls.reshape(len(packed), -1)


class Genotypes(ColumnReadable, Selectable, Carrier, Reopenable):
    """Variants are contiguous on disk, so the wide solver reads each file straight through."""

    dtype = np.dtype(np.float32)
    bytes_per_second = 6e9
    prefers_columns = True
    columns = TableColumns(names=ID_COLUMNS, unused=ID_COLUMNS)
    feature_names: tuple[str, ...]

    def __init__(self, paths: Sequence[Path], options: ReadOptions) -> None:
        files = tuple(path.with_suffix(suffix) for path in paths for suffix in (path.suffix, ".bim", ".fam"))
        self._label = str(paths[0]) if len(paths) == 1 else f"{paths[0]} (with {len(paths) - 1} more)"
        self._stamps = Stamps.of(files)
        self._samples = _samples(paths[0])
        self.n_rows = len(self._samples)
        by_file = [_variants(path) for path in paths]
        if not (self._samples and all(by_file)):
            raise ValueError(f"{self._label} has no samples or no variants: a .fam or .bim file is empty.")
        # Even a few samples lie all over the files.
        self.sample_seconds = sum(self._stamps[path].size for path in paths) / DISK_BYTES_PER_SECOND
        self._starts = np.cumsum([0, *map(len, by_file)])  # of each file's variants among all
        self._files = [PackedCalls(path, self.n_rows, len(own)) for path, own in zip(paths, by_file, strict=True)]
        self._doubt: str | None = None  # a warning about the choice of variants, for when they are first read
        variants = list(chain.from_iterable(by_file))
        names = names_of(variants)
        is_used, notes = self._chosen(variants, names, options)
        if not is_used.any():
            raise ValueError(f"{self._label} has no variants left. Name any on X, Y or MT with {option('columns')}.")
        self.origin = Origin(paths=files, notes=notes)
        self._use(list(compress(names, is_used.tolist())), np.flatnonzero(is_used), np.zeros(is_used.sum(), bool))

    def _chosen(self, variants: list[Variant], names: list[str], options: ReadOptions) -> tuple[Mask, tuple[str, ...]]:
        """The variants asked for or else, as in PLINK, those on the autosomes; and notes on those left out."""
        chromosomes = np.array([variant.chromosome for variant in variants])
        is_negative = np.array([variant.position[0] == "-" for variant in variants])

        def are_among(given: Sequence[str]) -> Mask:
            wanted = set(given)
            whole: list[str] = []
            for word in wanted.difference(names, (variant.id for variant in variants)):
                if not (span := CHROMOSOMES.fullmatch(word)):
                    raise ValueError(f"{self._label} has no variant {listing([word])}.")
                whole += map(str, range(int(span[1]), int(span[2]) + 1)) if span[2] else [span[3].upper()]
            are_named = [name in wanted or each.id in wanted for name, each in zip(names, variants, strict=True)]
            return (np.isin(chromosomes, whole) & ~is_negative) | are_named

        excluded = [name for name in options.exclude if name not in ID_COLUMNS]
        is_used = ~are_among(excluded) if excluded else np.ones(len(variants), bool)
        self._excluded = set(np.flatnonzero(~is_used).tolist())  # which a model then takes to be absent
        if options.columns:
            return is_used & are_among(options.columns), ()
        is_coded = np.isin(chromosomes, HUMAN_CODES) & is_used
        if is_coded.any() and not self._is_other_species(chromosomes):
            self._doubt = (
                f"{is_coded.sum():,} variants on chromosomes {', '.join(np.unique(chromosomes[is_coded]))} are left "
                "out, since in humans 23, 24 and 26 are X, Y and MT. To confirm that, or for another species, name "
                f"the autosomes with {option('columns')}, as in chr1-22."
            )
        left_out = {
            "on X, Y or MT": np.isin(chromosomes, NOT_AUTOSOMES) | (is_coded & bool(self._doubt)),
            "at negative positions": is_negative,
        }
        notes = tuple(f"{some.sum():,} variants {where} are left out" for where, some in left_out.items() if some.any())
        return is_used & ~np.any(list(left_out.values()), axis=0), notes

    def _is_other_species(self, chromosomes: Array) -> bool:
        """Whether 23 and 24 are autosomes: the numbers go past 26, or X has a name, or 24 is heterozygous as 22 is."""
        present = set(np.unique(chromosomes).tolist())
        if any(name.isdecimal() and int(name) > int(HUMAN_CODES[-1]) for name in present) or {"22", "X"} <= present:
            return True
        shares = []
        for chromosome in "22", "24":
            places = np.flatnonzero(chromosomes == chromosome)
            if len(places) < JUDGED_VARIANTS:
                return False
            packed = self._packed(places[:: len(places) // JUDGED_VARIANTS], slice(None))
            shares.append(np.mean(CALLS[packed] == 1))
        return shares[1] > shares[0] / 2

    def _use(self, names: Sequence[str], places: Places, is_swapped: Mask) -> None:
        self.feature_names = tuple(names)
        self.n_features = len(names)
        self._places = places
        self._is_swapped = is_swapped

    def select(self, names: Sequence[str]) -> Self:
        selected = copy(self)
        selected._doubt = None
        if tuple(names) != self.feature_names:
            with self._stamps.unchanged():
                variants = [variant for file in self._files for variant in _variants(file.path)]
            selected.reopen = None
            selected._use(names, *matched(names, variants, self._label, self._excluded))
        return selected

    def carrying(self) -> Self:
        import polars as pl

        carrier = copy(self)
        carrier.carried_columns = pl.DataFrame(schema=dict.fromkeys(ID_COLUMNS, pl.String))
        return carrier

    def locate(self, row: int, column: int) -> str:
        if self._places[column] == ABSENT:
            return f"{self._label}, which lacks the variant {self.feature_names[column]!r}"
        path = self._files[self._file_of(self._places[column])].path
        return f"{path}, sample {self._samples[row][1]!r}, variant {self.feature_names[column]!r}"

    def column_blocks(self, max_columns: int) -> Iterator[Block]:
        with self._stamps.unchanged(), Workers() as workers:
            for start in range(0, self.n_features, max_columns):
                packed = self._features_packed(slice(start, start + max_columns), slice(None))
                yield Block(_decoded(packed, workers)[:, : self.n_rows], start)

    def blocks(self, max_rows: int) -> Iterator[Block]:
        # Any run of samples costs a seek for each variant. So runs are as long as packing makes them in the same room.
        block_bytes = -(-rows_at_once(BLOCK_BYTES / self.row_bytes, max_rows) // 4)
        run_bytes = max_rows * self.dtype.itemsize
        with self._stamps.unchanged(), Workers() as workers:
            for run_start in range(0, -(-self.n_rows // 4), run_bytes):
                run = self._features_packed(slice(None), slice(run_start, run_start + run_bytes))
                for byte in range(0, run.shape[1], block_bytes):
                    start = 4 * (run_start + byte)
                    calls = _decoded(run[:, byte : byte + block_bytes], workers).T[: self.n_rows - start]
                    for piece in Block(calls, start).pieces(max_rows):
                        yield replace(piece, carried=self._ids(piece.rows))
                del run  # before the next is read

    def sample(self, n_rows: int) -> Array:
        stride = max(1, self.n_rows // n_rows)  # a cohort is often sorted by population
        with self._stamps.unchanged():
            packed = self._features_packed(slice(None), slice(0, None, max(1, stride // 4)))
        if stride >= 4:  # the first sample of some of the bytes
            return CALLS[packed[:, :n_rows], 0].T
        return CALLS[packed].reshape(len(packed), -1).T[: self.n_rows : stride][:n_rows]

    def _ids(self, rows: slice) -> Any:
        if self.carried_columns is None:
            return None
        import polars as pl

        return pl.DataFrame(self._samples[rows], self.carried_columns.schema, orient="row")

    def _features_packed(self, features: slice, columns: slice) -> Array:
        if self._doubt:
            doubt, self._doubt = self._doubt, None
            warnings.warn(doubt, stacklevel=3)
        packed = self._packed(self._places[features], columns)
        is_swapped = self._is_swapped[features]
        packed[is_swapped] = SWAPPED[packed[is_swapped]]
        return packed

    def _packed(self, places: Places, columns: slice) -> Array:
        """Some bytes of the variants at these places. They are read a stretch of a file at a time, to bound memory."""
        variant_bytes = -(-self.n_rows // 4)
        packed = np.full((len(places), len(range(variant_bytes)[columns])), ALL_MISSING, np.uint8)
        files = self._file_of(places)
        stretches = files + places * variant_bytes // BLOCK_BYTES
        order = np.argsort(stretches, kind="stable")
        for group in np.split(order, np.flatnonzero(np.diff(stretches[order])) + 1):
            if places[group[0]] != ABSENT:
                file = files[group[0]]
                packed[group] = self._files[file].read(places[group] - self._starts[file], columns)
        return packed

    def _file_of(self, places: Any) -> Any:
        return np.searchsorted(self._starts, places, side="right") - 1

"""Which columns of a table are the features."""

import re
from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import chain

import numpy as np

from pca_gpu._util.paths import map_for
from pca_gpu.core.arrays import Array
from pca_gpu.sources.base import Source
from pca_gpu.sources.read_options import ReadOptions, listing, option
from pca_gpu.sources.tables.table import HEAD_ROWS, Kind, Table, increasing

DISTINCT_SHARE = 0.9  # of a column of ids, since a few may be repeated; counts repeat far more
_CLASSES = ("label", "target", "class")
_IDENTIFIER = re.compile(
    r"id|index|timestamp|.*_id"
    r"|(?-i:#?FID|#?IID)"  # PLINK's family and individual
    r"|unnamed: 0(\.\d+)*|__index_level_\d+__|__null_dask_index__|",  # an index, as pandas and Dask save it
    re.IGNORECASE,
)
# As in EntrezID and Geneid. A sample may be called thyroid, lipid or COVID.
_JOINED_ID = re.compile(r".*[^A-Z]I[Dd]|(?i:.*(gene|entrez|probe|feature|[ .-])id)")
_AXIS = re.compile(
    r"(wave ?(length|number)s?|lambda|raman ?shift|freq(uency)?|energy|(retention )?time|m/?z|2 ?theta|nm|cm-1|ppm)"
    r"([\s_(\[/,].*)?",
    re.IGNORECASE,
)
LONG_RUN = 8  # values that are in order by chance once in 20,000 times
# The columns of PLINK's .raw and .traw tables that hold no genotypes.
_PLINK_COLUMNS = ({"IID", "PAT", "MAT", "SEX", "PHENOTYPE"}, {"CHR", "SNP", "(C)M", "POS", "COUNTED", "ALT"})


@lru_cache(maxsize=2**12)  # as each of many files has the same names
def is_identifier(name: str) -> bool:
    """Whether a name says that its column, even if numeric, is no measurement."""
    return name.strip().lower() in _CLASSES or _IDENTIFIER.fullmatch(name.strip()) is not None


def id_columns(table: Source) -> list[str]:
    """The columns that tell rows apart: those named like ids, and the first if it is neither a feature nor a class."""
    if table.sample_grid:  # those of N-D input are its samples' coordinates
        return list(table.columns.unused)
    first = [name for name in table.columns.names[:1] if name.strip().lower() not in _CLASSES]
    return [name for name in table.columns.unused if name in first or _IDENTIFIER.fullmatch(name.strip())]


def sample_columns(table: Table, excluded: Sequence[str]) -> list[str]:
    """In a table with one feature a row, all columns of numbers but a first one that names the features."""
    first = table.names[0]
    left_out = {*excluded, *_not_measured(table)}
    if _IDENTIFIER.fullmatch(first.strip()):
        left_out.add(first)
    names = [name for name in table.names if name not in left_out]
    kinds = zip(names, table.kinds(names), strict=True)
    numeric = [name for name, kind in kinds if kind in (Kind.NUMBER, Kind.COUNTER)]
    suspects = [name for name in numeric if name == first or _may_name_ids(name)]
    ids = [name for name in suspects if _may_label_rows(table.using([name]).sample(HEAD_ROWS)[:HEAD_ROWS, 0])]
    if doubtful := [name for name in ids if not (name == first and _may_name_ids(name))]:
        raise ValueError(
            f"{table.label}, column {listing(doubtful)} holds distinct whole numbers, or numbers in order, which may "
            f"be a sample, or the features' ids or wavelengths. Leave those out with {option('exclude')}, "
            f"or name all the samples with {option('columns')}."
        )
    return [name for name in numeric if name not in ids]


def _may_name_ids(name: str) -> bool:
    """Looser than `is_identifier`, to take in Geneid and wavelength, and so not enough by itself."""
    return any(pattern.fullmatch(name.strip()) for pattern in (_IDENTIFIER, _JOINED_ID, _AXIS))


def _may_label_rows(values: Array) -> bool:
    """Whether a column holds distinct whole numbers, as ids do, or numbers in order, as wavelengths do."""
    values = values[np.isfinite(values)]
    are_distinct = bool((values % 1 == 0).all()) and len(np.unique(values)) > DISTINCT_SHARE * len(values)
    return are_distinct or (len(values) >= LONG_RUN and bool(increasing(values) or increasing(values[::-1])))


def _not_measured(table: Table) -> set[str]:
    """The index that a file marks as such, and the columns that PLINK writes before its genotypes."""
    names = set(table.names)
    return set(table.index_names).union(*(columns for columns in _PLINK_COLUMNS if columns <= names))


def choose_features(parts: Sequence[Source], options: ReadOptions) -> tuple[list[Table], str | None]:
    """The tables with the same features in the same order, and a warning if that choice is in doubt."""
    tables = [part for part in parts if isinstance(part, Table)]
    if len(tables) < len(parts):
        raise ValueError("Tables and plain arrays cannot be read together: an array has no column names to match.")
    known = {name for table in tables for name in table.names}
    excluded = set(options.exclude)
    if unknown := sorted(excluded - known):
        first = tables[0]
        raise ValueError(f"{first.label} has no column {listing(unknown)} to exclude. It has {listing(first.names)}.")
    if not options.columns:
        chosen, doubt = _by_content(tables, excluded)
    elif features := [name for name in options.columns if name not in excluded]:
        chosen = [table.using(features) for table in tables]
        doubt = None
    else:
        raise ValueError("`exclude` leaves none of `columns`.")
    # A file with no rows cannot tell how long its vectors are.
    width = max(table.n_features for table in chosen)
    for table in chosen:
        table.n_features = table.n_features or width
    if not width:
        raise ValueError(f"{tables[0].label} has no vectors in column {chosen[0].vector_column!r}.")
    return chosen, doubt


def _by_content(tables: list[Table], excluded: set[str]) -> tuple[list[Table], str | None]:
    candidates = partial(_candidates, excluded=excluded)
    each = map_for(tables[-1].origin.paths)
    # The first table goes alone, since what it shows may spare the others a look at their rows.
    kinds = [candidates(tables[0]), *each(candidates, tables[1:])]

    def found(*wanted: Kind) -> list[str]:
        """In the order of the header, even if a column is empty in the first file."""
        names = {name for columns in kinds for name, kind in columns.items() if kind in wanted}
        return [name for name in dict.fromkeys(chain.from_iterable(kinds)) if name in names]

    vectors = found(Kind.VECTOR)
    if len(vectors) > 1:
        raise ValueError(
            f"{tables[0].label} has several vector columns: {listing(vectors)}. Choose one with {option('columns')}."
        )
    features = vectors or found(Kind.NUMBER, Kind.COUNTER)
    if all(table.expected_rows == 0 for table in tables):
        raise ValueError(f"{tables[0].label} has no rows.")
    if not features:
        raise ValueError(
            f"{tables[0].label} has no numeric columns to use, among {listing(tables[0].names)}. "
            f"Name the features with {option('columns')}, or check the separator."
        )
    used = set(features)
    for table in tables:
        if absent := used.difference(table.names):
            raise ValueError(
                f"{table.label} lacks column {listing(sorted(absent))}, which another file has. "
                f"Leave it out with {option('exclude')}, or name the features with {option('columns')}."
            )
    chosen = [
        table.using(features, [name for name in columns if name not in used])
        for table, columns in zip(tables, kinds, strict=True)
    ]
    plain = set(found(Kind.NUMBER))
    counters = [name for name in found(Kind.COUNTER) if name in used and name not in plain]
    doubt = (
        f"Column {listing(counters)} looks like a row number or an identifier, but is used as a feature. "
        f"Leave it out with {option('exclude')}, or name it in {option('columns')} to keep it."
    )
    return chosen, doubt if counters else None


def _candidates(table: Table, excluded: set[str]) -> dict[str, Kind]:
    if table.expected_rows == 0:
        return {}
    left_out = excluded | _not_measured(table)
    names = [name for name in table.names if name not in left_out and not is_identifier(name)]
    return dict(zip(names, table.kinds(names), strict=True))

"""Tables whose columns have types, as Parquet, Arrow and data frames do, and what their writers record of those."""

import json
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from functools import cache
from itertools import compress
from typing import Any

import numpy as np
import polars as pl

from pca_gpu.core.arrays import Array, Block
from pca_gpu.sources.part import naming
from pca_gpu.sources.read_options import ReadOptions, option
from pca_gpu.sources.runs import BLOCK_BYTES, rows_at_once
from pca_gpu.sources.tables import vectors
from pca_gpu.sources.tables.numerals import MOST_STATUSES, STATUS_WORDS, Numerals, TextCells, not_a_number
from pca_gpu.sources.tables.table import HEAD_ROWS, Kind, Table, increasing, to_matrix
from pca_gpu.sources.tables.vectors import element_type, is_number

OPTIONS = ("columns", "exclude", "na_values")
VECTORS_MEASURED = 16  # rows whose commonest length is taken to be that of all
LEAST_ROOM_BYTES = 2**20  # below this, shorter runs of rows would save nothing that matters
NOT_IN_NUMPY = {pl.Int128, pl.UInt128}
WIDE_INTEGERS = {pl.Int64, pl.UInt64, *NOT_IN_NUMPY}
SPARK_KEY = b"org.apache.spark.sql.parquet.row.metadata"
ODD_RECORD = (ValueError, KeyError, TypeError, AttributeError)  # one that is absent or odd says nothing


def _kind(dtype: pl.DataType) -> Kind:
    if is_number(dtype):
        return Kind.NUMBER
    return Kind.OTHER if element_type(dtype) is None else Kind.VECTOR


@cache
def _float_dtype(dtypes: frozenset[pl.DataType]) -> np.dtype:
    """The narrowest floats that hold all of these."""
    if dtypes & NOT_IN_NUMPY or not all(map(is_number, dtypes)):
        return np.dtype(np.float64)
    common = np.result_type(*(pl.Series(dtype=dtype).to_numpy().dtype for dtype in dtypes))
    return common if common.kind == "f" else np.dtype(np.float64)


class TypedTable(Table):
    """A table whose columns have types, and which is read as polars frames."""

    bytes_per_second = 1e9
    damage: tuple[type[Exception], ...] = (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError)

    def __init__(self, schema: Mapping[str, pl.DataType], options: ReadOptions) -> None:
        self.schema = dict(schema)
        self.names = tuple(schema)
        self.numerals = Numerals(".", options.na_values)
        self.labels: set[str] = set()  # the columns whose numbers stand for categories
        # Files with the same columns are copies of one table, and so share what it has found out.
        self._settled: dict[str, Kind] = {}  # the kinds that no other file's rows could change
        self._vector_lengths: dict[str, int] = {}  # by the column

    def note_metadata(self, metadata: Mapping[bytes, bytes] | None) -> None:
        """Take note of the columns that the writer has marked as an index or as labels."""
        pandas, hugging_face, spark = (_record(metadata or {}, key) for key in (b"pandas", b"huggingface", SPARK_KEY))
        self.index_names = ()
        self.labels = set()
        with suppress(*ODD_RECORD):
            self.index_names = tuple(
                name for name in pandas["index_columns"] if isinstance(name, str) and name in self.schema
            )
        with suppress(*ODD_RECORD):
            self.labels.update(each["field_name"] for each in pandas["columns"] if each["pandas_type"] == "categorical")
        with suppress(*ODD_RECORD):
            self.labels.update(name for name, each in hugging_face["info"]["features"].items() if _is_class_label(each))
        with suppress(*ODD_RECORD):
            kinds = {each["name"]: each["metadata"].get("ml_attr", {}).get("type") for each in spark["fields"]}
            self.labels.update(name for name, kind in kinds.items() if kind == "nominal")

    def note_arrow_schema(self, schema: Any) -> None:
        """Take note of an Arrow schema, in which a category has a type of its own."""
        from pyarrow.types import is_dictionary

        self.note_metadata(schema.metadata)
        self.labels |= {field.name for field in schema if is_dictionary(field.type)}

    @abstractmethod
    def frames(self, names: Sequence[str], step: int) -> Iterator[pl.DataFrame]:
        """These columns, about `step` rows at a time."""

    def head(self, names: Sequence[str], n_rows: int) -> pl.DataFrame:
        with self.naming(0):
            return next(self.frames(names, n_rows), self.empty(names))

    def naming(self, row: int) -> AbstractContextManager[None]:
        return naming(f"{self.label}, from row {row}," if row else self.label, *self.damage)

    def empty(self, names: Sequence[str]) -> pl.DataFrame:
        return pl.DataFrame(schema={name: self.schema[name] for name in names})

    def is_null(self, name: str) -> bool:
        """Whether a column has no type, for want of any value."""
        return self.schema[name] == pl.Null

    def stored_type(self, feature: str) -> pl.DataType:
        dtype = self.schema[feature]
        return dtype if dtype.is_integer() or dtype in (pl.Boolean, pl.Float32) else super().stored_type(feature)

    def place(self, row: int) -> str:
        return f"{self.label}, row {row}"

    def kinds(self, names: Sequence[str]) -> list[Kind]:
        kinds: dict[str, Any] = {name: Kind.OTHER if name in self.labels else self._settled.get(name) for name in names}
        types = {name: self.schema[name] for name, kind in kinds.items() if kind is None}
        kinds |= {name: _kind(dtype) for name, dtype in types.items()}
        integers = [name for name, dtype in types.items() if dtype.is_integer()]
        texts = [name for name, dtype in types.items() if dtype == pl.String]
        unsettled = {*integers, *texts}
        if unsettled and Kind.VECTOR not in kinds.values():
            head = self.head(integers + texts, HEAD_ROWS)
            for dtype in {types[name] for name in integers}:  # together, they might need a type that NumPy lacks
                alike = head.select(pl.col(dtype).cast(pl.Float64 if dtype in NOT_IN_NUMPY else dtype))
                kinds |= dict.fromkeys(compress(alike.columns, increasing(alike.to_numpy())), Kind.COUNTER)
            # One status word makes pandas save a whole column as text. Digits alone were saved as text on purpose.
            cells = {name: TextCells(head[name], 1, self.numerals) for name in texts}
            kinds |= {name: Kind.NUMBER for name, column in cells.items() if self._is_measured(column)}
            prose = {name for name, column in cells.items() if column.distinct_words.item() > MOST_STATUSES}
            unsettled = {name for name in unsettled - prose if kinds[name] != Kind.NUMBER}
        self._settled |= {name: kinds[name] for name in types if name not in unsettled}
        return list(kinds.values())

    @staticmethod
    def _is_measured(column: TextCells) -> bool:
        """Whether a column of text holds measurements, and not codes made of digits."""
        has_fractions = (column.is_number & ~column.is_integer).any()
        has_status = column.distinct_words.item() <= STATUS_WORDS and column.match("^[^0-9-]").any()
        return bool(column.is_number.any() and column.numeric.item() and (has_fractions or has_status))

    def measure(self) -> None:
        types = frozenset(self.schema[name] for name in self.features)
        if len(self.features) == 1 and (element := element_type(*types)) is not None:
            self.vector_column = name = self.features[0]
            self.n_features = self._vector_lengths[name] = self._vector_lengths.get(name) or self._vector_length()
            types = frozenset([element])
            self.integer_columns = range(self.n_features if element in WIDE_INTEGERS else 0)
        elif types & WIDE_INTEGERS:
            self.integer_columns = [at for at, name in enumerate(self.features) if self.schema[name] in WIDE_INTEGERS]
        else:
            self.integer_columns = ()
        if others := [dtype for dtype in types if not (is_number(dtype) or dtype in (pl.String, pl.Null))]:
            name = next(name for name in self.features if self.schema[name] in others)
            raise ValueError(
                f"{self.label}, column {name!r} holds {self.schema[name]}. "
                f"The features ({option('columns')}) must be columns of numbers, or one column of vectors."
            )
        self.feature_types = types
        self.dtype = _float_dtype(types)

    def _vector_length(self) -> int:
        """The commonest length among the first vectors, or 0 if there are no rows."""
        if (length := vectors.fixed_length(self.schema[self.features[0]])) is not None:
            return length
        lengths = vectors.lengths(self.head(self.features, VECTORS_MEASURED).to_series()).fill_null(0).to_list()
        if lengths and not any(lengths):
            raise self._bad_vector(0, "no vector")
        return max(filter(None, lengths), key=lengths.count, default=0)

    def rows_at_once(self, max_rows: int) -> int:
        """How many rows to decode together, if there is room for `max_rows` of the features alone."""
        row_bytes = max(self.row_bytes, self.bytes_per_row if self.carried else 0)
        room = max(max_rows * self.row_bytes, LEAST_ROOM_BYTES)
        return rows_at_once(BLOCK_BYTES / row_bytes, min(max_rows, max(1, int(room / row_bytes))))

    def blocks(self, max_rows: int) -> Iterator[Block]:
        names = list(dict.fromkeys([*self.features, *self.carried]))  # a feature may be carried too
        frames = self.frames(names, self.rows_at_once(max_rows))
        start = 0
        while True:
            with self.naming(start):
                frame = next(frames, None)
            if frame is None:
                return
            carried = frame[list(self.carried)] if self.carried else None
            yield from Block(self.values(frame, start), start, carried=carried).pieces(max_rows)
            start += len(frame)

    def sample(self, n_rows: int) -> Array:
        return self.values(self.head(self.features, n_rows), 0)

    def values(self, frame: pl.DataFrame, start: int) -> Array:
        """The features of some rows, the first of which is row `start`."""
        if self.vector_column is not None:
            return self._vectors(frame[self.vector_column], start)
        features = frame[list(self.features)] if self.carried else frame
        if pl.String in self.feature_types:
            features = features.with_columns(
                self._numbers(cells, start) for cells in features if cells.dtype == pl.String
            )
        return to_matrix(features, self.dtype)

    def _numbers(self, cells: pl.Series, start: int) -> pl.Series:
        values, is_word = self.numerals.parse(cells)
        if is_word.any():
            row = int(is_word.argmax())
            raise not_a_number(self.place(start + row), cells.name, cells[row])
        return pl.Series(cells.name, values)

    def _vectors(self, column: pl.Series, start: int) -> Array:
        if not len(column):
            return np.empty((0, self.n_features), self.dtype)
        lengths = vectors.lengths(column)
        if (is_wrong := lengths.ne_missing(self.n_features)).any():
            row = is_wrong.arg_true()[0]
            found = (
                "no vector" if lengths[row] is None else f"a vector of {lengths[row]} numbers, not {self.n_features}"
            )
            raise self._bad_vector(start + row, found)
        elements = vectors.elements(column, self.n_features).to_frame()
        return to_matrix(elements, self.dtype).reshape(-1, self.n_features)

    def _bad_vector(self, row: int, found: str) -> ValueError:
        return ValueError(
            f"{self.place(row)}, column {self.features[0]!r} has {found}. "
            f"Remove that row or, if the column is not the features, use {option('exclude')}."
        )


def _record(metadata: Mapping[bytes, bytes], key: bytes) -> Any:
    with suppress(*ODD_RECORD):
        return json.loads(metadata[key])
    return None


def _is_class_label(feature: Any) -> bool:
    """Whether a Hugging Face feature is a class, or a list of classes."""
    if isinstance(feature, list):
        return _is_class_label(feature[0])
    return feature.get("_type") == "ClassLabel" or ("feature" in feature and _is_class_label(feature["feature"]))

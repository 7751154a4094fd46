"""Spark frames. Only the DataFrame API is used, so that Spark Connect serves too."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial, reduce
from itertools import groupby, starmap
from operator import attrgetter, itemgetter
from typing import Any

import pyarrow as pa
from pyarrow.compute import make_struct
from pyspark.sql.functions import col, floor, unwrap_udt
from pyspark.sql.pandas.types import from_arrow_schema
from pyspark.sql.types import StructField, StructType
from pyspark.taskcontext import TaskContext

from pca_gpu.sources.engines import Merge
from pca_gpu.sources.engines.tables import EngineTable, Work, WorkerRows, pickled, unpickled
from pca_gpu.sources.runs import in_groups
from pca_gpu.sources.tables.vectors import SPARK_FIELDS

JOINED_BYTES = 64 << 20  # of a partition's batches that are worked on together
OUTCOMES = "partition long, outcome binary"
# How many results one task merges, in each round. A round takes a fifth of a second, so small results get only one.
NARROW_ROUNDS = (256,)
WIDE_ROUNDS = (64, 2**31)
MOST_NARROW_FEATURES = 512
Restore = Callable[[pa.Table], pa.Table]


class SparkTable(EngineTable):
    def head(self, n_rows: int) -> pa.Table:
        flat, restored = _flattened(self.frame, self.frame.columns, whole=())
        return restored(flat.limit(n_rows).toArrow())

    def results(self, work: Work, names: Sequence[str], merge: Merge | None = None) -> Iterator[bytes]:
        def outcomes_of(runs: Iterable[WorkerRows]) -> Iterator[pa.RecordBatch]:
            outcomes = ((_partition(), pickled(work, rows)) for rows in runs)
            return _merged_groups(merge, 1, outcomes) if merge else starmap(_as_row, outcomes)

        frame = self._mapped(names, outcomes_of, OUTCOMES)
        if merge is None:
            return (row.outcome for row in frame.toLocalIterator(prefetchPartitions=True))
        for size in NARROW_ROUNDS if self.n_features <= MOST_NARROW_FEATURES else WIDE_ROUNDS:
            gathered = frame.repartition(floor(col("partition") / size)).sortWithinPartitions("partition")
            frame = gathered.mapInArrow(partial(_merged_batches, merge, size), OUTCOMES)
        return (row.outcome for row in sorted(frame.collect()))

    def derived(self, work: Work, added: pa.Schema) -> Any:
        def batches_of(runs: Iterable[WorkerRows]) -> Iterator[pa.RecordBatch]:
            return (batch for rows in runs for batch in work(rows).to_batches())

        given = self.frame.schema
        schema = StructType([*(given[name] for name in self.columns.unused), *from_arrow_schema(added)])
        frame = self._mapped(given.names, batches_of, schema)
        vector = self.columns.vector
        if not (vector and vector in added.names and _is_ml_vector(given[vector])):
            return frame
        from pyspark.ml.functions import array_to_vector

        quoted = "`" + vector.replace("`", "``") + "`"
        return frame.withColumn(vector, array_to_vector(col(quoted)))  # as Spark ML's next stage expects

    def _mapped(self, names: Sequence[str], function: Callable[[Iterator[WorkerRows]], Any], schema: Any) -> Any:
        """The batches that a function gives for these columns of each partition."""
        flat, restored = _flattened(self.frame, names, whole=self.columns.unused)
        return flat.mapInArrow(lambda batches: function(_joined(batches, restored)), schema)


def _is_ml_vector(field: StructField) -> bool:
    return field.dataType.simpleString() == "vector"


def _flattened(frame: Any, names: Sequence[str], whole: Sequence[str]) -> tuple[Any, Restore]:
    """These columns as Spark sends them best, and the function that makes its Arrow tables into them again.

    Each field of an ML vector becomes a column, unless it is to stay `whole`. That is twice as quick, and lets a vector
    be null. The names are made plain, since Spark would take a dot for a field of a struct.
    """
    plain = {name: f"_{place}" for place, name in enumerate(frame.columns)}
    vectors = {field.name for field in frame.schema if _is_ml_vector(field)}.difference(whole)
    columns = []
    for name in names:
        if name in vectors:
            columns += [unwrap_udt(plain[name])[field].alias(plain[name] + field) for field in SPARK_FIELDS]
        else:
            columns.append(col(plain[name]))

    def column_in(table: pa.Table, name: str) -> pa.ChunkedArray:
        if name in vectors:
            return make_struct(*(table[plain[name] + field] for field in SPARK_FIELDS), field_names=SPARK_FIELDS)
        return table[plain[name]]

    flat = frame.toDF(*plain.values()).select(columns)
    return flat, lambda table: pa.table([column_in(table, name) for name in names], list(names))


def _merged_batches(merge: Merge, size: int, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    rows = (row for batch in batches for row in batch.to_pylist())
    return _merged_groups(merge, size, map(itemgetter("partition", "outcome"), rows))


def _merged_groups(merge: Merge, size: int, outcomes: Iterable[tuple[int, bytes]]) -> Iterator[pa.RecordBatch]:
    """One outcome for each `size` partitions: their results merged in order, or their first error."""
    for number, group in groupby(outcomes, lambda numbered: numbered[0] // size):
        yield _as_row(number, pickled(reduce, merge, (unpickled(outcome) for _, outcome in group)))


def _as_row(partition: int, outcome: bytes) -> pa.RecordBatch:
    return pa.record_batch({"partition": [partition], "outcome": [outcome]})


def _joined(batches: Iterable[pa.RecordBatch], restored: Restore) -> Iterator[WorkerRows]:
    """A partition's rows in runs that are long enough to repay a task, and short enough to hold."""
    start = 0
    for run in in_groups(filter(len, batches), attrgetter("nbytes"), JOINED_BYTES):
        table = restored(pa.Table.from_batches(run))
        place = f"partition {_partition()}" + (f", counting from its row {start}" if start else "")
        yield WorkerRows(table, place, _given_gpu())
        start += len(table)


def _partition() -> int:
    return TaskContext.get().partitionId()  # type: ignore[union-attr]


def _given_gpu() -> str | None:
    """The task's GPU. Spark gives its number on the machine, and CUDA counts only the visible ones."""
    gpus = TaskContext.get().resources().get("gpu")  # type: ignore[union-attr]
    if gpus is None:
        return None
    address = gpus.addresses[0]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    return f"cuda:{visible.index(address) if address in visible else address}"

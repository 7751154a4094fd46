"""Spark frames. Only the DataFrame API is used, so that Spark Connect serves too."""

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import pyarrow as pa
from pyspark.sql.functions import col, floor
from pyspark.sql.pandas.types import from_arrow_type
from pyspark.sql.types import StructField, StructType, UserDefinedType
from pyspark.taskcontext import TaskContext

from pca_gpu.sources.engines import Merge
from pca_gpu.sources.engines.tables import EngineTable, Work, WorkerRows, merge_pickled, pickled

JOINED_BYTES = 64 << 20  # of a partition's batches that are worked on together
OUTCOMES = "partition long, outcome binary"
# How many results one task merges, in each round. A round takes a fifth of a second, so small results get only one.
NARROW_ROUNDS = (256,)
WIDE_ROUNDS = (64, 2**31)
MOST_NARROW_FEATURES = 512


class SparkTable(EngineTable):
    def head(self, n_rows: int) -> pa.Table:
        return self.frame.limit(n_rows).toArrow()

    def results(self, work: Work, names: Sequence[str]) -> Iterator[bytes]:
        outcomes = self._only(names).mapInArrow(partial(_each_outcome, work, names), OUTCOMES)
        return (row.outcome for row in outcomes.toLocalIterator(prefetchPartitions=True))

    def merged(self, work: Work, names: Sequence[str], merge: Merge[Any]) -> bytes | None:
        """The executors merge in the order of the partitions, and the driver merges the few results that are left."""
        outcomes = self._only(names).mapInArrow(partial(_one_outcome, work, names, merge), OUTCOMES)
        for size in NARROW_ROUNDS if self.n_features <= MOST_NARROW_FEATURES else WIDE_ROUNDS:
            grouped = outcomes.repartition(floor(col("partition") / size)).sortWithinPartitions("partition")
            outcomes = grouped.mapInArrow(partial(_merged_groups, merge, size), OUTCOMES)
        return merge_pickled(merge, (row.outcome for row in sorted(outcomes.collect())))

    def derived(self, work: Work, schema: pa.Schema) -> Any:
        given = {field.name: field for field in self.frame.schema}
        carried = [given[name] for name in self.columns.unused]
        added = [StructField(field.name, from_arrow_type(field.type)) for field in list(schema)[len(carried) :]]
        frame = self._only(list(given)).mapInArrow(partial(_each_batch, work, list(given)), StructType(carried + added))
        vector = self.columns.vector
        if not (vector and vector in schema.names and isinstance(given[vector].dataType, UserDefinedType)):
            return frame
        from pyspark.ml.functions import array_to_vector

        quoted = "`" + vector.replace("`", "``") + "`"
        return frame.withColumn(vector, array_to_vector(col(quoted)))  # as Spark ML's next stage expects

    def _only(self, names: Sequence[str]) -> Any:
        """These columns under plain names, since Spark would take a dot in a name for a field of a struct."""
        plain = {name: f"_{place}" for place, name in enumerate(self.frame.columns)}
        return self.frame.toDF(*plain.values()).select([plain[name] for name in names])


open_table = SparkTable


def _each_outcome(work: Work, names: Sequence[str], batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    return (_as_row(_partition(), pickled(work, rows)) for rows in _joined(batches, names))


def _one_outcome(
    work: Work, names: Sequence[str], merge: Merge[Any], batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    if outcome := merge_pickled(merge, (pickled(work, rows) for rows in _joined(batches, names))):
        yield _as_row(_partition(), outcome)


def _merged_groups(merge: Merge[Any], size: int, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    rows = (row for batch in batches for row in batch.to_pylist())
    for number, group in groupby(rows, lambda row: row["partition"] // size):
        yield _as_row(number, merge_pickled(merge, (row["outcome"] for row in group)))


def _each_batch(work: Work, names: Sequence[str], batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    return (batch for rows in _joined(batches, names) for batch in work(rows).to_batches())


def _as_row(partition: int, outcome: bytes | None) -> pa.RecordBatch:
    return pa.record_batch({"partition": [partition], "outcome": [outcome]})


def _joined(batches: Iterable[pa.RecordBatch], names: Sequence[str]) -> Iterator[WorkerRows]:
    """A partition's rows in runs that are long enough to repay a task, and short enough to hold."""
    batches = filter(len, batches)
    start = 0
    for first in batches:
        run = [first]
        n_bytes = first.nbytes
        while n_bytes < JOINED_BYTES and (batch := next(batches, None)) is not None:
            run.append(batch)
            n_bytes += batch.nbytes
        table = pa.Table.from_batches(run).rename_columns(list(names))
        place = f"partition {_partition()}" + (f", counting from its row {start}" if start else "")
        yield WorkerRows(table, place, _given_gpu())
        start += len(table)


def _partition() -> int:
    return TaskContext.get().partitionId()  # type: ignore[union-attr]


def _given_gpu() -> str | None:
    """Spark gives a GPU's number on the machine, and CUDA counts only the visible ones."""
    gpus = TaskContext.get().resources().get("gpu")  # type: ignore[union-attr]
    if gpus is None:
        return None
    address = gpus.addresses[0]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    return f"cuda:{visible.index(address) if address in visible else address}"

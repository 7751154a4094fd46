"""Ray datasets. Each block is one task, and the driver merges their results as they arrive."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import pyarrow as pa
from ray.data import Dataset

from pca_gpu.sources.engines import Merge
from pca_gpu.sources.engines.tables import EngineTable, Work, WorkerRows, pickled
from pca_gpu.sources.runs import LARGEST_BLOCK_BYTES


class RayTable(EngineTable):
    _resources: Mapping[str, Any] = {}  # of each task

    def on_gpus(self) -> Self:
        """Ray shows a task only the GPU that it has asked for, and then wants to know the length of a batch."""
        table = copy.copy(self)
        table._resources = {"num_gpus": 1, "batch_size": math.ceil(LARGEST_BLOCK_BYTES / self.row_bytes)}
        return table

    def head(self, n_rows: int) -> pa.Table:
        batches = _in_order(self.frame).limit(n_rows).iter_batches(batch_size=n_rows, batch_format="pyarrow")
        if not (tables := list(batches)):
            raise ValueError("The Ray dataset has no rows.")
        return tables[0]

    def results(self, work: Work, names: Sequence[str], merge: Merge | None = None) -> Iterator[bytes]:
        def outcome(rows: WorkerRows) -> pa.Table:
            return pa.table({"outcome": pa.array([pickled(work, rows)], pa.large_binary())})

        outcomes = self._mapped(_in_order(self.frame).select_columns(list(names)), outcome)
        return (row["outcome"] for row in outcomes.iter_rows())

    def derived(self, work: Work, added: pa.Schema) -> Any:
        return self._mapped(self.frame, work)

    def _mapped(self, dataset: Dataset, work: Work) -> Dataset:
        def pca_gpu_task(table: pa.Table) -> Iterator[pa.Table]:
            if len(table):
                yield work(WorkerRows(table, "one block of the dataset"))

        return dataset.map_batches(pca_gpu_task, batch_format="pyarrow", **self._resources)


def _in_order(dataset: Dataset) -> Dataset:
    """A copy whose blocks arrive in order, however long each takes. The user's dataset keeps its own settings."""
    ordered = Dataset.copy(dataset, _deep_copy=True)
    ordered.context.execution_options.preserve_order = True
    return ordered

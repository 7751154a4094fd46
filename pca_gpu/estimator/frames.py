"""The tables that a user gets: with the labels of the input's rows, and in pandas if `set_output` asks for that."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from pca_gpu.core.blocks import Block
from pca_gpu.sources.base import Carrier, Partitioned, Source
from pca_gpu.sources.recognise import is_anndata, is_from
from pca_gpu.sources.wrappers import Wrapper

if TYPE_CHECKING:
    import polars as pl


def wants_pandas(pca: object) -> bool:
    return getattr(pca, "_sklearn_output_config", {}).get("transform") == "pandas"


def as_output(pca: object, table: "pl.DataFrame") -> Any:
    """A table whose first column names its rows. In pandas, that is the index."""
    return table.to_pandas().set_index(table.columns[0]) if wants_pandas(pca) else table


def _indexed(given: Any) -> Any:
    """The pandas frame whose index labels the rows of an input, if there is one."""
    frame = given.obs if is_anndata(given) else given
    return frame if is_from(frame, "pandas.DataFrame") else None


def with_index(given: Any, source: Source) -> Source:
    """The source of a bare frame or an AnnData, able to carry its index to a file, unless that only numbers rows."""
    frame = _indexed(given)
    if frame is None or source.columns.names:  # `read` has opened it, and carries its index
        return source
    index = frame.index
    if is_anndata(given):
        index = index.rename("obs_names")  # as for an .h5ad file
        are_numbers = all(name == str(number) for number, name in enumerate(index))
    else:
        are_numbers = index.name is None and index.dtype.kind in "iu"
    if are_numbers:
        return source
    import polars as pl

    from pca_gpu.sources.tables.frames import index_table

    labels = index_table(frame.iloc[:, :0].set_axis(index))
    if labels is None:
        return source
    # A text file has no room for these types, and the index is written unasked, so it must not cause an error.
    awkward = [column for column in labels if column.dtype.is_nested() or column.dtype in (pl.Binary, pl.Duration)]
    texts = [pl.Series(column.name, list(map(str, column.to_list()))) for column in awkward]
    return _Labelled(source, labels.with_columns(texts))


class _Labelled(Wrapper, Carrier):
    def __init__(self, inner: Source, labels: Any) -> None:
        super().__init__(inner)
        self._labels = labels
        self.columns = replace(inner.columns, unused=tuple(labels.columns))
        self.carried_columns = labels.clear()

    def carrying(self) -> Source:
        return self

    def blocks(self, max_rows: int) -> Iterator[Block]:
        return (replace(block, carried=self._labels[block.rows]) for block in self._inner.blocks(max_rows))


class RowLabels:
    """What tells the rows of an input apart: a pandas index, or the ids that pass by while `source` is read."""

    def __init__(self, given: Any, source: Source) -> None:
        self.source = source
        self._frame = _indexed(given)
        if isinstance(source, Carrier) and not isinstance(source, Partitioned) and source.columns.unused:
            from pca_gpu.sources.tables.columns import id_columns

            if names := id_columns(source):
                self.source = _Identified(source, names)

    def beside(self, pca: object, table: "pl.DataFrame", rows: np.ndarray | None = None) -> Any:
        """The table, which has a line for each row or for each of these `rows`, with their labels."""
        if wants_pandas(pca):
            return self._in_pandas(table, rows)
        if (ids := self._ids(rows)) is None:
            return table
        return table.hstack(ids.rename(lambda name: f"{name}_input" if name in table.columns else name))

    def _in_pandas(self, table: "pl.DataFrame", rows: np.ndarray | None) -> Any:
        result = table.to_pandas()
        # Without a type that allows for a missing alarm, pandas would hold Python objects.
        result = result.astype({column.name: "boolean" for column in table if column.has_nulls()})
        if self._frame is not None:
            result.index = self._frame.index if rows is None else self._frame.index[rows]
        elif (ids := self._ids(rows)) is not None:
            result.index = ids.to_pandas().set_index(ids.columns).index
        return result

    def _ids(self, rows: np.ndarray | None) -> "pl.DataFrame | None":
        ids: pl.DataFrame | None = None
        if isinstance(self.source, _Identified):
            ids = self.source.ids()
        elif self._frame is not None:
            from pca_gpu.sources.tables.frames import index_table

            ids = index_table(self._frame)
        return ids if ids is None or rows is None else ids[rows]


class _Identified(Wrapper):
    """A table that keeps the ids of the rows that it has given."""

    def __init__(self, table: Carrier, names: list[str]) -> None:
        super().__init__(table.carrying_only(names))
        self._names = names
        self._seen: list[pl.DataFrame] = []

    def blocks(self, max_rows: int) -> Iterator[Block]:
        assert isinstance(self._inner, Carrier)
        self._seen = [self._inner.carried_columns[self._names]]
        for block in self._inner.blocks(max_rows):
            self._seen.append(block.carried[self._names])
            yield block

    def ids(self) -> "pl.DataFrame":
        import polars as pl

        return pl.concat(self._seen)

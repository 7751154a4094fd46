"""Columns with a vector in each row: lists, Arrow's tensors, and Spark ML's vectors."""

from typing import Any

import numpy as np
import polars as pl

SPARK_FIELDS = ("type", "size", "indices", "values")
SPARK_SPARSE = 0  # the `type` of a sparse vector, which has a `size` and `indices`; a dense one has only `values`


def is_number(dtype: Any) -> bool:
    return bool(dtype.is_numeric() or dtype == pl.Boolean)


def element_type(dtype: Any) -> pl.DataType | None:
    """The type of the numbers in a vector column, or None for any other column."""
    if isinstance(dtype, pl.BaseExtension):
        return element_type(dtype.ext_storage())
    if is_spark_vector(dtype):
        return element_type(dtype.to_schema()["values"])
    if not isinstance(dtype, pl.List | pl.Array):
        return None
    inner = pl.Series(dtype=dtype.inner).dtype
    if isinstance(dtype, pl.Array) and isinstance(inner, pl.Array):
        return element_type(inner)
    return inner if is_number(inner) else None


def is_spark_vector(dtype: Any) -> bool:
    return isinstance(dtype, pl.Struct) and {field.name for field in dtype.fields} == set(SPARK_FIELDS)


def fixed_length(dtype: Any) -> int | None:
    if isinstance(dtype, pl.BaseExtension):
        return fixed_length(dtype.ext_storage())
    return int(np.prod(dtype.shape)) if isinstance(dtype, pl.Array) else None


def as_stored(column: pl.Series) -> pl.Series:
    return column.ext.storage() if isinstance(column.dtype, pl.BaseExtension) else column


def lengths(column: pl.Series) -> pl.Series:
    """How many numbers each row stands for. It is null where a row has no vector."""
    column = as_stored(column)
    if is_spark_vector(column.dtype):
        fields = column.struct.unnest()
        sparse_sizes = fields["size"].cast(pl.Int64)
        return sparse_sizes.zip_with(fields["type"] == SPARK_SPARSE, fields["values"].list.len().cast(pl.Int64))
    if isinstance(column.dtype, pl.Array):
        return column.arr.len() * int(np.prod(column.dtype.shape[1:]))
    return column.list.len()


def elements(column: pl.Series, length: int) -> pl.Series:
    """The numbers of all rows end to end. Every row must have `length` of them."""
    column = as_stored(column)
    if is_spark_vector(column.dtype):
        return _spark_elements(column, length)
    while column.dtype.is_nested():
        column = column.explode(empty_as_null=False)
    return column


def _spark_elements(column: pl.Series, length: int) -> pl.Series:
    fields = column.struct.unnest()
    is_sparse = fields["type"] == SPARK_SPARSE
    dense = _end_to_end(fields["values"].filter(~is_sparse))
    if not is_sparse.any():
        return dense
    sparse = fields.filter(is_sparse)
    counts = sparse["values"].list.len()
    places = _end_to_end(sparse["indices"]).to_numpy()
    if not counts.equals(sparse["indices"].list.len()) or not ((places >= 0) & (places < length)).all():
        raise ValueError(f"Column {column.name!r} has a sparse vector whose indices do not fit its values or size.")
    matrix = np.zeros((len(column), length))
    matrix[~is_sparse.to_numpy()] = dense.to_numpy().reshape(-1, length)
    rows = np.repeat(is_sparse.arg_true().to_numpy(), counts.to_numpy())
    matrix[rows, places.astype(np.intp)] = _end_to_end(sparse["values"]).to_numpy()
    return pl.Series(matrix.ravel())


def _end_to_end(lists: pl.Series) -> pl.Series:
    return lists.explode(empty_as_null=False, keep_nulls=False)

"""Sample weights that are a column of the table itself."""

from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np

from pca_gpu.core.arrays import Block, Floats
from pca_gpu.sources.base import Reopenable, Rereadable, Source
from pca_gpu.sources.opener import as_source
from pca_gpu.sources.read_options import listing
from pca_gpu.sources.recognise import (
    column_names,
    is_arrow_batches,
    is_bare_frame,
    is_engine_table,
    is_frame,
    named_paths,
    only_columns,
    without_columns,
)
from pca_gpu.sources.spool import on_disk

BLOCK_ROWS = 2**18


def split_weights(data: Any, sample_weight: Any) -> tuple[Any, Any]:
    """If `sample_weight` names a column: the data without it, and its values. Otherwise both as they are.

    The column is read first and alone, so that a bad weight is refused before the fit, and every solver can use them.
    """
    if not isinstance(sample_weight, str):
        return data, sample_weight
    name = sample_weight
    if is_arrow_batches(data) or is_engine_table(data) or (not isinstance(data, Source) and named_paths(data)):
        from pca_gpu.sources.reading import read

        data = read(data)
    if is_bare_frame(data):
        _check_present(name, column_names(data))
        features = as_source(without_columns(data, (name,)))
        features.columns = replace(features.columns, unused=(name,), weights=name)
        return features, weights_in(as_source(only_columns(data, [name])))
    if not (isinstance(data, Rereadable) and isinstance(data, Reopenable) and data.reopen and data.columns.names):
        raise ValueError(
            f"The weights can come from column {name!r} only if the input is a data frame, or a table in files that "
            "can be read twice. Pass the weights as an array, or pass each frame to partial_fit."
        )
    if data.origin.mapped_from is not None:  # opening it again would send the weights through the function too
        raise ValueError(f"After `map`, pass the weights as an array, and leave {name!r} out with `exclude`.")
    _check_present(name, data.columns.names)
    features = _excluding(data, name)
    if hasattr(features, "weighted_by"):  # a Spark frame or a Ray dataset, whose workers read their own weights
        return features.weighted_by(name), None
    return features, weights_in(data.reopen(columns=[name], exclude=None))


def has_column(data: Any, name: str) -> bool:
    if isinstance(data, Source):
        return name in data.columns.names
    return is_frame(data) and name in column_names(data)


def _check_present(name: str, columns: Any) -> None:
    if name not in columns:
        raise ValueError(f"The input has no column {name!r} to take the weights from. It has {listing(columns)}.")


def _excluding(table: Reopenable, name: str) -> Source:
    assert table.reopen is not None
    unused = [other for other in table.columns.unused if other in table.columns.names]
    features = copy(table) if name in unused else table.reopen(exclude=[name, *unused])
    features.columns = replace(features.columns, weights=name)
    return features


def weights_in(column: Source) -> Floats:
    """The checked values of a column. They are kept on disk, so that memory does not grow with the rows."""
    if column.n_features != 1:
        raise ValueError("The weight column holds vectors, but needs one number in each row.")

    def checked(block: Block) -> Floats:
        weights = block.values.astype(np.float64)
        if len(bad := np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))):
            found = "missing" if np.isnan(weights[bad[0], 0]) else weights[bad[0], 0]
            raise ValueError(
                f"The weight at {column.locate(block.start + int(bad[0]), 0)} is {found}. "
                "Give each row a weight from 0 up: 0 leaves the row out."
            )
        return weights

    return on_disk(map(checked, column.blocks(BLOCK_ROWS)), n_columns=1)[:, 0]

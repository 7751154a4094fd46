"""How results stand in a file: their names, their type, and the columns beside them."""

import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pca_gpu._util.threads import check_not_forked
from pca_gpu.core.arrays import Block
from pca_gpu.core.grid import Grid
from pca_gpu.sources.read_options import listing, option

DTYPES = ("float16", "float32", "float64")
TILE_CELLS = 2**15  # transposed at a time, which stay in the cache
LEAST_TILE_ROWS = 64  # so that each column is written in whole cache lines


def checked_dtype(dtype: Any) -> np.dtype:
    name = dtype if isinstance(dtype, str) and dtype not in np.sctypeDict else np.dtype(dtype).name
    if name not in DTYPES:
        raise ValueError(f"{option('dtype')} must be one of {', '.join(DTYPES)}, not {name!r}.")
    return np.dtype(name)


@dataclass(frozen=True)
class Layout:
    names: tuple[str, ...]
    dtype: np.dtype
    vector_column: str | None = None  # one list column in place of `names`, in a format that has lists
    trailing: tuple[str, ...] = ()  # further results, which arrive among the carried columns
    columns: Grid | None = None  # the axes of each row of results, for a format that has axes
    rows: Grid | None = None  # and those of the rows, if they are counted
    types: Mapping[Any, Any] = field(default_factory=dict)  # in a table, the polars types of results not in `dtype`
    copied: tuple[str, ...] = ()  # results that are carried too, since `dtype` rounds the input's integers

    def pieces(self, blocks: Iterable[Block], most_bytes: int) -> Iterator[Block]:
        """The blocks, cut to size. An empty one is kept, as it gives an empty file its columns."""
        max_rows = max(1, most_bytes // (len(self.names) * self.dtype.itemsize))
        for block in blocks:
            yield from block.pieces(max_rows) if len(block) else [block]

    def frame(self, block: Block) -> Any:
        """A polars frame of the carried columns, the results and the trailing columns."""
        import polars as pl

        check_not_forked()
        if self.vector_column is None:
            results = pl.from_numpy(_column_major(block.values), list(self.names), orient="row")
        else:
            results = pl.Series(self.vector_column, block.values).to_frame()
        if self.types:
            results = results.cast(self.types)
        if block.carried is None:
            return results
        if self.copied:
            results = results.with_columns(_unrounded(results[name], block.carried[name]) for name in self.copied)
        leading = [column for column in block.carried if column.name not in (*self.trailing, *self.copied)]
        return pl.DataFrame([*leading, *results, *(block.carried[name] for name in self.trailing)])

    def renamings(self, carried: Sequence[str]) -> dict[str, str]:
        """New names for the carried columns that would be taken for results."""
        reserved = {*self.names, *self.trailing, self.vector_column}
        writes_scores = self.names[0] == "PC1"
        taken = {*reserved, *carried}
        renamed = {}
        for name in carried:
            if name in reserved or (writes_scores and re.fullmatch(r"PC\d+", name)):
                new_name = name
                while new_name in taken:
                    new_name += "_input"
                taken.add(new_name)
                renamed[name] = new_name
        if renamed:
            warnings.warn(
                f"The input's column {listing(renamed)} is named like a result, "
                f"so it is written as {listing(renamed.values())}.",
                stacklevel=2,
            )
        return renamed


def _unrounded(results: Any, given: Any) -> Any:
    """The given integers or digits, and the results only where they differ by more than rounding."""
    import polars as pl

    is_same = given.cast(pl.String).str.strip_chars().cast(pl.Float64, strict=False).eq_missing(results)
    return given.zip_with(is_same, results.cast(pl.Int128, strict=False).cast(given.dtype, strict=False))


def _column_major(values: np.ndarray) -> np.ndarray:
    """A column-major copy. Copying a few rows at a time is several times as fast as `np.asfortranarray`."""
    result = np.empty(values.shape, values.dtype, order="F")
    step = max(LEAST_TILE_ROWS, TILE_CELLS // values.shape[1])
    for start in range(0, len(values), step):
        result[start : start + step] = values[start : start + step]
    return result


def converted(blocks: Iterable[Block], layout: Layout) -> Iterator[Block]:
    """The blocks in the layout's dtype, or an error if that cannot hold them."""
    limits = np.finfo(layout.dtype)
    largest = 0.0  # followed only until one result is known not to underflow
    advice = f"Choose a wider {option('dtype')}, or rescale the data."
    for block in blocks:
        with np.errstate(over="ignore", under="ignore"):
            values = block.values.astype(layout.dtype, copy=False)
        if np.isinf(values).any():
            row, column = np.argwhere(np.isinf(values))[0]
            raise ValueError(
                f"{layout.names[column]!r} in row {block.start + row} is too large for {layout.dtype}, "
                f"which ends at {float(limits.max):.5g}. {advice}"
            )
        if largest < float(limits.tiny) and layout.dtype.itemsize < block.values.dtype.itemsize:
            largest = float(np.fmax.reduce(np.abs(block.values), axis=None, initial=largest))
        yield replace(block, values=values)
    if 0 < largest < float(limits.tiny):
        raise ValueError(f"No result is over {largest:.2g}, which is too small for {layout.dtype}. {advice}")

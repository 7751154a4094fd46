"""A table or a matrix that has one feature a row, as tables of gene expression do."""

import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pca_gpu.core.arrays import to_dense
from pca_gpu.core.grid import Coordinate, Grid
from pca_gpu.sources.base import Selectable, Source, carrying, selected
from pca_gpu.sources.cubes.arrays import cube_of
from pca_gpu.sources.cubes.cube import Cube
from pca_gpu.sources.cubes.source import CubeColumns, Reading
from pca_gpu.sources.files.concatenated import Concatenated
from pca_gpu.sources.read_options import ReadOptions, listing, option
from pca_gpu.sources.runs import BLOCK_BYTES


def transposed_table(table: Source, options: ReadOptions) -> "TransposedTable":
    """Its columns of numbers are the samples, and its first other column names the features.

    A sample needs a cell of every row, so the table is read now, into a file that has no name.
    """
    table = _with_all_samples(table, options)
    names: list[str] = []
    n_rows = 0
    with tempfile.TemporaryFile() as file:
        for block in carrying(table).blocks(max(1, int(BLOCK_BYTES // table.row_bytes))):
            file.write(np.ascontiguousarray(to_dense(block.values), table.dtype).data)
            n_rows += len(block)
            if table.columns.unused:
                names += map(str, block.carried[table.columns.unused[0]].to_list())
        if not n_rows:
            raise ValueError(f"The table has no rows, so with {option('transpose')} it has no features.")
        file.flush()
        matrix = np.memmap(file, table.dtype, "r", shape=(n_rows, table.n_features))
    sample_names = table.feature_names or table.columns.numbered
    coords = {"sample": Coordinate(("sample",), np.array(sample_names))} if sample_names else {}
    grid = Grid(("feature", "sample"), matrix.shape, coords)
    origin = replace(table.origin, index=None)  # a frame's index labels the features here
    if unused := table.columns.unused:
        origin = replace(origin, notes=(*origin.notes, f"not samples: {listing(unused)}"))
    cube = replace(cube_of(matrix), grid=grid, origin=origin).split(["sample"])
    return TransposedTable(cube, tuple(names) or None)


def _with_all_samples(table: Source, options: ReadOptions) -> Source:
    """`read` chose the columns as if they were features, by rules that would drop a sample called "target"."""
    from pca_gpu.sources.tables.columns import sample_columns

    if options.columns or table.columns.vector or not isinstance(table, Concatenated):
        return table
    part: Any = table.parts[0]
    samples = sample_columns(part, options.exclude)
    return table if tuple(samples) == part.features else selected(table, samples)


class TransposedTable(CubeColumns, Selectable):
    def __init__(self, cube: Cube, names: tuple[str, ...] | None) -> None:
        n_features = cube.features.size if names is None else len(names)
        super().__init__([cube], Reading(keeps_axes=True), Grid(cube.features.dims, (n_features,)))
        self.feature_names = names
        self.origin = replace(cube.origin, notes=(*cube.origin.notes, "one feature a row, one sample a column"))

    def select(self, names: Sequence[str]) -> Source | None:
        own = self.feature_names
        if own is None or own == tuple(names):
            return None
        counts = Counter(own)
        if lacking := [name for name in names if name not in counts]:
            raise ValueError(f"The table has no row for {len(lacking):,} of the model's features: {listing(lacking)}.")
        if repeated := [name for name, count in Counter(names).items() if max(count, counts[name]) > 1]:
            raise ValueError(
                f"Several rows are named {listing(repeated)}, so they cannot be matched to the model's. "
                "Give each row a name of its own, or keep the rows of the fit in their order."
            )
        places = {name: place for place, name in enumerate(own)}
        cube = self._cubes[0]
        order = np.array([places[name] for name in names])
        return TransposedTable(replace(cube, order=order if cube.order is None else cube.order[order]), tuple(names))

    def locate(self, row: int, column: int) -> str:
        cube = self._cubes[0]
        sample = str(cube.samples.coords["sample"].values[row]) if cube.samples.coords else row
        feature = self.feature_names[column] if self.feature_names else column
        return f"{cube.label}, row {feature!r}, column {sample!r}"

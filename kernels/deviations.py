"""Emits code that copies a part of ``x - shift`` into a panel, whatever the dtype and layout of `x`.

These functions run while a kernel is compiled. The kernel calls `store_deviations` without `builder`.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from .operands import ArrayOperand, Pointer, Strided, operation
from .simd import INT32, Vectors, emit_prefetch, shuffle

GROUP = 4  # rows of column-major data that are transposed together, since shuffles within four lanes are the cheapest


class Cells(NamedTuple):
    """The part to copy: `n_rows` rows from `row` on, and one SIMD vector of columns from `column` on."""

    row: Any
    n_rows: Any
    column: Any


@operation()
def store_deviations(builder: Any, x: ArrayOperand, cells: Cells, shift: ArrayOperand, out: Strided) -> None:
    """Write `cells` of ``x - shift`` to `out`.

    `x` has any strides and any real dtype. Numba lacks float16, so a record dtype stands in for that.
    Lanes past the last column get junk. A 2-D `shift` is a column, with an entry for each row.
    """
    reader = _Reader(x, cells, shift, out)
    with builder.if_else(reader.rows_are_vectors()) as (whole_vectors, otherwise):
        with whole_vectors:
            reader.copy_vectors()
        with otherwise:
            n_copied = reader.copy_column_major()
            reader.copy_cell_by_cell(n_copied)


class _Reader:
    """Emits the three ways of reading. Rows are counted from the first of `cells`."""

    def __init__(self, x: ArrayOperand, cells: Cells, shift: ArrayOperand, out: Strided) -> None:
        self.x = x
        self.cells = cells
        self.out = out
        self.builder = builder = x.start.builder
        self.simd = Vectors(out.start)
        self.element = ir.HalfType() if isinstance(x.start.dtype, types.Record) else x.start.element
        self.stored = ir.VectorType(self.element, self.simd.lanes)
        self.row_bytes, self.column_bytes = x.strides
        self.columns_left = builder.sub(x.shape[1], cells.column)
        corner = x.start.as_bytes().moved(cells.row, self.row_bytes).moved(cells.column, self.column_bytes)
        self.rows = Strided(corner, self.row_bytes)
        self.row_shifts = shift.start.moved(cells.row) if len(shift.shape) == 2 else None
        self.column_shifts = None if self.row_shifts else shift.start.moved(cells.column).load(self.simd.float64)

    def rows_are_vectors(self) -> Any:
        """Whether one vector load a row is safe. It may read on into later rows, if they are contiguous in memory."""
        builder = self.builder
        n_rows, n_columns = self.x.shape
        adjacent = builder.icmp_signed("==", self.column_bytes, self.x.itemsize)
        gapless = builder.icmp_signed("==", self.row_bytes, builder.mul(n_columns, self.column_bytes))
        rows_below = builder.sub(n_rows, builder.add(self.cells.row, self.cells.n_rows))
        cells_below = builder.select(gapless, builder.mul(rows_below, n_columns), _index(0))
        readable = builder.add(self.columns_left, cells_below)
        return builder.and_(adjacent, builder.icmp_signed(">=", readable, _index(self.simd.lanes)))

    def copy_vectors(self) -> None:
        with cgutils.for_range(self.builder, self.cells.n_rows) as loop:
            self._store(loop.index, self.rows.row(loop.index).load(self.stored))

    def copy_column_major(self) -> Any:
        """Copy whole groups of rows if the data is column-major, and return how many rows that was."""
        builder = self.builder
        is_column_major = builder.icmp_signed("==", self.row_bytes, self.x.itemsize)
        in_whole_groups = builder.and_(self.cells.n_rows, _index(-GROUP))
        n_rows = builder.select(is_column_major, in_whole_groups, _index(0))
        with cgutils.for_range_slice(builder, _index(0), n_rows, _index(GROUP)) as (row, _):
            tops = self._lane_pointers(row)
            for top in tops:
                emit_prefetch(top.moved(self.cells.n_rows, self.row_bytes))
            columns = [top.load(ir.VectorType(self.element, GROUP)) for top in tops]
            for below, vector in enumerate(_transposed(builder, columns)):
                self._store(builder.add(row, _index(below)), vector)
        return n_rows

    def copy_cell_by_cell(self, first: Any) -> None:
        with cgutils.for_range_slice(self.builder, first, self.cells.n_rows, _index(1)) as (row, _):
            vector = self.stored(ir.Undefined)
            for lane, cell in enumerate(self._lane_pointers(row)):
                vector = self.builder.insert_element(vector, cell.load(self.element), INT32(lane))
            self._store(row, vector)

    def _lane_pointers(self, row: Any) -> list[Pointer]:
        """A pointer for each lane. Lanes past the last column repeat the first, which is safe to read."""
        start = self.rows.row(row)
        pointers = []
        for lane in map(_index, range(self.simd.lanes)):
            column = self.builder.select(self.builder.icmp_signed("<", lane, self.columns_left), lane, _index(0))
            pointers.append(start.moved(column, self.column_bytes))
        return pointers

    def _store(self, row: Any, vector: Any) -> None:
        shift = self.simd.load_broadcast(self.row_shifts.moved(row)) if self.row_shifts else self.column_shifts
        self.out.row(row).store(self.simd.difference(vector, self.x.start.dtype, shift))


def _index(number: int) -> Any:
    return cgutils.intp_t(number)


def _transposed(builder: Any, columns: list[Any]) -> list[Any]:
    """Four rows from `n` columns of four: the usual 4 x 4 transpose, done in every group of four lanes at once."""
    n = len(columns)

    def joined(parts: list[Any]) -> Any:
        if len(parts) == 1:
            return parts[0]
        half = len(parts) // 2
        return shuffle(builder, joined(parts[:half]), joined(parts[half:]), range(GROUP * len(parts)))

    def in_each_group(first: Any, second: Any, lanes: tuple[int, ...]) -> Any:
        return shuffle(builder, first, second, (group + lane for group in range(0, n, GROUP) for lane in lanes))

    a, b, c, d = (joined(columns[first::GROUP]) for first in range(GROUP))
    rows = []
    for interleaved in ((0, n, 1, n + 1), (2, n + 2, 3, n + 3)):
        left = in_each_group(a, b, interleaved)
        right = in_each_group(c, d, interleaved)
        rows += [in_each_group(left, right, halves) for halves in ((0, 1, n, n + 1), (2, 3, n + 2, n + 3))]
    return rows

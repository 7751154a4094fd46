"""What a solver may ask of a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import iadd
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np

from pca_gpu.backends.distances import Subspace
from pca_gpu.backends.shifts import ShiftedSums
from pca_gpu.core.arrays import Array, Floats, Matrix, to_host
from pca_gpu.core.blocks import Block
from pca_gpu.core.moments import Moments

Precision: TypeAlias = Literal["float32", "float64"]
State = TypeVar("State")


@dataclass(frozen=True)
class Centring:
    """The map ``((x - origin) - offset) * gain``, column by column, in float64."""

    origin: Array
    offset: Array
    gain: Array

    def apply(self, row: Array) -> Array:
        return ((row - self.origin) - self.offset) * self.gain

    def moved(self, move: Callable[[Array], Array]) -> "Centring":
        return Centring(move(self.origin), move(self.offset), move(self.gain))


@dataclass(frozen=True, eq=False)
class Affine:
    """The map ``(x - shift) @ matrix + bias``. All three are host arrays of the dtype to compute in."""

    shift: Array
    matrix: Array
    bias: Array

    @cached_property
    def shifts(self) -> bool:
        return bool(self.shift.any())

    @cached_property
    def bordered(self) -> Array:
        """The matrix, with the bias as its last row."""
        return np.vstack([self.matrix, self.bias])


@dataclass(frozen=True)
class Rates:
    """Round figures, per second, by which the plan compares devices and solvers."""

    float32: float  # operations in matrix products
    float64: float
    eigh: float  # n**3 of an n x n eigendecomposition
    host_bytes: float  # read from host memory
    sparse: float | None  # multiply-adds on stored entries; None where sparse blocks become dense panels
    latency: float  # seconds that the smallest pass takes


class Backend(ABC):
    """One device. Each call takes host data, or data on this device, of any real dtype and layout.

    64-bit integers are shifted before they are rounded to float64. The same call gives the same bits.
    """

    name: str  # "cpu" or "cuda:0"
    description: str  # for people: "cpu (16 threads)"
    xp: Any  # numpy or cupy
    memory: int  # bytes of working memory to stay within
    rates: Rates
    block_bytes: int  # how much input to hand over at a time
    panel_bytes: int  # a good size for what `panel` returns

    def active(self) -> AbstractContextManager[object]:
        """The context in which to use this back end and its arrays. It may be entered again while it is open."""
        return nullcontext()

    def light_algebra(self) -> AbstractContextManager[object]:
        """The context for a little host algebra just before or between passes."""
        return nullcontext()

    @abstractmethod
    def put(self, values: Matrix) -> Matrix:
        """`values` where this back end reads them fastest: a dense array stays dense, and keeps its values."""

    @abstractmethod
    def fold(
        self,
        blocks: Iterable[Block],
        start: Callable[[], State],
        step: Callable[[State, Block], State],
        max_rows: int,
        state_bytes: int = 0,
    ) -> list[State]:
        """Pass every row through `step`, in pieces of at most `max_rows`, and return the state of each lane of work.

        Lanes may run at the same time. `state_bytes` is the memory that one needs.
        """

    def merged(self, merge: Callable[[State, State], State], states: list[State]) -> State:
        """The states from a `fold` as one. `merge` may overwrite them."""
        return reduce(merge, states)

    @abstractmethod
    def moments(self, blocks: Iterable[Block], precision: Precision) -> Moments:
        """The scatter moments, on this device, of one or more blocks, none empty, with products in `precision`."""

    @abstractmethod
    def column_sums(self, piece: Block) -> ShiftedSums:
        """One piece's sums, on this device, with no cross products. Safe to call from a `fold` step."""

    @abstractmethod
    def panel(self, piece: Block, centring: Centring, precision: Precision) -> Array:
        """A new dense array on this device: the centred rows, each times the square root of its weight.

        `centring` is on this device already. Safe to call from a `fold` step.
        """

    def normal_product(self, blocks: Iterable[Block], centring: Centring, vectors: Array) -> Floats:
        """``Z.T @ (Z @ vectors)`` for the panel ``Z`` of all rows, in the precision of `vectors`. All on the host."""
        centring, resident = centring.moved(self.put), self.put(vectors)

        def add(total: Array, piece: Block) -> Array:
            panel = self.panel(piece, centring, vectors.dtype.name)
            total += panel.T @ (panel @ resident)
            return total

        piece_rows = max(32, self.panel_bytes // (8 * len(vectors)))
        lanes = self.fold(blocks, lambda: self.xp.zeros(vectors.shape), add, piece_rows, 32 * vectors.size)
        return to_host(self.merged(iadd, lanes)) if lanes else np.zeros(vectors.shape)

    def transposed_product(self, piece: Block, centring: Centring, matrix: Array) -> Array:
        """``Z.T @ matrix`` for the piece's panel ``Z``, in the precision of `matrix`. Called like `panel`."""
        return self.panel(piece, centring, matrix.dtype.name).T @ matrix

    def triangular_factor(self, panel: Array) -> Array:
        """The ``R`` of a QR decomposition of a float64 panel, which may be overwritten."""
        return self.xp.linalg.qr(panel, mode="r")

    @abstractmethod
    def project(self, values: Matrix, affine: Affine, out: Array) -> bool:
        """Write the mapped rows to `out`, and say whether every result is finite.

        `out` is C-contiguous, float32 or float64, on the host or on this device.
        """

    @abstractmethod
    def distances(self, values: Matrix, subspace: Subspace, out: Array) -> bool:
        """Write the rows' squared distances, and say whether all are finite.

        `out` is float64, on the host or on this device, with one contiguous row for each kind of distance.
        """

    @abstractmethod
    def eigh(self, matrix: Array) -> tuple[Floats, Floats]:
        """The eigenvalues, ascending, and eigenvectors, in columns, of a finite symmetric matrix, on the host."""

    def leading_eigh(self, matrix: Array, n_wanted: Callable[[Floats], int] | None) -> tuple[Floats, Floats]:
        """All eigenvalues, descending, and eigenvectors in rows: at least as many as `n_wanted` says."""
        values, vectors = self.eigh(matrix)
        return values[::-1], vectors.T[::-1]

"""What a solver may ask of a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import reduce
from operator import iadd
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from pca_gpu.backends import systems
from pca_gpu.core.accuracy import STEEP
from pca_gpu.core.arrays import MOST_CELLS, Array, Block, Floats, Matrix, rows_at
from pca_gpu.core.deflation import Deflation
from pca_gpu.core.linalg import Eigenpairs
from pca_gpu.core.maps import Affine, Centring, Subspace
from pca_gpu.core.moments import Moments
from pca_gpu.core.precision import Precision

State = TypeVar("State")
LARGEST_GATHERED = 1e100  # the squares of smaller values cannot overflow
PRODUCT_BYTES_PER_ENTRY = 32  # of the vectors in a `normal_product`: a thread holds about four float64 copies
LEAST_PIECE_ROWS = 32  # with fewer, adding a piece's product to the total costs as much as forming it


class NoGpuError(RuntimeError):
    """No GPU can be used. The message says what is missing and how to get it."""


def count_of_vectors(values: Floats, n_wanted: Callable[[Floats], int] | None) -> int:
    """How many eigenvectors `leading_eigh` gives: those wanted, or all if the last of those is lost in rounding."""
    count = min(max(1, n_wanted(values)), len(values)) if n_wanted else len(values)
    return len(values) if values[count - 1] <= STEEP * values[0] else count


class RowBuffer:
    """Room on the host for short batches of one kind. Rows are only ever added, so earlier ones can be relied on."""

    is_checked = True  # whether `append` refuses a bad value

    def __init__(self, rows: Matrix) -> None:
        self.rows = rows
        self.ends = [0]  # where each batch ends

    @property
    def n_used(self) -> int:
        return self.ends[-1]

    def takes(self, values: Matrix) -> bool:
        same_kind = type(values) is type(self.rows) and values.dtype == self.rows.dtype
        return same_kind and self.n_used + len(values) <= len(self.rows)

    def append(self, values: Matrix) -> bool:
        """Return False if a value is not finite, or is huge. The buffer is then of no further use."""
        target = self.rows[self.n_used : self.n_used + len(values)]
        self.ends.append(self.n_used + len(values))
        return self.copy(values, target)

    def copy(self, values: Matrix, target: Matrix) -> bool:
        target[...] = values
        return float(np.abs(target).max()) < LARGEST_GATHERED

    def filled(self) -> Matrix:
        """The rows, once every copy has arrived."""
        return self.rows


class Backend(ABC):
    """One device. Each call takes host data, or data on this device, of any real dtype and layout.

    64-bit integers are shifted before they are rounded to float64. The same call gives the same bits.
    """

    name: str  # "cpu" or "cuda:0"
    description: str  # for people: "cpu (16 threads)"
    xp: Any  # numpy or cupy
    memory: int  # bytes of working memory to stay within
    block_bytes: int  # how much input to hand over at a time
    panel_bytes: int  # a good size for what `panel` returns
    compiled = False  # whether a CPU may load Numba's kernels

    @property
    def memory_remedy(self) -> str:
        """The start of a sentence that says how to get more than `memory`."""
        return "Raise memory_limit"

    def active(self) -> AbstractContextManager[object]:
        """The context in which to use this back end and its arrays. It may be entered again while it is open."""
        return nullcontext()

    def light_algebra(self) -> AbstractContextManager[object]:
        """The context for a little host algebra just before or between passes."""
        return nullcontext()

    @abstractmethod
    def put(self, values: Matrix) -> Matrix:
        """`values` where this back end reads them fastest: a dense array stays dense, and keeps its values."""

    def keep(self, blocks: Iterable[Block], n_rows: int, dtype: np.dtype, dense: bool) -> list[Block]:
        """Copies of the blocks on this device, joined if they are dense. Only a GPU makes them."""
        raise NotImplementedError

    def copy_of_rows(self, values: Matrix, numbers: NDArray[np.intp]) -> tuple[Matrix, NDArray[np.intp]]:
        """A copy of the rows with these rising numbers, or of as many that are quicker to take, and their numbers."""
        return values.copy() if len(numbers) == values.shape[0] else rows_at(values, numbers), numbers

    def new_buffer(self, like: Matrix, n_rows: int) -> RowBuffer:
        """Room on this device for rows of the same kind."""
        return RowBuffer(np.empty((n_rows, like.shape[1]), like.dtype))

    @abstractmethod
    def fold(
        self,
        blocks: Iterable[Block],
        start: Callable[[], State],
        step: Callable[[State, Block], State],
        max_rows: int,
        state_bytes: int = 0,
    ) -> list[State]:
        """Pass every row through `step`, in pieces of at most `max_rows`, and return each thread's state.

        `state_bytes` is the memory that one thread needs.
        """

    def most_rows(self, n_features: int) -> int:
        """The longest piece that `column_moments` takes."""
        return MOST_CELLS // n_features

    def merged(self, merge: Callable[[State, State], State], states: list[State]) -> State:
        """The states from a `fold` as one. `merge` may overwrite them."""
        return reduce(merge, states)

    @abstractmethod
    def moments(self, blocks: Iterable[Block], precision: Precision, read_once: bool = False) -> Moments:
        """The scatter moments of one or more blocks, none empty. The matrix is on this device, the vectors on the host.

        Products are in `precision`, or in a finer one where the data calls for that. If the blocks are `read_once`,
        integer products are checked piece by piece, and keep the promise whatever the spectrum.
        """

    def deflated_moments(self, blocks: Iterable[Block], precision: Precision, deflation: Deflation) -> Moments:
        """`moments`, from products of the rows' residuals and scores. Only the CPU's kernels do this."""
        raise NotImplementedError

    @abstractmethod
    def column_moments(self, piece: Block) -> Moments:
        """One piece's diagonal moments, on this device. Safe to call from a `fold` step."""

    @abstractmethod
    def panel(self, piece: Block, centring: Centring, real: np.dtype) -> Array:
        """A new dense array on this device: the centred rows, each times the square root of its weight.

        `centring` is on this device already. Safe to call from a `fold` step.
        """

    @abstractmethod
    def observed_sums(self, piece: Block, shift: Array) -> Array:
        """Four rows: the number of gaps, and the other cells' weight, sum of ``values - shift`` and sum of its squares.

        Called like `panel`.
        """

    def filled(self, panel: Array, fill: Array) -> Array:
        """The panel, which may be overwritten, with each NaN replaced by its column's `fill`."""
        return self.xp.where(self.xp.isnan(panel), fill, panel)

    def solved(self, matrices: Array, rights: Array) -> systems.Solved:
        """Many small systems on this device, as `systems` lays them out. `matrices` may be overwritten."""
        return systems.solved(matrices, rights)

    def multiply(self, left: Array, right: Array) -> Array:
        """``left @ right`` on this device, at the full precision of their one dtype."""
        return left @ right

    @abstractmethod
    def add_row_gram(self, total: Array, panel: Array, precision: Precision) -> Precision:
        """Add ``panel @ panel.T`` to `total`, or at least to its lower triangle. Return the precision that ran."""

    @abstractmethod
    def symmetric(self, total: Array) -> Array:
        """The whole of a sum from `add_row_gram`."""

    def normal_product(self, blocks: Iterable[Block], centring: Centring, vectors: Array) -> Array:
        """``Z.T @ (Z @ vectors)`` on this device, for the panel ``Z`` of all rows, in the precision of `vectors`."""
        centring = centring.moved(self.put)
        resident = self.put(vectors)

        def add(total: Array, piece: Block) -> Array:
            panel = self.panel(piece, centring, vectors.dtype)
            total += self.multiply(panel.T, self.multiply(panel, resident))
            return total

        piece_rows = max(LEAST_PIECE_ROWS, self.panel_bytes // (8 * len(vectors)))
        state_bytes = PRODUCT_BYTES_PER_ENTRY * vectors.size
        totals = self.fold(blocks, lambda: self.xp.zeros(vectors.shape), add, piece_rows, state_bytes)
        return self.merged(iadd, totals) if totals else self.xp.zeros(vectors.shape)

    def transposed_product(self, piece: Block, centring: Centring, matrix: Array) -> Array:
        """``Z.T @ matrix`` for the piece's panel ``Z``, in the precision of `matrix`. Called like `panel`."""
        return self.multiply(self.panel(piece, centring, matrix.dtype).T, matrix)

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
    def leading_eigh(self, matrix: Array, n_wanted: Callable[[Floats], int] | None) -> tuple[Floats, Array]:
        """All eigenvalues of a finite symmetric matrix, descending, and at least `n_wanted` eigenvectors, in rows.

        The values are on the host, and the vectors wherever they were found.
        """

    @abstractmethod
    def few_eigenpairs(self, matrix: Array, count: int, tolerance: float, rng: np.random.Generator) -> Eigenpairs:
        """The `count` leading eigenpairs of a positive semi-definite matrix, on the host, by this device's iteration.

        Each residual is within `tolerance` of its eigenvalue. `NotConvergedError` means that `leading_eigh` is needed.
        """

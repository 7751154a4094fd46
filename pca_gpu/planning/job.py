"""The facts that a plan depends on: the size and kind of the data, and what its fit asks for."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pca_gpu.core.accuracy import Accuracy, accuracy_for
from pca_gpu.core.arrays import Packed, float_dtype
from pca_gpu.core.options import Options
from pca_gpu.sources.base import INDEX_BYTES, ColumnReadable, InMemory, Partitioned, Rereadable, Source

# A stream of unknown length is taken to be long and tall.
STREAM_ROWS = 10**6
STREAM_ROWS_PER_FEATURE = 100
# A direct solver is dear, beside a few Krylov passes, with fewer rows or more features than these.
TALL_ROWS_PER_FEATURE = 10
MANY_FEATURES = 1024
FEW_SHARE = 0.25  # of the features: so many leading components are seldom too small for the coarse precisions


@dataclass(frozen=True)
class Outlook:
    """The expected leading eigenvalues, as shares of the total variance, and how many will be kept."""

    shares: tuple[float, ...]
    n_components: int
    tail: float  # the share that is not kept; infinite if all are
    least_to_diagonal: float  # the least ratio of a kept eigenvalue to the diagonal entries that its vector rests on
    is_long: bool  # whether the sample was tall, and so showed every eigenvalue and its vector
    is_measured: bool  # whether the sample was long enough to show all that are kept
    is_clear: bool  # whether all that are kept stand well above the sample's noise
    suits_float32: bool  # whether its products would stay within float32's range

    def left_by(self, count: int) -> float:
        """At least the share that the first `count` components leave."""
        return min(self.tail, 1) + sum(self.shares[count : self.n_components])


@dataclass(frozen=True)
class Job:
    """One fit or transform: its options, its data, and the ways in which that can be read."""

    options: Options
    n_rows: int
    n_features: int
    dtype: np.dtype
    cell_bytes: int  # less than the dtype's own for bfloat16
    density: float | None = None  # the share of cells stored, if sparse
    is_on_gpu: bool = False
    bytes_per_second: float = np.inf  # at which the source makes its blocks
    can_reread: bool = True
    can_slice: bool = True  # whether any rows or columns can be taken from the input at once
    can_read_columns: bool = True  # at once, or after a copy to disk
    knows_rows: bool = True  # whether their number is known, and not just guessed
    is_weighted: bool = False
    is_batch: bool = False  # whether `partial_fit` adds these rows
    wants_scores: bool = False  # whether the same rows are transformed afterwards
    outlook: Outlook | None = None  # once a sample has been seen

    @property
    def n_cells(self) -> int:
        return self.n_rows * self.n_features

    @property
    def n_stored(self) -> float:
        return self.n_cells * (1 if self.density is None else self.density)

    @property
    def n_bytes(self) -> float:
        return self.n_stored * (self.cell_bytes + (0 if self.density is None else INDEX_BYTES))

    @property
    def read_once(self) -> bool:
        """Whether there is no second chance. A batch is solved later, when its rows are gone."""
        return self.is_batch or not self.can_reread

    @property
    def needs_moments(self) -> bool:
        """Whether only the d x d moments will do."""
        return self.is_batch or self.options.svd_solver == "covariance_eigh" or self.options.gaps.keeps_pairs

    @property
    def accuracy(self) -> Accuracy:
        return accuracy_for(self.dtype)

    @property
    def n_components(self) -> int:
        """How many are kept. Until there is an outlook, a share or a threshold is taken to keep few."""
        if self.outlook:
            return self.outlook.n_components
        if self.options.keeps_all:
            return min(self.n_rows, self.n_features)
        return self.options.fixed_count or 1

    @property
    def wants_few(self) -> bool:
        return not self.options.keeps_all and (self.options.fixed_count or 0) <= FEW_SHARE * self.n_features

    @property
    def moments_bytes(self) -> int:
        """The scatter matrix, its scaled copy and the solver's workspace; with gaps, the markers' or the pairs' too."""
        return 8 * self.options.gaps.n_matrices * self.n_features**2

    @property
    def may_hope(self) -> bool:
        """Whether an iteration that a good spectrum would make the quickest is worth the moments that it forgoes."""
        return self.can_slice and (
            self.n_rows < TALL_ROWS_PER_FEATURE * self.n_features or self.n_features > MANY_FEATURES
        )

    def in_place(self) -> "Job":
        """The job with its data where the arithmetic is done, so that it needs no decoding and no upload."""
        return replace(self, is_on_gpu=True, bytes_per_second=np.inf)

    def preprocessed(self) -> "Job":
        """The job on the rows that preprocessing gives: floats, which are dense if they are Pearson residuals."""
        if self.options.preprocessing is None:
            return self
        return replace(
            self.in_place(),
            dtype=np.dtype(np.float32 if self.accuracy.is_single else np.float64),
            cell_bytes=float_dtype(self.dtype).itemsize,
            density=None if self.options.preprocessing.normalize == "pearson" else self.density,
        )


def job_for(source: Source, options: Options, **purpose: Any) -> Job:
    """The job on a source. `purpose` may set `is_weighted`, `is_batch` and `wants_scores`."""
    n_rows = source.expected_rows
    if n_rows is None:
        n_rows = STREAM_ROWS + STREAM_ROWS_PER_FEATURE * source.n_features
    is_on_gpu = source.device != "cpu"
    matrix = source.matrix if is_on_gpu and isinstance(source, InMemory) else None
    return Job(
        options=options,
        n_rows=max(1, n_rows),
        n_features=source.n_features,
        dtype=source.dtype,
        cell_bytes=matrix.itemsize if isinstance(matrix, Packed) else source.dtype.itemsize,
        density=source.density,
        is_on_gpu=is_on_gpu,
        bytes_per_second=source.bytes_per_second,
        can_reread=isinstance(source, Rereadable),
        can_slice=isinstance(source, ColumnReadable),
        can_read_columns=not isinstance(source, Partitioned) and source.expected_rows is not None,
        knows_rows=source.n_rows is not None,
        **purpose,
    )

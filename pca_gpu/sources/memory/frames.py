"""Data frames that are passed without `read`. Plain numbers make an array, and `tables` reads any other frame."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from pca_gpu._util.threads import check_not_forked
from pca_gpu.core.arrays import Array, Block
from pca_gpu.sources.base import Rereadable, Source
from pca_gpu.sources.memory.array import ArraySource
from pca_gpu.sources.recognise import is_from
from pca_gpu.sources.runs import Workers, sampled_runs, staggered
from pca_gpu.sources.wide_integers import EXACT_UP_TO

BLOCK_CELLS = 2**22  # a frame this small is converted whole, and a larger one half as much at a time


def frame_source(frame: Any) -> Source:
    """A pandas or polars frame, lazy or not, or an Arrow table. Every column but an index is a feature."""
    is_pandas = is_from(frame, "pandas")
    source = _pandas_array(frame) if is_pandas else _polars_array(frame)
    if source is None:
        from pca_gpu.sources.tables.frames import BareFrame

        source = BareFrame(frame)
    names = frame.columns.tolist() if is_pandas else source.feature_names or frame.columns
    are_names = set(map(type, names)) <= {str, np.str_}  # as in scikit-learn, other labels are not names
    source.feature_names = tuple(names) if are_names else None
    return source


def _pandas_array(frame: Any) -> Source | None:
    """The frame as a matrix, or None unless its columns hold NumPy's numbers that fit one dtype unrounded."""
    is_cheap = frame.size <= BLOCK_CELLS or _is_one_array(frame)
    matrix = (frame if is_cheap else frame.iloc[:1]).to_numpy()
    if matrix.dtype.kind not in "biuf":
        return None
    may_be_rounded = matrix.dtype == np.float64 and len(frame) > 1 and (np.abs(matrix[0]) >= EXACT_UP_TO / 2).any()
    if may_be_rounded and any(dtype.kind in "iu" for dtype in frame.dtypes):
        return None
    if is_cheap:
        return ArraySource(matrix)
    is_plain = all(isinstance(dtype, np.dtype) for dtype in frame.dtypes)
    return _ConvertedInRuns(frame, matrix.dtype) if is_plain else None


def _is_one_array(frame: Any) -> bool:
    """Whether pandas gives views of it, which shows in two conversions of one row sharing their memory."""
    return np.may_share_memory(frame.iloc[:1].to_numpy(), frame.iloc[:1].to_numpy())


def _polars_array(frame: Any) -> Source | None:
    """The frame as a matrix, or None unless it is a small polars frame of floats."""
    if not is_from(frame, "polars.DataFrame") or frame.height * frame.width > BLOCK_CELLS:
        return None
    import polars as pl

    check_not_forked()
    return ArraySource(frame.to_numpy()) if set(map(type, frame.dtypes)) <= {pl.Float32, pl.Float64} else None


class _ConvertedInRuns(Rereadable):
    """A large pandas frame that holds several arrays, whose rows are copied together a run at a time."""

    bytes_per_second = 3e9
    n_rows: int

    def __init__(self, frame: Any, dtype: np.dtype) -> None:
        self._frame = frame.copy(deep=False)  # whose rows stay, whatever is done to the caller's
        self.n_rows, self.n_features = frame.shape
        self.dtype = dtype

    def blocks(self, max_rows: int) -> Iterator[Block]:
        step = min(max_rows, staggered(max(1, BLOCK_CELLS // 2 // self.n_features)))
        starts = range(0, self.n_rows, step)
        with Workers() as workers:
            runs = (self._frame.iloc[start : start + step] for start in starts)
            yield from map(Block, workers.ahead(self._converted, runs, max_rows // step), starts)

    def sample(self, n_rows: int) -> Array:
        return np.concatenate([self._converted(self._frame.iloc[run]) for run in sampled_runs(self.n_rows, n_rows)])

    def _converted(self, rows: Any) -> Array:
        return rows.to_numpy(self.dtype)

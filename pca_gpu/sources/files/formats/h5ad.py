"""A matrix of cells by genes in an AnnData file or Zarr store, as a table whose columns are the genes."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from pca_gpu._util.extras import require
from pca_gpu.core.arrays import Array, Block
from pca_gpu.sources.base import Origin, Rereadable
from pca_gpu.sources.files.conventions import text_of
from pca_gpu.sources.files.hierarchy import load_filters
from pca_gpu.sources.files.open_arrays import BackedColumns, OpenArray, backed_sparse
from pca_gpu.sources.part import naming
from pca_gpu.sources.read_options import NoDatasetError, ReadOptions, listing, option
from pca_gpu.sources.tables.table import Kind, Table
from pca_gpu.sources.wrappers import Selected

OPTIONS = ("dataset", "columns", "exclude", "na_values")
CELL_NAMES = "obs_names"  # the column that carries them to an output

Opened = Callable[[Path], AbstractContextManager[Any]]  # gives the root group of an HDF5 file or Zarr store


def _opened_file(path: Path) -> AbstractContextManager[Any]:
    return require("h5py", "anndata").File(path, "r")


def open_file(path: Path, options: ReadOptions, opened: Opened = _opened_file) -> "H5adFile":
    require("anndata", "anndata")
    with naming(path, OSError), opened(path) as file:
        if "obs" not in file or "var" not in file:
            raise ValueError(f"{path} is not an AnnData file. If it is plain HDF5, name it .h5.")
        matrices = [name for name in ("X", "raw/X") if _stored_name(file, name) in file]
        matrices += [f"layers/{name}" for name in file.get("layers", ())]
        is_logged = options.dataset is None and "log1p" in file.get("uns", ())
    dataset = (options.dataset or "X").strip("/")
    if dataset not in matrices:
        has = listing(matrices) or "none"
        raise NoDatasetError(f"{path} has no matrix {dataset!r}. It has {has}: choose with {option('dataset')}.")
    table = H5adFile(path, dataset, opened)
    table.origin = replace(table.origin, is_logged=is_logged)
    if table.density is not None:
        options.allow(("dataset", "columns", "exclude"), f"{path}, whose matrix is sparse")
    return table


def _stored_name(file: Any, name: str) -> str:
    """Before anndata 0.7, raw/X and raw/var were raw.X and raw.var."""
    return name if "raw" in file else name.replace("raw/", "raw.")


class H5adFile(Table, Rereadable):
    bytes_per_second = 1e9
    index_names = (CELL_NAMES,)
    runs_polars = False
    _sorted: BackedColumns | None = None  # a CSC matrix, kept so that it is sorted into rows only once

    def __init__(self, path: Path, dataset: str, opened: Opened) -> None:
        from anndata.utils import make_index_unique

        self.origin = Origin(paths=(path,), notes=(f"matrix {dataset!r}",))
        self.label = str(path)
        self.dataset = dataset
        self._opened = opened
        with self._file() as file:
            matrix = self._matrix(file)
            genes = _index(file[_stored_name(file, "raw/var" if dataset == "raw/X" else "var")])
        self.n_rows = matrix.n_rows
        self.dtype = matrix.dtype
        self.density = matrix.density
        self.names = (CELL_NAMES, *make_index_unique(genes))

    def kinds(self, names: Sequence[str]) -> list[Kind]:
        return [Kind.NUMBER] * len(names)

    def measure(self) -> None:
        if CELL_NAMES in self.features:
            raise ValueError(f"{self.label}: {CELL_NAMES!r} holds the names of the cells, and cannot be a feature.")
        places = {gene: place for place, gene in enumerate(self.names[1:])}
        has_all_genes = self.features == self.names[1:]
        self._places = None if has_all_genes else np.array([places[gene] for gene in self.features])
        self.unused_columns = (CELL_NAMES,)  # genes that were left out are too many to list or to carry

    def empty(self, names: Sequence[str]) -> pl.DataFrame:
        return pl.DataFrame(schema=dict.fromkeys(names, pl.String))

    def place(self, row: int) -> str:
        return f"{self.label}, row {row}"

    def blocks(self, max_rows: int) -> Iterator[Block]:
        with self._file() as file:
            cells = pl.Series(CELL_NAMES, _index(file["obs"]).tolist(), pl.String).to_frame() if self.carried else None
            for block in self._features(file).blocks(max_rows):
                yield block if cells is None else replace(block, carried=cells[block.rows])

    def sample(self, n_rows: int) -> Array:
        with self._file() as file:
            return self._features(file).sample(n_rows)

    def annotations(self) -> Any:
        """Its ``obs``, as a pandas frame."""
        import pandas as pd
        from anndata.io import read_elem

        with self._file() as file, warnings.catch_warnings(action="ignore"):  # about older versions of the format
            return pd.DataFrame(read_elem(file["obs"]))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_sorted": None}

    @contextmanager
    def _file(self) -> Iterator[Any]:
        with naming(self.label, OSError, KeyError, ValueError), self._opened(self.path) as file:
            yield file

    def _matrix(self, file: Any) -> Rereadable:
        from anndata.io import sparse_dataset

        node = file[_stored_name(file, self.dataset)]
        return OpenArray(node) if hasattr(node, "dtype") else backed_sparse(sparse_dataset(node))

    def _features(self, file: Any) -> Rereadable:
        matrix = self._sorted if self._sorted and self._sorted.is_sorted else self._matrix(file)
        if isinstance(matrix, BackedColumns):
            self._sorted = matrix
        return matrix if self._places is None else Selected(matrix, self._places)


def _index(frame: Any) -> Any:
    """The names of the cells or genes, without the annotations beside them."""
    import pandas as pd
    from anndata import OldFormatWarning
    from anndata.io import read_elem

    if hasattr(frame, "file"):
        load_filters(frame)
    if hasattr(frame, "dtype"):  # before anndata 0.7, one array of records whose first field is the index
        names = frame[frame.dtype.names[0]]
    else:
        with warnings.catch_warnings(action="ignore", category=OldFormatWarning):
            names = read_elem(frame[text_of(frame.attrs["_index"])])
    return pd.Index([text_of(name) for name in names], dtype=object)

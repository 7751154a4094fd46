"""A matrix in an HDF5 file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pca_gpu._util.extras import require
from pca_gpu.sources.base import Source
from pca_gpu.sources.conventions import decoded
from pca_gpu.sources.hdf5_filters import load_filters
from pca_gpu.sources.hierarchy import choose_dataset, is_anndata
from pca_gpu.sources.read_options import ReadOptions
from pca_gpu.sources.stored import StoredArray, naming

ARRAY_OPTIONS = ("dataset", "na_values")
OPTIONS = (*ARRAY_OPTIONS, "columns", "exclude")  # the last two for AnnData


def open_file(path: Path, options: ReadOptions) -> Source:
    h5py = require("h5py", "hdf5")
    with naming(path, OSError), h5py.File(path, "r") as file:
        if is_anndata(file, options.dataset):
            from pca_gpu.sources.formats import h5ad

            return h5ad.open_file(path, options)
        options.allow(ARRAY_OPTIONS, str(path))
        names: list[str] = []
        file.visit(names.append)
        if options.dataset:
            names.append(options.dataset.strip("/"))  # visiting passes over links
        arrays = {name: file[name] for name in names if isinstance(file.get(name), h5py.Dataset)}
        if options.dataset is None and any("pandas_type" in array.parent.attrs for array in arrays.values()):
            # pandas splits a frame by dtype, so its one matrix may be only some of the columns.
            raise ValueError(f"{path} holds a pandas frame. Pass pandas.read_hdf(path), or save it as Parquet.")
        dataset = choose_dataset(file, arrays, options.dataset, path)
    return Hdf5File(path, dataset)


class Hdf5File(StoredArray):
    def __init__(self, path: Path, dataset: str) -> None:
        self.dataset = dataset
        self.notes = (f"dataset {dataset!r}",)
        super().__init__(path)

    @contextmanager
    def opened(self) -> Iterator[Any]:
        with require("h5py", "hdf5").File(self.paths[0], "r") as file:
            load_filters(file[self.dataset])
            yield decoded(file[self.dataset])

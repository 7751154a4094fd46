"""An array in an HDF5 file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pca_gpu._util.extras import require
from pca_gpu.core.grid import Grid
from pca_gpu.sources.cubes.labels import stored_grid
from pca_gpu.sources.files import hierarchy
from pca_gpu.sources.files.conventions import decoded
from pca_gpu.sources.files.formats import NETCDF
from pca_gpu.sources.files.formats.netcdf import NetcdfVariable
from pca_gpu.sources.files.hierarchy import check_virtual_sources, choose_dataset, is_anndata, load_filters
from pca_gpu.sources.files.stored import StoredArray
from pca_gpu.sources.part import Part, naming
from pca_gpu.sources.read_options import ReadOptions

OPTIONS = hierarchy.OPTIONS


def open_file(path: Path, options: ReadOptions) -> Part:
    h5py = require("h5py", "hdf5")
    with naming(path, OSError), h5py.File(path, "r") as file:
        if is_anndata(file, options.dataset):
            from pca_gpu.sources.files.formats import h5ad

            return h5ad.open_file(path, options)
        options.allow(hierarchy.ARRAY_OPTIONS, str(path))
        arrays = _arrays(file, options.dataset)
        if options.dataset is None and any("pandas_type" in array.parent.attrs for array in arrays.values()):
            # pandas splits a frame by dtype, so its one matrix may be only some of the columns.
            raise ValueError(f"{path} holds a pandas frame. Pass pandas.read_hdf(path), or save it as Parquet.")
        dataset = choose_dataset(file, arrays, options.dataset, path)
        check_virtual_sources(arrays[dataset])
        is_netcdf = "_NCProperties" in file.attrs or path.suffix.lower() in NETCDF
        if not (is_netcdf and "DIMENSION_LIST" in arrays[dataset].attrs):
            return Hdf5File(path, dataset, stored_grid(arrays[dataset]))
    return NetcdfVariable(path, dataset)


def _arrays(file: Any, wanted: str | None) -> dict[str, Any]:
    """Each dataset under one name, those that are only linked to included. The `wanted` name is preferred."""
    import h5py

    names = [wanted.strip("/")] if wanted else []
    file.visit(names.append)
    file.visit_links(names.append)
    first_names: dict[Any, str] = {}
    for name in dict.fromkeys(names):
        if isinstance(node := file.get(name), h5py.Dataset):
            first_names.setdefault(node, name)
    return {name: node for node, name in first_names.items()}


class Hdf5File(StoredArray):
    def __init__(self, path: Path, dataset: str, grid: Grid) -> None:
        self._grid = grid
        self.has_labels = grid.is_labelled
        self.dataset = dataset
        super().__init__(path, notes=(f"dataset {dataset!r}",))

    @contextmanager
    def opened(self) -> Iterator[Any]:
        with require("h5py", "hdf5").File(self.path, "r") as file:
            load_filters(file[self.dataset])
            yield decoded(file[self.dataset])

    def whole_grid(self) -> Grid:
        return self._grid

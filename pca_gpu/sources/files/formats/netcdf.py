"""A variable in a NetCDF file. NetCDF 4 is built on HDF5, so that module chooses among its variables."""

from collections.abc import Iterator
from contextlib import contextmanager
from os import fspath
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from pca_gpu._util.extras import require
from pca_gpu.core.grid import Grid
from pca_gpu.sources.cubes.labels import grid_in_file, netcdf_lock
from pca_gpu.sources.files import hierarchy
from pca_gpu.sources.files.conventions import decoded
from pca_gpu.sources.files.hierarchy import check_classic_length, choose_dataset
from pca_gpu.sources.files.stored import StoredArray
from pca_gpu.sources.part import naming
from pca_gpu.sources.read_options import ReadOptions

OPTIONS = hierarchy.ARRAY_OPTIONS


def open_file(path: Path, options: ReadOptions) -> "NetcdfVariable":
    check_classic_length(path)
    with naming(path, OSError), _opened(path) as file:
        variables = {
            name: SimpleNamespace(attrs=vars(variable), ndim=variable.ndim, dtype=variable.dtype)
            for name, variable in file.variables.items()
        }
        dataset = choose_dataset(SimpleNamespace(attrs=vars(file)), variables, options.dataset, path)
    return NetcdfVariable(path, dataset)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    with netcdf_lock(), require("netCDF4", "xarray").Dataset(fspath(path)) as file:
        yield file


class NetcdfVariable(StoredArray):
    has_labels = True

    def __init__(self, path: Path, dataset: str) -> None:
        self.dataset = dataset
        super().__init__(path, notes=(f"dataset {dataset!r}",))

    @contextmanager
    def opened(self) -> Iterator[Any]:
        with _opened(self.path) as file:
            yield decoded(file[self.dataset])

    def whole_grid(self) -> Grid:
        return grid_in_file(fspath(self.path), self.dataset, engine="netcdf4")

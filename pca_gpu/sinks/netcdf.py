"""NetCDF 4 files, which hold the results in the shape of the input, with its coordinates."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from pca_gpu._util.extras import require
from pca_gpu.core.arrays import Block
from pca_gpu.core.grid import Coordinate, Grid
from pca_gpu.sinks.layout import Layout
from pca_gpu.sources.cubes.boxes import Arrangement
from pca_gpu.sources.cubes.labels import coordinates, netcdf_lock, xarray
from pca_gpu.sources.read_options import option

CHUNK_BYTES = 2**20  # where the rows are not yet counted; the library's own choice is one row


def write(path: Path, blocks: Iterable[Block], layout: Layout) -> None:
    if layout.dtype == np.float16:
        raise ValueError(f"NetCDF has no float16. Choose another {option('dtype')}, or write .npy.")
    named = Grid(("feature",), (len(layout.names),), {"feature": Coordinate(("feature",), np.array(layout.names))})
    arrangement = Arrangement(layout.rows, layout.columns or named)
    coords = coordinates(arrangement.samples) | coordinates(arrangement.columns)
    lock = netcdf_lock()
    xarray().Dataset(coords=coords).to_netcdf(path, engine="netcdf4")
    with lock:
        file = require("netCDF4", "xarray").Dataset(path, "a")
    try:
        with lock:
            variable = _new_variable(file, arrangement, layout.dtype)
            if others := [name for name in coords if name not in file.dimensions]:
                variable.coordinates = " ".join(others)
        for index, values in arrangement.placed(blocks):  # reading them may take the lock too
            with lock:
                variable[index] = values
    finally:
        with lock:
            file.close()


def _new_variable(file: Any, arrangement: Arrangement, dtype: np.dtype) -> Any:
    columns = arrangement.columns
    for dim, size in zip(arrangement.dims, arrangement.shape, strict=True):
        if dim not in file.dimensions:
            file.createDimension(dim, size)  # 0 is a length that grows
    chunk_rows = max(1, CHUNK_BYTES // (columns.size * dtype.itemsize))
    chunks = None if arrangement.rows else arrangement.ordered((chunk_rows, *columns.shape))
    is_free = columns.name and columns.name.isidentifier() and columns.name not in {*file.variables, *file.dimensions}
    name = columns.name if is_free else "values"
    variable = file.createVariable(name, dtype, arrangement.dims, fill_value=np.nan, chunksizes=chunks)
    variable.setncatts(dict(columns.attrs))
    variable.set_auto_maskandscale(False)
    return variable

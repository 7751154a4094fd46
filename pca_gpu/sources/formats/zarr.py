"""A Zarr array, alone or in a group."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from pca_gpu._util.extras import require
from pca_gpu.sources.base import Source
from pca_gpu.sources.conventions import decoded
from pca_gpu.sources.hierarchy import choose_dataset, is_anndata
from pca_gpu.sources.read_options import ReadOptions
from pca_gpu.sources.stored import StoredArray, naming

ARRAY_OPTIONS = ("dataset", "na_values")
OPTIONS = (*ARRAY_OPTIONS, "columns", "exclude")  # the last two for AnnData


def open_file(path: Path, options: ReadOptions) -> Source:
    zarr = require("zarr", "zarr")
    with naming(path, ValueError):
        root = zarr.open(path, mode="r")
    if isinstance(root, zarr.Array):
        options.allow(["na_values"], f"{path}, which is a single array")
        return ZarrStore(path, "")
    if is_anndata(root, options.dataset):
        from pca_gpu.sources.formats import h5ad

        return h5ad.open_file(path, options)
    options.allow(ARRAY_OPTIONS, str(path))
    arrays = {name: item for name, item in sorted(root.members(max_depth=None)) if isinstance(item, zarr.Array)}
    return ZarrStore(path, choose_dataset(root, arrays, options.dataset, path))


class ZarrStore(StoredArray):
    def __init__(self, path: Path, dataset: str) -> None:
        self.dataset = dataset
        self.array_folder = path / dataset
        self.notes = (f"dataset {dataset!r}",) if dataset else ()
        super().__init__(path)

    def opened(self) -> AbstractContextManager[Any]:
        array = require("zarr", "zarr").open_array(self.paths[0], path=self.dataset, mode="r")
        return nullcontext(decoded(array))

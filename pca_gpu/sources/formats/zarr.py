"""A Zarr array, alone or in a group."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from pca_gpu._util.extras import require
from pca_gpu.sources.read_options import ReadOptions
from pca_gpu.sources.stored import StoredArray, choose_dataset, naming

OPTIONS = ("dataset", "na_values")


def open_file(path: Path, options: ReadOptions) -> "ZarrStore":
    zarr = require("zarr", "zarr")
    with naming(path, ValueError):
        root = zarr.open(path, mode="r")
    if isinstance(root, zarr.Array):
        options.allow(["na_values"], f"{path}, which is a single array")
        return ZarrStore(path, "")
    arrays = {name: item for name, item in sorted(root.members(max_depth=None)) if isinstance(item, zarr.Array)}
    return ZarrStore(path, choose_dataset(arrays, options.dataset, path))


class ZarrStore(StoredArray):
    def __init__(self, path: Path, dataset: str) -> None:
        self.dataset = dataset
        self.notes = (f"dataset {dataset!r}",) if dataset else ()
        super().__init__(path)

    def opened(self) -> AbstractContextManager[Any]:
        return nullcontext(require("zarr", "zarr").open_array(self.paths[0], path=self.dataset, mode="r"))

"""A Zarr array, alone or in a group."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from pca_gpu._util.extras import require
from pca_gpu.core.grid import Grid
from pca_gpu.sources.cubes.labels import grid_in_file
from pca_gpu.sources.files import hierarchy
from pca_gpu.sources.files.conventions import decoded
from pca_gpu.sources.files.hierarchy import choose_dataset, is_anndata, zarr_store
from pca_gpu.sources.files.stored import StoredArray
from pca_gpu.sources.part import Part, naming
from pca_gpu.sources.read_options import ReadOptions

OPTIONS = hierarchy.OPTIONS


def open_file(path: Path, options: ReadOptions) -> Part:
    zarr = require("zarr", "zarr")
    with naming(path, ValueError):
        root = zarr.open(zarr_store(path), mode="r")
    if isinstance(root, zarr.Array):
        options.allow(["na_values", "sample_dims"], f"{path}, which is a single array")
        return ZarrStore(path, "")
    if is_anndata(root, options.dataset):
        from pca_gpu.sources.files.formats import h5ad

        return h5ad.open_file(path, options)
    options.allow(hierarchy.ARRAY_OPTIONS, str(path))
    arrays = {name: item for name, item in sorted(root.members(max_depth=None)) if isinstance(item, zarr.Array)}
    dataset = choose_dataset(root, arrays, options.dataset, path)
    array = arrays[dataset]
    names = array.attrs.get("_ARRAY_DIMENSIONS") or getattr(array.metadata, "dimension_names", None)  # Zarr 2, or 3
    return ZarrStore(path, dataset, has_labels=names is not None and all(names))


class ZarrStore(StoredArray):
    def __init__(self, path: Path, dataset: str, has_labels: bool = False) -> None:
        self.has_labels = has_labels
        self.dataset = dataset
        super().__init__(path, notes=(f"dataset {dataset!r}",) if dataset else ())

    @property
    def watched_path(self) -> Path:
        """The store's other arrays may be many, and may change."""
        return self.path / self.dataset

    def opened(self) -> AbstractContextManager[Any]:
        array = require("zarr", "zarr").open_array(zarr_store(self.path), path=self.dataset, mode="r")
        return nullcontext(decoded(array))

    def whole_grid(self) -> Grid:
        if not self.has_labels:
            return super().whole_grid()
        return grid_in_file(zarr_store(self.path), self.dataset, engine="zarr", consolidated=False)

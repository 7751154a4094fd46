"""Files that hold several arrays: which of them is the data, and whether all of its values can be read."""

import math
import os
import posixpath
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from pca_gpu._util.extras import require
from pca_gpu.sources.files.conventions import text_of
from pca_gpu.sources.read_options import NoDatasetError, listing, option

ARRAY_OPTIONS = ("dataset", "na_values", "sample_dims")
OPTIONS = (*ARRAY_OPTIONS, "columns", "exclude")  # the last two are for a group that turns out to be AnnData
SPARSE_INDEX_NAMES = ("indptr", "jc")  # as SciPy and MATLAB call the array that makes its group a sparse matrix
MATLAB_NUMBERS = ("double", "single", "logical", "int", "uint")  # how the names of its numeric classes start
CLASSIC_ITEM_BYTES = dict(enumerate([1, 1, 2, 4, 4, 8, 1, 2, 4, 8, 8], start=1))  # by the number of a NetCDF type


def is_anndata(root: Any, dataset: str | None) -> bool:
    """Whether a group is an AnnData object, and `dataset` asks for no array but its cells by genes."""
    name = (dataset or "X").strip("/")
    is_by_genes = name in ("X", "raw/X") or name.startswith("layers/")
    is_from_before_marks = "obs" in root and "var" in root and "_index" in root["var"].attrs  # anndata 0.7
    return is_by_genes and (root.attrs.get("encoding-type") == "anndata" or is_from_before_marks)


def choose_dataset(root: Any, arrays: Mapping[str, Any], dataset: str | None, path: Path | str) -> str:
    """The name of the array to read, which must be the only one that could be meant unless it is given."""
    candidates = _candidates(root, arrays)
    if dataset is not None:
        if dataset.strip("/") in arrays:
            return dataset.strip("/")
        if dataset.strip("/") not in candidates:
            has = listing(candidates or arrays) or "none"
            raise NoDatasetError(f"{path} has no dataset {dataset!r}. It has {has}.")
        candidates = [dataset.strip("/")]
    if not candidates:
        raise ValueError(f"{path} has no 2-D array of numbers. Its arrays: {listing(arrays) or 'none'}.")
    if len(candidates) > 1:
        raise ValueError(f"{path} has several matrices: {listing(candidates)}. Choose one with {option('dataset')}.")
    name = candidates[0]
    if name not in arrays:
        raise ValueError(
            f"{path} holds a sparse matrix, {name or '/'!r}, whose layout depends on the program that wrote it. "
            "Load it with that program's library, and pass the SciPy matrix or AnnData object."
        )
    return name


def _candidates(root: Any, arrays: Mapping[str, Any]) -> list[str]:
    """The arrays of numbers with two or more dimensions, and the sparse matrices, less those that describe another."""
    auxiliary = set(_auxiliary_names(root.attrs))
    for name, array in arrays.items():
        auxiliary.update(posixpath.join(posixpath.dirname(name), other) for other in _auxiliary_names(array.attrs))
    found = []
    for name, array in arrays.items():
        if name in auxiliary or name.startswith("#"):  # MATLAB keeps the insides of its cells and objects there
            continue
        if array.ndim >= 2 and _holds_numbers(array):
            found.append(name)
        elif posixpath.basename(name) in SPARSE_INDEX_NAMES:
            found.append(posixpath.dirname(name))
    return found


def _holds_numbers(array: Any) -> bool:
    matlab_class = text_of(array.attrs.get("MATLAB_class", "double"))
    return np.dtype(array.dtype).kind in "biufc" and matlab_class.startswith(MATLAB_NUMBERS)


def _auxiliary_names(attributes: Mapping[str, Any]) -> list[str]:
    """The arrays that describe the one with these attributes: its coordinates, cell bounds and quality flags."""
    keys = ("bounds", "climatology", "coordinates", "ancillary_variables", "cell_measures")
    return [name for key in keys for name in text_of(attributes.get(key, "")).split()]


def load_filters(node: Any) -> None:
    """Make sure that HDF5 can unpack a dataset, or each dataset directly in a group, even from Blosc or LZ4."""
    import h5py

    for dataset in node.values() if isinstance(node, h5py.Group) else [node]:
        if not isinstance(dataset, h5py.Dataset):
            continue
        settings = dataset.id.get_create_plist()
        for number, *_ in map(settings.get_filter, range(settings.get_nfilters())):
            if h5py.h5z.filter_avail(number):
                continue
            what = f"{dataset.file.filename} is compressed with HDF5 filter {number}"
            require("hdf5plugin", "hdf5", f"{what}. Reading it")  # importing it registers its filters
            if not h5py.h5z.filter_avail(number):
                raise ImportError(f"{what}, which is not installed. Put its plugin in a folder on HDF5_PLUGIN_PATH.")


def check_virtual_sources(dataset: Any) -> None:
    """HDF5 gives fill values, usually zeros, in place of a source file that it cannot find."""
    if not getattr(dataset, "is_virtual", False) or "HDF5_VDS_PREFIX" in os.environ:
        return
    folder = Path(dataset.file.filename).parent
    for name in {source.file_name for source in dataset.virtual_sources()}:
        places = (Path(name), folder / name, folder / Path(name).name)  # where HDF5 looks
        is_pattern = "%" in name
        if not is_pattern and not any(place.exists() for place in places):
            raise FileNotFoundError(
                f"{dataset.file.filename} is a virtual dataset, and its source {name!r} is missing."
            )


def check_classic_length(path: Path) -> None:
    """Refuse a classic NetCDF file that was cut short. The library gives zeros for whatever lies past its end."""
    with path.open("rb") as file:
        magic = file.read(4)
        is_cut = magic[:3] == b"CDF" and _ClassicHeader(file, magic[-1]).data_end() > path.stat().st_size
    if is_cut:
        raise ValueError(f"{path} is truncated: it is shorter than its variables. Copy or download it again.")


class _ClassicHeader:
    """The header as in "The NetCDF Classic Format Specification". No library tells where its variables end."""

    def __init__(self, file: IO[bytes], version: int) -> None:
        self._file = file
        self._count_bytes = 8 if version == 5 else 4
        self._offset_bytes = 4 if version == 1 else 8

    def data_end(self) -> float:
        try:
            n_records = self._count()
            lengths = [self._dimension() for _ in self._items()]
            self._skip_attributes()
            variables = [self._variable(lengths) for _ in self._items()]
        except (EOFError, LookupError):
            return math.inf
        sizes = [size for _, size, has_records in variables if has_records]
        record_bytes = sizes[0] if len(sizes) == 1 else sum(size + -size % 4 for size in sizes)
        last_record = (n_records - 1) * record_bytes
        return max((start + size + last_record * has_records for start, size, has_records in variables), default=0)

    def _variable(self, lengths: list[int]) -> tuple[int, int, bool]:
        """Its first byte, its size or that of one record, and whether it has records."""
        self._skip(self._count())
        shape = [lengths[self._count()] for _ in range(self._count())]
        self._skip_attributes()
        item_bytes = CLASSIC_ITEM_BYTES[self._number(4)]
        self._count()  # the size again, which overflows for a large variable
        return self._number(self._offset_bytes), item_bytes * math.prod(filter(None, shape)), 0 in shape

    def _dimension(self) -> int:
        self._skip(self._count())
        return self._count()

    def _skip_attributes(self) -> None:
        for _ in self._items():
            self._skip(self._count())
            self._skip(CLASSIC_ITEM_BYTES[self._number(4)] * self._count())

    def _items(self) -> range:
        self._skip(4)  # the kind of list
        return range(self._count())

    def _skip(self, n_bytes: int) -> None:
        self._file.seek(n_bytes + -n_bytes % 4, os.SEEK_CUR)

    def _count(self) -> int:
        return self._number(self._count_bytes)

    def _number(self, n_bytes: int) -> int:
        if len(digits := self._file.read(n_bytes)) < n_bytes:
            raise EOFError
        return int.from_bytes(digits)

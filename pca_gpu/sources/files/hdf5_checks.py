"""What an HDF5 dataset needs from outside its file: plugin filters, and the sources of a virtual dataset."""

import os
from pathlib import Path
from typing import Any

from pca_gpu._util.extras import require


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

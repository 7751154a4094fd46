"""The compression filters that HDF5 loads as plugins, such as Blosc, Zstandard and LZ4."""

from typing import Any

from pca_gpu._util.extras import require


def load_filters(node: Any) -> None:
    """Make sure that HDF5 can unpack a dataset, or every dataset directly in a group."""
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

"""One file format a module. Each has `open_file(path, options) -> Part` and `OPTIONS`, the options it takes."""

MODULES = {
    ".npy": "npy",
    **dict.fromkeys([".csv", ".tsv", ".tab", ".txt", ".dat", ".data"], "csv"),
    **dict.fromkeys([".parquet", ".parq", ".pq"], "parquet"),
    **dict.fromkeys([".arrow", ".arrows", ".feather", ".ipc"], "arrow"),
    **dict.fromkeys([".h5", ".hdf5", ".hdf"], "hdf5"),
    ".zarr": "zarr",
    ".h5ad": "h5ad",
    ".safetensors": "safetensors",
    ".bed": "bed",  # which has `open_files` instead
}
NETCDF = (".nc", ".nc4")
IMAGES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp", ".pgm", ".ppm")
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")  # read when named, as one beside the data is often a note
# Files that are HDF5 only in their later versions. Like images, they are read when they are named.
SOMETIMES_HDF5 = (*NETCDF, ".mat")
COMPRESSIONS = {".gz": "isal.igzip", ".bz2": "bz2", ".xz": "lzma"}  # of text, and the modules that open them

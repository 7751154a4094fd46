"""Arrays in host or GPU memory: NumPy, SciPy, CuPy, PyTorch and any that DLPack can share."""

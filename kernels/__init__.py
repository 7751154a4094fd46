"""Compute kernels: CUDA sources (.cu) beside their Numba twins (.py). Nothing here imports the rest of pca_gpu."""

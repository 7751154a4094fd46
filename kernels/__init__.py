"""Compute kernels: CUDA sources (.cu) beside their Numba twins (.py). Nothing here imports the rest of pca_gpu.

The Numba kernels take a piece of rows, copy a few of them at a time into a panel, less a shift, and multiply that.

vector  64 bytes of one dtype, in SIMD lanes
panel   the shifted, dense copy of some rows
strip   a part of a panel or matrix that is one vector wide, stored as consecutive vectors
tile    a part of a product that is summed in registers
pitch   how many elements lie from the start of a row to the start of the next
"""

// Writes the entries of CSR rows, none of them repeated, into a zeroed row-major matrix. A warp owns one row.
#include "common.cuh"

constexpr int WARP = 32;

extern "C" __global__ void densify(const Stored* __restrict__ entries, const int32* __restrict__ columns,
                                   const int64* __restrict__ row_starts, int64 n_rows, int64 n_columns,
                                   Stored* __restrict__ dense) {
  const int64 row = (int64(blockIdx.x) * blockDim.x + threadIdx.x) / WARP;
  if (row >= n_rows) return;
  for (int64 entry = row_starts[row] + threadIdx.x % WARP; entry < row_starts[row + 1]; entry += WARP)
    dense[row * n_columns + columns[entry]] = entries[entry];
}

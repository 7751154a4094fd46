// Each column's shift, from a few contiguous rows, by the rule of `choose_shift` in backends/shifts.py. That takes
// 22 launches in array operations, and the GPU would stand idle for all of them. A thread owns one column.
#include "common.cuh"

extern "C" __global__ void choose_shift(const double* __restrict__ sample, int n_rows, int64 n_columns,
                                        double* __restrict__ shifts) {
  const int64 column = int64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (column >= n_columns) return;
  const double first = sample[column];
  double offset = 0, squares = 0;
#pragma unroll 8
  for (int row = 0; row < n_rows; row++) offset += sample[row * n_columns + column] - first;
  offset /= n_rows;
#pragma unroll 8
  for (int row = 0; row < n_rows; row++) {
    const double deviation = (sample[row * n_columns + column] - first) - offset;
    squares += deviation * deviation;
  }
  const double grid = exp2(floor(log2(sqrt(squares / n_rows))));
  shifts[column] = widen(to_real(isfinite(grid) && grid > 0 ? rint((first + offset) / grid) * grid : first));
}

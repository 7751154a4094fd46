// Each column's shift, from a few rows, by the rule of `choose_shift` in backends/shifts.py, and a whole number if
// `whole` is set. In array operations that would take 22 launches. A thread owns one column.
#include "common.cuh"

extern "C" __global__ void choose_shift(const Stored* __restrict__ sample, int n_rows, int64 n_columns, int64 row_step,
                                        int64 column_step, int whole, double* __restrict__ shifts) {
  const int64 column = int64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (column >= n_columns) return;
  sample += column * column_step;
  const double first = widen(*sample);
  double offset = 0, squares = 0;
#pragma unroll 8
  for (int row = 0; row < n_rows; row++) offset += widen(sample[row * row_step]) - first;
  offset /= n_rows;
#pragma unroll 8
  for (int row = 0; row < n_rows; row++) {
    const double deviation = (widen(sample[row * row_step]) - first) - offset;
    squares += deviation * deviation;
  }
  // The standard deviation, with its mantissa cleared to leave a power of two.
  const double grid = __longlong_as_double(__double_as_longlong(sqrt(squares / n_rows)) >> 52 << 52);
  const double shift = isfinite(grid) && grid > 0 ? rint((first + offset) / grid) * grid : first;
  shifts[column] = widen(to_real(whole ? rint(shift) : shift));
}

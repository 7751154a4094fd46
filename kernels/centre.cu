// Converts and centres rows in float64, and sums each column on the way.
//
//   z = ((value - origin) - offset) * gain        offset and gain are both given or both null
//   panel = z * root                              root is the square root of the row's weight, or 1 if null
//   slabs[blockIdx.y] = sums of z * root^2, then sums of (z * root)^2
//
// Either output may be null. A thread owns one column, and DEPTH of its rows at a time.
#include "common.cuh"

constexpr int THREADS = 256;
constexpr int DEPTH = 8;  // loads in flight for each thread

extern "C" __global__ void __launch_bounds__(THREADS, 4)
    centre(const Stored* __restrict__ values, int64 n_rows, int64 n_columns, int64 row_step, int64 column_step,
           int block_columns, int column_major, const double* __restrict__ origins, const double* __restrict__ offsets,
           const double* __restrict__ gains, const double* __restrict__ roots, Real* __restrict__ panel,
           int64 panel_row_step, int64 panel_column_step, double* __restrict__ slabs) {
  __shared__ double shared[THREADS];
  const Seat seat(THREADS, block_columns, column_major);
  const int64 column = int64(blockIdx.x) * block_columns + seat.column;
  const bool working = seat.taken && column < n_columns;
  double sum = 0, squares = 0;

  if (working) {
    const double origin = origins[column], offset = offsets ? offsets[column] : 0, gain = gains ? gains[column] : 1;
    const int chunk_rows = seat.lanes * DEPTH;
    for (int64 first = int64(blockIdx.y) * chunk_rows + seat.lane; first < n_rows; first += gridDim.y * chunk_rows) {
      const int rows_left = n_rows - first < chunk_rows ? n_rows - first : chunk_rows;
      int64 from = first * row_step + column * column_step, to = first * panel_row_step + column * panel_column_step;
      Stored loaded[DEPTH] = {};
#pragma unroll
      for (int i = 0; i < DEPTH; i++, from += seat.lanes * row_step)
        if (i * seat.lanes < rows_left) loaded[i] = values[from];
#pragma unroll
      for (int i = 0; i < DEPTH; i++, to += seat.lanes * panel_row_step) {
        if (i * seat.lanes >= rows_left) break;
        double z = minus(loaded[i], origin);
        if (offsets) z = (z - offset) * gain;
        const double root = roots ? roots[first + i * seat.lanes] : 1;
        if (roots) z *= root;
        if (panel) panel[to] = Real(z);
        if (slabs) sum += z * root, squares += z * z;
      }
    }
  }

  if (!slabs) return;
  sum = seat.column_total(sum, shared);
  squares = seat.column_total(squares, shared);
  if (working && seat.lane == 0) {
    slabs[(2 * blockIdx.y + 0) * n_columns + column] = sum;
    slabs[(2 * blockIdx.y + 1) * n_columns + column] = squares;
  }
}

// Copies rows of any layout to contiguous ones, and sets `refused` if a value is not finite or is beyond `limit`.
// A thread owns one column, and DEPTH of its rows at a time.
#include "common.cuh"

constexpr int THREADS = 256;
constexpr int DEPTH = 8;

extern "C" __global__ void __launch_bounds__(THREADS, 3)
    copy_rows(const Stored* __restrict__ values, int64 n_rows, int64 n_columns, int64 row_step, int64 column_step,
              int block_columns, double limit, Stored* __restrict__ out, int32* refused) {
  const Seat seat(THREADS, block_columns, false);
  const int64 column = int64(blockIdx.x) * block_columns + seat.column;
  if (!seat.taken || column >= n_columns) return;
  const Real most = to_real(limit);
  const int chunk_rows = seat.lanes * DEPTH;
  bool within = true;
  for (int64 first = int64(blockIdx.y) * chunk_rows + seat.lane; first < n_rows; first += gridDim.y * chunk_rows) {
    Stored loaded[DEPTH];
#pragma unroll
    for (int i = 0; i < DEPTH; i++) {
      const int64 row = first + i * seat.lanes;
      loaded[i] = row < n_rows ? values[row * row_step + column * column_step] : Stored();
    }
#pragma unroll
    for (int i = 0; i < DEPTH; i++) {
      const int64 row = first + i * seat.lanes;
      if (row < n_rows) out[row * n_columns + column] = loaded[i];
      const Real value = minus(loaded[i], Real(0));
      within &= value < most && -value < most;
    }
  }
  if (!within) atomicOr(refused, 1);
}

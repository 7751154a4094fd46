// out = products + bias, for contiguous rows; sets `not_finite` if a result is not finite. `out` may be `products`.
// A thread owns one column, and DEPTH of its rows at a time.
#include "common.cuh"

constexpr int THREADS = 256;
constexpr int DEPTH = 8;

extern "C" __global__ void __launch_bounds__(THREADS)
    add_bias(const Real* products, int64 n_rows, int64 n_columns, int block_columns, const Real* __restrict__ biases,
             Stored* out, int32* not_finite) {
  const Seat seat(THREADS, block_columns, false);
  const int64 column = int64(blockIdx.x) * block_columns + seat.column;
  if (!seat.taken || column >= n_columns) return;
  const Real bias = biases[column];
  const int64 step = seat.lanes * n_columns, size = n_rows * n_columns;
  bool finite = true;
  for (int64 first = blockIdx.y * DEPTH * step + seat.lane * n_columns + column; first < size;
       first += gridDim.y * DEPTH * step) {
    Real loaded[DEPTH];
#pragma unroll
    for (int i = 0; i < DEPTH; i++) loaded[i] = first + i * step < size ? products[first + i * step] : 0;
#pragma unroll
    for (int i = 0; i < DEPTH; i++) {
      if (first + i * step >= size) break;
      const Stored result = loaded[i] + bias;
      out[first + i * step] = result;
      finite &= bool(isfinite(result));
    }
  }
  if (!finite) atomicOr(not_finite, 1);
}

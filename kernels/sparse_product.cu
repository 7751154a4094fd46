// out = (entries - shift) @ matrix + bias, for CSR rows and a thin, contiguous matrix. If `squared`, the shifted entries
// are squared first. An entry's shift is that of its column, or that of its row; both, and the bias, may be null.
//
// `across` x `depth` threads share a row: each owns one column of the result, and every depth-th entry. They add up
// their parts in a fixed order, so the product repeats to the last bit, which one with atomics would not.
#include "common.cuh"

constexpr int THREADS = 256;
constexpr int RUN = 8;  // terms that are added in Real before their sum goes on in float64

extern "C" __global__ void __launch_bounds__(THREADS, 3)
    sparse_product(const Stored* __restrict__ entries, const int32* __restrict__ columns,
                   const int64* __restrict__ row_starts, int64 n_rows, const double* __restrict__ column_shifts,
                   const double* __restrict__ row_shifts, int squared, const Real* __restrict__ matrix, int n_results,
                   const double* __restrict__ biases, int across, int depth, double* __restrict__ out) {
  __shared__ double shared[THREADS];
  const Seat seat(THREADS, across, false);
  const int block_rows = seat.lanes / depth, turn = seat.lane % depth;
  const int64 row = int64(blockIdx.x) * block_rows + seat.lane / depth;
  const int result = blockIdx.y * across + seat.column;
  const bool working = seat.taken && seat.lane / depth < block_rows && row < n_rows && result < n_results;

  double sum = 0;
  if (working) {
    const Real row_shift = row_shifts ? to_real(row_shifts[row]) : 0;
    const int64 end = row_starts[row + 1];
    for (int64 first = row_starts[row] + turn; first < end; first += RUN * depth) {
      Real run = 0;
#pragma unroll
      for (int i = 0; i < RUN; i++) {
        const int64 entry = first + i * depth;
        if (entry >= end) continue;
        const int64 column = columns[entry];
        const Real value = minus(entries[entry], column_shifts ? to_real(column_shifts[column]) : row_shift);
        run += (squared ? value * value : value) * matrix[column * n_results + result];
      }
      sum += widen(run);
    }
  }

  shared[threadIdx.x] = sum;
  __syncthreads();
  if (!working || turn) return;
  for (int other = 1; other < depth; other++) sum += shared[threadIdx.x + other * across];
  out[row * n_results + result] = sum + (biases ? biases[result] : 0);
}

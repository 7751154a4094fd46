// Normalises each row, takes logarithms and clips, as passes/preprocess.py does, in one pass over device memory.
// Sets `is_unusual` if a value must be refused or a row's size is beyond `size_range`. The results are then of no use.
//
// The rows are dense, or CSR if `row_starts` is given. A block owns `block_rows` of them, and a row's threads read it
// twice, the second time from the cache. Each vector may be null, and its step is then left out.
#include "common.cuh"

constexpr int THREADS = 256;
enum { AS_THEY_ARE, BY_LENGTH, BY_TOTAL };

// A NaN stays one.
__device__ inline Real clipped(Real value, Real low, Real high) { return value < low ? low : value > high ? high : value; }

extern "C" __global__ void __launch_bounds__(THREADS, 3)
    preprocess(const Stored* __restrict__ values, int64 n_rows, int64 n_columns, int64 row_step, int64 column_step,
               const int32* __restrict__ columns, const int64* __restrict__ row_starts, int block_rows,
               int column_major, int normalize, const double* __restrict__ known_sizes, double size_range,
               double target, const Real* __restrict__ shares, double theta, double limit, int takes_log,
               int takes_counts, const Real* __restrict__ lows, const Real* __restrict__ highs, Real* __restrict__ out,
               int32* is_unusual) {
  __shared__ double shared[THREADS], sizes[THREADS];
  const Seat seat(THREADS, block_rows, !column_major);  // its columns are our rows
  const int64 row = int64(blockIdx.x) * block_rows + seat.column;
  const bool working = seat.taken && row < n_rows, is_sparse = working && row_starts;
  const int64 length = is_sparse ? row_starts[row + 1] - row_starts[row] : working ? n_columns : 0;
  const int64 from = is_sparse ? row_starts[row] : row * row_step;
  const int64 to = is_sparse ? from : column_major ? row : row * n_columns, to_step = column_major ? n_rows : 1;

  double size = known_sizes && working ? known_sizes[row] : 0;
  if (normalize && !known_sizes) {
#pragma unroll 4
    for (int64 cell = seat.lane; cell < length; cell += seat.lanes) {
      const double value = widen(values[from + cell * column_step]);
      if (value == value) size += normalize == BY_LENGTH ? value * value : value;
    }
    size = seat.column_total(size, shared);
    if (working && seat.lane == 0) sizes[seat.column] = normalize == BY_LENGTH ? sqrt(size) : size;
    __syncthreads();
    size = working ? sizes[seat.column] : 0;
  }
  bool is_usual = size == 0 || (size > 1 / size_range && size < size_range);

  const Real factor = !normalize ? 1 : size > 0 ? target / size : 0;
#pragma unroll 2
  for (int64 cell = seat.lane; cell < length; cell += seat.lanes) {
    const int64 column = is_sparse ? columns[from + cell] : cell;
    Real value = minus(values[from + cell * column_step], Real(0));
    is_usual &= !isinf(value) && !(takes_counts && value < 0);
    if (shares) {
      const Real expected = Real(size) * shares[column];
      const Real variance = expected * (1 + expected / Real(theta)) + Real(sizeof(Real) == 4 ? 0x1p-126 : 0x1p-1022);
      value = clipped((value - expected) / sqrt(variance), -limit, limit);
    } else {
      value *= factor;
    }
    if (takes_log) value = log1p(value);
    out[to + cell * to_step] = lows ? clipped(value, lows[column], highs[column]) : value;
  }
  if (!is_usual) atomicOr(is_unusual, 1);
}

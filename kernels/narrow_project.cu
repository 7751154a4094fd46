// out = (values - shift) @ matrix + bias in a single read, for a matrix with few rows or few columns. Sets
// `not_finite` if a result is not. The results go to whichever of out32 and out64 is not null.
//
// A block owns ROWS rows and SIDE columns of the results, and passes the values through shared memory SIDE columns
// at a time. A thread owns two of the rows, so that each pack that it reads of the matrix is used twice.
#include "common.cuh"

constexpr int THREADS = 128;
constexpr int ROWS = 2 * THREADS;
constexpr int DEPTH = 16;  // loads in flight for each thread
constexpr int PACKS = 8;
constexpr int SIDE = PACKS * PACK;

extern "C" __global__ void __launch_bounds__(THREADS, 3)
    narrow_project(const Stored* __restrict__ values, int64 n_rows, int n_columns, int64 row_step, int64 column_step,
                   int column_major, const double* __restrict__ shifts, const Real* __restrict__ matrix,
                   const Real* __restrict__ biases, int n_results, float* __restrict__ out32,
                   double* __restrict__ out64, int32* not_finite) {
  __shared__ Real tile[ROWS * (SIDE + 1)];  // an odd pitch keeps the threads' rows in different banks
  __shared__ Pack<Real> factors[SIDE][PACKS];

  // Blocks that read the same rows are neighbours, and so meet in the cache.
  const int n_across = (n_results + SIDE - 1) / SIDE, first_result = blockIdx.x % n_across * SIDE;
  const int64 first_row = int64(blockIdx.x / n_across) * ROWS;
  const int rows = at_most(ROWS, n_rows - first_row), results = at_most(SIDE, n_results - first_result);
  const int loading_columns = at_most(column_major ? THREADS * DEPTH / ROWS : SIDE, n_columns);
  const Seat seat(THREADS, loading_columns, column_major);
  Real sums[2][SIDE] = {};

  for (int first_column = 0; first_column < n_columns; first_column += SIDE) {
    const int columns = at_most(SIDE, n_columns - first_column), pitch = columns | 1;
    for (int i = threadIdx.x; i < columns * SIDE; i += THREADS) {
      const int column = i / SIDE, result = i % SIDE;
      const int64 from = int64(first_column + column) * n_results + first_result + result;
      factors[column][result / PACK].at[result % PACK] = result < results ? matrix[from] : 0;
    }
    for (int column = seat.taken ? seat.column : columns; column < columns; column += loading_columns) {
      const Real shift = to_real(shifts[first_column + column]);
      const Stored* from = values + (first_row + seat.lane) * row_step + (first_column + column) * column_step;
      for (int row = seat.lane; row < ROWS; row += DEPTH * seat.lanes) {
        Stored loaded[DEPTH];
#pragma unroll
        for (int i = 0; i < DEPTH; i++, from += seat.lanes * row_step)
          loaded[i] = row + i * seat.lanes < rows ? *from : Stored();
#pragma unroll
        for (int i = 0; i < DEPTH; i++)
          if (row + i * seat.lanes < ROWS) tile[(row + i * seat.lanes) * pitch + column] = minus(loaded[i], shift);
      }
    }
    __syncthreads();

    // Four columns at a time, so that skipping the packs that are not needed costs little.
    for (int column = 0; column < columns; column += 4) {
      Real own[2][4];
#pragma unroll
      for (int i = 0; i < 8; i++)
        own[i / 4][i % 4] = column + i % 4 < columns ? tile[(threadIdx.x + i / 4 * THREADS) * pitch + column + i % 4] : 0;
#pragma unroll
      for (int pack = 0; pack < PACKS && pack * PACK < results; pack++)
#pragma unroll
        for (int i = 0; i < 4; i++) {
          const Pack<Real> factor = factors[at_most(column + i, columns - 1)][pack];
#pragma unroll
          for (int j = 0; j < 2 * PACK; j++) sums[j / PACK][pack * PACK + j % PACK] += own[j / PACK][i] * factor.at[j % PACK];
        }
    }
    __syncthreads();
  }

  // The results go back through the tile, so that neighbouring threads write neighbouring memory.
  const int pitch = results | 1;
#pragma unroll
  for (int j = 0; j < SIDE && j < results; j++)
    tile[threadIdx.x * pitch + j] = sums[0][j], tile[(threadIdx.x + THREADS) * pitch + j] = sums[1][j];
  __syncthreads();
  const Seat writer(THREADS, results, false);
  const Real bias = biases[first_result + writer.column];
  bool finite = true;
  for (int row = writer.taken ? writer.lane : rows; row < rows; row += writer.lanes) {
    const Real result = tile[row * pitch + writer.column] + bias;
    const int64 to = (first_row + row) * n_results + first_result + writer.column;
    finite &= bool(out32 ? isfinite(out32[to] = result) : isfinite(out64[to] = result));
  }
  if (!finite) atomicOr(not_finite, 1);
}

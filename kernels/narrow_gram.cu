// The Gram matrix, column sums and sums of squares of narrow rows minus a shift, in a single read.
//
// Each block writes one slab of n_columns + 2 rows: the Gram matrix, the sums, the squares. It takes a chunk of rows
// at a time, and each of its threads has two jobs:
//   - load PACK adjacent columns of DEPTH rows, shift them, add them to float64 sums, and put them in shared memory;
//   - multiply one TILE x TILE tile of the lower triangle, in registers, for its group's share of the chunk.
// The next chunk's loads are in flight during the multiplication.
#include "common.cuh"

constexpr int THREADS = 192;
constexpr int DEPTH = 6;
constexpr int TILE = 2 * PACK;

// A tile's two packs lie in separate planes, so that neighbouring tiles fall in neighbouring banks. The four spare
// packs put the planes half of the banks apart.
constexpr int PLANE = THREADS * DEPTH + 4;

// Adds a few values, and their squares, to float64 totals. Most GPUs are too slow in float64 to keep up with their
// memory, so floats are first added among themselves, unless their squares would overflow or underflow.
__device__ inline void add_run(const Real (&run)[DEPTH], double& sum, double& squares) {
  if (sizeof(Real) == sizeof(float)) {
    Real run_sum = 0, run_squares = 0;
    uint32 bits = 0;
#pragma unroll
    for (int i = 0; i < DEPTH; i++) run_sum += run[i], run_squares += run[i] * run[i], bits |= __float_as_uint(run[i]);
    if (run_squares < 1e38f && (run_squares > 1e-28f || bits << 1 == 0)) {
      sum += widen(run_sum), squares += widen(run_squares);
      return;
    }
  }
#pragma unroll
  for (int i = 0; i < DEPTH; i++) sum += widen(run[i]), squares += widen(run[i]) * widen(run[i]);
}

// `packed` promises that every pack of columns is whole, contiguous and aligned.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
    narrow_gram(const Stored* __restrict__ values, int64 n_rows, int n_columns, int64 row_step, int64 column_step,
                int column_major, int packed, const double* __restrict__ shifts, double* __restrict__ slabs) {
  __shared__ Pack<Real> chunk[2 * PLANE];
  __shared__ double shared[THREADS];

  const Seat seat(THREADS, (n_columns + PACK - 1) / PACK, column_major);
  const int column = seat.column * PACK, chunk_rows = seat.lanes * DEPTH;
  const int n_tiles = (n_columns + TILE - 1) / TILE;
  const int pitch = column_major ? n_tiles | 1 : n_tiles;  // odd, so that a warp's rows go to different banks

  const int n_pairs = n_tiles * (n_tiles + 1) / 2;
  const Seat group(THREADS, n_pairs, false);
  int down = 0, across = group.column;
  while (across > down) across -= ++down;

  Real shift[PACK], products[TILE][TILE] = {};
  double sums[PACK] = {}, squares[PACK] = {};
  Pack<Stored> loaded[DEPTH] = {};
#pragma unroll
  for (int j = 0; j < PACK; j++) shift[j] = column + j < n_columns ? to_real(shifts[column + j]) : 0;
  for (int i = threadIdx.x; i < 2 * PLANE; i += THREADS) chunk[i] = {};

  const auto load = [&](int64 first) {
    if (!seat.taken || first >= n_rows) return;
    const int rows = at_most(chunk_rows, n_rows - first);
    const Stored* from = values + (first + seat.lane) * row_step + column * column_step;
#pragma unroll
    for (int i = 0; i < DEPTH; i++, from += seat.lanes * row_step) {
      const bool inside = seat.lane + i * seat.lanes < rows;
      if (inside && packed) loaded[i] = *reinterpret_cast<const Pack<Stored>*>(from);
#pragma unroll
      for (int j = 0; j < PACK; j++)
        if (inside && !packed && column + j < n_columns) loaded[i].at[j] = from[j * column_step];
    }
  };

  const int64 grid_rows = int64(gridDim.x) * chunk_rows;
  load(int64(blockIdx.x) * chunk_rows);
  for (int64 first = int64(blockIdx.x) * chunk_rows; first < n_rows; first += grid_rows) {
    const int rows = at_most(chunk_rows, n_rows - first);
    __syncthreads();
    Real runs[PACK][DEPTH] = {};
#pragma unroll
    for (int i = 0; i < DEPTH; i++) {
      const int row = seat.lane + i * seat.lanes;
      if (!seat.taken || row >= rows) break;
      Pack<Real> shifted;
#pragma unroll
      for (int j = 0; j < PACK; j++) shifted.at[j] = runs[j][i] = minus(loaded[i].at[j], shift[j]);
      chunk[seat.column % 2 * PLANE + row * pitch + seat.column / 2] = shifted;
    }
#pragma unroll
    for (int j = 0; j < PACK; j++) add_run(runs[j], sums[j], squares[j]);
    __syncthreads();
    load(first + grid_rows);

#pragma unroll 1
    for (int row = group.taken ? group.lane : rows; row < rows; row += group.lanes) {
      const Pack<Real>* packs = chunk + row * pitch;
      const Pack<Real> left[2] = {packs[down], packs[PLANE + down]}, right[2] = {packs[across], packs[PLANE + across]};
#pragma unroll
      for (int i = 0; i < TILE; i++)
#pragma unroll
        for (int j = 0; j < TILE; j++) products[i][j] += left[i / PACK].at[i % PACK] * right[j / PACK].at[j % PACK];
    }
  }

  double* slab = slabs + int64(blockIdx.x) * (n_columns + 2) * n_columns;
#pragma unroll
  for (int j = 0; j < PACK; j++) {
    const double sum = seat.column_total(sums[j], shared), square = seat.column_total(squares[j], shared);
    if (seat.taken && seat.lane == 0 && column + j < n_columns) {
      slab[n_columns * n_columns + column + j] = sum;
      slab[(n_columns + 1) * n_columns + column + j] = square;
    }
  }

  // The groups' tiles are added up one row at a time, with the row's columns dealt out among the groups.
#pragma unroll
  for (int i = 0; i < TILE; i++) {
    __syncthreads();
#pragma unroll
    for (int j = 0; j < TILE; j++) chunk[j / PACK * PLANE + threadIdx.x].at[j % PACK] = products[i][j];
    __syncthreads();
#pragma unroll 1
    for (int j = group.taken ? group.lane : TILE; j < TILE; j += group.lanes) {
      const int a = down * TILE + i, b = across * TILE + j;
      if (a >= n_columns || b > a) continue;
      double total = 0;
      for (int other = 0; other < group.lanes; other++)
        total += widen(chunk[j / PACK * PLANE + other * n_pairs + group.column].at[j % PACK]);
      slab[a * n_columns + b] = slab[b * n_columns + a] = total;
    }
  }
}

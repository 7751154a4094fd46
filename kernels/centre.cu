// Converts and centres rows, and sums each column in float64 on the way.
//
//   z = ((value - origin) - offset) * gain        offset and gain are both given or both null
//   panel = z * root                              root is the square root of the row's weight, or 1 if null
//   slabs[blockIdx.y] = the last `n_sums` of: counts of NaNs, and sums of root^2, of z * root^2 and of (z * root)^2
//
// With all four, the sums skip the NaNs. Either output may be null.
// With no offset, Real must hold the origin exactly. A thread owns one column, and DEPTH of its rows at a time.
#include "common.cuh"

constexpr int THREADS = 256;
constexpr int DEPTH = 8;  // loads in flight for each thread

extern "C" __global__ void __launch_bounds__(THREADS, 3)
    centre(const Stored* __restrict__ values, int64 n_rows, int64 n_columns, int64 row_step, int64 column_step,
           int block_columns, int column_major, const double* __restrict__ origins, const double* __restrict__ offsets,
           const double* __restrict__ gains, const double* __restrict__ roots, Real* __restrict__ panel,
           int64 panel_row_step, int64 panel_column_step, int n_sums, double* __restrict__ slabs) {
  __shared__ double shared[THREADS];
  const Seat seat(THREADS, block_columns, column_major);
  const int64 column = int64(blockIdx.x) * block_columns + seat.column;
  const bool working = seat.taken && column < n_columns;
  double n_gaps = 0, count = 0, sum = 0, squares = 0;

  // Writes what `map` makes of each of this thread's values to the panel.
  const auto map_values = [&](auto map) {
    const int chunk_rows = seat.lanes * DEPTH;
    for (int64 first = int64(blockIdx.y) * chunk_rows + seat.lane; first < n_rows; first += gridDim.y * chunk_rows) {
      const int rows = at_most(chunk_rows, n_rows - first);
      const Stored* from = values + first * row_step + column * column_step;
      Stored loaded[DEPTH];
#pragma unroll
      for (int i = 0; i < DEPTH; i++, from += seat.lanes * row_step) loaded[i] = i * seat.lanes < rows ? *from : Stored();
      int64 to = first * panel_row_step + column * panel_column_step;
#pragma unroll
      for (int i = 0; i < DEPTH && i * seat.lanes < rows; i++, to += seat.lanes * panel_row_step) {
        const Real result = map(loaded[i], first + i * seat.lanes);
        if (panel) panel[to] = result;
      }
    }
  };

  // Most GPUs are slow in float64, so the common cases get loops that use no more of it than they need.
  if (working) {
    const double origin = origins[column], offset = offsets ? offsets[column] : 0, gain = gains ? gains[column] : 1;
    const Real shift = to_real(origin);
    if (offsets && !roots && !slabs)
      map_values([&](Stored value, int64) { return Real((minus(value, origin) - offset) * gain); });
    else if (offsets || roots || n_sums == 4)
      map_values([&](Stored value, int64 row) {
        const double root = roots ? roots[row] : 1, z = (minus(value, origin) - offset) * gain * root;
        if (n_sums == 4 && z != z)
          n_gaps += 1;
        else
          count += root * root, sum += z * root, squares += z * z;
        return Real(z);
      });
    else if (slabs)
      map_values([&](Stored value, int64) {
        const Real shifted = minus(value, shift);
        const double z = widen(shifted);
        sum += z, squares += z * z;
        return shifted;
      });
    else
      map_values([&](Stored value, int64) { return minus(value, shift); });
  }

  const double totals[] = {squares, sum, count, n_gaps};
#pragma unroll
  for (int from_last = 0; from_last < 4 && from_last < n_sums; from_last++) {
    const double total = seat.column_total(totals[from_last], shared);
    if (working && seat.lane == 0) slabs[(n_sums * (blockIdx.y + 1) - 1 - from_last) * n_columns + column] = total;
  }
}

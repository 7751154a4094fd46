// Each row's squared distances, from one read of its values and its scores. Sets `not_finite` if one is not.
//
//   z = (value - shift) * gain + offset
//   out[0] = sum of scores^2
//   out[1] = sum of counted * (z - scores @ axes)^2
//   out[2] = sum of (z - level)^2 where that move is beyond the tolerance        if n_distances is 3
//
// Either `fitted` holds scores @ axes, or `axes` is given and the product is formed here, or both are null.
// `across` threads share DEPTH rows. Each takes PACK columns at a time, and they add up their parts at the end.
#include "common.cuh"

constexpr int THREADS = 128;
constexpr int DEPTH = 8;
enum { SHIFT, GAIN, OFFSET, COUNTED, LEVEL, TOLERANCE };  // the rows of `table`

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    distances(const Stored* __restrict__ values, int64 n_rows, int n_columns, int64 row_step, int64 column_step,
              int across, const Real* __restrict__ table, const Real* __restrict__ scores, int n_packs,
              const Real* __restrict__ axes, const Real* __restrict__ fitted, int n_distances,
              double* __restrict__ out, int64 out_step, int32* not_finite) {
  __shared__ Real parts[3][THREADS * (DEPTH + 1)];
  const Seat seat(THREADS, across, false);
  const int block_rows = seat.lanes * DEPTH, pitch = block_rows + 1;
  const int64 first_row = int64(blockIdx.x) * block_rows;
  const int rows = at_most(block_rows, n_rows - first_row);

  // Past the last row or column a thread reads that one again, and its result is dropped.
  const auto row_at = [&](int i) { return at_most(rows - 1, seat.lane + i * seat.lanes); };
  const auto* score_packs = reinterpret_cast<const Pack<Real>*>(scores) + first_row * n_packs;
  const auto* axis_packs = reinterpret_cast<const Pack<Real>*>(axes);  // [n_packs][n_columns]
  Real within[DEPTH] = {}, outside[DEPTH] = {}, drift[DEPTH] = {};

  for (int pack = seat.column; pack < n_packs; pack += across)
#pragma unroll
    for (int i = 0; i < DEPTH; i++) {
      const Pack<Real> score = score_packs[row_at(i) * n_packs + pack];
#pragma unroll
      for (int p = 0; p < PACK; p++) within[i] += score.at[p] * score.at[p];
    }

  for (int first = seat.column; first < n_columns; first += across * PACK) {
    const auto column_at = [&](int j) { return at_most(n_columns - 1, first + j * across); };
    const auto entry = [&](int kind, int j) { return table[int64(kind) * n_columns + column_at(j)]; };
    Stored loaded[PACK][DEPTH];
    Real fit[PACK][DEPTH];
#pragma unroll
    for (int j = 0; j < PACK; j++)
#pragma unroll
      for (int i = 0; i < DEPTH; i++) {
        loaded[j][i] = values[(first_row + row_at(i)) * row_step + column_at(j) * column_step];
        fit[j][i] = fitted ? fitted[(first_row + row_at(i)) * n_columns + column_at(j)] : 0;
      }

#pragma unroll 1
    for (int pack = 0; axes && pack < n_packs; pack++) {
      Pack<Real> axis[PACK];
#pragma unroll
      for (int j = 0; j < PACK; j++) axis[j] = axis_packs[pack * n_columns + column_at(j)];
#pragma unroll
      for (int i = 0; i < DEPTH; i++) {
        const Pack<Real> score = score_packs[row_at(i) * n_packs + pack];
#pragma unroll
        for (int p = 0; p < PACK * PACK; p++) fit[p % PACK][i] += score.at[p / PACK] * axis[p % PACK].at[p / PACK];
      }
    }

#pragma unroll
    for (int j = 0; j < PACK && first + j * across < n_columns; j++)
#pragma unroll
      for (int i = 0; i < DEPTH; i++) {
        const Real z = minus(loaded[j][i], entry(SHIFT, j)) * entry(GAIN, j) + entry(OFFSET, j);
        const Real residual = z - fit[j][i], move = z - entry(LEVEL, j);
        outside[i] += entry(COUNTED, j) * residual * residual;
        if (move > entry(TOLERANCE, j) || -move > entry(TOLERANCE, j)) drift[i] += move * move;
      }
  }

#pragma unroll
  for (int i = 0; i < DEPTH; i++) {
    const int place = seat.column * pitch + seat.lane + i * seat.lanes;
    parts[0][place] = within[i], parts[1][place] = outside[i], parts[2][place] = drift[i];
  }
  __syncthreads();
  for (int kind = 0; kind < n_distances; kind++)
    for (int row = threadIdx.x; row < rows; row += THREADS) {
      Real total = 0;
      for (int part = 0; part < across; part++) total += parts[kind][part * pitch + row];
      out[kind * out_step + first_row + row] = total;
      if (!isfinite(total)) atomicOr(not_finite, 1);
    }
}

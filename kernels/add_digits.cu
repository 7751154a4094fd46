// Adds the products of the digits from round_digits.cu to the lower triangle of a float64 Gram matrix.
//
//   gram[i][j] += sum over the slabs of steps[i] * steps[j] * 256^(a + b) * products[i][a][j][b]
//
// The one digit of an 8-bit value is `middle - shift` short of the shifted value. Given the shifted values' `sums`,
// that is put right here, exactly, because every term is a whole number. A thread owns one entry.
#include "common.cuh"

constexpr int THREADS = 256;

extern "C" __global__ void __launch_bounds__(THREADS)
    add_digits(const int32* __restrict__ products, int n_slabs, int64 pitch, int n_digits, int n_columns,
               const double* __restrict__ steps, double middle, const double* __restrict__ shifts,
               const double* __restrict__ sums, double n_rows, double* __restrict__ gram) {
  const int i = blockIdx.x;  // a grid's second axis would hold only 65,535 rows
  const int j = blockIdx.y * THREADS + threadIdx.x;
  if (j > i) return;
  double total = 0;
#pragma unroll 2
  for (int slab = 0; slab < n_slabs; slab++) {
    const int32* corner = products + (slab * pitch + i * n_digits) * pitch + j * n_digits;
    double product = 0;
    for (int a = n_digits - 1; a >= 0; a--) {
      int64 line = 0;
      for (int b = n_digits - 1; b >= 0; b--) line = 256 * line + corner[a * pitch + b];
      product = 256 * product + double(line);
    }
    total += product * steps[int64(slab) * n_columns + i] * steps[int64(slab) * n_columns + j];
  }
  if (n_digits == 1) {
    const double short_i = middle - shifts[i], short_j = middle - shifts[j];
    total += short_i * sums[j] + short_j * sums[i] - n_rows * short_i * short_j;
  }
  gram[int64(i) * n_columns + j] += total;
}

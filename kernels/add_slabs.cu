// total += the sum of the slabs, in float64 and in a fixed order. A slab is `size` contiguous values, in rows of `width`.
// The threads that own a value each add a share of the slabs.
#include "common.cuh"

constexpr int THREADS = 256;

extern "C" __global__ void __launch_bounds__(THREADS)
    add_slabs(const Real* __restrict__ slabs, int n_slabs, int64 slab_step, int64 size, int64 width, int block_values,
              double* __restrict__ total, int64 total_pitch) {
  __shared__ double shared[THREADS];
  const Seat seat(THREADS, block_values, false);
  const int64 index = int64(blockIdx.x) * block_values + seat.column;
  const bool working = seat.taken && index < size;
  double sum = 0;
  if (working) {
#pragma unroll 8
    for (int slab = seat.lane; slab < n_slabs; slab += seat.lanes) sum += widen(slabs[slab * slab_step + index]);
  }
  sum = seat.column_total(sum, shared);
  if (working && seat.lane == 0) total[index / width * total_pitch + index % width] += sum;
}

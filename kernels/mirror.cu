// Copies the lower triangle of a square matrix to the upper, and its diagonal to a vector. A block owns one row.
#include "common.cuh"

extern "C" __global__ void mirror(double* matrix, int64 size, double* diagonal) {
  const int64 row = blockIdx.x;
  if (threadIdx.x == 0) diagonal[row] = matrix[row * size + row];
#pragma unroll 1
  for (int64 column = row + 1 + threadIdx.x; column < size; column += blockDim.x)
    matrix[row * size + column] = matrix[column * size + row];
}

// Copies the lower triangle of a square matrix to the upper. A block owns one row.
#include "common.cuh"

extern "C" __global__ void mirror(double* matrix, int64 size) {
  const int64 row = blockIdx.x;
  for (int64 column = row + 1 + threadIdx.x; column < size; column += blockDim.x)
    matrix[row * size + column] = matrix[column * size + row];
}

// Rounds shifted rows to signed 8-bit digits, laid out for the integer tensor cores, and measures what that loses.
//
//   value - shift = (whole + error) * step        step is a power of two, one for each column of each slab of rows
//   digits[slab][column][i][row] = digit i of whole, in base 256
//
// A step has to suit the slab's largest value, its peak, which is known only once the slab has been read. So:
//   MEASURE   only records the peaks. It is meant for a sample, whose peaks become the guesses.
//   GUESS     rounds with steps that suit the guesses times `headroom`, and records the true peaks.
//   CORRECT   rounds again only those columns of a slab whose peaks were beyond their steps' range.
//   BYTES     is for 8-bit values and whole shifts. The step is 1, and the one digit is the value less its type's middle.
//
// A block owns COLUMNS columns of CHUNK_ROWS rows. A thread owns one column, and DEPTH adjacent rows at a time, whose
// digits it stores as one word of 16 bytes for each place. The grid has one axis, since a second one would hold only
// 65,535 chunks. Blocks that are next to each other share their rows.
#include "common.cuh"

constexpr int THREADS = 256;
constexpr int COLUMNS = 16;
constexpr int DEPTH = 16;
constexpr int CHUNK_ROWS = 2048;
constexpr int MOST_DIGITS = 4;
enum { MEASURE, GUESS, CORRECT, BYTES };
enum { SUM, SQUARES, ERROR_SUM, CROSS, ERROR_SQUARES, COARSE_SQUARES, N_SUMS };  // the rows of a chunk's sums

// Where many values span only this few steps, their errors resemble the values, and so each other's.
constexpr int FEW_STEPS = 32;
// Under this the reciprocal of a step would overflow.
constexpr double LEAST_STEP = sizeof(Real) == sizeof(float) ? 0x1p-120 : 0x1p-1000;

struct alignas(16) Word {
  uint32 at[DEPTH / 4];
};

__device__ inline float nearest(float value) { return rintf(value); }
__device__ inline double nearest(double value) { return rint(value); }
__device__ inline float magnitude(float value) { return fabsf(value); }
__device__ inline double magnitude(double value) { return fabs(value); }
__device__ inline double multiply(double value, double factor) { return value * factor; }

// These two work on the bits of a double, since most GPUs are slow at its arithmetic.
constexpr int MANTISSA_BITS = 52;
constexpr int64 EXPONENT_BIAS = 1023;

__device__ inline double power_of_two(int exponent) {
  return __longlong_as_double((EXPONENT_BIAS + exponent) << MANTISSA_BITS);
}

__device__ inline double reciprocal_of_step(double step) {
  return __longlong_as_double((2 * EXPONENT_BIAS << MANTISSA_BITS) - __double_as_longlong(step));
}

// The least power of two in whose multiples `peak` fits the digits.
__device__ inline double step_for(double peak, int n_digits) {
  const double share = power_of_two(-8 * (n_digits - 1)) * (1.0 / 127);
  const double least = peak * share > LEAST_STEP ? peak * share : LEAST_STEP;
  const int64 mantissa = (int64(1) << MANTISSA_BITS) - 1;  // adding it carries into the exponent, if any of its bits is set
  return __longlong_as_double((__double_as_longlong(least) + mantissa) & ~mantissa);
}

// What `minus` lost to rounding (Knuth's two-sum). Four digits are finer than a float's own last bit.
template <class Number>
__device__ float lost(Number value, float shift, float difference) {
  const float added = subtract(0, shift);  // a plain minus sign would flush a subnormal shift to zero
  const float from_added = subtract(difference, float(value));
  const float from_value = subtract(difference, from_added);
  return subtract(subtract(float(value), from_value), subtract(from_added, added));
}

template <class Number>
__device__ double lost(Number, double, double) {
  return 0;
}

__device__ inline int middle_of(const uint8*) { return 128; }
__device__ inline int middle_of(const void*) { return 0; }

// `packed` promises that each column is contiguous and aligned.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
    round_digits(const Stored* __restrict__ values, int64 n_rows, int n_columns, int64 row_step, int64 column_step,
                 int column_major, int packed, const double* __restrict__ shifts, int mode, int n_digits, int slab_rows,
                 const double* __restrict__ guesses, double headroom, uint64* peaks, int8* __restrict__ digits,
                 double* __restrict__ steps, double* __restrict__ sums) {
  __shared__ double shared[THREADS];
  __shared__ int32 any_work;
  const Seat seat(THREADS, COLUMNS, column_major);
  const int column_groups = (n_columns + COLUMNS - 1) / COLUMNS;
  const int column = blockIdx.x % column_groups * COLUMNS + seat.column;
  const int chunk_in_piece = blockIdx.x / column_groups;
  const int chunks_per_slab = (slab_rows + CHUNK_ROWS - 1) / CHUNK_ROWS;
  const int slab = chunk_in_piece / chunks_per_slab;
  const int chunk = chunk_in_piece % chunks_per_slab;
  const int64 place = int64(slab) * n_columns + column;

  bool working = column < n_columns;
  double step = working && (mode == GUESS || mode == CORRECT) ? step_for(guesses[column] * headroom, n_digits) : 1;
  if (mode == CORRECT) {
    const double needed = working ? step_for(__longlong_as_double(peaks[place]), n_digits) : 0;
    working = needed > step;
    step = needed;
    if (threadIdx.x == 0) any_work = 0;
    __syncthreads();
    if (working) atomicOr(&any_work, 1);
    __syncthreads();
    if (!any_work) return;
  }

  int64 sum = 0;
  int n_read = 0, n_coarse = 0;
  Real peak = 0, squares = 0, error_sum = 0, cross = 0, error_squares = 0;
  if (working) {
    const Real shift = to_real(shifts[column]);
    const Real scale = to_real(reciprocal_of_step(step));
    const Real limit = Real(127 << 24);  // what four digits hold. A wrong guess must not overflow an int32.
    const int middle = mode != BYTES ? 0 : middle_of(values) - int(shift);
    const int end = at_most(slab_rows, int64(chunk + 1) * CHUNK_ROWS);

    for (int first = chunk * CHUNK_ROWS + seat.lane * DEPTH; first < end; first += seat.lanes * DEPTH) {
      const int64 row = int64(slab) * slab_rows + first;
      const int rows = row < n_rows ? at_most(DEPTH, n_rows - row) : 0;
      const Stored* from = values + row * row_step + column * column_step;
      Pack<Stored> loaded[DEPTH / PACK];
      if (packed && rows == DEPTH) {
#pragma unroll
        for (int i = 0; i < DEPTH / PACK; i++) loaded[i] = reinterpret_cast<const Pack<Stored>*>(from)[i];
      } else {
#pragma unroll
        for (int i = 0; i < DEPTH; i++) loaded[i / PACK].at[i % PACK] = i < rows ? from[i * row_step] : Stored();
      }

      Word words[MOST_DIGITS] = {};
      n_read += rows;
#pragma unroll
      for (int i = 0; i < DEPTH; i++) {
        if (i >= rows) continue;
        const Stored value = loaded[i / PACK].at[i % PACK];
        const Real shifted = minus(value, shift), scaled = multiply(shifted, scale);
        peak = magnitude(shifted) > peak ? magnitude(shifted) : peak;
        const Real rounded = nearest(scaled);
        // NaN if the value is not finite, which the sums then show.
        Real error = (scaled - rounded) + multiply(lost(value, shift, shifted), scale);
        int32 whole = magnitude(rounded) <= limit ? int32(rounded) : 0;
        if (n_digits > 3 && magnitude(error) < 256) {  // the last digit has room for what the subtraction lost
          whole += int32(nearest(error));
          error -= nearest(error);
        }
        sum += whole;
        squares += rounded * rounded;
        error_sum += error;
        cross += rounded * error;
        error_squares += error * error;
        n_coarse += error != 0 && magnitude(rounded) < FEW_STEPS;

        // Adding 128 in each place and taking it off each byte again gives digits from -128 to 127.
        const uint32 bytes = (uint32(whole - middle) + 0x80808080u) ^ 0x80808080u;
#pragma unroll
        for (int digit = 0; digit < MOST_DIGITS; digit++)
          words[digit].at[i / 4] |= (bytes >> 8 * digit & 0xff) << 8 * (i % 4);
      }

      const int64 to = (int64(slab) * column_groups * COLUMNS + column) * n_digits * slab_rows + first;
#pragma unroll
      for (int digit = 0; digit < MOST_DIGITS; digit++)
        if (digit < n_digits) *reinterpret_cast<Word*>(digits + to + int64(digit) * slab_rows) = words[digit];
    }
    // The bits of floats that are not negative are in the same order as the floats.
    if (mode == MEASURE || mode == GUESS) atomicMax(peaks + place, uint64(__double_as_longlong(widen(peak))));
  }
  if (mode == MEASURE) return;

  const bool leads = working && seat.lane == 0;
  if (leads && chunk == 0) steps[place] = step;
  const auto report = [&](int kind, double value, double unit) {
    const double total = seat.column_total(value, shared);
    if (leads) sums[(int64(chunk_in_piece) * N_SUMS + kind) * n_columns + column] = total * unit * step;
  };
  report(SUM, double(sum), 1);
  report(SQUARES, widen(squares), step);
  report(ERROR_SUM, widen(error_sum), 1);
  report(CROSS, widen(cross), step);
  report(ERROR_SQUARES, widen(error_squares), step);
  report(COARSE_SQUARES, 8 * n_coarse > n_read ? widen(error_squares) : 0, step);
}

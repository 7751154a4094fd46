// Rounds shifted rows to DIGITS signed 8-bit digits, laid out for the integer tensor cores, and measures the loss.
//
//   value - shift = (whole + error) * step        step is a power of two, one for each column of each slab of rows
//   digits[slab][column][i][row] = digit i of whole, in base 256
//
// A step has to suit the slab's largest value, its peak, which is known only once the slab has been read. So:
//   MEASURE   only records the peaks. It is meant for a sample, whose peaks become the guesses.
//   GUESS     rounds with steps that suit the guesses times `headroom`, and records the true peaks.
//   CORRECT   rounds again only those columns of a slab whose peaks were beyond their steps' range.
// One digit is for 8-bit values and whole shifts. Its step is 1, and it is the value less its type's middle.
//
// A block owns COLUMNS columns of CHUNK_ROWS rows. A thread owns one column, and DEPTH adjacent rows at a time, whose
// digits it stores as 16 bytes for each place. The grid has one axis, since a second one would hold only 65,535 chunks.
// Blocks that are next to each other share their rows.
#include "common.cuh"

constexpr int THREADS = 256;
constexpr int COLUMNS = 16;
constexpr int DEPTH = 16;
constexpr int CHUNK_ROWS = 2048;
enum { MEASURE, GUESS, CORRECT };
enum { SUM, SQUARES, ERROR_SUM, CROSS, ERROR_SQUARES, COARSE_SQUARES, N_SUMS };  // the rows of a chunk's sums

template <class Number>
constexpr bool IS_UNSIGNED_BYTE = false;
template <>
constexpr bool IS_UNSIGNED_BYTE<uint8> = true;

constexpr bool IS_SINGLE = sizeof(Real) == sizeof(float);
constexpr int FEW_STEPS = 32;  // values that span only so few have errors that resemble them, and so each other's
constexpr double LEAST_STEP = IS_SINGLE ? 0x1p-120 : 0x1p-1000;  // under this its reciprocal would overflow
constexpr double LEAST_PEAK = IS_SINGLE ? 0x1p-40 : 0;  // beside the shift, whose count of steps must not overflow
constexpr int MIDDLE = IS_UNSIGNED_BYTE<Stored> ? 128 : 0;
// Adding 128 in each lower place, and flipping that bit of each byte afterwards, gives digits from -128 to 127.
constexpr uint32 BIAS = DIGITS == 1 ? MIDDLE : 0x808080 >> 8 * (4 - DIGITS);

__device__ inline double multiply(double value, double factor) { return value * factor; }

// These two work on the bits of a double, since most GPUs are slow at its arithmetic.
constexpr int MANTISSA_BITS = 52;
constexpr int64 EXPONENT_BIAS = 1023;

__device__ inline double reciprocal_of_step(double step) {
  return __longlong_as_double((2 * EXPONENT_BIAS << MANTISSA_BITS) - __double_as_longlong(step));
}

// The least power of two in whose multiples `peak` fits the digits.
__device__ inline double step_for(double peak) {
  const double least = fmax(peak * (1.0 / (127 << 8 * (DIGITS - 1))), LEAST_STEP);
  const int64 mantissa = (int64(1) << MANTISSA_BITS) - 1;  // adding it carries into the exponent, if any bit is set
  return __longlong_as_double((__double_as_longlong(least) + mantissa) & ~mantissa);
}

// Sets `rounded` to the nearest whole number, and returns that plus BIAS, in as many bytes as there are digits.
// Adding 1.5 * 2^mantissa leaves it in the last bits, several times sooner than a conversion does.
__device__ inline uint32 nearest(double scaled, double& rounded) {
  const double moved = scaled + (0x1.8p52 + BIAS);
  rounded = moved - (0x1.8p52 + BIAS);
  return __double_as_longlong(moved);
}

__device__ inline uint32 nearest(float scaled, float& rounded) {
  if constexpr (DIGITS > 2) {  // a float has too few bits for that
    rounded = rintf(scaled);
    return __float2int_rn(scaled) + BIAS;
  } else {
    const float moved = scaled + (0x1.8p23f + BIAS);
    rounded = moved - (0x1.8p23f + BIAS);
    return __float_as_uint(moved);
  }
}

// What `minus` lost to rounding, by Knuth's two-sum.
__device__ inline float lost(float value, float shift, float difference) {
  const float added = subtract(0, shift);  // a plain minus sign would flush a subnormal shift to zero
  const float from_value = subtract(difference, added);
  return subtract(subtract(value, from_value), subtract(subtract(difference, from_value), added));
}

// Rounds the values of one thread, and adds up what they lose.
struct Rounder {
  Real shift, scale;
  float shift_steps = multiply(shift, scale), whole_steps = rintf(shift_steps);
  Real peak = 0, squares = 0, error_sum = 0, cross = 0, error_squares = 0;
  int n_coarse = 0;

  // The digits are the bytes of the result, once the bits of BIAS are flipped.
  __device__ uint32 operator()(Stored value) {
    if constexpr (DIGITS == 1) return uint8(value);
    const Real shifted = minus(value, shift), scaled = multiply(shifted, scale);
    Real rounded;
    uint32 bytes = nearest(scaled, rounded);
    Real error = scaled - rounded;  // NaN if the value is not finite, which the sums then show
    if constexpr (IS_SINGLE && DIGITS < 4) {  // afresh, since `minus` rounds and a float holds these whole steps
      error = (multiply(float(value), float(scale)) - (rounded + whole_steps)) - (shift_steps - whole_steps);
    } else if constexpr (IS_SINGLE) {
      error += multiply(lost(float(value), shift, shifted), float(scale));
      if (fabs(error) < 256) bytes += __float2int_rn(error), error -= rintf(error);  // the last digit has room for it
    }
    peak = fmax(peak, fabs(shifted));
    squares += rounded * rounded;
    error_sum += error;
    cross += rounded * error;
    error_squares += error * error;
    if (error != 0 && fabs(rounded) < FEW_STEPS) n_coarse++;
    return bytes;
  }
};

struct alignas(16) Run {
  uint32 words[DEPTH / 4];  // one place's digits of DEPTH rows
};

// One place's digits of four results of a Rounder.
__device__ inline uint32 digits_at(int place, const uint32* four) {
  const uint32 pick = place < 2 ? 0x5140 : 0x7362;  // two places of two results, which both of those places reuse
  const uint32 low = __byte_perm(four[0], four[1], pick), high = __byte_perm(four[2], four[3], pick);
  return __byte_perm(low, high, place % 2 ? 0x7632 : 0x5410) ^ (BIAS >> 8 * place & 0xff) * 0x01010101;
}

// `packed` promises that each column is contiguous and aligned.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
    round_digits(const Stored* __restrict__ values, int64 n_rows, int n_columns, int64 row_step, int64 column_step,
                 int column_major, int packed, const double* __restrict__ shifts, int mode, int slab_rows,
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
  const double shift = working ? shifts[column] : 0;
  double step = working && guesses ? step_for(fmax(guesses[column] * headroom, fabs(shift) * LEAST_PEAK)) : 1;
  if (mode == CORRECT) {
    const double needed = working ? step_for(__longlong_as_double(peaks[place])) : 0;
    working = needed > step;
    step = needed;
    if (threadIdx.x == 0) any_work = 0;
    __syncthreads();
    if (working) atomicOr(&any_work, 1);
    __syncthreads();
    if (!any_work) return;
  }

  Rounder round{to_real(shift), to_real(reciprocal_of_step(step))};
  int digit_sums[DIGITS] = {}, digit_squares = 0, n_read = 0;  // the squares only if there is one digit
  if (working) {
    // Rows are counted within the slab. Those from `filled` to `end` are padding.
    const int64 rows_left = n_rows - int64(slab) * slab_rows;
    const int end = at_most(slab_rows, int64(chunk + 1) * CHUNK_ROWS);
    const int filled = rows_left < 0 ? 0 : at_most(end, rows_left);
    const Stored* from = values + int64(slab) * slab_rows * row_step + column * column_step;
    int8* to = digits + (int64(slab) * column_groups * COLUMNS + column) * DIGITS * slab_rows;
    int first = chunk * CHUNK_ROWS + seat.lane * DEPTH;

    const auto each_full_run = [&](auto work) {
#pragma unroll 1
      for (; first + DEPTH <= filled; first += seat.lanes * DEPTH, n_read += DEPTH) {
        const Stored* next = from + first * row_step;
        Stored run[DEPTH];
        if (packed) {
#pragma unroll
          for (int i = 0; i < DEPTH; i += PACK) {
            const Pack<Stored> pack = *reinterpret_cast<const Pack<Stored>*>(next + i);
#pragma unroll
            for (int j = 0; j < PACK; j++) run[i + j] = pack.at[j];
          }
        } else {
#pragma unroll
          for (int i = 0; i < DEPTH; i++, next += row_step) run[i] = *next;
        }
        work(run);
      }
    };

    if (DIGITS > 1 && mode == MEASURE) {
      each_full_run([&](const Stored* run) {
#pragma unroll
        for (int i = 0; i < DEPTH; i++) round.peak = fmax(round.peak, fabs(minus(run[i], round.shift)));
      });
    } else {
      each_full_run([&](const Stored* run) {
        uint32 bytes[DEPTH];
#pragma unroll
        for (int i = 0; i < DEPTH; i++) bytes[i] = round(run[i]);
#pragma unroll
        for (int digit = 0; digit < DIGITS; digit++) {
          Run stored;
#pragma unroll
          for (int i = 0; i < DEPTH / 4; i++) {
            const int word = stored.words[i] = digits_at(digit, bytes + 4 * i);
            digit_sums[digit] = __dp4a(word, 0x01010101, digit_sums[digit]);
            if (DIGITS == 1) digit_squares = __dp4a(word, word, digit_squares);
          }
          *reinterpret_cast<Run*>(to + digit * slab_rows + first) = stored;
        }
      });
    }

    for (; first < end; first += seat.lanes * DEPTH)
#pragma unroll 1
      for (int row = first; row < at_most(end, first + DEPTH); row++) {
        const uint32 bytes = row < filled ? round(from[row * row_step]) ^ BIAS : 0;
        n_read += row < filled;
        if (DIGITS == 1) digit_squares += int8(bytes) * int8(bytes);
#pragma unroll
        for (int digit = 0; digit < DIGITS && digits; digit++)
          digit_sums[digit] += to[digit * slab_rows + row] = bytes >> 8 * digit;
      }
    // The bits of floats that are not negative are in the same order as the floats.
    if (DIGITS > 1 && mode != CORRECT) atomicMax(peaks + place, uint64(__double_as_longlong(widen(round.peak))));
  }
  if (mode == MEASURE) return;

  const int short_by = DIGITS == 1 ? MIDDLE - int(round.shift) : 0;  // the one digit, of the shifted value
  int64 sum = n_read * short_by;
#pragma unroll
  for (int digit = 0; digit < DIGITS; digit++) sum += digit_sums[digit] * (int64(1) << 8 * digit);
  const bool leads = working && seat.lane == 0;
  if (leads && chunk == 0) steps[place] = step;
  const auto report = [&](int kind, double value, double unit) {
    const double total = seat.column_total(value, shared);
    if (leads) sums[(int64(chunk_in_piece) * N_SUMS + kind) * n_columns + column] = total * unit * step;
  };
  report(SUM, double(sum), 1);
  report(SQUARES, DIGITS == 1 ? digit_squares + short_by * (sum + digit_sums[0]) : widen(round.squares), step);
  report(ERROR_SUM, widen(round.error_sum), 1);
  report(CROSS, widen(round.cross), step);
  report(ERROR_SQUARES, widen(round.error_squares), step);
  report(COARSE_SQUARES, 8 * round.n_coarse > n_read ? widen(round.error_squares) : 0, step);
}

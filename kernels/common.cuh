// What the CUDA kernels share. Each is compiled with its element types as macros: -DStored=uint8 -DReal=float32.
// Steps and pitches count elements. No kernel adds floats atomically, so the same launch gives the same bits.

using int8 = signed char;
using int16 = short;
using int32 = int;
using int64 = long long;
using uint8 = unsigned char;
using uint16 = unsigned short;
using uint32 = unsigned int;
using uint64 = unsigned long long;
using float32 = float;
using float64 = double;

#ifdef __CUDACC__
// Written in PTX so that no toolkit header is needed.
struct float16 {
  uint16 bits;
  __device__ operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
};

// CuPy compiles with -ftz=true, under which a plain cast or subtraction would turn a subnormal float into zero, and a
// column of them would pass for a constant one.
__device__ inline double widen(float value) {
  double wide;
  asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(value));
  return wide;
}

__device__ inline float subtract(float value, float origin) {
  asm("sub.rn.f32 %0, %0, %1;" : "+f"(value) : "f"(origin));
  return value;
}

__device__ inline float multiply(float value, float factor) {
  asm("mul.rn.f32 %0, %0, %1;" : "+f"(value) : "f"(factor));
  return value;
}

__device__ inline float shorten(double value) {
  float single;
  asm("cvt.rn.f32.f64 %0, %1;" : "=f"(single) : "d"(value));
  return single;
}
#endif

// The top half of a float32.
struct bfloat16 {
  uint16 bits;
  __device__ operator float() const { return __uint_as_float(uint32(bits) << 16); }
};

__device__ inline Real to_real(double value) { return sizeof(Real) == sizeof(float) ? shorten(value) : value; }

template <class Number>
__device__ double widen(Number value) {
  return value;
}

__device__ inline double widen(bfloat16 value) { return widen(float(value)); }

// value - origin, in the precision of origin.
template <class Number>
__device__ float minus(Number value, float origin) {
  return subtract(float(value), origin);
}

template <class Number>
__device__ double minus(Number value, double origin) {
  return widen(value) - origin;
}

// A double holds a 64-bit integer exactly once its low 11 bits are set aside.
__device__ inline double minus(int64 value, double origin) {
  return (double(value - value % 2048) - origin) + double(value % 2048);
}

__device__ inline double minus(uint64 value, double origin) {
  return (double(value - value % 2048) - origin) + double(value % 2048);
}

template <class Count>
__device__ int at_most(int most, Count count) {
  return count < most ? count : most;
}

// As many adjacent values as one 16-byte access moves, once they are Real.
constexpr int PACK = 16 / sizeof(Real);

template <class Number>
struct alignas(PACK * sizeof(Number)) Pack {
  Number at[PACK];
};

// A block's threads, laid out as `lanes` rows of `columns` so that neighbouring threads read neighbouring memory.
struct Seat {
  int lanes, lane, column;
  int lane_step;  // from one thread to that in the next lane of its column
  bool taken;     // false for the threads left over

  __device__ Seat(int threads, int columns, bool column_major) {
    const int thread = threadIdx.x;
    lanes = threads / columns;
    lane = column_major ? thread % lanes : thread / columns;
    column = column_major ? thread / lanes : thread % columns;
    lane_step = column_major ? 1 : columns;
    taken = thread < lanes * columns;
  }

  // The sum of `value` over a column's lanes, for the thread in lane 0. All of the block's threads must call it.
  __device__ double column_total(double value, double* shared) const {
    __syncthreads();
    shared[threadIdx.x] = value;
    __syncthreads();
    double total = 0;
    if (taken && lane == 0)
      for (int other = 0; other < lanes; other++) total += shared[threadIdx.x + other * lane_step];
    return total;
  }
};

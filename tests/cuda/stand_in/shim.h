// Runs a CUDA kernel on the CPU, unchanged: g++ -include shim.h kernel.cu, then EXPORT(kernel).
//
// Blocks run one after another. A block's threads are fibers that take turns at each barrier or, with
// -DSHIM_THREADS, real threads that the sanitizers can watch. Only what kernels/*.cu use is here.
#pragma once
#include <pthread.h>
#include <setjmp.h>
#include <ucontext.h>

#include <utility>

#define __global__
#define __device__
#define __launch_bounds__(...)
#define __shared__ static
#define isfinite __builtin_isfinite
#define isinf __builtin_isinf

using float16 = _Float16;

struct dim3 {
  unsigned x, y, z;
};

// What common.cuh writes in PTX.
inline float subtract(float value, float origin) { return value - origin; }
inline float multiply(float value, float factor) { return value * factor; }
inline float shorten(double value) { return value; }

extern "C" double log1p(double), rint(double), sqrt(double);
extern "C" float log1pf(float), rintf(float), sqrtf(float);
inline float log1p(float value) { return log1pf(value); }
inline float sqrt(float value) { return sqrtf(value); }
inline float fabs(float value) { return __builtin_fabsf(value); }
inline float fmax(float first, float second) { return __builtin_fmaxf(first, second); }
extern "C" double fabs(double), fmax(double, double);

inline int __float2int_rn(float value) {
  return value != value ? 0 : value >= 0x1p31f ? 0x7fffffff : int(rintf(fmax(value, -0x1p31f)));
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned picks) {
  const unsigned long bytes = low | static_cast<unsigned long>(high) << 32;
  unsigned result = 0;
  for (int i = 0; i < 4; i++) result |= (bytes >> 8 * (picks >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

inline int __dp4a(int first, int second, int sum) {
  for (int i = 0; i < 32; i += 8) sum += static_cast<signed char>(first >> i) * static_cast<signed char>(second >> i);
  return sum;
}

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }
inline long long __double_as_longlong(double value) { return __builtin_bit_cast(long long, value); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }

static dim3 gridDim, blockDim;
inline int atomicOr(int* target, int bits) { return __atomic_fetch_or(target, bits, __ATOMIC_RELAXED); }

inline void atomicMax(unsigned long long* target, unsigned long long value) {
  auto seen = __atomic_load_n(target, __ATOMIC_RELAXED);
  while (seen < value && !__atomic_compare_exchange_n(target, &seen, value, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
}

namespace shim {
constexpr unsigned MOST_THREADS = 256;
static void (*body)();
}  // namespace shim

#ifdef SHIM_THREADS
static thread_local dim3 threadIdx, blockIdx;

namespace shim {
static pthread_barrier_t barrier, block_over;

inline void* run_thread(void* index) {
  threadIdx = {unsigned(reinterpret_cast<unsigned long>(index)), 0, 0};
  for (blockIdx.y = 0; blockIdx.y < gridDim.y; blockIdx.y++)
    for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++) body(), pthread_barrier_wait(&block_over);
  return nullptr;
}

inline bool run_grid() {
  pthread_t threads[MOST_THREADS];
  pthread_attr_t small_stack;
  pthread_attr_init(&small_stack), pthread_attr_setstacksize(&small_stack, 1 << 18);
  pthread_barrier_init(&barrier, nullptr, blockDim.x), pthread_barrier_init(&block_over, nullptr, blockDim.x);
  for (unsigned long i = 0; i < blockDim.x; i++)
    if (pthread_create(&threads[i], &small_stack, run_thread, reinterpret_cast<void*>(i))) __builtin_abort();
  for (unsigned i = 0; i < blockDim.x; i++) pthread_join(threads[i], nullptr);
  pthread_barrier_destroy(&barrier), pthread_barrier_destroy(&block_over);
  return true;
}
}  // namespace shim

inline void __syncthreads() { pthread_barrier_wait(&shim::barrier); }

#else
static dim3 threadIdx, blockIdx;

namespace shim {
// makecontext starts each fiber, once. _longjmp switches between them with no system call.
static jmp_buf scheduler, fibers[MOST_THREADS];
static char stacks[MOST_THREADS][1 << 15];
static unsigned n_started, n_finished;

[[gnu::noinline]] static void yield() {
  if (!_setjmp(fibers[threadIdx.x])) _longjmp(scheduler, 1);
}

static void run_fiber() {
  for (;;) body(), n_finished++, yield();
}

[[gnu::noinline]] static void resume() {
  if (_setjmp(scheduler)) return;
  if (threadIdx.x < n_started) _longjmp(fibers[threadIdx.x], 1);
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[n_started++], 0, sizeof stacks[0]};
  makecontext(&context, run_fiber, 0);
  setcontext(&context);
}

// False if some threads of a block finish while others wait at a barrier.
static bool run_grid() {
  for (blockIdx.y = 0; blockIdx.y < gridDim.y; blockIdx.y++)
    for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++) {
      for (n_finished = 0; !n_finished;)
        for (threadIdx.x = 0; threadIdx.x < blockDim.x; threadIdx.x++) resume();
      if (n_finished != blockDim.x) return n_started = 0, false;
    }
  return true;
}
}  // namespace shim

static void __syncthreads() { shim::yield(); }
#endif

namespace shim {
// A parameter's type as NumPy would spell it, after '*' for a pointer or ' ' for a value.
template <class Number>
struct Spelling {
  static constexpr char text[] = {' ', Number(0.5) != 0 ? 'f' : Number(-1) < 0 ? 'i' : 'u', '0' + sizeof(Number)};
};

// A bfloat16 is passed as its bits.
template <class Number>
  requires requires(Number number) { number.bits; }
struct Spelling<Number> : Spelling<unsigned short> {};

template <class Number>
struct Spelling<Number*> {
  static constexpr char text[] = {'*', Spelling<Number>::text[1], Spelling<Number>::text[2]};
};

template <class... Parameters>
const char* signature(void (*)(Parameters...)) {
  static char text[3 * sizeof...(Parameters) + 1];
  char* end = text;
  ((__builtin_memcpy(end, Spelling<Parameters>::text, 3), end += 3), ...);
  return text;
}

// Each argument stands at the start of its own eight bytes.
template <class... Parameters>
void call(void (*kernel)(Parameters...), const unsigned long* arguments) {
  [&]<unsigned long... I>(std::index_sequence<I...>) {
    kernel(*reinterpret_cast<const Parameters*>(arguments + I)...);
  }(std::index_sequence_for<Parameters...>{});
}
}  // namespace shim

#define EXPORT(kernel)                                                                                    \
  extern "C" const char* signature() { return shim::signature(kernel); }                                  \
  extern "C" bool launch(unsigned across, unsigned down, unsigned threads, const unsigned long* values) { \
    static const unsigned long* arguments;                                                                \
    arguments = values, gridDim = {across, down, 1}, blockDim = {threads, 1, 1};                          \
    shim::body = [] { shim::call(kernel, arguments); };                                                   \
    return threads <= shim::MOST_THREADS && shim::run_grid();                                             \
  }

// Vectors as wide as this build's instruction set, and the loop that spreads tasks over threads.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <type_traits>
#include <vector>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#ifdef __AVX512F__
constexpr int LANES = 16;
#elif defined(__AVX2__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif

#define INLINE inline __attribute__((always_inline))

using Index = int64_t;
using Address = uintptr_t;
using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Words = uint32_t __attribute__((vector_size(4 * LANES)));
using Halves = uint16_t __attribute__((vector_size(2 * LANES)));
using Bytes = uint8_t __attribute__((vector_size(LANES)));

struct BFloat16 {
  uint16_t bits;
};

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

// Lanes past `count` read as zero and are not written, so any number of channels fits.
template <class Vector, class T>
INLINE Vector read(const T* from, Index count = LANES) {
  Vector value;
  if (__builtin_expect(count >= LANES, 1)) {
    std::memcpy(&value, from, sizeof value);
    return value;
  }
  T lanes[LANES] = {};
  for (Index lane = 0; lane < count; ++lane) lanes[lane] = from[lane];
  std::memcpy(&value, lanes, sizeof value);
  return value;
}

template <class T, class Vector>
INLINE void write(T* to, Vector value, Index count = LANES) {
  if (__builtin_expect(count >= LANES, 1)) {
    std::memcpy(static_cast<void*>(to), &value, sizeof value);
    return;
  }
  T lanes[LANES];
  std::memcpy(static_cast<void*>(lanes), &value, sizeof value);
  for (Index lane = 0; lane < count; ++lane) to[lane] = lanes[lane];
}

INLINE Floats load(const float* from, Index count = LANES) { return read<Floats>(from, count); }
INLINE void store(float* to, Floats value, Index count = LANES) { write(to, value, count); }

#ifdef __AVX512F__
// GCC splits a generic widening into two half-width steps.
INLINE Ints widen(Bytes bytes) { return (Ints)_mm512_cvtepu8_epi32((__m128i)bytes); }
INLINE Floats load(const BFloat16* from, Index count = LANES) {
  return (Floats)((Words)_mm512_cvtepu16_epi32((__m256i)read<Halves>(from, count)) << 16);
}
INLINE void store(BFloat16* to, Floats value, Index count = LANES) {
  write(to, (Halves)_mm512_cvtneps_pbh((__m512)value), count);
}
#else
INLINE Ints widen(Bytes bytes) { return __builtin_convertvector(bytes, Ints); }
#endif

// Written so that NaN passes through.
INLINE Floats relu(Floats x) { return x < 0 ? Floats{} : x; }

INLINE Floats square_root(Floats x) {
#pragma omp simd
  for (int lane = 0; lane < LANES; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}

// Calls body(float{}) or body(BFloat16{}).
template <class Body>
void with_type(bool bfloat16, Body body) {
  if (!bfloat16) return body(float{});
#ifdef __AVX512F__
  body(BFloat16{});
#else
  throw std::invalid_argument("bfloat16 arithmetic needs the avx512 build");
#endif
}

// Cache-line aligned and not initialised.
template <class T>
class Buffer {
  struct alignas(64) Line {
    char bytes[64];
  };
  std::unique_ptr<Line[]> lines;

 public:
  explicit Buffer(Index count) : lines(new Line[ceil_div(count * sizeof(T), 64)]) {}
  operator T*() const { return reinterpret_cast<T*>(lines.get()); }
};

// While one lives, its thread takes subnormal numbers as zero. The tiny gradients of a well-fitted batch would
// otherwise make a product ten times slower.
struct FlushToZero {
#ifdef __x86_64__
  const unsigned before = _mm_getcsr();
  FlushToZero() { _mm_setcsr(before | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON); }
  ~FlushToZero() { _mm_setcsr(before); }
#endif
};

// Runs body(task, scratch) for each task; a thread's scratch of `bytes` lasts from one task to the next.
// No task depends on which thread takes it, so results have the same bits at any thread count.
template <class Body>
void parallel_for(Index tasks, int threads, Index bytes, Body body) {
  threads = std::clamp<Index>(tasks, 1, threads);
  const Index share = ceil_div(bytes, 128) * 128;
  const Buffer<char> scratch(threads * share);
  Index next = 0;
#pragma omp parallel for num_threads(threads) schedule(static, 1)
  for (int thread = 0; thread < threads; ++thread) {
    const FlushToZero flushing;
    for (Index task; (task = __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED)) < tasks;)
      body(task, static_cast<void*>(scratch + thread * share));
  }
}

// A tensor [images, positions, channels] whose channels are adjacent.
struct Maps {
  Address address;
  Index images, positions, channels, image_stride, position_stride;

  template <class T>
  T* at(Index image, Index position, Index channel = 0) const {
    return reinterpret_cast<T*>(address) + image * image_stride + position * position_stride + channel;
  }
};

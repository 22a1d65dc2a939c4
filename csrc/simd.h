// Vectors as wide as this build's instruction set.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <type_traits>
#include <utility>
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
#define INLINE_LAMBDA __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 8")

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

struct Int8 {
  uint8_t bits;  // signed in weights, and unsigned in maps
};

INLINE float as_float(float x) { return x; }
INLINE float as_float(BFloat16 x) { return __builtin_bit_cast(float, uint32_t(x.bits) << 16); }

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
INLINE Bytes low_bytes(Ints x) { return (Bytes)_mm512_cvtepi32_epi8((__m512i)x); }
INLINE Floats load(const BFloat16* from, Index count = LANES) {
  return (Floats)((Words)_mm512_cvtepu16_epi32((__m256i)read<Halves>(from, count)) << 16);
}
INLINE void store(BFloat16* to, Floats value, Index count = LANES) {
  write(to, (Halves)_mm512_cvtneps_pbh((__m512)value), count);
}
#elif defined(__AVX2__)
INLINE Ints widen(Bytes bytes) { return (Ints)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((int64_t)bytes)); }
INLINE Bytes low_bytes(Ints x) {
  const __m256i halves = _mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0c080400));
  return (Bytes)_mm_cvtsi128_si64(
      _mm_unpacklo_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1)));
}
#else
INLINE Ints widen(Bytes bytes) { return __builtin_convertvector(bytes, Ints); }
INLINE Bytes low_bytes(Ints x) { return __builtin_convertvector(x, Bytes); }
// The portable build emulates bfloat16, so that any processor can test that code.
INLINE Floats load(const BFloat16* from, Index count = LANES) {
  return (Floats)(__builtin_convertvector(read<Halves>(from, count), Words) << 16);
}
INLINE void store(BFloat16* to, Floats value, Index count = LANES) {
  const Words bits = (Words)value, nearest_even = bits + 0x7fff + (bits >> 16 & 1);
  write(to, __builtin_convertvector((value != value ? bits | 0x400000 : nearest_even) >> 16, Halves), count);
}
#endif

// These two are written so that NaN passes through.
INLINE Floats relu(Floats x) { return x < 0 ? Floats{} : x; }
INLINE Floats larger(Floats best, Floats x) { return (Floats)((Ints)(x > best ? x : best) | (x != x)); }

INLINE Floats absolute(Floats x) { return (Floats)((Words)x & 0x7fffffff); }
INLINE Floats as_floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Ints larger(Ints a, Ints b) { return a > b ? a : b; }
INLINE Ints smaller(Ints a, Ints b) { return a < b ? a : b; }

INLINE float total(Floats x) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int lane = 0; lane < LANES; ++lane) sum += x[lane];
  return sum;
}

// a[FIRST], b[FIRST], a[FIRST + 1], b[FIRST + 1], ...
template <int FIRST, int... LANE>
INLINE Floats interleaved(Floats a, Floats b, std::integer_sequence<int, LANE...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (FIRST + LANE / 2 + LANE % 2 * LANES)...);
#else
  return __builtin_shuffle(a, b, Ints{(FIRST + LANE / 2 + LANE % 2 * LANES)...});
#endif
}

// Transposes a square of vectors by interleaving its halves log2(LANES) times.
INLINE void transpose(Floats (&square)[LANES]) {
  constexpr auto lanes = std::make_integer_sequence<int, LANES>();
#pragma GCC unroll 4
  for (int round = 1; round < LANES; round *= 2) {
    Floats mixed[LANES];
#pragma GCC unroll 8
    for (int i = 0; i < LANES / 2; ++i) {
      mixed[2 * i] = interleaved<0>(square[i], square[i + LANES / 2], lanes);
      mixed[2 * i + 1] = interleaved<LANES / 2>(square[i], square[i + LANES / 2], lanes);
    }
    std::copy_n(mixed, LANES, square);
  }
}

INLINE Floats square_root(Floats x) {
#pragma omp simd
  for (int lane = 0; lane < LANES; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}

// The type that a kernel multiplies in. int8 products take float32 maps, and give them.
enum Precision { FLOAT32, BFLOAT16, INT8 };

template <class T>
constexpr bool IS_INT8 = std::is_same_v<T, Int8>;
template <class T>
using Stored = std::conditional_t<IS_INT8<T>, float, T>;

// Calls body(float{}) or body(BFloat16{}).
template <class Body>
void with_float_type(int precision, Body body) {
  if (precision == FLOAT32) return body(float{});
#if defined(__AVX512F__) || !defined(__AVX2__)
  if (precision == BFLOAT16) return body(BFloat16{});
#endif
  throw std::invalid_argument("this kernel, in this build, lacks that precision");
}

template <class Body>
void with_any_type(int precision, Body body) {
  if (precision == INT8) return body(Int8{});
  with_float_type(precision, body);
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

// A tensor [images, positions, channels] whose channels are adjacent.
struct Maps {
  Address address;
  Index images, positions, channels, image_stride, position_stride;

  template <class T>
  T* at(Index image, Index position, Index channel = 0) const {
    return reinterpret_cast<T*>(address) + image * image_stride + position * position_stride + channel;
  }
};

// Maps as a product reads them: rounded to its type, and for int8 with a scale for each picture.
#pragma once

#include "product.h"

constexpr float ROUNDER = 1 << 23;  // a float this large has a whole number in its low bits

// The lowest and highest of zero and the values taken. The bits are compared, so NaN is the farthest of all.
struct Range {
  Ints positive = {};
  Words negative = {};

  INLINE void take(Floats x) {
    positive = larger(positive, (Ints)x);
    negative = (Words)x > negative ? (Words)x : negative;
  }

  std::pair<float, float> ends() const {
    int32_t high = 0;
    uint32_t low = 0x80000000;
    for (int lane = 0; lane < LANES; ++lane) high = std::max(high, positive[lane]), low = std::max(low, negative[lane]);
    return {__builtin_bit_cast(float, low), __builtin_bit_cast(float, high)};
  }
};

// to[k] = from[k] * inverse + offset, where `offset` holds ROUNDER.
INLINE void put_codes(Int8* to, const float* from, Index count, float inverse, float offset) {
  const auto codes = [=](Index at, Index left)
                         INLINE_LAMBDA { return (Ints)(load(from + at, left) * inverse + offset); };
  Index at = 0;
#if defined(__AVX2__) && !defined(__AVX512F__)
  // AVX2 cannot narrow a vector in one step, but four can share the steps.
  for (; at + 4 * LANES <= count; at += 4 * LANES) {
    const auto part = [=](int k) INLINE_LAMBDA { return (__m256i)(codes(at + k * LANES, LANES) & 255); };
    const __m256i bytes =
        _mm256_packus_epi16(_mm256_packs_epi32(part(0), part(1)), _mm256_packs_epi32(part(2), part(3)));
    _mm256_storeu_si256((__m256i*)(to + at),
                        _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
  }
#endif
  for (; at < count; at += LANES) write(to + at, low_bytes(codes(at, count - at)), count - at);
}

// Writes floats as T.
template <class T>
struct Coder {
  RowScale scale = {};
  explicit Coder(const Range&) {}
  INLINE void put(T* to, Floats x, Index count = LANES) const { store(to, x, count); }
  INLINE void put_all(T* to, const T* from, Index count) const { std::copy_n(from, count, to); }
};

// Zero has a code of its own, so padding is exact. 254 steps leave room for that shift.
template <>
struct Coder<Int8> {
  RowScale scale;
  float inverse, offset;

  explicit Coder(const Range& range) {
    const auto [low, high] = range.ends();
    const float step = (high - low) / 254 + 1e-30f, zero = __builtin_ceilf(-low / step);
    scale = {-zero * step, step}, inverse = 1 / step, offset = ROUNDER + zero;
  }
  INLINE void put(Int8* to, Floats x, Index count = LANES) const {
    write(to, low_bytes((Ints)(x * inverse + offset)), count);
  }
  INLINE void put_all(Int8* to, const float* from, Index count) const { put_codes(to, from, count, inverse, offset); }
};

// Contiguous maps that are `width` wide, with `border` zeros on each side. Rows of the copy are `pitch` bytes apart.
struct Padding {
  Index width, border, pitch;
};

template <class T>
void pad(const Maps x, const Padding padding, char* out, RowScale* scales, int threads) {
  const Index height = x.positions / padding.width, length = padding.width * x.channels, size = height * length;
  const Index margin = padding.border * x.channels, rows = height + 2 * padding.border;
  const Index pitch = padding.pitch / sizeof(T), group = ceil_div(16384, size);
  parallel_for(ceil_div(x.images, group), threads, 0, [=](Index task, void*) {
    for (Index image = task * group; image < std::min((task + 1) * group, x.images); ++image) {
      const Stored<T>* from = x.at<Stored<T>>(image, 0);
      Range range;
      for (Index at = 0; IS_INT8<T> && at < size; at += LANES) range.take(load(from + at, size - at));
      const Coder<T> coder(range);
      if (IS_INT8<T>) scales[image] = coder.scale;
      T zero[LANES];
      coder.put(zero, Floats{});
      T* to = reinterpret_cast<T*>(out) + image * rows * pitch;
      for (Index y = -padding.border; y < height + padding.border; ++y, to += pitch) {
        if (y < 0 || y >= height) {
          std::fill_n(to, pitch, zero[0]);
          continue;
        }
        std::fill_n(to, margin, zero[0]);
        coder.put_all(to + margin, from + y * length, length);
        std::fill(to + margin + length, to + pitch, zero[0]);
      }
    }
  });
}

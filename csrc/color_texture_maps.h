// Sliding-window histograms. A window is four 4x4 cells, and a cell's 64 one-byte counters are one cache line.
#pragma once

#include "threads.h"

namespace color_texture {

constexpr Index BAND = 40;  // window rows in a task
using Cell = uint8_t __attribute__((vector_size(64)));
enum Output { FLOAT32, FLOAT16, BFLOAT16, FLOAT32_ROOT, BFLOAT16_ROOT };

struct Images {
  Address address;
  Index count, height, width, image_stride, channel_stride, row_stride, column_stride;
};

// min(floor(8 * part / whole), 7) by long division.
INLINE Ints eighth(Ints part, Ints whole) {
  Ints digits = {};
  for (int bit = 0; bit < 3; ++bit) {
    part += part;
    const Ints fits = part >= whole;
    part -= whole & fits;
    digits += digits - fits;
  }
  return digits;
}

// Eight 4-bit counters in a word: bins 0-3 take the low halves of its bytes, and bins 4-7 the high halves.
INLINE Words vote(Ints bin) { return (Words{} + 1) << (Words)((bin & 3) << 3 | (bin & 4)); }

INLINE void count_pixels(Ints r, Ints g, Ints b, Ints gray, const Ints (&neighbours)[4], Words (&counters)[8]) {
  const Ints one = Ints{} + 1, value = larger(r, larger(g, b)), spread = value - smaller(r, smaller(g, b));
  Ints turn = r == value ? g - b : g == value ? 2 * spread + b - r : 4 * spread + r - g;
  turn += 6 * spread & (turn < 0);
  const Ints hue = eighth(turn, larger(6 * spread, one)), saturation = eighth(spread, larger(value, one));
  const Ints bins[6] = {r >> 5, g >> 5, b >> 5, hue, saturation, value >> 5};
  for (int plane = 0; plane < 6; ++plane) counters[plane] += vote(bins[plane]);

  Ints code = {};
  for (int k = 3; k >= 0; --k) code = 3 * code - (10 * neighbours[k] < 7 * gray) - 2 * (10 * neighbours[k] > 13 * gray);
  const Ints texture = code * 810 >> 12;  // code * 16 / 81, exact up to 80
  counters[6] += vote(texture) & (Words)(texture < 8);
  counters[7] += vote(texture) & (Words)(texture >= 8);
}

// One picture row as planes of `pitch` bytes: R, G, B, gray, and gray's right and left neighbours.
template <int STRIDE>
INLINE void split_row(const uint8_t* __restrict pixels, const Images& images, Index radius, Index pitch,
                      uint8_t* __restrict planes) {
  const Index width = images.width, step = STRIDE ? STRIDE : images.column_stride;
  const Index channel = STRIDE == 3 ? 1 : images.channel_stride, inner = std::max<Index>(width - radius, 0);
  uint8_t *gray = planes + 3 * pitch, *right = gray + pitch, *left = right + pitch;
#pragma omp simd simdlen(16)
  for (Index x = 0; x < width; ++x) {
    const uint8_t r = pixels[x * step], g = pixels[x * step + channel], b = pixels[x * step + 2 * channel];
    planes[x] = r, planes[pitch + x] = g, planes[2 * pitch + x] = b;
    gray[x] = uint16_t(77 * r + 150 * g + 29 * b + 128) >> 8;
  }
  std::copy_n(gray + width - inner, inner, right);
  std::fill_n(right + inner, width - inner, gray[width - 1]);
  std::fill_n(left, width - inner, gray[0]);
  std::copy_n(gray, inner, left + width - inner);
}

// A count / 64 has at most 7 significant bits, so dropping bits converts it exactly.
INLINE void write_window(const Cell& counts, Output output, Address maps, Index at) {
  for (int c = 0; c < 64; c += LANES) {
    const Ints count = widen(read<Bytes>(reinterpret_cast<const uint8_t*>(&counts) + c));
    Floats value = __builtin_convertvector(count, Floats) * (1.f / 64);
    if (output == FLOAT32_ROOT || output == BFLOAT16_ROOT) value = square_root(value);
    if (output == BFLOAT16_ROOT) value = (Floats)((Ints)value + 0x8000);  // no root of a count is a tie
    if (output == FLOAT32 || output == FLOAT32_ROOT) {
      store(reinterpret_cast<float*>(maps) + at + c, value);
    } else {
      const Ints bits = output == FLOAT16 ? larger(((Ints)value >> 13) - (112 << 10), Ints{}) : (Ints)value >> 16;
      write(reinterpret_cast<uint16_t*>(maps) + at + c, __builtin_convertvector(bits, Halves));
    }
  }
}

inline void maps(Images images, Index radius, Address out, int output, int threads) {
  const Index height = images.height, width = images.width, rows = height / 4, columns = width / 4;
  const Index bands = ceil_div(rows, BAND), pitch = ceil_div(width, LANES) * LANES, span = pitch + 8;
  const Index cell_bytes = 2 * (columns + 1) * sizeof(Cell), counter_bytes = 8 * span * sizeof(uint32_t);
  const Index plane_bytes = std::min(height, 4 * BAND + 4 + 2 * radius) * 6 * pitch;

  parallel_for(images.count * bands, threads, cell_bytes + counter_bytes + plane_bytes, [&](Index task, void* scratch) {
    const Index image = task / bands, first = task % bands * BAND, last = std::min(first + BAND, rows);
    const Index top = std::max<Index>(4 * first - 2 - radius, 0), bottom = std::min(4 * last + 2 + radius, height);
    Cell *above = static_cast<Cell*>(scratch), *below = above + columns + 1;
    auto* counters = reinterpret_cast<uint32_t*>(below + columns + 1);  // [8][span]; pixel x is at x + 2
    auto* planes = reinterpret_cast<uint8_t*>(counters + 8 * span);
    const auto row = [&](Index y) { return planes + (std::clamp<Index>(y, 0, height - 1) - top) * 6 * pitch; };

    for (Index y = top; y < bottom; ++y) {
      const auto* pixels =
          reinterpret_cast<uint8_t*>(images.address) + image * images.image_stride + y * images.row_stride;
      if (images.column_stride == 1)
        split_row<1>(pixels, images, radius, pitch, row(y));
      else if (images.column_stride == 3 && images.channel_stride == 1)
        split_row<3>(pixels, images, radius, pitch, row(y));
      else
        split_row<0>(pixels, images, radius, pitch, row(y));
    }
    std::fill_n(counters, 8 * span, 0);

    for (Index cell_row = first; cell_row <= last; ++cell_row, std::swap(above, below)) {
      // Counting hides the wait for the output's cache lines: a pixel's share of them is four values.
      const Index size = output == FLOAT32 || output == FLOAT32_ROOT ? 4 : 2;
      auto* ahead = reinterpret_cast<char*>(out) + (image * rows + std::max(cell_row - 1, first)) * columns * 64 * size;
      for (Index x = 0; x < width; x += LANES) {
        Words sums[8] = {};
        for (Index y = std::max<Index>(4 * cell_row - 2, 0); y < std::min(4 * cell_row + 2, height); ++y) {
          for (Index byte = 0; byte < 4 * LANES * size; byte += 64) __builtin_prefetch(ahead + byte, 1);
          ahead += 4 * LANES * size;
          const auto plane = [&](Index y, int which) { return widen(read<Bytes>(row(y) + which * pitch + x)); };
          const Ints neighbours[4] = {plane(y, 4), plane(y - radius, 3), plane(y, 5), plane(y + radius, 3)};
          count_pixels(plane(y, 0), plane(y, 1), plane(y, 2), plane(y, 3), neighbours, sums);
        }
        for (int plane = 0; plane < 8; ++plane) write(counters + plane * span + 2 + x, sums[plane], width - x);
      }
      for (Index x = 0; x <= columns; ++x)
        for (int plane = 0; plane < 8; ++plane) {
          uint64_t halves[2];  // two columns each; their sum is at most 8, so it still fits 4 bits
          std::memcpy(halves, counters + plane * span + 4 * x, sizeof halves);
          const uint64_t sum = halves[0] + halves[1], nibbles = 0x0f0f0f0f0f0f0f0f;
          const uint64_t low = sum & nibbles, high = sum >> 4 & nibbles;
          const uint64_t bins = uint32_t(low + (low >> 32)) | (high + (high >> 32)) << 32;
          std::memcpy(reinterpret_cast<uint8_t*>(below + x) + 8 * plane, &bins, sizeof bins);
        }
      for (Index x = 0; cell_row > first && x < columns; ++x)
        write_window(above[x] + above[x + 1] + below[x] + below[x + 1], Output(output), out,
                     ((image * rows + cell_row - 1) * columns + x) * 64);
    }
  });
}

}  // namespace color_texture

// A 3x3 convolution of a large map in tiles of 4x4 outputs, each 36 products in place of 144 (Lavin and Gray, 2016).
// A task takes its tiles through the transform, the products and the inverse without leaving L2. float32 only.
#pragma once

#include "product.h"

namespace winograd {

// The points are 0, A, -A, B, -B and infinity, as in ppmn_fast/_C/winograd.py.
constexpr float A = 0.70710678f, B = 1.41421356f;
constexpr int STEP = 4, SIDE = 6, PRODUCTS = SIDE * SIDE;

// The three transforms along one axis.
struct Input {
  static constexpr int FROM = SIDE, TO = SIDE;
  static INLINE void run(const Floats (&d)[FROM], Floats (&t)[TO]) {
    const Floats even_a = d[4] - 2 * d[2], odd_a = d[3] - 2 * d[1], even_b = d[4] - .5f * d[2],
                 odd_b = d[3] - .5f * d[1];
    t[0] = d[0] + even_a - .5f * d[2], t[5] = d[5] - .5f * odd_a - 2 * d[3];
    t[1] = even_a + A * odd_a, t[2] = even_a - A * odd_a, t[3] = even_b + B * odd_b, t[4] = even_b - B * odd_b;
  }
};

struct Output {
  static constexpr int FROM = SIDE, TO = STEP;
  static INLINE void run(const Floats (&m)[FROM], Floats (&y)[TO]) {
    const Floats even_a = m[1] + m[2], odd_a = A * (m[1] - m[2]), even_b = m[3] + m[4], odd_b = B * (m[3] - m[4]);
    y[0] = m[0] + even_a + even_b, y[1] = odd_a + odd_b;
    y[2] = .5f * even_a + 2 * even_b, y[3] = m[5] + .5f * odd_a + 2 * odd_b;
  }
};

struct OutputGrad {
  static constexpr int FROM = STEP, TO = SIDE;
  static INLINE void run(const Floats (&y)[FROM], Floats (&m)[TO]) {
    const Floats even_a = y[0] + .5f * y[2], odd_a = y[1] + .5f * y[3], even_b = y[0] + 2 * y[2],
                 odd_b = y[1] + 2 * y[3];
    m[0] = y[0], m[5] = y[3];
    m[1] = even_a + A * odd_a, m[2] = even_a - A * odd_a, m[3] = even_b + B * odd_b, m[4] = even_b - B * odd_b;
  }
};

// Calls put(y, x, value) over the transform of get(y, x) along both axes.
template <class Axis, class Get, class Put>
INLINE void transform(Get get, Put put) {
  Floats half[Axis::FROM][Axis::TO], in[Axis::FROM], out[Axis::TO];
#pragma GCC unroll 6
  for (int y = 0; y < Axis::FROM; ++y) {
#pragma GCC unroll 6
    for (int x = 0; x < Axis::FROM; ++x) in[x] = get(y, x);
    Axis::run(in, half[y]);
  }
#pragma GCC unroll 6
  for (int x = 0; x < Axis::TO; ++x) {
#pragma GCC unroll 6
    for (int y = 0; y < Axis::FROM; ++y) in[y] = half[y][x];
    Axis::run(in, out);
#pragma GCC unroll 6
    for (int y = 0; y < Axis::TO; ++y) put(y, x, out[y]);
  }
}

// A batch's tiles, numbered image by image and row by row.
struct Tiling {
  Index height, width, rows, columns;

  Tiling(const Maps& maps, Index width)
      : height(maps.positions / width), width(width), rows(ceil_div(height, STEP)), columns(ceil_div(width, STEP)) {}

  // The addresses of a tile's SIZE x SIZE positions. Those outside the map get `outside`.
  template <int SIZE>
  INLINE void locate(const Maps& maps, Index tile, Index channel, float* outside, float* (&at)[SIZE][SIZE]) const {
    const Index image = tile / (rows * columns), border = (SIZE - STEP) / 2;
    const Index top = tile / columns % rows * STEP - border, left = tile % columns * STEP - border;
    for (Index y = top; y < top + SIZE; ++y)
      for (Index x = left; x < left + SIZE; ++x)
        at[y - top][x - left] =
            0 <= y && y < height && 0 <= x && x < width ? maps.at<float>(image, y * width + x, channel) : outside;
  }

  // out[product * pitch + tile * PANEL + c], from one panel of channels of `count` tiles.
  template <class Axis>
  void gather(const Maps& maps, Index first, Index count, Index channel, float* out, Index pitch) const {
    float zeros[PANEL] = {}, *at[Axis::FROM][Axis::FROM], *next[Axis::FROM][Axis::FROM];
    const Index left = maps.channels - channel, last = maps.images * rows * columns - 1;
    locate(maps, first, channel, zeros, next);
    for (Index tile = 0; tile < count; ++tile, out += PANEL) {
      std::memcpy(at, next, sizeof at);
      locate(maps, std::min(first + tile + 1, last), channel, zeros, next);
      for (int c = 0; c < PANEL; c += LANES) {
        const auto put = [&](int y, int x, Floats value) { store(out + (y * SIDE + x) * pitch + c, value); };
        if (left - c < LANES)
          transform<Axis>([&](int y, int x) { return load(at[y][x] + c, left - c); }, put);
        else
          transform<Axis>([&](int y, int x) { return __builtin_prefetch(next[y][x] + c), load(at[y][x] + c); }, put);
      }
    }
  }
};

// `weights` is packed as [product][panel][channels][PANEL].
inline void convolve(const Maps x, Index width, const Word* weights, const float* bias, bool clip, const float* addend,
                     const Maps out, int threads) {
  const Tiling tiling(x, width);
  const Index tiles = x.images * tiling.rows * tiling.columns, panels = ceil_div(out.channels, PANEL);
  const Index depth = ceil_div(x.channels, PANEL), most = depth == 1 ? 18 : 30;
  const Index block = ceil_div(ceil_div(tiles, ceil_div(tiles, most * threads) * threads), TILE_ROWS) * TILE_ROWS;
  const Index pitch = block * PANEL + 16;  // the extra line spreads the products over the cache's sets
  const Index to_addend = addend ? addend - out.at<float>(0, 0) : 0;
  const Index matrix = x.channels * PANEL, spectrum = PRODUCTS * pitch;
  parallel_for(ceil_div(tiles, block), threads, (depth + 1) * spectrum * sizeof(float), [=](Index task, void* scratch) {
    const Index first = task * block, count = std::min(block, tiles - first);
    float *sums = static_cast<float*>(scratch), *inputs = sums + spectrum, spare[PANEL] = {};
    for (Index k = 0; k < depth; ++k) tiling.gather<Input>(x, first, count, k * PANEL, inputs + k * spectrum, pitch);
    std::vector<const Word*> rows(count);
    for (Index tile = 0; tile < count; ++tile) rows[tile] = reinterpret_cast<const Word*>(inputs + tile * PANEL);
    std::vector<Run> runs(depth);
    for (Index panel = 0, column = 0; panel < panels; ++panel, column += PANEL) {
      for (Index f = 0; f < PRODUCTS; ++f) {
        const Word* own = weights + (f * panels + panel) * matrix;
        for (Index k = 0; k < depth; ++k)
          runs[k] = {k * spectrum + f * pitch, std::min<Index>(PANEL, x.channels - k * PANEL), own + k * PANEL * PANEL};
        multiply<float>(rows.data(), count, 1, runs, sums + f * pitch, own + panels * matrix);
      }
      float *at[STEP][STEP], *next[STEP][STEP];
      tiling.locate(out, first, column, spare, next);
      for (Index tile = 0; tile < count; ++tile) {
        std::memcpy(at, next, sizeof at);
        tiling.locate(out, std::min(first + tile + 1, tiles - 1), column, spare, next);
        for (Index c = 0, left = out.channels - column; c < PANEL && left > 0; c += LANES, left -= LANES) {
          const Floats shift = bias ? load(bias + column + c, left) : Floats{};
          const float* from = sums + tile * PANEL + c;
          transform<Output>([&](int y, int x) { return load(from + (y * SIDE + x) * pitch); },
                            [&](int y, int x, Floats value) {
                              __builtin_prefetch(next[y][x] + c, 1);
                              value += shift;
                              if (addend && at[y][x] != spare) {
                                __builtin_prefetch(next[y][x] + c + to_addend);
                                value += load(at[y][x] + c + to_addend, left);
                              }
                              store(at[y][x] + c, clip ? relu(value) : value, left);
                            });
        }
      }
    }
  });
}

// `out` is [share][output panel][input panel][product][PANEL][PANEL]: each share of the tiles has sums of its own.
inline void correlate(const Maps grad, const Maps x, Index width, Index shares, float* out, int threads) {
  constexpr Index BLOCK = 32, PITCH = BLOCK * PANEL + 16, AREA = PANEL * PANEL;
  const Tiling tiling(x, width);
  const Index tiles = x.images * tiling.rows * tiling.columns;
  const Index outputs = ceil_div(grad.channels, PANEL), inputs = ceil_div(x.channels, PANEL);
  parallel_for(shares * outputs * inputs, threads, 2 * PRODUCTS * PITCH * sizeof(float),
               [=](Index task, void* scratch) {
                 const Index share = task / (outputs * inputs), begin = tiles * share / shares,
                             end = tiles * (share + 1) / shares;
                 float *grads = static_cast<float*>(scratch), *values = grads + PRODUCTS * PITCH;
                 const Word* rows[PANEL];
                 for (Index r = 0; r < PANEL; ++r) rows[r] = reinterpret_cast<const Word*>(grads + r);
                 std::vector<Run> runs(1);
                 for (Index first = begin; first < end; first += BLOCK) {
                   const Index count = std::min(BLOCK, end - first);
                   tiling.gather<OutputGrad>(grad, first, count, task / inputs % outputs * PANEL, grads, PITCH);
                   tiling.gather<Input>(x, first, count, task % inputs * PANEL, values, PITCH);
                   for (Index f = 0; f < PRODUCTS; ++f) {
                     runs[0] = {f * PITCH, count, reinterpret_cast<const Word*>(values + f * PITCH)};
                     multiply<float>(rows, PANEL, PANEL, runs, out + (task * PRODUCTS + f) * AREA,
                                     runs[0].weights + PITCH, first == begin);
                   }
                 }
               });
}

}  // namespace winograd

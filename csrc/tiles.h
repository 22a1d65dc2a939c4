// A 3x3 convolution and its weights' gradient, in tiles. A dilated one is a plain one on
// each phase. A task takes its tiles through the transform, the products and the inverse without leaving the cache.
#pragma once

#include "circle_tiles.h"
#include "mixed_products.h"
#include "pack.h"
#include "quantise.h"
#include "winograd_tiles.h"

namespace tiles {

// The tile for products in T: the cheaper one if T can afford its rounding errors.
template <class T>
using KindFor = std::conditional_t<std::is_same_v<T, float>, Winograd, Circle>;

// A transform as a matrix, [positions][PRODUCTS].
template <class Kind, class Axis>
std::vector<float> matrix() {
  std::vector<float> values;
  for (int position = 0; position < Axis::SIZE * Axis::SIZE; ++position)
    Kind::template transform<Axis>(
        false, [&](int y, int x) { return Floats{} + float(y * Axis::SIZE + x == position); },
        [&](Floats value) { values.push_back(value[0]); });
  return values;
}

// A batch's tiles, numbered image by image and row by row.
class Tiling {
  const Index height, width, rate;
  const std::vector<Index> tops, lefts;

  std::vector<Index> starts(Index length) const {
    std::vector<Index> found;
    for (Index phase = 0; phase < std::min(rate, length); ++phase)
      for (Index start = phase; start < length; start += STEP * rate) found.push_back(start);
    return found;
  }

 public:
  const Index count;
  const bool narrow;

  Tiling(const Maps& maps, Index width, Index rate)
      : height(maps.positions / width),
        width(width),
        rate(rate),
        tops(starts(height)),
        lefts(starts(width)),
        count(maps.images * tops.size() * lefts.size()),
        narrow(width <= STEP * rate) {}

  template <class Kind>
  int products() const {
    return narrow ? Kind::NARROW_PRODUCTS : Kind::PRODUCTS;
  }

  // The addresses of a tile's SIZE x SIZE positions. Those outside the map, or past the last tile, get `outside`.
  template <class S, int SIZE>
  INLINE void locate(const Maps& maps, Index tile, S* outside, S* (&at)[SIZE][SIZE]) const {
    const Index columns = lefts.size(), rows = tops.size(), border = (SIZE - STEP) / 2 * rate;
    const Index top = tops[tile / columns % rows] - border, left = lefts[tile % columns] - border;
    S* const image = maps.at<S>(tile / (rows * columns), 0);
    const Index bottom = tile < count ? height : 0;
    UNROLLED for (int i = 0; i < SIZE; ++i) UNROLLED for (int j = 0; j < SIZE; ++j) {
      const Index y = top + i * rate, x = left + j * rate;
      const bool inside = (uint64_t(y) < uint64_t(bottom)) & (uint64_t(x) < uint64_t(width));
      at[i][j] = inside ? image + (y * width + x) * maps.position_stride : outside;
    }
  }
};

// out[product * pitch + 0..LANES) = the transform of channels c to c + LANES of a tile, of which `left` are real.
template <class Kind, class Axis, class S, class Out>
__attribute__((noinline)) void transform_vector(S* const (&at)[Axis::SIZE][Axis::SIZE], Index c, Index left,
                                                bool narrow, Out* out, Index pitch) {
  const auto put = [&](Floats value) INLINE_LAMBDA { store(out, value), out += pitch; };
  if (left >= LANES)
    return Kind::template transform<Axis>(
        narrow, [&](int y, int x) INLINE_LAMBDA { return load(at[y][x] + c); }, put);
  S padded[Axis::SIZE][Axis::SIZE][LANES] = {}, *places[Axis::SIZE][Axis::SIZE];
  for (int y = 0; y < Axis::SIZE; ++y)
    for (int x = 0; x < Axis::SIZE; ++x)
      std::copy_n(at[y][x] + c, std::max<Index>(left, 0), places[y][x] = padded[y][x]);
  transform_vector<Kind, Axis>(places, 0, LANES, narrow, out, pitch);
}

template <class S, int SIZE>
INLINE void prefetch(S* const (&at)[SIZE][SIZE], Index c) {
  if (c * sizeof(S) % 64 == 0)
    UNROLLED for (int y = 0; y < SIZE; ++y) UNROLLED for (int x = 0; x < SIZE; ++x)
        __builtin_prefetch(at[y][x] + c, 0, 2);
}

// Rounds one tile's transform, [products][stride] floats of which `depth` count, to int8 with a scale for each product.
inline void quantise_tile(const float* values, Index stride, Index depth, int products, Int8* out, Index pitch,
                          RowScale* scales, Index scale_pitch) {
  for (int first = 0; first < products; first += LANES) {
    const int count = std::min(LANES, products - first);
    Floats peaks[LANES] = {};
    for (int f = 0; f < count; ++f) {
      Ints peak = {};
      UNROLLED for (Index c = 0; c < depth; c += LANES) peak =
          larger(peak, (Ints)absolute(load(values + (first + f) * stride + c)));
      peaks[f] = (Floats)peak;
    }
    transpose(peaks);
    Ints peak = {};
    for (int lane = 0; lane < LANES; ++lane) peak = larger(peak, (Ints)peaks[lane]);
    float steps[LANES], inverses[LANES];
    store(steps, (Floats)peak * (1.f / 127) + 1e-30f), store(inverses, 1 / load(steps));
    for (int f = 0; f < count; ++f) {
      scales[(first + f) * scale_pitch] = {-128 * steps[f], steps[f]};
      put_codes(out + (first + f) * pitch, values + (first + f) * stride, depth, inverses[f], ROUNDER + 128);
    }
  }
}

// What follows the products. An `addend` is laid out like the output.
struct Finish {
  Address bias, relu, addend;
};

// Writes channels c to c + LANES of a tile from its products, which are `pitch` apart.
template <class Kind, class S>
__attribute__((noinline)) void finish_vector(const float* sums, Index pitch, bool narrow, Floats bias, bool clip,
                                             S* const (*addend)[STEP], S* const (*out)[STEP], Index c, Index left) {
  Floats values[STEP][STEP];
  Kind::inverse(
      narrow, [&]() INLINE_LAMBDA { return load(std::exchange(sums, sums + pitch)); },
      [&](int y, int x, Floats value) INLINE_LAMBDA { values[y][x] = value + bias; });
  const Floats least = Floats{} + (clip ? 0 : -__builtin_inff());
  const auto write_all = [&](Index count) INLINE_LAMBDA {
    for (int y = 0; y < STEP; ++y) UNROLLED for (int x = 0; x < STEP; ++x) {
        const Floats value = addend ? values[y][x] + load(addend[y][x] + c, count) : values[y][x];
        store(out[y][x] + c, least > value ? least : value, count);
      }
  };
  left >= LANES ? write_all(LANES) : write_all(left);
}

// A block's weights come from beyond L2 once, and deeper layers have more of them to spread over the tiles.
inline Index most_tiles(Index channels) {
  return channels <= 64 ? 12 : channels <= 128 ? 18 : channels <= 256 ? 36 : 48;
}

// `weights` is packed as [product][panel][depth][PANEL], and `scales` as [product][panel].
template <class T>
void convolve(const Maps x, Index width, Index rate, const Word* weights, const ColumnScales* scales,
              const Finish finish, const Maps out, int threads) {
  using S = Stored<T>;
  using Kind = KindFor<T>;
  const Tiling tiling(x, width, rate);
  const Index products = tiling.products<Kind>();
  const Index panels = ceil_div(out.channels, PANEL), depth = ceil_div(x.channels, PER_WORD<T>);
  // With few tiles, threads share a block and split its panels, so that each reads only its part of the weights.
  const Index fewest_blocks = ceil_div(tiling.count, most_tiles(x.channels));
  const Index parts = std::clamp<Index>(threads / fewest_blocks, 1, panels),
              teams = std::max<Index>(threads / parts, 1);
  const Index blocks = std::min(ceil_div(fewest_blocks, teams) * teams, tiling.count);
  const Index block = ceil_div(tiling.count, blocks), channels = ceil_div(x.channels, LANES) * LANES;
  // An odd number of cache lines between rows, and between products, spreads them over the cache's sets.
  const Index row_words = (ceil_div(channels / PER_WORD<T>, 16) | (channels > 128)) * 16;
  const Index input_pitch = (block * row_words / 16 | 1) * 16, sum_pitch = block * PANEL + 16;
  const Index staged_pitch = (ceil_div(channels, 16) | 1) * 16, longest = std::max(channels, panels * PANEL);
  const Index words = products * (input_pitch + sum_pitch + staged_pitch + 2 * block) + 2 * longest;
  Maps addend = out;
  addend.address = finish.addend;

  parallel_for(blocks * parts, threads, words * sizeof(Word), [&](Index task, void* scratch) {
    const Index first = tiling.count * (task / parts) / blocks,
                count = tiling.count * (task / parts + 1) / blocks - first;
    auto* inputs = static_cast<Word*>(scratch);
    float *sums = reinterpret_cast<float*>(inputs + products * input_pitch), *staged = sums + products * sum_pitch;
    float* const spare = staged + products * staged_pitch;
    S *zeros = reinterpret_cast<S*>(spare), *unwanted = reinterpret_cast<S*>(spare + longest);
    auto* row_scales = reinterpret_cast<RowScale*>(spare + 2 * longest);
    std::fill_n(zeros, longest, S{});

    std::vector<const Word*> rows(count);
    S* sources[2][SIDE][SIDE];
    tiling.locate(x, first, zeros, sources[0]);
    for (Index tile = 0; tile < count; ++tile) {
      rows[tile] = inputs + tile * row_words;
      T* row = reinterpret_cast<T*>(inputs + tile * row_words);
      tiling.locate(x, first + tile + 1, zeros, sources[~tile & 1]);
      for (Index c = 0; c < channels; c += LANES) {
        prefetch(sources[~tile & 1], c);
        if constexpr (IS_INT8<T>)
          transform_vector<Kind, Input>(sources[tile & 1], c, x.channels - c, tiling.narrow, staged + c, staged_pitch);
        else
          transform_vector<Kind, Input>(sources[tile & 1], c, x.channels - c, tiling.narrow, row + c,
                                        input_pitch * PER_WORD<T>);
      }
      if constexpr (IS_INT8<T>)
        quantise_tile(staged, staged_pitch, channels, products, row, input_pitch * 4, row_scales + tile, block);
    }

    std::vector<Run> runs;
    for (Index panel = panels * (task % parts) / parts; panel < panels * (task % parts + 1) / parts; ++panel) {
      const Index column = panel * PANEL, left = out.channels - column;
      for (Index f = 0; f < products; ++f) {
        const Index matrix = f * panels + panel, next = f + 1 < products ? matrix + panels : (panel + 1) % panels;
        runs.clear();
        add_runs(runs, f * input_pitch, 1, depth, weights + matrix * depth * PANEL);
        if (IS_INT8<T>)
          for (size_t byte = 0; byte < sizeof *scales; byte += 64)
            __builtin_prefetch((const char*)(scales + next) + byte);
        multiply<T>({rows.data(), count, 1, row_scales + f * block}, runs, {sums + f * sum_pitch, left},
                    weights + next * depth * PANEL, scales + matrix);
      }
      S *targets[2][STEP][STEP], *extras[2][STEP][STEP];
      const auto locate = [&](Index tile) {
        tiling.locate(out, first + tile, unwanted, targets[tile & 1]);
        if (finish.addend) tiling.locate(addend, first + tile, zeros, extras[tile & 1]);
      };
      locate(0);
      for (Index tile = 0; tile < count; ++tile) {
        locate(tile + 1);
        for (Index c = column; c < std::min(column + PANEL, out.channels); c += LANES) {
          prefetch(targets[~tile & 1], c);
          if (finish.addend) prefetch(extras[~tile & 1], c);
          const Floats bias =
              finish.bias ? load(reinterpret_cast<float*>(finish.bias) + c, out.channels - c) : Floats{};
          finish_vector<Kind>(sums + tile * PANEL + c - column, sum_pitch, tiling.narrow, bias, finish.relu,
                              finish.addend ? extras[tile & 1] : nullptr, targets[tile & 1], c, out.channels - c);
        }
      }
    }
  });
}

// Packs the transforms of `depth` words' worth of tiles as [panel][product][depth][PANEL], for sums over the tiles.
template <class Axis, class T>
void pack_tiles(const Tiling& tiling, const Maps maps, Index first, Index depth, Word* out, int threads) {
  using Kind = KindFor<T>;
  constexpr int PER = PER_WORD<T>, LINES = 8;
  const Index products = tiling.products<Kind>();
  const Index channels = ceil_div(maps.channels, PANEL) * PANEL, pitch = depth * PANEL;
  parallel_for(ceil_div(depth, LINES), threads, channels * sizeof(T), [&](Index task, void* scratch) {
    T *zeros = static_cast<T*>(scratch), *at[PER][Axis::SIZE][Axis::SIZE];
    std::fill_n(zeros, channels, T{});
    for (Index line = task * LINES; line < std::min((task + 1) * LINES, depth); ++line) {
      for (int k = 0; k < PER; ++k) tiling.locate(maps, first + line * PER + k, zeros, at[k]);
      for (Index c = 0; c < channels; c += LANES) {
        Word* to = out + c / PANEL * products * pitch + line * PANEL + c % PANEL;
        const Index left = maps.channels - c;
        if constexpr (PER == 1) {
          transform_vector<Kind, Axis>(at[0], c, left, tiling.narrow, reinterpret_cast<float*>(to), pitch);
        } else {
          Floats staged[Kind::PRODUCTS][PER];
          for (int k = 0; k < PER; ++k)
            transform_vector<Kind, Axis>(at[k], c, left, tiling.narrow, (float*)&staged[0][k], PER * LANES);
          for (int f = 0; f < products; ++f) pack_line<T>(staged[f], to + f * pitch);
        }
      }
    }
  });
}

// Adds the weights' gradient to `out`, in shares as mixed::correlate does.
template <class T>
void correlate(const Maps grad, const Maps x, Index width, Index rate, const mixed::Mixture* mixtures, Index shares,
               const Maps out, int threads) {
  constexpr Index MOST_WORDS = 128;  // more would spill from the cache, and fewer would spend longer on mixing
  const Tiling tiling(x, width, rate);
  const Index words = ceil_div(tiling.count, PER_WORD<T>), depth = ceil_div(words, ceil_div(words, MOST_WORDS)) | 1;
  const Index products = tiling.products<KindFor<T>>(), panel_words = products * depth * PANEL;
  const Buffer<Word> grads(ceil_div(grad.channels, PANEL) * panel_words),
      inputs(ceil_div(x.channels, PANEL) * panel_words);
  for (Index first = 0; first < tiling.count; first += depth * PER_WORD<T>) {
    pack_tiles<OutputGrad, T>(tiling, grad, first, depth, grads, threads);
    pack_tiles<Input, T>(tiling, x, first, depth, inputs, threads);
    mixed::correlate<T>(grads, inputs, products, depth, mixtures, shares, out, threads);
  }
}

}  // namespace tiles

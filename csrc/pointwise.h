// The light head: pool(relu(conv1x1(a pair's hidden map))). No pair's maps leave the cache.
#pragma once

#include "pack.h"
#include "pairs.h"
#include "quantise.h"

namespace pointwise {

// Pooling::pool for inference, on VECTORS of channels at once, which share the walk over the windows.
// With `averages`, a row of cells gives only its mean.
template <int VECTORS, class S>
__attribute__((noinline)) void pool_vectors(const Pooling pooling, bool averages, const float* sums, const float* bias,
                                            Index left, S* out, Index stride) {
  const Index count = VECTORS > 1 ? LANES : left;
  const float share = 1.f / pooling.columns;
  for (Index row = 0; row < pooling.rows; ++row) {
    Floats total[VECTORS], best[VECTORS];
    UNROLLED for (int v = 0; v < VECTORS; ++v) total[v] = Floats{};
    for (Index column = 0; column < pooling.columns; ++column) {
      UNROLLED for (int v = 0; v < VECTORS; ++v) best[v] = Floats{} - __builtin_inff();
      pooling.window(row, column, [&](int, Index p) INLINE_LAMBDA {
        UNROLLED for (int v = 0; v < VECTORS; ++v) best[v] = larger(best[v], load(sums + p * PANEL + v * LANES));
      });
      UNROLLED for (int v = 0; v < VECTORS; ++v) total[v] += best[v] = relu(best[v] + load(bias + v * LANES, count));
      if (averages && column + 1 < pooling.columns) continue;
      UNROLLED for (int v = 0; v < VECTORS; ++v) store(out + v * LANES, averages ? total[v] * share : best[v], count);
      out += stride;
    }
  }
}

template <class S>
INLINE void pool_panel(const Pooling pooling, const float* sums, const float* bias, const Maps out, Index pair,
                       Index column) {
  for (Index c = column, end = std::min(column + PANEL, out.channels); c < end;) {
    const bool is_wide = c + 4 * LANES <= end;
    (is_wide ? pool_vectors<4, S> : pool_vectors<1, S>)(pooling, out.positions == pooling.rows, sums + c - column,
                                                        bias + c, end - c, out.at<S>(pair, 0, c), out.position_stride);
    c += is_wide ? 4 * LANES : LANES;
  }
}

// In int8 each pair's hidden map has a scale of its own. An `out` with a position for each row gets the rows' means.
template <class T>
void forward(const Pairs pairs, const Word* weights, const ColumnScales* column_scales, const float* bias,
             const Pooling pooling, const Maps out, const Maps winners, int threads) {
  using S = Stored<T>;
  const Index positions = pairs.a.positions, channels = pairs.a.channels, depth = ceil_div(channels, PER_WORD<T>);
  // A small layer stays in L1 with a single pair. A large one shares each trip of its weights among several.
  const bool is_small = depth * out.channels <= 64 * PANEL, is_dense = is_small && channels % LANES == 0;
  const Index group = std::max<Index>((is_small ? 48 : 150) / positions, 1), most = group * positions;
  const Index share = group * (is_small ? std::clamp<Index>(pairs.count / (8 * threads), 1, 32) : 1);
  // An odd number of lines between long rows avoids conflicts in the cache's sets.
  const Index pitch = is_dense ? depth : (ceil_div(depth, 16) | 1) * 16;
  const Index hidden_words = ceil_div(most * pitch, 16) * 16;
  const Index bytes = hidden_words * sizeof(Word) + most * (PANEL * sizeof(float) + sizeof(Word*) + sizeof(RowScale));

  parallel_for(ceil_div(pairs.count, share), threads, bytes, [=](Index task, void* scratch) {
    auto* sums = static_cast<float*>(scratch);
    auto* hidden = reinterpret_cast<Word*>(sums + most * PANEL);
    auto* rows = reinterpret_cast<const Word**>(hidden + hidden_words);
    auto* row_scales = reinterpret_cast<RowScale*>(rows + most);
    for (Index row = 0; row < most; ++row) rows[row] = hidden + row * pitch;
    const Pairs local = pairs;
    const Index stretch = is_dense ? positions : 1;  // of positions that one loop covers
    std::vector<Run> runs;
    for (Index first = task * share; first < std::min((task + 1) * share, pairs.count); first += group) {
      const Index count = std::min(group, pairs.count - first);
      for (Index n = 0; n < count; ++n) {
        const Index i = local.i(first + n), j = local.j(first + n);
        Range range;
        for (Index p = 0; IS_INT8<T> && p < positions; p += stretch)
          local.each_hidden<S>(i, j, p, stretch, [&](Index, Floats x) INLINE_LAMBDA { range.take(x); });
        const Coder<T> coder(range);
        if (IS_INT8<T>) std::fill_n(row_scales + n * positions, positions, coder.scale);
        for (Index p = 0; p < positions; p += stretch) {
          T* to = reinterpret_cast<T*>(hidden + (n * positions + p) * pitch);
          local.each_hidden<S>(i, j, p, stretch, [&](Index c, Floats x) INLINE_LAMBDA { coder.put(to + c, x); });
        }
      }
      for (Index column = 0; column < out.channels; column += PANEL) {
        const Index left = out.channels - column;
        runs.clear();
        add_runs(runs, 0, 1, depth, weights + column * depth);
        multiply<T>({rows, count * positions, 1, row_scales}, runs, {sums, left},
                    weights + (left > PANEL ? column + PANEL : 0) * depth, column_scales + column / PANEL);
        for (Index n = 0; n < count; ++n) {
          const float* own = sums + n * positions * PANEL;
          if (!winners.address) pool_panel<S>(pooling, own, bias, out, first + n, column);
          for (int c = 0; winners.address && c < PANEL && c < left; c += LANES)
            pooling.pool<S>([&](Index p) { return load(own + p * PANEL + c); }, bias, out, winners, first + n,
                            column + c);
        }
      }
    }
  });
}

// In the backward pass only a window's winner has a gradient, and only if it is positive: at most 15 positions of 50.
// So both products run over lists of those, where a dense product would multiply by the zeros between them.
struct Route {
  int32_t index;  // a position in the lists by output, and an output in the lists by position
  float grad;
};

constexpr int UNROLL = 2;  // lists by position are padded to this many, and summed in as many chains

class Routes {
  const Index positions, outputs, cells, longest, room;
  const Buffer<Route> by_output, by_position;
  const Buffer<int32_t> ends;

 public:
  const Index capacity;

  Routes(const Pooling& pooling, Index outputs, Index pairs)
      : positions(pooling.height * pooling.width),
        outputs(outputs),
        cells(pooling.rows * pooling.columns),
        longest(outputs * ceil_div(pooling.size, 2) * ceil_div(pooling.size, 2) + UNROLL),
        room(cells * outputs + positions * UNROLL),
        by_output(fit(pairs) * cells * outputs),
        by_position(fit(pairs) * room),
        ends(fit(pairs) * positions),
        capacity(fit(pairs)) {}

  Index fit(Index pairs) const { return std::clamp<Index>((1 << 19) / room, 1, pairs); }
  Index scratch_bytes() const { return positions * (longest * sizeof(Route) + sizeof(int32_t)); }
  const Route* of_output(Index n, Index output) const { return by_output + (n * outputs + output) * cells; }
  const Route* of_pair(Index n) const { return by_position + n * room; }
  const Route* end_of(Index n, Index position) const { return of_pair(n) + ends[n * positions + position]; }

  template <class T>
  void fill(Index n, Index pair, const Pooling pooling, const Maps grad, const Maps winners, void* scratch) const {
    auto* lists = static_cast<Route*>(scratch);
    auto* lengths = reinterpret_cast<int32_t*>(lists + positions * longest);
    std::fill_n(lengths, positions, 0);
    int32_t position_of[DEAD + 1] = {};
    const Index outputs = this->outputs, cells = this->cells, longest = this->longest;
    Route* const mine = by_output + n * outputs * cells;
    for (Index cell = 0; cell < cells; ++cell) {
      pooling.window(cell / pooling.columns, cell % pooling.columns,
                     [&](int place, Index p) { position_of[place] = p; });
      for (Index first = 0; first < outputs; first += LANES) {
        const uint8_t* places = winners.at<uint8_t>(pair, cell, first);
        const Index left = outputs - first;
        const Floats grads =
            widen(read<Bytes>(places, left)) == DEAD ? Floats{} : load(grad.at<T>(pair, cell, first), left);
        for (int lane = 0; lane < std::min<Index>(left, LANES); ++lane) {
          const int32_t p = position_of[places[lane]], output = first + lane;
          const int32_t length = lengths[p];
          lengths[p] = length + (places[lane] != DEAD);
          mine[output * cells + cell] = {p, grads[lane]};
          lists[p * longest + length] = {output, grads[lane]};
        }
      }
    }
    for (Index p = 0, end = 0; p < positions; ++p) {
      std::fill_n(lists + p * longest + lengths[p], UNROLL, Route{});
      const Index length = ceil_div(lengths[p], UNROLL) * UNROLL;
      std::copy_n(lists + p * longest, length, by_position + n * room + end);
      ends[n * positions + p] = end += length;
    }
  }
};

// A task owns a block of channels, so no two threads add to one number, and its block of weights stays in cache.
// In bfloat16 a word holds two channels, and the dot product with (grad, 0) or (0, grad) picks one.
template <class T>
void add_map_grads(const Pairs all, Index first, Index count, const Routes& routes, const Maps weights,
                   const Maps a_sums, const Maps b_sums, int threads) {
  constexpr int VECTORS = 2 * PATCH_VECTORS, PER = PER_WORD<T>, LINE = VECTORS / PER * LANES;
  const Index positions = all.a.positions, channels = all.a.channels, outputs = weights.positions;
  parallel_for(
      ceil_div(channels, VECTORS * LANES), threads, outputs * LINE * sizeof(Word), [&](Index block, void* scratch) {
        const Pairs pairs = all;
        const Maps a_grad = a_sums, b_grad = b_sums;
        const Index c = block * VECTORS * LANES;
        auto* w = static_cast<Word*>(scratch);
        for (Index o = 0; o < outputs; ++o)
          for (Index word = 0, at = c; word < LINE; word += LANES) {
            Floats parts[PER];
            for (int part = 0; part < PER; ++part, at += LANES)
              parts[part] = load(weights.at<float>(0, o, at), channels - at);
            pack_line<T>(parts, w + o * LINE + word);
          }
        for (Index n = 0; n < count; ++n) {
          const Index i = pairs.i(first + n), j = pairs.j(first + n);
          const Route* route = routes.of_pair(n);
          for (Index p = 0; p < positions; ++p) {
            Floats sum[UNROLL * VECTORS];
#pragma GCC unroll 16
            for (int v = 0; v < UNROLL * VECTORS; ++v) sum[v] = Floats{};
            for (int v = 0; v < VECTORS; ++v)
              __builtin_prefetch(b_grad.at<float>(j, p, c + v * LANES)),
                  __builtin_prefetch(pairs.b.at<T>(j, p, c + v * LANES));
            for (const Route* end = routes.end_of(n, p); route != end; route += UNROLL)
#pragma GCC unroll 16
              for (int k = 0; k < UNROLL * VECTORS; ++k) {
                const Route one = route[k / VECTORS];
                const Word grad = __builtin_bit_cast(Word, one.grad) >> 16 * (PER - 1 - k % PER);
                sum[k] = multiply_add<T>(sum[k], grad, read<Words>(w + one.index * LINE + k % VECTORS / PER * LANES));
              }
#pragma GCC unroll 8
            for (int v = 0; v < VECTORS; ++v)
              pairs.add_grad<T>(i, j, p, c + v * LANES, sum[v] + sum[VECTORS + v], a_grad, b_grad);
          }
        }
      });
}

// Here it is a block of a pair's hidden map that stays in cache.
template <class T>
void add_weight_grad(const Pairs pairs, Index first, Index count, const Routes& routes, Index cells, const Maps out,
                     int threads) {
  constexpr int VECTORS = 8;
  const Index positions = pairs.a.positions, channels = pairs.a.channels, outputs = out.positions;
  const Index blocks = ceil_div(channels, VECTORS * LANES), parts = ceil_div(threads, blocks),
              share = ceil_div(outputs, parts);
  parallel_for(blocks * parts, threads, (positions + share) * VECTORS * sizeof(Floats), [&](Index task, void* scratch) {
    const Index c = task % blocks * VECTORS * LANES, start = task / blocks * share,
                size = std::min(share, outputs - start);
    Floats(*__restrict hidden)[VECTORS] = static_cast<Floats(*)[VECTORS]>(scratch),
                       (*__restrict sums)[VECTORS] = hidden + positions;
    for (Index o = 0; o < size; ++o)
      for (Index v = 0, at = c; v < VECTORS; ++v, at += LANES)
        sums[o][v] = load(out.at<float>(0, start + o, at), channels - at);
    for (Index n = 0; n < count; ++n) {
      for (Index p = 0, i = pairs.i(first + n), j = pairs.j(first + n); p < positions; ++p)
        for (int v = 0; v < VECTORS; ++v) hidden[p][v] = pairs.hidden<T>(i, j, p, c + v * LANES);
      const Route* route = routes.of_output(n, start);
      for (Index o = 0; o < size; ++o) {
        Floats sum[VECTORS];
        for (int v = 0; v < VECTORS; ++v) sum[v] = sums[o][v];
        for (const Route* end = route + cells; route != end; ++route)
          for (int v = 0; v < VECTORS; ++v) sum[v] += route->grad * hidden[route->index][v];
        for (int v = 0; v < VECTORS; ++v) sums[o][v] = sum[v];
      }
    }
    for (Index o = 0; o < size; ++o)
      for (Index v = 0, at = c; v < VECTORS; ++v, at += LANES)
        store(out.at<float>(0, start + o, at), sums[o][v], channels - at);
  });
}

// `weights` and `weight_grad` are float32 [1, outputs, channels]; all three gradients are added to.
template <class T>
void backward(const Pairs pairs, const Maps weights, const Pooling pooling, const Maps grad, const Maps winners,
              const Maps a_grad, const Maps b_grad, const Maps weight_grad, int threads) {
  const Routes routes(pooling, grad.channels, pairs.count);
  for (Index first = 0; first < pairs.count; first += routes.capacity) {
    const Index count = std::min(routes.capacity, pairs.count - first);
    parallel_for(count, threads, routes.scratch_bytes(),
                 [&](Index n, void* scratch) { routes.fill<T>(n, first + n, pooling, grad, winners, scratch); });
    add_map_grads<T>(pairs, first, count, routes, weights, a_grad, b_grad, threads);
    add_weight_grad<T>(pairs, first, count, routes, grad.positions, weight_grad, threads);
  }
}

}  // namespace pointwise

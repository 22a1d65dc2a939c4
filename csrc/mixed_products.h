// Spectral products whose weights, or weight gradients, never reach memory as a spectrum, which is 11 times their size.
// A task holds a group of products in L2, and mixes it from the nine taps or into them.
#pragma once

#include "product.h"

namespace mixed {

constexpr int TAPS = 9, GROUP = 14;
constexpr Index SLAB = 96;  // words of depth that are mixed at once
using Mixture = float[TAPS];

// out[g][0..count) = sum over t of mixtures[g][t] * taps[t][0..count)
template <class T>
void mix_from_taps(const Mixture* mixtures, Index size, const T* taps, Index tap_stride, Index count, T* out,
                   Index stride) {
  for (Index at = 0; at < count; at += 2 * LANES) {
    Floats tap[TAPS][2];
#pragma GCC unroll 18
    for (int i = 0; i < 2 * TAPS; ++i) {
      const T* from = taps + i / 2 * tap_stride + at + i % 2 * LANES;
      __builtin_prefetch(from + 16 * LANES);
      tap[i / 2][i % 2] = load(from);
    }
    for (Index g = 0; g < size; ++g) {
      Floats sum[2] = {};
#pragma GCC unroll 18
      for (int i = 0; i < 2 * TAPS; ++i) sum[i % 2] += mixtures[g][i / 2] * tap[i / 2][i % 2];
      for (int v = 0; v < 2; ++v) store(out + g * stride + at + v * LANES, sum[v]);
    }
  }
}

// out[:, f] = x[:, f] @ (sum over t of mixtures[f][t] * taps[t]), with the taps packed as [tap][panel][depth][PANEL].
template <class T>
void multiply_by_taps(const Maps x, const Word* taps, const Mixture* mixtures, const Maps out, int threads) {
  constexpr int PER = PER_WORD<T>;
  constexpr Index PITCH = (SLAB + 1) * PANEL;  // the extra line spreads a group over the cache's sets
  const Index depth = x.channels / PER, panels = ceil_div(out.channels, PANEL), groups = ceil_div(x.positions, GROUP);
  const Index slab = ceil_div(depth, 16 * ceil_div(depth, SLAB)) * 16;
  parallel_for(
      groups * panels, threads, GROUP * (PITCH + x.images * PANEL) * sizeof(Word), [=](Index task, void* scratch) {
        const Index first = task / panels * GROUP, size = std::min<Index>(GROUP, x.positions - first),
                    panel = task % panels;
        auto* weights = static_cast<Word*>(scratch);
        auto* sums = reinterpret_cast<float*>(weights + GROUP * PITCH);
        std::vector<const Word*> rows(x.images);
        for (Index i = 0; i < x.images; ++i) rows[i] = reinterpret_cast<const Word*>(x.at<T>(i, first));
        std::vector<Run> runs(1);
        for (Index k = 0; k < depth; k += slab) {
          const Index lines = std::min(slab, depth - k);
          mix_from_taps(mixtures + first, size, reinterpret_cast<const T*>(taps + (panel * depth + k) * PANEL),
                        panels * depth * PANEL * PER, lines * PANEL * PER, reinterpret_cast<T*>(weights), PITCH * PER);
          for (Index g = 0; g < size; ++g) {
            runs[0] = {g * x.position_stride / PER + k, lines, weights + g * PITCH};
            multiply<T>({rows.data(), x.images}, runs, {sums + g * x.images * PANEL, PANEL, k == 0}, runs[0].weights);
          }
        }
        for (Index i = 0; i < x.images; ++i)
          for (Index g = 0; g < size; ++g)
            for (Index c = 0, at = panel * PANEL; c < PANEL; c += LANES, at += LANES)
              store(out.at<T>(i, first + g, at), load(sums + (g * x.images + i) * PANEL + c), out.channels - at);
      });
}

// out[:, t] += sum over f of mixtures[f][t] * grad[:, f].T @ x[:, f]. Both are packed as [panel][f][depth][PANEL].
// `out` is [shares * outputs, TAPS, channels]: each share of the products has sums of its own, and so its own tasks.
template <class T>
void correlate(const Word* grad, const Word* x, Index products, Index depth, const Mixture* mixtures, Index shares,
               const Maps out, int threads) {
  constexpr Index PITCH = GROUP | 1;  // lines between rows; an odd number spreads them over the cache's sets
  const Index outputs = out.images / shares, row_panels = ceil_div(outputs, PANEL);
  const Index panels = ceil_div(out.channels, PANEL), matrix = depth * PANEL;
  const auto work = [=](Index task, void* scratch) {
    const Index share = task / (row_panels * panels), row_panel = task / panels % row_panels, panel = task % panels;
    const Index row = row_panel * PANEL, column = panel * PANEL, count = std::min<Index>(PANEL, outputs - row);
    float *taps = static_cast<float*>(scratch), *sums = taps + PANEL * TAPS * PANEL;  // each [row][...][PANEL]
    const Word *rows[PANEL], *mixing[TAPS];
    int places[PANEL];
    for (Index r = 0; r < count; ++r) rows[r] = grad + row_panel * products * matrix + r, places[r] = r * PITCH;
    for (int t = 0; t < TAPS; ++t) mixing[t] = reinterpret_cast<const Word*>(*mixtures + t);
    std::vector<Run> runs;
    const Index begin = products * share / shares, end = products * (share + 1) / shares;
    for (Index first = begin; first < end; first += GROUP) {
      const Index size = std::min<Index>(GROUP, end - first);
      for (Index f = first; f < first + size; ++f) {
        runs.clear();
        add_runs(runs, f * matrix, PANEL, depth, x + (panel * products + f) * matrix);
        multiply<T>({rows, count, PANEL}, runs, {sums + (f - first) * PANEL, out.channels - column, true, places},
                    runs[0].weights + matrix);
      }
      // Mixing is a product too: for each row, the mixtures times the group's sums.
      for (Index r = 0; r < count; ++r) {
        const auto* own = reinterpret_cast<const Word*>(sums + r * PITCH * PANEL);
        runs.assign(1, {first * TAPS, size, own});
        multiply<float>({mixing, TAPS, TAPS}, runs, {taps + r * TAPS * PANEL, out.channels - column, first == begin},
                        own);
      }
    }
    for (Index r = 0; r < count; ++r)
      for (int t = 0; t < TAPS; ++t)
        for (Index c = 0, left = out.channels - column; c < PANEL; c += LANES, left -= LANES) {
          float* to = out.at<float>(share * outputs + row + r, t, column + c);
          store(to, load(to, left) + load(taps + (r * TAPS + t) * PANEL + c), left);
        }
  };
  parallel_for(shares * row_panels * panels, threads, (TAPS + PITCH) * PANEL * PANEL * sizeof(float), work);
}

}  // namespace mixed

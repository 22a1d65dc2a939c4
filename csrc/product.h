// The matrix product under every CPU kernel: rows that may lie anywhere, times weights packed in panels.
// It counts in 32-bit words, one float or two bfloat16, so both types share the code.
#pragma once

#include "simd.h"

using Word = uint32_t;
constexpr int PANEL = 64;     // columns; a panel is [depth][PANEL] words
constexpr Index CHUNK = 512;  // words of depth whose weights stay in L2 while the rows pass over them
constexpr int TILE_ROWS = 6, TILE_VECTORS = LANES == 16 ? 4 : 2;  // the sums fill three quarters of the registers

template <class T>
constexpr int PER_WORD = sizeof(Word) / sizeof(T);

// One summand: `depth` words of each row, from `offset` on, times `depth` lines of a panel.
struct Run {
  Index offset, depth;
  const Word* weights;
};

inline void add_runs(std::vector<Run>& runs, Index offset, Index step, Index depth, const Word* weights) {
  for (Index k = 0; k < depth; k += CHUNK)
    runs.push_back({offset + k * step, std::min(CHUNK, depth - k), weights + k * PANEL});
}

template <class T>
INLINE Floats multiply_add(Floats sum, Word row, Words weights) {
  const Words repeated = Words{} + row;
#ifdef __AVX512F__
  if constexpr (std::is_same_v<T, BFloat16>)
    return (Floats)_mm512_dpbf16_ps((__m512)sum, (__m512bh)repeated, (__m512bh)weights);
#endif
  return sum + (Floats)repeated * (Floats)weights;
}

template <class T, int ROWS>
__attribute__((noinline)) void multiply_tile(int count, const Word* const* rows, Index step, const Run* first,
                                             const Run* last, bool fresh, float* const* sums, const char* ahead,
                                             Index pace) {
  if constexpr (ROWS > 1)
    if (count < ROWS) return multiply_tile<T, ROWS - 1>(count, rows, step, first, last, fresh, sums, ahead, pace);
  const Word* row[ROWS];
  std::copy_n(rows, ROWS, row);
  for (int column = 0; column < PANEL; column += TILE_VECTORS * LANES) {
    Floats sum[ROWS][TILE_VECTORS];
#pragma GCC unroll 24
    for (int i = 0; i < ROWS * TILE_VECTORS; ++i)
      sum[i / TILE_VECTORS][i % TILE_VECTORS] =
          fresh ? Floats{} : load(sums[i / TILE_VECTORS] + column + i % TILE_VECTORS * LANES);
    for (const Run* run = first; run != last; ++run) {
      const Word *line = run->weights + column, *end = line + run->depth * PANEL;
      Index at = run->offset;
      do {
        Words weights[TILE_VECTORS];
        for (int v = 0; v < TILE_VECTORS; ++v) weights[v] = read<Words>(line + v * LANES);
        __builtin_prefetch(ahead, 0, 2);
#pragma GCC unroll 6
        for (int r = 0; r < ROWS; ++r)
          for (int v = 0; v < TILE_VECTORS; ++v) sum[r][v] = multiply_add<T>(sum[r][v], row[r][at], weights[v]);
        line += PANEL, at += step, ahead += pace;
      } while (line != end);
    }
#pragma GCC unroll 24
    for (int i = 0; i < ROWS * TILE_VECTORS; ++i)
      store(sums[i / TILE_VECTORS] + column + i % TILE_VECTORS * LANES, sum[i / TILE_VECTORS][i % TILE_VECTORS]);
  }
}

// sums[row][PANEL] = the sum of the runs (+= unless `fresh`), or sums[places[row]] if there are `places`. A row's words
// are `step` apart. `next` is the caller's next weights.
template <class T>
void multiply(const Word* const* rows, Index count, Index step, const std::vector<Run>& runs, float* sums,
              const Word* next, bool fresh = true, const int* places = nullptr) {
  const Index tiles = ceil_div(count, TILE_ROWS);
  const Run *begin = runs.data(), *end = begin + runs.size();
  for (const Run *first = begin, *last; first != end; first = last) {
    Index depth = 0;
    for (last = first; last != end && depth + last->depth <= CHUNK; ++last) depth += last->depth;
    // Each tile fetches its share of the coming weights, which hides their trip from memory.
    const auto* ahead = reinterpret_cast<const char*>(last != end ? last->weights : next);
    const Index pace = std::min<Index>(ceil_div(PANEL * sizeof(Word), tiles), 64) * TILE_VECTORS * LANES / PANEL;
    for (Index tile = 0, row = 0; tile < tiles; ++tile) {
      const int size = (count - row) / (tiles - tile);  // even shares: a tile of one or two rows would stall
      float* own[TILE_ROWS];
      for (int r = 0; r < size; ++r) own[r] = sums + (places ? places[row + r] : row + r) * PANEL;
      multiply_tile<T, TILE_ROWS>(size, rows + row, step, first, last, fresh && first == begin, own, ahead, pace);
      row += size, ahead += pace * depth * PANEL / (TILE_VECTORS * LANES);
    }
  }
}

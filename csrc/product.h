// The matrix product under every CPU kernel: rows that may lie anywhere, times weights packed in panels.
// It counts in 32-bit words, which hold one float, two bfloat16 or four int8, so all three types share the code.
#pragma once

#include "threads.h"

using Word = uint32_t;
constexpr int PANEL = 64;     // columns; a panel is [depth][PANEL] words
constexpr Index CHUNK = 512;  // words of depth whose weights stay in L2 while the rows pass over them
// A patch is the rows and columns whose sums stay in registers.
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int PATCH_ROWS = 6, PATCH_VECTORS = 4;  // the sums fill three quarters of the registers
#else
constexpr int PATCH_ROWS = 6, PATCH_VECTORS = 2;
#endif

template <class T>
constexpr int PER_WORD = sizeof(Word) / sizeof(T);

// Without VNNI, x86 adds two int8 products in 16 bits, so the weights must then lie within +-63.
inline bool has_vnni = false;
struct Vnni : Int8 {};

// An int8 row stands for low + step * code.
struct RowScale {
  float low, step;
};

// A panel's int8 column stands for step * code, and its codes add up to `sum`.
struct ColumnScales {
  float step[PANEL], sum[PANEL];
};

// A row's words are `step` apart. Its start need not be aligned.
struct Rows {
  const Word* const* starts;
  Index count, step = 1;
  const RowScale* scales = nullptr;
};

// Row r goes to values[places ? places[r] : r][PANEL], of which `columns` are wanted. Unless `fresh`, it is added.
struct Sums {
  float* values;
  Index columns = PANEL;
  bool fresh = true;
  const int* places = nullptr;
};

// One summand: `depth` words of each row, from `offset` on, times `depth` lines of a panel.
struct Run {
  Index offset, depth;
  const Word* weights;
};

inline void add_runs(std::vector<Run>& runs, Index offset, Index step, Index depth, const Word* weights) {
  for (Index k = 0; k < depth; k += CHUNK)
    runs.push_back({offset + k * step, std::min(CHUNK, depth - k), weights + k * PANEL});
}

// Adds, in each lane, the products of four unsigned bytes and four signed ones.
template <bool VNNI>
INLINE Ints add_byte_products(Ints sum, Words codes, Words weights) {
#if defined(__AVX512F__)
  if constexpr (VNNI)
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(weights));
  else
    sum += (Ints)_mm512_madd_epi16(_mm512_maddubs_epi16((__m512i)codes, (__m512i)weights), _mm512_set1_epi16(1));
#elif defined(__AVX2__)
  if constexpr (VNNI)
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(codes), "x"(weights));
  else
    sum += (Ints)_mm256_madd_epi16(_mm256_maddubs_epi16((__m256i)codes, (__m256i)weights), _mm256_set1_epi16(1));
#else
  for (int bit = 0; bit < 32; bit += 8) sum += (Ints)(codes >> bit & 255) * ((Ints)(weights << (24 - bit)) >> 24);
#endif
  return sum;
}

// In int8 the sum's bits are an integer's.
template <class T>
INLINE Floats multiply_add(Floats sum, Word row, Words weights) {
  const Words repeated = Words{} + row;
  if constexpr (std::is_base_of_v<Int8, T>)
    return (Floats)add_byte_products<std::is_same_v<T, Vnni>>((Ints)sum, repeated, weights);
#ifdef __AVX512F__
  if constexpr (std::is_same_v<T, BFloat16>)
    return (Floats)_mm512_dpbf16_ps((__m512)sum, (__m512bh)repeated, (__m512bh)weights);
#else
  if constexpr (std::is_same_v<T, BFloat16>)
    return sum + (Floats)(repeated & 0xffff0000) * (Floats)(weights & 0xffff0000) +
           (Floats)(repeated << 16) * (Floats)(weights << 16);
#endif
  return sum + (Floats)repeated * (Floats)weights;
}

// What the patches of one pass over the rows share.
struct Pass {
  const Run *first, *last;
  Index step, columns;
  bool fresh;
  const ColumnScales* scales;  // set in int8's last pass, which turns the sums into floats
  Index pace;                  // bytes of the coming weights to fetch for each word of depth
};

template <class T, int ROWS, int VECTORS>
__attribute__((noinline)) void multiply_patch(const Pass& pass, const Word* const* rows, const RowScale* row_scales,
                                              float* const* sums, const char* ahead) {
  const Word* row[ROWS];
  std::copy_n(rows, ROWS, row);
  const Index step = pass.step, pace = pass.pace;
  for (int column = 0; column < pass.columns; column += VECTORS * LANES) {
    Floats sum[ROWS][VECTORS];
#pragma GCC unroll 24
    for (int i = 0; i < ROWS * VECTORS; ++i)
      sum[i / VECTORS][i % VECTORS] = pass.fresh ? Floats{} : load(sums[i / VECTORS] + column + i % VECTORS * LANES);
    for (const Run* run = pass.first; run != pass.last; ++run) {
      const Word *line = run->weights + column, *end = line + run->depth * PANEL;
      Index at = run->offset;
      do {
        Words weights[VECTORS];
#pragma GCC unroll 4
        for (int v = 0; v < VECTORS; ++v) weights[v] = read<Words>(line + v * LANES);
        __builtin_prefetch(ahead, 0, 2);
#pragma GCC unroll 6
        for (int r = 0; r < ROWS; ++r) {
          Word word;
          std::memcpy(&word, row[r] + at, sizeof word);
#pragma GCC unroll 4
          for (int v = 0; v < VECTORS; ++v) sum[r][v] = multiply_add<T>(sum[r][v], word, weights[v]);
        }
        line += PANEL, at += step, ahead += pace;
      } while (line != end);
    }
    if (std::is_base_of_v<Int8, T> && pass.scales)
#pragma GCC unroll 24
      for (int i = 0; i < ROWS * VECTORS; ++i) {
        const int r = i / VECTORS, v = i % VECTORS, c = column + v * LANES;
        const Floats codes = as_floats((Ints)sum[r][v]) * row_scales[r].step;
        sum[r][v] = (codes + row_scales[r].low * load(pass.scales->sum + c)) * load(pass.scales->step + c);
      }
#pragma GCC unroll 6
    for (int r = 0; r < ROWS; ++r) {
      float* to = sums[r] + column;
#pragma GCC unroll 4
      for (int v = 0; v < VECTORS; ++v) store(to + v * LANES, sum[r][v]);
    }
  }
}

template <class T, int ROWS = PATCH_ROWS, class... Arguments>
INLINE void multiply_some(int count, const Pass& pass, Arguments... arguments) {
  if constexpr (ROWS > 1)
    if (count < ROWS) return multiply_some<T, ROWS - 1>(count, pass, arguments...);
  if constexpr (PATCH_VECTORS * LANES == PANEL)
    if (pass.columns <= PANEL / 2) return multiply_patch<T, ROWS, PATCH_VECTORS / 2>(pass, arguments...);
  multiply_patch<T, ROWS, PATCH_VECTORS>(pass, arguments...);
}

// Sums the runs over each row. `next` is the caller's next weights.
template <class T>
void multiply(const Rows rows, const std::vector<Run>& runs, const Sums sums, const Word* next,
              const ColumnScales* scales = nullptr) {
  if constexpr (IS_INT8<T>)
    if (has_vnni) return multiply<Vnni>(rows, runs, sums, next, scales);
  constexpr int SWEEPS = PANEL / (PATCH_VECTORS * LANES);
  const int count = rows.count, patches = ceil_div(count, PATCH_ROWS);
  // Each patch fetches its share of the coming weights, which hides their trip from memory.
  const int pace = std::min<int>((PANEL * sizeof(Word) + patches - 1) / patches, 64 * SWEEPS) / SWEEPS;
  // Even shares: a patch of one or two rows would stall.
  const int least = count / patches, taller = count % patches;
  const Run *begin = runs.data(), *end = begin + runs.size();
  for (const Run *first = begin, *last; first != end; first = last) {
    Index depth = 0;
    for (last = first; last != end && depth + last->depth <= CHUNK; ++last) depth += last->depth;
    const Index columns = std::min<Index>(sums.columns, PANEL);
    const Pass pass{first, last, rows.step, columns, sums.fresh && first == begin, last == end ? scales : nullptr,
                    pace};
    const auto* ahead = reinterpret_cast<const char*>(last != end ? last->weights : next);
    for (int patch = 0, row = 0; patch < patches; ++patch) {
      const int size = least + (patch < taller);
      float* own[PATCH_ROWS];
      for (int r = 0; r < size; ++r) own[r] = sums.values + (sums.places ? sums.places[row + r] : row + r) * PANEL;
      multiply_some<T>(size, pass, rows.starts + row, rows.scales + row, own, ahead);
      row += size, ahead += pace * depth * SWEEPS;
    }
  }
}

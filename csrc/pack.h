// Lays matrices out as the panels that product.h reads, converting their type on the way.
#pragma once

#include "product.h"

struct Matrices {
  Address address;
  Index count, depth, columns, matrix_stride, depth_stride, column_stride;
};

// A line of a panel holds one row of floats, or two rows of bfloat16 interleaved.
template <class T>
INLINE void pack_line(const Floats (&rows)[PER_WORD<T>], Word* line) {
  if constexpr (PER_WORD<T> == 1) {
    write(line, rows[0]);
  } else {
    T rounded[2][LANES];
    for (int half = 0; half < 2; ++half) store(rounded[half], rows[half]);
    write(line, (Words)load(rounded[0]) >> 16 | (Words)load(rounded[1]));
  }
}

// Matrix m, panel p goes to out + m * matrix_words + p * panel_words. Either the columns of a matrix are
// adjacent in memory, or its depth is, or the matrices are and then the depth (nn.Conv2d's own order).
template <class Source, class T>
void pack(const Matrices& from, Word* out, Index matrix_words, Index panel_words, int threads) {
  constexpr int PER = PER_WORD<T>;
  const Index panels = ceil_div(from.columns, PANEL), lines = ceil_div(from.depth, PER);
  const auto* source = reinterpret_cast<const Source*>(from.address);

  if (from.column_stride == 1) {
    const Index blocks = ceil_div(lines, 32);
    return parallel_for(from.count * blocks, threads, 0, [=](Index task, void*) {
      const Index m = task / blocks, first = task % blocks * 32;
      for (Index column = 0; column < panels * PANEL; column += PANEL)
        for (Index line = first; line < std::min(first + 32, lines); ++line)
          for (Index c = column; c < column + PANEL; c += LANES) {
            Floats rows[PER];
            for (Index i = 0, k = line * PER; i < PER; ++i, ++k)
              rows[i] = load(source + m * from.matrix_stride + k * from.depth_stride + c,
                             k < from.depth ? from.columns - c : 0);
            pack_line<T>(rows, out + m * matrix_words + column / PANEL * panel_words + line * PANEL + c - column);
          }
    });
  }

  const Index woven = from.depth_stride, groups = from.count / woven;  // `woven` matrices share a stretch of memory
  parallel_for(groups * panels, threads, woven * LANES * sizeof(Floats), [=](Index task, void* scratch) {
    const Index m = task / panels, panel = task % panels;
    auto* turned = static_cast<Floats*>(scratch);
    for (Index c = panel * PANEL; c < (panel + 1) * PANEL; c += LANES)
      for (Index k = 0; k < from.depth; k += LANES) {
        for (Index w = 0, at = k * woven; w < woven; ++w, at += LANES) {
          Floats square[LANES];
#pragma GCC unroll 16
          for (int i = 0; i < LANES; ++i)
            square[i] = load(source + m * from.matrix_stride + (c + i) * from.column_stride + at,
                             c + i < from.columns ? from.depth * woven - at : 0);
          transpose(square);
          std::copy_n(square, LANES, turned + w * LANES);
        }
        for (Index w = 0; w < woven; ++w)
          for (Index line = k / PER; line < std::min((k + LANES) / PER, lines); ++line) {
            Floats rows[PER];
            for (int i = 0; i < PER; ++i) rows[i] = turned[(line * PER + i - k) * woven + w];
            pack_line<T>(rows, out + (m + w) * matrix_words + panel * panel_words + line * PANEL + c % PANEL);
          }
      }
  });
}

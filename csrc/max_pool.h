// A max-pool for inference: it keeps no indices, and ReLU comes free.
#pragma once

#include "threads.h"

namespace max_pool {

// Over a map that is `width` wide, giving `columns` in a row.
struct Windows {
  Index width, columns, size, stride, padding;
};

// The rows of a window are merged first, which overlapping windows then share.
template <class T>
void forward(const Maps x, const Windows w, bool clip, const Maps out, int threads) {
  const Index height = x.positions / w.width, rows = out.positions / w.columns, vectors = ceil_div(x.channels, LANES);
  const Index band = ceil_div(rows, ceil_div(2 * threads, x.images)), bands = ceil_div(rows, band);
  parallel_for(x.images * bands, threads, w.width * vectors * sizeof(Floats), [=](Index task, void* scratch) {
    auto* __restrict line = static_cast<Floats*>(scratch);
    const Index image = task / bands, first = task % bands * band, channels = x.channels;
    const auto span = [&](Index cell, Index length) {
      const Index start = cell * w.stride - w.padding;
      return std::pair(std::max<Index>(start, 0), std::min(start + w.size, length));
    };
    for (Index row = first; row < std::min(first + band, rows); ++row) {
      const auto [top, bottom] = span(row, height);
      const Index pitch = w.width * x.position_stride;
      for (Index column = 0; column < w.width; ++column) {
        const T* from = x.at<T>(image, top * w.width + column);
        for (Index v = 0, c = 0; v < vectors; ++v, c += LANES) {
          Floats best = load(from + c, channels - c);
          for (Index y = 1; y < bottom - top; ++y) best = larger(best, load(from + y * pitch + c, channels - c));
          line[column * vectors + v] = best;
        }
      }
      for (Index column = 0; column < w.columns; ++column) {
        const auto [left, right] = span(column, w.width);
        T* to = out.at<T>(image, row * w.columns + column);
        for (Index v = 0, c = 0; v < vectors; ++v, c += LANES) {
          Floats best = line[left * vectors + v];
          for (Index at = left + 1; at < right; ++at) best = larger(best, line[at * vectors + v]);
          store(to + c, clip ? relu(best) : best, channels - c);
        }
      }
    }
  });
}

}  // namespace max_pool

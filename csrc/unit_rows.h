// Scales each row to one length.
#pragma once

#include "threads.h"

// out[row] = x[row] / sqrt(gain * sum(x[row] ** 2) + eps), for contiguous rows.
template <class T>
void unit_rows(const T* x, Index rows, Index length, float gain, float eps, T* out, int threads) {
  const Index group = ceil_div(32768, length);
  parallel_for(ceil_div(rows, group), threads, 0, [=](Index task, void*) {
    for (Index row = task * group; row < std::min((task + 1) * group, rows); ++row) {
      const T* from = x + row * length;
      Floats squares = {};
      for (Index c = 0; c < length; c += LANES) squares += load(from + c, length - c) * load(from + c, length - c);
      const float scale = 1 / __builtin_sqrtf(gain * total(squares) + eps);
      for (Index c = 0; c < length; c += LANES)
        store(out + row * length + c, load(from + c, length - c) * scale, length - c);
    }
  });
}

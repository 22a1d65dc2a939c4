// Products of many rows of 8-bit codes with one vector. Reading the rows takes most of the time.
#pragma once

#include "threads.h"

// Compilers turn the inner loop into multiplications of 16-bit pairs.
inline void code_products(const int8_t* codes, Index rows, Index length, const int16_t* vector, int32_t* out,
                          int threads) {
  const Index group = 4096;
  parallel_for(ceil_div(rows, group), threads, 0, [=](Index task, void*) {
    for (Index row = task * group; row < std::min((task + 1) * group, rows); ++row) {
      const int8_t* from = codes + row * length;
      int32_t sum = 0;
      for (Index c = 0; c < length; ++c) sum += int16_t(from[c]) * vector[c];
      out[row] = sum;
    }
  });
}

// Batch norm and then a max-pool, reading the large map once each way. Batch norm is monotone in each channel, so
// the pool can go first, taking the minimum where the gain is negative.
#pragma once

#include "pairs.h"

namespace norm_pool {

// `sums` is float32 [images, 2, channels]: of d and of d * d, where d is x less its first position in the batch.
// That pivot keeps a large mean from cancelling the variance.
template <class T>
void forward(const Maps x, const float* gains, const Pooling pooling, const Maps extremes, const Maps winners,
             const Maps sums, int threads) {
  parallel_for(x.images, threads, 0, [=](Index image, void*) {
    std::fill_n(sums.at<float>(image, 0), 2 * x.channels, 0.f);
    for (Index row = 0, seen = 0; row < pooling.rows; ++row) {
      // The sums run just ahead of the pool, which then finds its rows in cache.
      const Index end =
          pooling.width * (row + 1 < pooling.rows ? std::min(2 * row + pooling.size, pooling.height) : pooling.height);
      for (Index c = 0, left = x.channels; left > 0; c += LANES, left -= LANES) {
        const Floats pivot = load(x.at<T>(0, 0, c), left),
                     sign = load(gains + c, left) < 0 ? Floats{} - 1 : Floats{} + 1;
        Floats sum[2] = {};
        for (Index p = seen; p < end; ++p) {
          __builtin_prefetch(x.at<T>(image, p + 2 * pooling.width, c), 0, 2);
          const Floats d = load(x.at<T>(image, p, c), left) - pivot;
          sum[0] += d, sum[1] += d * d;
        }
        for (int k = 0; k < 2; ++k)
          store(sums.at<float>(image, k, c), load(sums.at<float>(image, k, c), left) + sum[k], left);
        for (Index column = 0, cell = row * pooling.columns; column < pooling.columns; ++column, ++cell) {
          const auto [best, winner] =
              pooling.maximum(row, column, [&](Index p) { return sign * load(x.at<T>(image, p, c), left); });
          store(extremes.at<T>(image, cell, c), sign * best, left);
          write(winners.at<uint8_t>(image, cell, c), low_bytes(winner), left);
        }
      }
      seen = end;
    }
  });
}

// out = (x - line[0]) * line[1] + line[2], plus `grad` at the winners. `line` is float32 [1, 3, channels].
template <class T>
void backward(const Maps x, const Maps line, const Pooling pooling, const Maps grad, const Maps winners, const Maps out,
              int threads) {
  constexpr int VECTORS = 4;
  parallel_for(x.images, threads, VECTORS * x.positions * sizeof(Floats), [=](Index image, void* scratch) {
    auto* spread = static_cast<Floats(*)[VECTORS]>(scratch);
    for (Index first = 0; first < x.channels; first += VECTORS * LANES) {
      std::memset(spread, 0, x.positions * sizeof *spread);
      Floats terms[VECTORS][3];
      for (Index v = 0, c = first; v < VECTORS; ++v, c += LANES) {
        for (int k = 0; k < 3; ++k) terms[v][k] = load(line.at<float>(0, k, c), x.channels - c);
        pooling.unpool<T>(grad, winners, image, c, [&](Index p, Floats g) { spread[p][v] += g; });
      }
      for (Index p = 0; p < x.positions; ++p)
        for (Index v = 0, c = first; v < VECTORS; ++v, c += LANES) {
          const Floats centred = load(x.at<T>(image, p, c), x.channels - c) - terms[v][0];
          store(out.at<T>(image, p, c), centred * terms[v][1] + terms[v][2] + spread[p][v], x.channels - c);
        }
    }
  });
}

}  // namespace norm_pool

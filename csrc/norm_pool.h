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
  const Index channels = x.channels, size = x.positions * channels;
  parallel_for(x.images, threads, size * sizeof(float), [=](Index image, void* scratch) {
    auto* __restrict spread = static_cast<float*>(scratch);
    std::fill_n(spread, size, 0.f);
    Index position_of[DEAD + 1] = {};
    for (Index cell = 0; cell < grad.positions; ++cell) {
      pooling.window(cell / pooling.columns, cell % pooling.columns,
                     [&](int place, Index p) { position_of[place] = p * channels; });
      const uint8_t* places = winners.at<uint8_t>(image, cell);
      const T* grads = grad.at<T>(image, cell);
      for (Index c = 0; c < channels; ++c) spread[position_of[places[c]] + c] += as_float(grads[c]);
    }
    const float *mean = line.at<float>(0, 0), *slope = line.at<float>(0, 1), *shift = line.at<float>(0, 2);
    for (Index p = 0; p < x.positions; ++p) {
      const T* from = x.at<T>(image, p);
      T* to = out.at<T>(image, p);
      for (Index c = 0, left = channels; left > 0; c += LANES, left -= LANES) {
        const Floats centred = load(from + c, left) - load(mean + c, left);
        const Floats through_moments = centred * load(slope + c, left) + load(shift + c, left);
        store(to + c, through_moments + load(spread + p * channels + c, left), left);
      }
    }
  });
}

}  // namespace norm_pool

// The small steps of scoring. On a few pairs, PyTorch's calls for them would take as long as the products.
#pragma once

#include "threads.h"

namespace scores {

// Each position of `out` is the mean of a row of x.
template <class T>
void row_means(const Maps x, const Maps out, int threads) {
  const Index width = x.positions / out.positions, group = ceil_div(65536, x.positions * x.channels);
  parallel_for(ceil_div(x.images, group), threads, 0, [=](Index task, void*) {
    for (Index image = task * group; image < std::min((task + 1) * group, x.images); ++image)
      for (Index row = 0; row < out.positions; ++row)
        for (Index c = 0, left = x.channels; left > 0; c += LANES, left -= LANES) {
          Floats sum = {};
          for (Index column = 0; column < width; ++column) sum += load(x.at<T>(image, row * width + column, c), left);
          store(out.at<T>(image, row, c), sum / float(width), left);
        }
  });
}

// ppmn_fast/ops/scores.py has the definition. `cosines` may be null.
inline void log_odds(const float* logits, const float* cosines, const float* evidence, const float* weights,
                     float ceiling, float undecided, Index count, float* out) {
  for (Index at = 0, left = count; left > 0; at += LANES, left -= LANES) {
    Floats score = weights[2] + weights[0] * load(logits + at, left);
    if (cosines) score += weights[1] * load(cosines + at, left);
    score /= square_root(score / ceiling * (score / ceiling) + 1);
    store(out + at, score + (load(evidence + at, left) - 1) * relu(score - undecided), left);
  }
}

}  // namespace scores

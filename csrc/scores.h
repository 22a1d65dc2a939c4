// The last step of scoring. On a few pairs, PyTorch's calls for it would take as long as the products.
#pragma once

#include "simd.h"

namespace scores {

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

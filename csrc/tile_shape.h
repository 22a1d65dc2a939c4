// What the two kinds of tile share. A kind offers PRODUCTS, NARROW_PRODUCTS, transform<Input or OutputGrad> and
// inverse, which is the transpose of transform<OutputGrad>. Python solves for the weights' transform from those.
#pragma once

#include "simd.h"

namespace tiles {

constexpr int STEP = 5, SIDE = 7;  // of a tile's outputs, and of its inputs

struct Input {
  static constexpr int SIZE = SIDE;
};

struct OutputGrad {
  static constexpr int SIZE = STEP;
};

}  // namespace tiles

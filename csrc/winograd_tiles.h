// A 3x3 convolution on a tile of 5x5 outputs as 49 products, in place of 225: Winograd's F(5, 3).
//
// An axis is evaluated at 0, 1, -1, 2, -2, ODD_POINT and infinity. Real points multiply rounding errors by 15, so only
// float32 can afford them. No other simple choice of points makes that factor much smaller.
#pragma once

#include "tile_shape.h"

namespace tiles {

struct Winograd {
  static constexpr int PRODUCTS = SIDE * SIDE, NARROW_PRODUCTS = PRODUCTS;
  static constexpr float ODD_POINT = 0.375f;
  using Line = Floats[SIDE];

  // A point's row is the polynomial whose roots are all the other points.
  static INLINE void along_axis(const Floats (&d)[SIDE], Line& out) {
    Floats e[6];
    UNROLLED for (int k = 0; k < 6; ++k) e[k] = d[k + 1] - ODD_POINT * d[k];
    const Floats even_1 = e[4] - 4 * e[2], odd_1 = e[3] - 4 * e[1], even_2 = e[4] - e[2], odd_2 = e[3] - e[1];
    out[0] = even_2 - 4 * (e[2] - e[0]);
    out[1] = even_1 + odd_1, out[2] = even_1 - odd_1;
    out[3] = even_2 + 2 * odd_2, out[4] = even_2 - 2 * odd_2;
    out[5] = d[5] - 5 * d[3] + 4 * d[1];
    out[6] = e[5] - e[3] - 4 * odd_2;
  }

  // The outputs' gradients are a polynomial's coefficients.
  static INLINE void along_axis(const Floats (&y)[STEP], Line& out) {
    const Floats even_1 = y[0] + y[2] + y[4], odd_1 = y[1] + y[3];
    const Floats even_2 = y[0] + 4 * y[2] + 16 * y[4], odd_2 = y[1] + 4 * y[3];
    out[0] = y[0];
    out[1] = even_1 + odd_1, out[2] = even_1 - odd_1;
    out[3] = even_2 + 2 * odd_2, out[4] = even_2 - 2 * odd_2;
    out[5] = y[0] + ODD_POINT * (y[1] + ODD_POINT * (y[2] + ODD_POINT * (y[3] + ODD_POINT * y[4])));
    out[6] = y[4];
  }

  static INLINE void to_outputs(const Line& m, Floats (&y)[STEP]) {
    constexpr float SQUARED = ODD_POINT * ODD_POINT;
    const Floats even_1 = m[1] + m[2], odd_1 = m[1] - m[2], even_2 = m[3] + m[4], odd_2 = m[3] - m[4];
    y[0] = even_1 + even_2 + (m[5] + m[0]);
    y[1] = odd_1 + 2 * odd_2 + ODD_POINT * m[5];
    y[2] = even_1 + 4 * even_2 + SQUARED * m[5];
    y[3] = odd_1 + 8 * odd_2 + SQUARED * ODD_POINT * m[5];
    y[4] = even_1 + 16 * even_2 + (SQUARED * SQUARED * m[5] + m[6]);
  }

  // Calls put(value) for each product in turn, over the transform of get(y, x).
  template <class Axis, class Get, class Put>
  static INLINE void transform(bool, Get get, Put put) {
    Line rows[Axis::SIZE], column;
    Floats in[Axis::SIZE];
    UNROLLED for (int y = 0; y < Axis::SIZE; ++y) {
      UNROLLED for (int x = 0; x < Axis::SIZE; ++x) in[x] = get(y, x);
      along_axis(in, rows[y]);
    }
    UNROLLED for (int k = 0; k < SIDE; ++k) {
      UNROLLED for (int y = 0; y < Axis::SIZE; ++y) in[y] = rows[y][k];
      along_axis(in, column);
      UNROLLED for (int j = 0; j < SIDE; ++j) put(column[j]);
    }
  }

  // Calls get() for each product in turn, and put(y, x, value) for each output.
  template <class Get, class Put>
  static INLINE void inverse(bool, Get get, Put put) {
    Line rows[STEP], column;
    Floats out[STEP];
    UNROLLED for (int k = 0; k < SIDE; ++k) {
      UNROLLED for (int j = 0; j < SIDE; ++j) column[j] = get();
      to_outputs(column, out);
      UNROLLED for (int y = 0; y < STEP; ++y) rows[y][k] = out[y];
    }
    UNROLLED for (int y = 0; y < STEP; ++y) {
      to_outputs(rows[y], out);
      UNROLLED for (int x = 0; x < STEP; ++x) put(y, x, out[x]);
    }
  }
};

}  // namespace tiles

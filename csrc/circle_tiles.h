// A 3x3 convolution on a tile of 5x5 outputs as 69 products, in place of 225.
//
// Along an axis, five outputs are a circular convolution of six inputs, and one more product that mends the last
// output. The circle is taken apart at the sixth roots of 1. Those lie on the unit circle, so rounding errors do not
// grow as at Winograd's usual points, and in the basis (1, w), with w a cube root of 1, the transforms only add.
#pragma once

#include "tile_shape.h"

namespace tiles {

struct Circle {
  static constexpr int PRODUCTS = 69;
  static constexpr int NARROW_PRODUCTS =
      60;  // the rest mend the last column, and are zero on a map of one tile's width

  struct Complex {
    Floats a, b;  // a + b * w
  };

  // An axis at the points 1 and -1, with the mending term, and at w and -w.
  struct Line {
    Floats real[3];
    Complex complex[2];
  };

  static INLINE Line around_circle(const Floats (&d)[6], Floats mending) {
    const Floats p0 = d[0] + d[3], p1 = d[1] + d[4], p2 = d[2] + d[5];
    const Floats q0 = d[0] - d[3], q1 = d[4] - d[1], q2 = d[2] - d[5];
    return {{p0 + p1 + p2, q0 + q1 + q2, mending}, {{p0 - p2, p1 - p2}, {q0 - q2, q1 - q2}}};
  }

  static INLINE Line along_axis(const Floats (&d)[SIDE]) {
    return around_circle({d[0], d[1], d[2], d[3], d[4], d[5]}, d[6] - d[0]);
  }

  // The outputs' gradients go round the circle the other way.
  static INLINE Line along_axis(const Floats (&y)[STEP]) {
    return around_circle({y[4], y[3], y[2], y[1], y[0], -Floats{}}, y[4]);
  }

  static INLINE void to_outputs(const Line& line, Floats (&y)[STEP]) {
    const Complex p = line.complex[0], q = line.complex[1];
    const Floats p0 = line.real[0] + p.a, p1 = line.real[0] + p.b, p2 = line.real[0] - (p.a + p.b);
    const Floats q0 = line.real[1] + q.a, q1 = line.real[1] + q.b, q2 = line.real[1] - (q.a + q.b);
    y[4] = p0 + q0 + line.real[2], y[3] = p1 - q1, y[2] = p2 + q2, y[1] = p0 - q0, y[0] = p1 + q1;
  }

  // Calls put(value) for each product in turn, over the transform of get(y, x). A complex value is three real ones.
  template <class Axis, class Get, class Put>
  static INLINE void transform(bool narrow, Get get, Put put) {
    constexpr int SIZE = Axis::SIZE;
    Line rows[SIZE];
    Floats in[SIZE];
    UNROLLED for (int y = 0; y < SIZE; ++y) {
      UNROLLED for (int x = 0; x < SIZE; ++x) in[x] = get(y, x);
      rows[y] = along_axis(in);
    }
    const auto put_complex = [&](Floats a, Floats b) INLINE_LAMBDA { put(a), put(b), put(a - b); };
    UNROLLED for (int k = 0; k < 2; ++k) {
      UNROLLED for (int y = 0; y < SIZE; ++y) in[y] = rows[y].complex[k].a;
      const Line a = along_axis(in);
      UNROLLED for (int y = 0; y < SIZE; ++y) in[y] = rows[y].complex[k].b;
      const Line b = along_axis(in);
      UNROLLED for (int j = 0; j < 3; ++j) put_complex(a.real[j], b.real[j]);
      UNROLLED for (int j = 0; j < 2; ++j) {  // a complex row times a complex column is two complex values
        const Complex u = a.complex[j], v = b.complex[j];
        put_complex(u.a - v.b, u.b + v.a - v.b);
        put_complex(u.a + v.b - v.a, u.b - v.a);
      }
    }
    UNROLLED for (int k = 0; k < 3; ++k) {
      if (k == 2 && narrow) break;
      UNROLLED for (int y = 0; y < SIZE; ++y) in[y] = rows[y].real[k];
      const Line column = along_axis(in);
      UNROLLED for (int j = 0; j < 3; ++j) put(column.real[j]);
      UNROLLED for (int j = 0; j < 2; ++j) put_complex(column.complex[j].a, column.complex[j].b);
    }
  }

  // Calls get() for each product in turn, and put(y, x, value) for each output.
  template <class Get, class Put>
  static INLINE void inverse(bool narrow, Get get, Put put) {
    Line rows[STEP];
    Floats out[STEP];
    const auto get_complex = [&]() INLINE_LAMBDA {
      const Floats a = get(), b = get(), both = get();
      return Complex{a + both, b - both};
    };
    UNROLLED for (int k = 0; k < 2; ++k) {
      Line a, b;
      UNROLLED for (int j = 0; j < 3; ++j) {
        const Complex value = get_complex();
        a.real[j] = value.a, b.real[j] = value.b;
      }
      UNROLLED for (int j = 0; j < 2; ++j) {
        const Complex e = get_complex(), f = get_complex();
        a.complex[j] = {e.a + f.a, e.b + f.b};
        b.complex[j] = {e.b - f.a - f.b, f.a - e.a - e.b};
      }
      to_outputs(a, out);
      UNROLLED for (int y = 0; y < STEP; ++y) rows[y].complex[k].a = out[y];
      to_outputs(b, out);
      UNROLLED for (int y = 0; y < STEP; ++y) rows[y].complex[k].b = out[y];
    }
    UNROLLED for (int k = 0; k < 3; ++k) {
      Line column = {};
      if (k < 2 || !narrow) {
        UNROLLED for (int j = 0; j < 3; ++j) column.real[j] = get();
        UNROLLED for (int j = 0; j < 2; ++j) column.complex[j] = get_complex();
      }
      to_outputs(column, out);
      UNROLLED for (int y = 0; y < STEP; ++y) rows[y].real[k] = out[y];
    }
    UNROLLED for (int y = 0; y < STEP; ++y) {
      to_outputs(rows[y], out);
      UNROLLED for (int x = 0; x < STEP; ++x) put(y, x, out[x]);
    }
  }
};

}  // namespace tiles

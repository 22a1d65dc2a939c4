// What the kernels on pairs share: a pair's hidden map relu(a[i] + b[j]), and max-pooling with stride 2.
#pragma once

#include "threads.h"

struct Pairs {
  Maps a, b;
  Address probes, gallery;  // int64 [count]
  Index count, symmetric;

  Index i(Index pair) const { return reinterpret_cast<const Index*>(probes)[pair]; }
  Index j(Index pair) const { return reinterpret_cast<const Index*>(gallery)[pair]; }

  template <class T>
  INLINE Floats hidden(Index i, Index j, Index position, Index c) const {
    const Floats x = load(a.at<T>(i, position, c), a.channels - c), y = load(b.at<T>(j, position, c), a.channels - c);
    return symmetric ? absolute(x - y) : relu(x + y);
  }

  // Calls put(c, values) over the channels of `stretch` adjacent positions, with no test in the loop.
  // More than one position needs channels that fill whole vectors.
  template <class T, class Put>
  INLINE void each_hidden(Index i, Index j, Index position, Index stretch, Put put) const {
    const T *x = a.at<T>(i, position), *y = b.at<T>(j, position);
    const Index length = stretch * a.channels, whole = length / LANES * LANES;
    if (symmetric)
      UNROLLED for (Index c = 0; c < whole; c += LANES) put(c, absolute(load(x + c) - load(y + c)));
    else
      UNROLLED for (Index c = 0; c < whole; c += LANES) put(c, relu(load(x + c) + load(y + c)));
    if (whole < length) put(whole, hidden<T>(i, j, position, whole));
  }

  // Adds the hidden map's gradient to the float32 gradients of the two maps. b's may have no address.
  template <class T>
  INLINE void add_grad(Index i, Index j, Index position, Index c, Floats grad, const Maps& a_grad,
                       const Maps& b_grad) const {
    const Index left = a.channels - c;
    const Floats x = load(a.at<T>(i, position, c), left), y = load(b.at<T>(j, position, c), left), zero = {};
    const Floats passed = symmetric ? (x == y ? zero : x < y ? -grad : grad) : (x + y <= 0 ? zero : grad);
    float* a_sum = a_grad.at<float>(i, position, c);
    store(a_sum, load(a_sum, left) + passed, left);
    if (!b_grad.address) return;
    float* b_sum = b_grad.at<float>(j, position, c);
    store(b_sum, load(b_sum, left) + (symmetric ? -passed : passed), left);
  }
};

// A winner is the place of a window's maximum, dy * size + dx, or DEAD where ReLU lets no gradient through.
constexpr int DEAD = 255;

struct Pooling {
  Index height, width, size, rows, columns;

  // Calls visit(place, position) over a window.
  template <class Visit>
  INLINE void window(Index row, Index column, Visit visit) const {
    for (Index dy = 0; dy < std::min(size, height - 2 * row); ++dy)
      for (Index dx = 0; dx < std::min(size, width - 2 * column); ++dx)
        visit(int(dy * size + dx), (2 * row + dy) * width + 2 * column + dx);
  }

  // The largest value(position) of a window, and its place.
  template <class Value>
  INLINE std::pair<Floats, Ints> maximum(Index row, Index column, Value value) const {
    Floats best = Floats{} - __builtin_inff();
    Ints winner = {};
    window(row, column, [&](int place, Index position) {
      const Floats x = value(position);
      const Ints wins = (x > best) | (x != x);
      best = wins ? x : best;
      winner = wins ? Ints{} + place : winner;
    });
    return {best, winner};
  }

  // out[image, :, c...] = relu(max of value(position) + bias). `winners` has out's shape, or no address.
  template <class T, class Value>
  INLINE void pool(Value value, const float* bias, const Maps& out, const Maps& winners, Index image, Index c) const {
    const Index left = out.channels - c;
    const Floats shift = load(bias + c, left);
    for (Index row = 0, cell = 0; row < rows; ++row)
      for (Index column = 0; column < columns; ++column, ++cell) {
        if (!winners.address) {
          Floats best = Floats{} - __builtin_inff();
          window(row, column, [&](int, Index position) { best = larger(best, value(position)); });
          store(out.at<T>(image, cell, c), relu(best + shift), left);
          continue;
        }
        auto [best, winner] = maximum(row, column, value);
        best += shift;
        store(out.at<T>(image, cell, c), relu(best), left);
        write(winners.at<uint8_t>(image, cell, c), low_bytes(best <= 0 ? Ints{} + DEAD : winner), left);
      }
  }

  // Calls add(position, gradient) for each position of each window.
  template <class T, class Add>
  INLINE void unpool(const Maps& grad, const Maps& winners, Index image, Index c, Add add) const {
    for (Index row = 0, cell = 0; row < rows; ++row)
      for (Index column = 0; column < columns; ++column, ++cell) {
        const Floats g = load(grad.at<T>(image, cell, c), grad.channels - c);
        const Ints winner = widen(read<Bytes>(winners.at<uint8_t>(image, cell, c), grad.channels - c));
        window(row, column, [&](int place, Index position) { add(position, winner == place ? g : Floats{}); });
      }
  }
};

template <class T>
void add_pair_grads(const Pairs pairs, const Maps grad, const Maps a_grad, const Maps b_grad, int threads) {
  parallel_for(grad.positions, threads, 0, [=](Index p, void*) {
    for (Index pair = 0; pair < pairs.count; ++pair)
      for (Index c = 0, i = pairs.i(pair), j = pairs.j(pair); c < grad.channels; c += LANES)
        pairs.add_grad<T>(i, j, p, c, load(grad.at<T>(pair, p, c), grad.channels - c), a_grad, b_grad);
  });
}

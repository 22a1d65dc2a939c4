// Kernels that read uint8 pictures whose pixels are contiguous, [images, positions, 3].
#pragma once

#include <cmath>

#include "threads.h"

namespace pixels {

// out = x * scale[channel] + shift[channel]
template <class T>
void normalise(const Maps x, const float* scale, const float* shift, const Maps out, int threads) {
  Floats scales[3], shifts[3];  // three vectors hold a whole number of pixels
  for (int at = 0; at < 3 * LANES; ++at)
    scales[at / LANES][at % LANES] = scale[at % 3], shifts[at / LANES][at % LANES] = shift[at % 3];
  const Index size = 3 * x.positions;
  parallel_for(x.images, threads, 0, [&](Index image, void*) {
    const uint8_t* from = x.at<uint8_t>(image, 0);
    T* to = out.at<T>(image, 0);
    for (Index first = 0; first < size; first += 3 * LANES)
      for (Index v = 0, at = first; v < 3; ++v, at += LANES)
        store(to + at, as_floats(widen(read<Bytes>(from + at, size - at))) * scales[v] + shifts[v], size - at);
  });
}

// out[image] = the contrast, detail and brightness of a 160x80 picture, as ops/pixels.py defines them.
inline void measure(const Maps x, float* out, int threads) {
  constexpr int LIT = 52, BLOCK = 8, ROWS = 20, COLUMNS = 10, LINE = 3 * BLOCK * COLUMNS, LENGTH = 3 * COLUMNS;
  parallel_for(x.images, threads, 0, [=](Index image, void*) {
    float blocks[ROWS * LENGTH], means[LENGTH] = {};
    for (int row = 0; row < ROWS; ++row) {
      uint16_t sums[LINE] = {};
      const uint8_t* from = x.at<uint8_t>(image, 0) + row * BLOCK * LINE;
      for (int y = 0; y < BLOCK; ++y)
        for (int at = 0; at < LINE; ++at) sums[at] += from[y * LINE + at];
      for (int column = 0; column < COLUMNS; ++column)
        for (int c = 0; c < 3; ++c) {
          int sum = 0;
          for (int k = 0; k < BLOCK; ++k) sum += sums[3 * (BLOCK * column + k) + c];
          blocks[row * LENGTH + 3 * column + c] = sum * (1.f / (BLOCK * BLOCK));
        }
      for (int at = 0; at < LENGTH; ++at) means[at] += blocks[row * LENGTH + at];
    }
    for (int at = 3; at < LENGTH; ++at) means[at % 3] += means[at];
    for (int at = 0; at < LENGTH; ++at) means[at] = at < 3 ? means[at] / (ROWS * COLUMNS) : means[at % 3];
    float products = 0, squares = 0, across = 0, down = 0, lit = 0;
    for (int row = 0; row < ROWS; ++row) {
      const float* here = blocks + row * LENGTH;
      for (int at = 0; at < LENGTH; at += 3) lit += std::max({here[at], here[at + 1], here[at + 2]}) > LIT;
#pragma omp simd reduction(+ : squares)
      for (int at = 0; at < LENGTH; ++at) squares += (here[at] - means[at]) * (here[at] - means[at]);
#pragma omp simd reduction(+ : across)
      for (int at = 3; at < LENGTH - 3; ++at) across += std::fabs(here[at - 3] + here[at + 3] - 2 * here[at]);
      if (row == 0) continue;
#pragma omp simd reduction(+ : products)
      for (int at = 0; at < LENGTH; ++at) products += (here[at] - means[at]) * (here[at - LENGTH] - means[at]);
      if (row == ROWS - 1) continue;
#pragma omp simd reduction(+ : down)
      for (int at = 0; at < LENGTH; ++at) down += std::fabs(here[at - LENGTH] + here[at + LENGTH] - 2 * here[at]);
    }
    const float shared = std::max(products / ((ROWS - 1) * LENGTH), 0.f);
    const float measures[] = {std::sqrt(shared), shared / (squares / (ROWS * LENGTH) + 1),
                              across / (ROWS * (LENGTH - 6)), down / ((ROWS - 2) * LENGTH), lit / (ROWS * COLUMNS)};
    std::copy_n(measures, 5, out + 5 * image);
  });
}

struct Box {
  Index left, top, right, bottom;
};

// The weights with which each of `outputs` samples reads `inputs`: a triangle as wide as Pillow's bilinear filter.
struct Filter {
  Index taps;
  std::vector<Index> firsts;
  std::vector<float> weights;

  Filter(Index inputs, Index outputs) : firsts(outputs) {
    const float scale = float(inputs) / outputs, reach = std::max(scale, 1.f), slope = 1 / reach;
    taps = std::min<Index>(std::ceil(2 * reach), inputs), weights.resize(outputs * taps);
    for (Index out = 0; out < outputs; ++out) {
      const float centre = (out + .5f) * scale - .5f;
      firsts[out] = std::clamp<Index>(std::floor(centre - reach) + 1, 0, inputs - taps);
      float *own = &weights[out * taps], sum = 0;
      for (Index k = 0; k < taps; ++k) sum += own[k] = std::max(1 - std::fabs(firsts[out] + k - centre) * slope, 0.f);
      for (Index k = 0; k < taps; ++k) own[k] /= sum;
    }
  }
};

// Resizes each box of a frame, which is [rows, columns, 3] as Maps, to a picture of `out` that is `width` wide.
inline void crop(const Maps frame, const Box* boxes, bool reversed, Index width, const Maps out, int threads) {
  using Pixel = float __attribute__((vector_size(16)));
  constexpr Index BANDS = 2, VECTORS = 4;
  const Index height = out.positions / width, bytes = (3 * frame.positions + 2 * VECTORS * LANES) * sizeof(float);
  parallel_for(out.images * BANDS, threads, bytes, [=](Index task, void* scratch) {
    const Box box = boxes[task / BANDS];
    const Filter down(box.bottom - box.top, height), across(box.right - box.left, width);
    const Index length = 3 * (box.right - box.left), readable = 3 * (frame.positions - box.left);
    auto* line = static_cast<float*>(scratch);
    for (Index y = height * (task % BANDS) / BANDS; y < height * (task % BANDS + 1) / BANDS; ++y) {
      for (Index at = 0; at <= length; at += VECTORS * LANES) {
        Floats sum[VECTORS] = {};
        for (Index k = 0; k < down.taps; ++k) {
          const uint8_t* from = frame.at<uint8_t>(box.top + down.firsts[y] + k, box.left) + at;
          __builtin_prefetch(from + down.taps * frame.image_stride, 0, 2);
          for (int v = 0; v < VECTORS; ++v)
            sum[v] += down.weights[y * down.taps + k] *
                      as_floats(widen(read<Bytes>(from + v * LANES, readable - at - v * LANES)));
        }
        for (int v = 0; v < VECTORS; ++v) store(line + at + v * LANES, sum[v]);
      }
      uint8_t* to = out.at<uint8_t>(task / BANDS, y * width);
      for (Index x = 0; x < width; x += VECTORS) {
        Pixel sum[VECTORS] = {}, pixel;
        for (Index k = 0; k < across.taps; ++k)
          for (int v = 0; v < VECTORS; ++v) {
            std::memcpy(&pixel, line + 3 * (across.firsts[x + v] + k), sizeof pixel);
            sum[v] += across.weights[(x + v) * across.taps + k] * pixel;
          }
        for (int v = 0; v < VECTORS; ++v, to += 3) {
          const auto whole = __builtin_convertvector(sum[v] + .5f, int32_t __attribute__((vector_size(16))));
          to[reversed ? 2 : 0] = whole[0], to[1] = whole[1], to[reversed ? 0 : 2] = whole[2];
        }
      }
    }
  });
}

}  // namespace pixels

// Linear transforms across a map's positions, the same for every channel, as a chain of sparse matrices.
// The chain runs in float32 on a block of channels that stays in L1, between a fused reader and a fused writer.
#pragma once

#include "pairs.h"

namespace spectral {

constexpr int VECTORS = 4, BLOCK = VECTORS * LANES;
using Line = Floats[VECTORS];

struct Entry {
  int32_t index;
  float coefficient;
};

// Each stage is an entry holding its row count; each row is an entry holding its length, then that many entries.
struct Chain {
  Address entries;
  Index stages, most_rows;

  Line* run(Line* in, Line* out) const {
    const auto* entry = reinterpret_cast<const Entry*>(entries);
    for (Index stage = 0; stage < stages; ++stage, std::swap(in, out))
      for (int row = 0, rows = entry++->index; row < rows; ++row) {
        Floats sum[VECTORS] = {};
        const int length = entry++->index;
        for (const Entry* end = entry + length; entry != end; ++entry)
          for (int v = 0; v < VECTORS; ++v) sum[v] += entry->coefficient * in[entry->index][v];
        for (int v = 0; v < VECTORS; ++v) out[row][v] = sum[v];
      }
    return in;
  }
};

// reader(image, channel, lines) and writer(image, channel, lines) each move one block of channels.
template <class Reader, class Writer>
void sweep(const Chain chain, const Maps& out, int threads, Reader reader, Writer writer) {
  const Index channels = out.channels;
  parallel_for(out.images, threads, 2 * chain.most_rows * sizeof(Line), [=](Index image, void* scratch) {
    auto* lines = static_cast<Line*>(scratch);
    for (Index c = 0; c < channels; c += BLOCK) {
      reader(image, c, lines);
      writer(image, c, chain.run(lines, lines + chain.most_rows));
    }
  });
}

// Hardware prefetch loses track of a hundred streams, so each access asks for its stream's next block.
template <class T>
INLINE void fetch_next(const T* block) {
  for (size_t byte = 0; byte < BLOCK * sizeof(T); byte += 64)
    __builtin_prefetch(reinterpret_cast<const char*>(block + BLOCK) + byte, 0, 2);
}

template <class T>
auto plain_reader(const Maps x) {
  return [=](Index image, Index c, Line* __restrict lines) {
    for (Index p = 0; p < x.positions; ++p) {
      const T* from = x.at<T>(image, p, c);
      fetch_next(from);
      for (int v = 0; v < VECTORS; ++v) lines[p][v] = load(from + v * LANES, x.channels - c - v * LANES);
    }
  };
}

template <class T>
auto plain_writer(const Maps out, const float* bias = nullptr, bool clip = false, const T* addend = nullptr) {
  return [=](Index image, Index c, const Line* __restrict lines) {
    const Maps maps = out;
    const Index left = maps.channels - c;
    Floats shift[VECTORS] = {};
    for (int v = 0; bias && v < VECTORS; ++v) shift[v] = load(bias + c + v * LANES, left - v * LANES);
    for (Index p = 0; p < maps.positions; ++p) {
      T* to = maps.at<T>(image, p, c);
      const T* extra = addend ? addend + (to - maps.at<T>(0, 0)) : nullptr;
      fetch_next(to);
      if (extra) fetch_next(extra);
      for (int v = 0; v < VECTORS; ++v) {
        Floats value = lines[p][v] + shift[v];
        if (extra) value += load(extra + v * LANES, left - v * LANES);
        store(to + v * LANES, clip ? relu(value) : value, left - v * LANES);
      }
    }
  };
}

template <class T>
auto pair_reader(const Pairs pairs) {
  return [=](Index pair, Index c, Line* __restrict lines) {
    const Index i = pairs.i(pair), j = pairs.j(pair);
    for (Index p = 0; p < pairs.a.positions; ++p) {
      fetch_next(pairs.b.at<T>(j, p, c));
      for (int v = 0; v < VECTORS; ++v) lines[p][v] = pairs.hidden<T>(i, j, p, c + v * LANES);
    }
  };
}

template <class T>
auto pool_writer(const Pooling pooling, const float* bias, const Maps out, const Maps winners) {
  return [=](Index image, Index c, const Line* lines) {
    for (int v = 0; v < VECTORS; ++v)
      pooling.pool<T>([&](Index p) { return lines[p][v]; }, bias, out, winners, image, c + v * LANES);
  };
}

template <class T>
auto unpool_reader(const Pooling pooling, const Maps grad, const Maps winners) {
  return [=](Index image, Index c, Line* lines) {
    std::memset(lines, 0, pooling.height * pooling.width * sizeof(Line));
    for (int v = 0; v < VECTORS; ++v)
      pooling.unpool<T>(grad, winners, image, c + v * LANES, [&](Index p, Floats g) { lines[p][v] += g; });
  };
}

}  // namespace spectral

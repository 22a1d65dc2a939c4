// The loop that spreads tasks over threads.
#pragma once

#include "simd.h"

// GOMP_parallel of the OpenMP runtime that PyTorch has loaded, so that we share its threads under any compiler.
// Without it, kernels run on one thread.
inline void (*run_on_team)(void (*work)(void*), void* data, unsigned threads, unsigned flags) = nullptr;

// While one lives, its thread takes subnormal numbers as zero. The tiny gradients of a well-fitted batch would
// otherwise make a product ten times slower.
struct FlushToZero {
#ifdef __x86_64__
  const unsigned before = _mm_getcsr();
  FlushToZero() { _mm_setcsr(before | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON); }
  ~FlushToZero() { _mm_setcsr(before); }
#endif
};

// Runs body(task, scratch) for each task; a thread's scratch of `bytes` lasts from one task to the next.
// No task depends on which thread takes it, so results have the same bits at any thread count.
template <class Body>
void parallel_for(Index tasks, int threads, Index bytes, Body body) {
  threads = run_on_team ? std::clamp<Index>(tasks, 1, threads) : 1;
  const Index share = ceil_div(bytes, 128) * 128;
  const Buffer<char> scratch(threads * share);
  Index next_task = 0, next_thread = 0;
  auto work = [&] {
    [[maybe_unused]] const FlushToZero flushing{};
    void* own = scratch + __atomic_fetch_add(&next_thread, 1, __ATOMIC_RELAXED) * share;
    for (Index task; (task = __atomic_fetch_add(&next_task, 1, __ATOMIC_RELAXED)) < tasks;) body(task, own);
  };
  if (threads == 1) return work();
  run_on_team([](void* data) { (*static_cast<decltype(work)*>(data))(); }, &work, threads, 0);
}

// What the processor and the system offer.
#pragma once

#include <string>

#include "simd.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif
#ifdef __linux__
#include <sys/mman.h>
#endif

inline std::vector<std::string> cpu_features() {
  std::vector<std::string> found;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back("avx2");
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
    found.push_back("avx512");
  // Compilers differ in which of the newer names they know, so these come from the processor itself.
  unsigned a = 0, b = 0, c = 0, d = 0;
  __get_cpuid_count(7, 0, &a, &b, &c, &d);
  if (c >> 11 & 1) found.push_back("avx512-vnni");
  if (d >> 22 & 1) found.push_back("amx");
  __get_cpuid_count(7, 1, &a, &b, &c, &d);
  if (a >> 4 & 1) found.push_back("avx2-vnni");
  if (a >> 5 & 1) found.push_back("bfloat16");
#elif defined(__aarch64__)
  found.push_back("neon");
#endif
  return found;
}

// The first touch of a fresh 4 KiB page costs more than most kernels spend on it.
inline void prefer_huge_pages(Address address, Index bytes) {
#ifdef MADV_HUGEPAGE
  madvise(reinterpret_cast<void*>(address & ~Address(4095)), bytes, MADV_HUGEPAGE);
#endif
}

// The Python face of the kernels. Tensors arrive as addresses and sizes, so nothing here links to libtorch;
// the ops own every check. A kernel's last arguments are `bfloat16`, if it can, and `threads`.
// An `addend` is laid out like the output, and may be the output.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <sys/mman.h>

#include "color_texture_maps.h"
#include "max_pool.h"
#include "mixed_products.h"
#include "norm_pool.h"
#include "pack.h"
#include "pointwise.h"
#include "spectral.h"
#include "sum_products.h"
#include "winograd.h"

// Reads a tuple of integers as the fields of a struct, in order; nested structs are flattened.
#define FROM_TUPLE(Struct)                                                                  \
  template <>                                                                               \
  struct pybind11::detail::type_caster<Struct> {                                            \
    PYBIND11_TYPE_CASTER(Struct, const_name(#Struct));                                      \
    bool load(handle source, bool) {                                                        \
      const auto fields = source.cast<std::array<Index, sizeof(Struct) / sizeof(Index)>>(); \
      std::memcpy(&value, fields.data(), sizeof value);                                     \
      return true;                                                                          \
    }                                                                                       \
  }
FROM_TUPLE(color_texture::Images);
FROM_TUPLE(spectral::Chain);
FROM_TUPLE(max_pool::Windows);
FROM_TUPLE(Maps);
FROM_TUPLE(Matrices);
FROM_TUPLE(Pairs);
FROM_TUPLE(Pooling);

#define TYPED(...)                     \
  with_type(bfloat16, [&](auto zero) { \
    using T = decltype(zero);          \
    __VA_ARGS__;                       \
  })

template <class T>
T* as(Address address) {
  return reinterpret_cast<T*>(address);
}

inline std::vector<std::string> cpu_features() {
  std::vector<std::string> found;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back("avx2");
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
    found.push_back("avx512");
  if (__builtin_cpu_supports("avx512bf16")) found.push_back("bfloat16");
  if (__builtin_cpu_supports("amx-bf16")) found.push_back("amx");
#endif
  return found;
}

// The first touch of a fresh 4 KiB page costs more than most kernels spend on it.
inline void prefer_huge_pages(Address address, Index bytes) {
#ifdef MADV_HUGEPAGE
  madvise(as<void>(address & ~Address(4095)), bytes, MADV_HUGEPAGE);
#endif
}

inline void bind(pybind11::module_& module) {
  using namespace spectral;
  const auto def = [&](const char* name, auto function) {
    module.def(name, function, pybind11::call_guard<pybind11::gil_scoped_release>());
  };
  def("cpu_features", &cpu_features);
  def("prefer_huge_pages", &prefer_huge_pages);
  def("color_texture_maps", &color_texture::maps);

  def("pack", [](Matrices from, bool from_float, Address out, Index matrix_words, Index panel_words, bool bfloat16,
                 int threads) {
    TYPED((from_float ? pack<float, T> : pack<T, T>)(from, as<Word>(out), matrix_words, panel_words, threads));
  });
  def("sum_products",
      [](Address jobs, Index job_count, Address terms, std::vector<Address> sources, Index step, Address weights,
         Address bias, bool relu, Address addend, Address out, bool to_float, bool bfloat16, int threads) {
        const Products products{as<Job>(jobs), job_count,         as<Term>(terms), sources,
                                step,          as<Word>(weights), as<float>(bias), relu};
        TYPED(to_float ? sum_products<T>(products, as<float>(addend), as<float>(out), threads)
                       : sum_products<T>(products, as<T>(addend), as<T>(out), threads));
      });

  def("multiply_by_taps", [](Maps x, Address taps, Address mixtures, Maps out, bool bfloat16, int threads) {
    TYPED(mixed::multiply_by_taps<T>(x, as<Word>(taps), as<mixed::Mixture>(mixtures), out, threads));
  });
  def("correlate",
      [](Address grad, Address x, Index products, Index depth, Address mixtures, Maps out, bool bfloat16, int threads) {
        TYPED(mixed::correlate<T>(as<Word>(grad), as<Word>(x), products, depth, as<mixed::Mixture>(mixtures), out,
                                  threads));
      });

  def("winograd_convolve",
      [](Maps x, Index width, Address weights, Address bias, bool relu, Address addend, Maps out, int threads) {
        winograd::convolve(x, width, as<Word>(weights), as<float>(bias), relu, as<float>(addend), out, threads);
      });
  def("winograd_correlate", [](Maps grad, Maps x, Index width, Index shares, Address out, int threads) {
    winograd::correlate(grad, x, width, shares, as<float>(out), threads);
  });

  def("transform", [](Chain chain, Maps x, Maps out, Address bias, bool relu, Address addend, bool to_float,
                      bool bfloat16, int threads) {
    TYPED(to_float ? sweep(chain, out, threads, plain_reader<T>(x),
                           plain_writer<float>(out, as<float>(bias), relu, as<float>(addend)))
                   : sweep(chain, out, threads, plain_reader<T>(x),
                           plain_writer<T>(out, as<float>(bias), relu, as<T>(addend))));
  });
  def("transform_pairs", [](Chain chain, Pairs pairs, Maps out, bool bfloat16, int threads) {
    TYPED(sweep(chain, out, threads, pair_reader<T>(pairs), plain_writer<T>(out)));
  });
  def("transform_pool",
      [](Chain chain, Maps x, Address bias, Pooling pooling, Maps out, Maps winners, bool bfloat16, int threads) {
        TYPED(sweep(chain, out, threads, plain_reader<T>(x), pool_writer<T>(pooling, as<float>(bias), out, winners)));
      });
  def("transform_unpool",
      [](Chain chain, Maps grad, Maps winners, Pooling pooling, Maps out, bool bfloat16, int threads) {
        TYPED(sweep(chain, out, threads, unpool_reader<T>(pooling, grad, winners), plain_writer<T>(out)));
      });
  def("add_pair_grads", [](Pairs pairs, Maps grad, Maps a_grad, Maps b_grad, bool bfloat16, int threads) {
    TYPED(add_pair_grads<T>(pairs, grad, a_grad, b_grad, threads));
  });

  def("max_pool", [](Maps x, max_pool::Windows windows, bool relu, Maps out, bool bfloat16, int threads) {
    TYPED(max_pool::forward<T>(x, windows, relu, out, threads));
  });
  def("norm_pool_forward",
      [](Maps x, Address gains, Pooling pooling, Maps extremes, Maps winners, Maps sums, bool bfloat16, int threads) {
        TYPED(norm_pool::forward<T>(x, as<float>(gains), pooling, extremes, winners, sums, threads));
      });
  def("norm_pool_backward",
      [](Maps x, Maps line, Pooling pooling, Maps grad, Maps winners, Maps out, bool bfloat16, int threads) {
        TYPED(norm_pool::backward<T>(x, line, pooling, grad, winners, out, threads));
      });

  def("pointwise_forward", [](Pairs pairs, Address weights, Address bias, Pooling pooling, Maps out, Maps winners,
                              bool bfloat16, int threads) {
    TYPED(pointwise::forward<T>(pairs, as<Word>(weights), as<float>(bias), pooling, out, winners, threads));
  });
  def("pointwise_backward", [](Pairs pairs, Maps weights, Pooling pooling, Maps grad, Maps winners, Maps a_grad,
                               Maps b_grad, Maps weight_grad, bool bfloat16, int threads) {
    TYPED(pointwise::backward<T>(pairs, weights, pooling, grad, winners, a_grad, b_grad, weight_grad, threads));
  });
}

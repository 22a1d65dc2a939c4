// The Python face of the kernels. Tensors arrive as addresses and sizes, so nothing here links to libtorch;
// the ops own every check. A kernel's last arguments are a Precision and the number of threads.
// An `addend` is laid out like the output, and may be the output.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <functional>

#include "code_products.h"
#include "color_texture_maps.h"
#include "max_pool.h"
#include "norm_pool.h"
#include "pixels.h"
#include "pointwise.h"
#include "processor.h"
#include "scores.h"
#include "spectral.h"
#include "sum_products.h"
#include "tiles.h"
#include "unit_rows.h"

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
FROM_TUPLE(tiles::Finish);
FROM_TUPLE(Maps);
FROM_TUPLE(Matrices);
FROM_TUPLE(Padding);
FROM_TUPLE(Pairs);
FROM_TUPLE(Pooling);

// Runs the statement with T as the precision's type.
#define WITH(dispatch, ...)            \
  dispatch(precision, [&](auto zero) { \
    using T = decltype(zero);          \
    __VA_ARGS__;                       \
  })
#define IN_FLOATS(...) WITH(with_float_type, __VA_ARGS__)
#define IN_ANY(...) WITH(with_any_type, __VA_ARGS__)

template <class T>
T* as(Address address) {
  return reinterpret_cast<T*>(address);
}

// A kernel with its arguments, which Python can call at once, or keep and call again.
struct Launch {
  std::function<void()> run;
};

template <class... Arguments>
auto launcher(void (*kernel)(Arguments...)) {
  return [kernel](Arguments... arguments) { return Launch{[=] { kernel(arguments...); }}; };
}

inline void bind(pybind11::module_& module) {
  using namespace spectral;
  pybind11::class_<Launch>(module, "Launch", pybind11::module_local())
      .def(
          "__call__", [](const Launch& launch) { launch.run(); }, pybind11::call_guard<pybind11::gil_scoped_release>());
  module.def("in_turn", [](std::vector<Launch> launches) {
    return Launch{[=] {
      for (const Launch& launch : launches) launch.run();
    }};
  });
  module.def("configure", [](Address team, bool vnni) {
    run_on_team = reinterpret_cast<decltype(run_on_team)>(team), has_vnni = vnni;
  });
  module.def("cpu_features", &cpu_features);
  module.def("prefer_huge_pages", &prefer_huge_pages);
  module.def("tile_matrices", [](int precision) {
    using namespace tiles;
    const auto of = [](auto kind) {
      return std::pair(matrix<decltype(kind), Input>(), matrix<decltype(kind), OutputGrad>());
    };
    return precision == FLOAT32 ? of(KindFor<float>{}) : of(KindFor<Int8>{});
  });

  const auto def = [&](const char* name, auto kernel) { module.def(name, launcher(+kernel)); };
  def("color_texture_maps", [](color_texture::Images images, Index radius, Address out, int output, int, int threads) {
    color_texture::maps(images, radius, out, output, threads);
  });
  def("normalise", [](Maps x, Address scale, Address shift, Maps out, int precision, int threads) {
    IN_FLOATS(pixels::normalise<T>(x, as<float>(scale), as<float>(shift), out, threads));
  });
  def("measure", [](Maps x, Address out, int, int threads) { pixels::measure(x, as<float>(out), threads); });
  def("crop", [](Maps frame, Address boxes, bool reversed, Index width, Maps out, int, int threads) {
    pixels::crop(frame, as<pixels::Box>(boxes), reversed, width, out, threads);
  });
  def("unit_rows", [](Address x, Index rows, Index length, float gain, float eps, Address out, int precision,
                      int threads) { IN_FLOATS(unit_rows(as<T>(x), rows, length, gain, eps, as<T>(out), threads)); });
  def("code_products", [](Address codes, Index rows, Index length, Address vector, Address out, int, int threads) {
    code_products(as<int8_t>(codes), rows, length, as<int16_t>(vector), as<int32_t>(out), threads);
  });
  def("log_odds", [](Address logits, Address cosines, Address evidence, Address weights, float ceiling, float undecided,
                     Index count, Address out, int, int) {
    scores::log_odds(as<float>(logits), as<float>(cosines), as<float>(evidence), as<float>(weights), ceiling, undecided,
                     count, as<float>(out));
  });

  def("pack", [](Matrices from, bool from_float, Address out, Index matrix_words, Index panel_words, int precision,
                 int threads) {
    IN_FLOATS((from_float ? pack<float, T> : pack<T, T>)(from, as<Word>(out), matrix_words, panel_words, threads));
  });
  def("pad", [](Maps x, Padding padding, Address out, Address scales, int precision, int threads) {
    IN_ANY(pad<T>(x, padding, as<char>(out), as<RowScale>(scales), threads));
  });
  def("sum_products", [](Address jobs, Index job_count, Address terms, std::vector<Address> sources, Index step,
                         Address weights, Address image_scales, Address column_scales, Address bias, bool relu,
                         Address addend, Address out, bool to_float, int precision, int threads) {
    const Products products{as<Job>(jobs),
                            job_count,
                            as<Term>(terms),
                            sources,
                            step,
                            as<Word>(weights),
                            as<float>(bias),
                            relu,
                            as<RowScale>(image_scales),
                            as<ColumnScales>(column_scales)};
    IN_ANY(to_float ? sum_products<T>(products, as<float>(addend), as<float>(out), threads)
                    : sum_products<T>(products, as<Stored<T>>(addend), as<Stored<T>>(out), threads));
  });

  def("multiply_by_taps", [](Maps x, Address taps, Address mixtures, Maps out, int precision, int threads) {
    IN_FLOATS(mixed::multiply_by_taps<T>(x, as<Word>(taps), as<mixed::Mixture>(mixtures), out, threads));
  });
  def("correlate",
      [](Address grad, Address x, Index products, Index depth, Address mixtures, Maps out, int precision, int threads) {
        IN_FLOATS(mixed::correlate<T>(as<Word>(grad), as<Word>(x), products, depth, as<mixed::Mixture>(mixtures), 1,
                                      out, threads));
      });

  def("convolve_tiles", [](Maps x, Index width, Index rate, Address weights, Address scales, tiles::Finish finish,
                           Maps out, int precision, int threads) {
    IN_ANY(tiles::convolve<T>(x, width, rate, as<Word>(weights), as<ColumnScales>(scales), finish, out, threads));
  });
  def("correlate_tiles", [](Maps grad, Maps x, Index width, Index rate, Address mixtures, Index shares, Maps out,
                            int precision, int threads) {
    IN_FLOATS(tiles::correlate<T>(grad, x, width, rate, as<mixed::Mixture>(mixtures), shares, out, threads));
  });

  def("transform", [](Chain chain, Maps x, Maps out, Address bias, bool relu, Address addend, bool to_float,
                      int precision, int threads) {
    IN_FLOATS(to_float ? sweep(chain, out, threads, plain_reader<T>(x),
                               plain_writer<float>(out, as<float>(bias), relu, as<float>(addend)))
                       : sweep(chain, out, threads, plain_reader<T>(x),
                               plain_writer<T>(out, as<float>(bias), relu, as<T>(addend))));
  });
  def("transform_pairs", [](Chain chain, Pairs pairs, Maps out, int precision, int threads) {
    IN_FLOATS(sweep(chain, out, threads, pair_reader<T>(pairs), plain_writer<T>(out)));
  });
  def("transform_pool", [](Chain chain, Maps x, Address bias, Pooling pooling, Maps out, Maps winners, int precision,
                           int threads) {
    IN_FLOATS(sweep(chain, out, threads, plain_reader<T>(x), pool_writer<T>(pooling, as<float>(bias), out, winners)));
  });
  def("transform_unpool",
      [](Chain chain, Maps grad, Maps winners, Pooling pooling, Maps out, int precision, int threads) {
        IN_FLOATS(sweep(chain, out, threads, unpool_reader<T>(pooling, grad, winners), plain_writer<T>(out)));
      });
  def("add_pair_grads", [](Pairs pairs, Maps grad, Maps a_grad, Maps b_grad, int precision, int threads) {
    IN_FLOATS(add_pair_grads<T>(pairs, grad, a_grad, b_grad, threads));
  });

  def("max_pool", [](Maps x, max_pool::Windows windows, bool relu, Maps out, int precision, int threads) {
    IN_FLOATS(max_pool::forward<T>(x, windows, relu, out, threads));
  });
  def("norm_pool_forward",
      [](Maps x, Address gains, Pooling pooling, Maps extremes, Maps winners, Maps sums, int precision, int threads) {
        IN_FLOATS(norm_pool::forward<T>(x, as<float>(gains), pooling, extremes, winners, sums, threads));
      });
  def("norm_pool_backward",
      [](Maps x, Maps line, Pooling pooling, Maps grad, Maps winners, Maps out, int precision, int threads) {
        IN_FLOATS(norm_pool::backward<T>(x, line, pooling, grad, winners, out, threads));
      });

  def("pointwise_forward", [](Pairs pairs, Address weights, Address scales, Address bias, Pooling pooling, Maps out,
                              Maps winners, int precision, int threads) {
    IN_ANY(pointwise::forward<T>(pairs, as<Word>(weights), as<ColumnScales>(scales), as<float>(bias), pooling, out,
                                 winners, threads));
  });
  def("pointwise_backward", [](Pairs pairs, Maps weights, Pooling pooling, Maps grad, Maps winners, Maps a_grad,
                               Maps b_grad, Maps weight_grad, int precision, int threads) {
    IN_FLOATS(pointwise::backward<T>(pairs, weights, pooling, grad, winners, a_grad, b_grad, weight_grad, threads));
  });
}

#include "../bindings.h"

PYBIND11_MODULE(avx512, module) { bind(module); }

#include "../bindings.h"

PYBIND11_MODULE(avx2, module) { bind(module); }

#include "../bindings.h"

PYBIND11_MODULE(portable, module) { bind(module); }

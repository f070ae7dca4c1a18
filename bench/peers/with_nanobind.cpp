#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>

#include "work.hpp"

using Array = nanobind::ndarray<>;

NB_MODULE(with_nanobind, module) {
    module.def("add", add);
    module.def("echo", echo);
    module.def("arrays", [](Array a, Array b, Array c) { return a.ndim() + b.ndim() + c.ndim(); });
}

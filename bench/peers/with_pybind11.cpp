#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include "work.hpp"

using Array = pybind11::array;

PYBIND11_MODULE(with_pybind11, module) {
    module.def("add", add);
    module.def("echo", echo);
    module.def("arrays", [](Array a, Array b, Array c) { return a.ndim() + b.ndim() + c.ndim(); });
}

// packcall for C++17: typed functions, owning handles and exceptions, built only on packcall.h.
//
//     static int64_t apply(packcall::Function f, int64_t x) { return f(x).as<int64_t>(); }
//     PACKCALL_EXPORT(apply, apply);
//
// Handles are counted references: cheap to copy, and safe to use and drop on any thread. Whatever
// fails throws packcall::Error. The namespace packcall::detail is private, as are the names of the
// files in cxx/.
#ifndef PACKCALL_PACKCALL_HPP
#define PACKCALL_PACKCALL_HPP

#include "cxx/containers.hpp"
#include "cxx/error.hpp"
#include "cxx/export.hpp"
#include "cxx/function.hpp"
#include "cxx/module.hpp"
#include "cxx/tensor.hpp"
#include "cxx/value.hpp"

#endif

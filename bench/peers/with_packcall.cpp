#include <packcall/packcall.hpp>

#include "work.hpp"

using packcall::Function;
using packcall::TensorView;

static constexpr auto ranks = [](TensorView a, TensorView b, TensorView c) {
    return a.ndim() + b.ndim() + c.ndim();
};

PACKCALL_EXPORT(add, add);
PACKCALL_EXPORT_LEAF(leaf_add, add);
PACKCALL_EXPORT(echo, echo);
PACKCALL_EXPORT(arrays, ranks);
PACKCALL_EXPORT_LEAF(leaf_arrays, ranks);
PACKCALL_EXPORT(call_back, [](Function callback, int64_t calls) {
    for (int64_t call = 0; call < calls; call++) callback(call);
});
PACKCALL_EXPORT(call_back_in_thread, [](Function callback, int64_t calls) {
    in_thread(calls, [&](int64_t call) { callback(call); });
});

extern "C" int64_t plain_add(int64_t a, int64_t b) { return add(a, b); }

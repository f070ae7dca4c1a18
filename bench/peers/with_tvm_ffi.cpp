#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>

#include "work.hpp"

using tvm::ffi::Function;
using tvm::ffi::TensorView;

static int arrays(TensorView a, TensorView b, TensorView c) {
    return a.ndim() + b.ndim() + c.ndim();
}

static void call_back(Function callback, int64_t calls) {
    for (int64_t call = 0; call < calls; call++) callback(call);
}

static void call_back_in_thread(Function callback, int64_t calls) {
    in_thread(calls, [&](int64_t call) { callback(call); });
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(add, add);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(echo, echo);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(arrays, arrays);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(call_back, call_back);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(call_back_in_thread, call_back_in_thread);

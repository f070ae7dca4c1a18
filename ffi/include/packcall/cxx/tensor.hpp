// Tensors, borrowed and owned.
#ifndef PACKCALL_CXX_TENSOR_HPP
#define PACKCALL_CXX_TENSOR_HPP

#include <complex>
#include <memory>
#include <vector>

#include "value.hpp"

namespace packcall {

template <class T>
constexpr DataType dtype_of() {
    using U = std::remove_cv_t<T>;
    constexpr bool complex =
        std::is_same_v<U, std::complex<float>> || std::is_same_v<U, std::complex<double>>;
    static_assert(std::is_arithmetic_v<U> || complex, "a tensor cannot hold this type");
    constexpr uint8_t kind = std::is_same_v<U, bool>       ? PC_KIND_BOOL
                             : complex                     ? PC_KIND_COMPLEX
                             : std::is_floating_point_v<U> ? PC_KIND_FLOAT
                             : std::is_signed_v<U>         ? PC_KIND_INT
                                                           : PC_KIND_UINT;
    return {kind, 8 * sizeof(U), 1};
}

namespace detail {
struct Attribute;
inline Value argument(const TensorView &view);
} // namespace detail

// A borrowed tensor. As a parameter it is good until the function returns; take a Tensor to keep.
class TensorView {
public:
    // A view of your own memory, which a callee may write to. One that keeps it gets a copy.
    explicit TensorView(const PCDLTensor &tensor) noexcept : dl_(&tensor) {}
    TensorView(const PCDLTensor &&) = delete;

    int32_t ndim() const { return dl().ndim; }
    std::vector<int64_t> shape() const { return {dl().shape, dl().shape + ndim()}; }
    int64_t shape(int32_t axis) const {
        if (axis < 0 || axis >= ndim())
            origin_.refuse("ValueError", "the tensor has " + std::to_string(ndim()) +
                                             " dimensions, so no axis " + std::to_string(axis));
        return dl().shape[axis];
    }
    int64_t size() const { return pc_tensor_size(&dl()); }
    DataType dtype() const { return dl().dtype; }
    Device device() const { return dl().device; }
    bool is_contiguous() const { return pc_tensor_is_contiguous(&dl()); }
    bool is_read_only() const { return tensor_ && tensor_->flags & PC_TENSOR_READ_ONLY; }

    // The elements, in row-major order. Refuses another dtype or device, a strided tensor, and,
    // unless T is const, a read-only one.
    template <class T>
    T *data() const {
        constexpr DataType wanted = dtype_of<T>();
        DataType found = dtype();
        if (found.kind != wanted.kind || found.bits != wanted.bits || found.lanes != 1)
            origin_.refuse("TypeError", std::string("expected a tensor of ") +
                                            pc_data_type_name(wanted) + ", got one of " +
                                            pc_data_type_name(found));
        if (device().kind != PC_CPU) origin_.refuse("ValueError", "the tensor is not on the CPU");
        if (!is_contiguous())
            origin_.refuse("ValueError", "the tensor is strided; pass a contiguous copy");
        if (!std::is_const_v<T> && is_read_only())
            origin_.refuse("ValueError", "the tensor is read-only, and would be written to");
        return reinterpret_cast<T *>(static_cast<char *>(dl().data) + dl().byte_offset);
    }

    // The fields themselves, for code that handles strides or any dtype.
    const PCDLTensor &dl() const {
        if (!dl_) throw Error("ValueError", "this Tensor is empty");
        return *dl_;
    }

protected:
    explicit TensorView(PCTensor *tensor) noexcept
        : dl_(tensor ? &tensor->dl : nullptr), tensor_(tensor) {}

private:
    friend Convert<TensorView>;
    friend detail::Attribute;
    friend Value detail::argument(const TensorView &);

    const PCDLTensor *dl_;
    PCTensor *tensor_ = nullptr;
    detail::Origin origin_;
};

// A tensor that keeps its memory alive. Copies share that memory.
class Tensor : public TensorView {
public:
    Tensor() noexcept : Tensor(nullptr) {}
    // Takes over the caller's reference.
    explicit Tensor(PCObject *owned) noexcept
        : TensorView(reinterpret_cast<PCTensor *>(owned)), handle_(owned) {}
    Tensor(const Tensor &) noexcept = default; // and no move, which would leave a dangling view
    Tensor &operator=(const Tensor &) noexcept = default;

    // Row-major, on the CPU, and not initialised.
    static Tensor empty(const std::vector<int64_t> &shape, DataType dtype) {
        PCTensor *tensor;
        check(pc_tensor_create(shape.data(), static_cast<int32_t>(shape.size()), dtype, &tensor));
        return Tensor(&tensor->header);
    }
    template <class T>
    static Tensor empty(const std::vector<int64_t> &shape) {
        return empty(shape, dtype_of<T>());
    }

    explicit operator bool() const noexcept { return bool(handle_); }
    PCObject *get() const noexcept { return handle_.get(); }

private:
    friend detail::Attribute;

    Handle handle_;
    std::shared_ptr<const std::string> function_; // of the origin, which this may outlive
};

template <>
struct Convert<TensorView> {
    static TensorView from(const PCValue &value) {
        if (value.type == PC_TENSOR_VIEW) return TensorView(*pc_value_tensor(&value));
        return TensorView(reinterpret_cast<PCTensor *>(detail::expect(PC_TENSOR, value).as_object));
    }
    static Value to(const TensorView &view) {
        Value passed = detail::argument(view);
        return passed.as<Value>();
    }
};

template <>
struct Convert<Tensor> : detail::ConvertHandle<Tensor, PC_TENSOR> {
    static Tensor from(const PCValue &value) {
        return ConvertHandle::from(Convert<Value>::from(value).raw());
    }
};

// For the length of a call, a view can be passed without a copy.
inline Value detail::argument(const TensorView &view) {
    if (view.tensor_) return Value::adopt(pc_object(pc_retain(&view.tensor_->header)));
    PCValue value{PC_TENSOR_VIEW, 0, {0}};
    value.as_pointer = const_cast<PCDLTensor *>(&view.dl());
    return Value::adopt(value);
}

} // namespace packcall

#endif

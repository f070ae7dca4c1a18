// Values, and how scalars and strings become them.
#ifndef PACKCALL_CXX_VALUE_HPP
#define PACKCALL_CXX_VALUE_HPP

#include <cmath>
#include <cstddef>
#include <limits>
#include <string_view>
#include <type_traits>

#include "error.hpp"

namespace packcall {

// Specialise this to pass a type of your own. Give it either or both of:
//     static T from(const PCValue &borrowed);
//     static Value to(const T &);
template <class T, class = void>
struct Convert;

class TensorView;

// Owns a value of any type. The default is None.
class Value {
public:
    Value() noexcept = default;
    template <class T, class = decltype(Convert<std::decay_t<const T>>::to)>
    Value(const T &item) : Value(Convert<std::decay_t<const T>>::to(item)) {}
    Value(const Value &other) noexcept : raw_(other.raw_) {
        if (type() >= PC_FIRST_OBJECT) pc_retain(raw_.as_object);
    }
    Value(Value &&other) noexcept : raw_(other.release()) {}
    Value &operator=(Value other) noexcept {
        std::swap(raw_, other.raw_);
        return *this;
    }
    ~Value() {
        if (type() >= PC_FIRST_OBJECT) pc_release(raw_.as_object);
    }

    // These three cross to and from packcall.h: take over, borrow, and give up.
    static Value adopt(PCValue owned) noexcept {
        Value value;
        value.raw_ = owned;
        return value;
    }
    const PCValue &raw() const noexcept { return raw_; }
    PCValue release() noexcept { return std::exchange(raw_, PCValue{}); }

    int32_t type() const noexcept { return raw_.type; }
    bool is_none() const noexcept { return type() == PC_NONE; }

    template <class T>
    T as() const & {
        return Convert<T>::from(raw_);
    }
    template <class T>
    T as() && {
        static_assert(!std::is_same_v<T, std::string_view> && !std::is_same_v<T, TensorView>,
                      "the view would outlive its value: ask for a std::string or a Tensor");
        return Convert<T>::from(raw_);
    }

private:
    PCValue raw_{};
};

// Python's bytes, as std::string is its str.
struct Bytes {
    std::string data;
};

using DataType = PCDataType;
using Device = PCDevice;

inline Device cpu(int32_t index = 0) { return {PC_CPU, index}; }

namespace detail {

[[noreturn, gnu::cold]] inline void refuse_type(int32_t wanted, int32_t found) {
    throw Error("TypeError",
                std::string("expected ") + pc_type_name(wanted) + ", got " + pc_type_name(found));
}

inline const PCValue &expect(int32_t type, const PCValue &value) {
    if (value.type != type) refuse_type(type, value.type);
    return value;
}

template <class Target, class Number>
[[noreturn, gnu::cold]] void refuse_range(Number number) {
    using Limits = std::numeric_limits<Target>;
    throw Error("OverflowError", "expected an int from " + std::to_string(Limits::min()) + " to " +
                                     std::to_string(Limits::max()) + ", got " +
                                     std::to_string(number));
}

template <class Target, class Number>
Target narrow(Number number) {
    auto result = static_cast<Target>(number);
    if (static_cast<Number>(result) != number || (result > 0) != (number > 0))
        refuse_range<Target>(number);
    return result;
}

// The conversion of a type that one member of PCValue holds as it is.
template <class T, int32_t type, T PCValue::*member>
struct ConvertMember {
    static T from(const PCValue &value) { return expect(type, value).*member; }
    static Value to(T item) {
        PCValue value{type, 0, {0}};
        value.*member = item;
        return Value::adopt(value);
    }
};

template <class T, int32_t type>
struct ConvertHandle {
    static T from(const PCValue &value) { return T(pc_retain(expect(type, value).as_object)); }
    static Value to(const T &handle) { return Value::adopt(pc_object(pc_retain(handle.get()))); }
};

} // namespace detail

template <>
struct Convert<Value> {
    static Value from(const PCValue &value) {
        PCValue owned;
        check(pc_value_own(&value, &owned));
        return Value::adopt(owned);
    }
};

template <>
struct Convert<std::nullptr_t> {
    static Value to(std::nullptr_t) { return {}; }
};

template <>
struct Convert<bool> {
    static bool from(const PCValue &value) { return detail::expect(PC_BOOL, value).as_int; }
    static Value to(bool truth) { return Value::adopt(pc_bool(truth)); }
};

// As in Python, a bool will do for an int, and an int for a float.
template <class T>
struct Convert<T, std::enable_if_t<std::is_integral_v<T>>> {
    static T from(const PCValue &value) {
        if (value.type != PC_BOOL) detail::expect(PC_INT, value);
        return detail::narrow<T>(value.as_int);
    }
    static Value to(T number) { return Value::adopt(pc_int(detail::narrow<int64_t>(number))); }
};

template <class T>
struct Convert<T, std::enable_if_t<std::is_floating_point_v<T>>> {
    static T from(const PCValue &value) {
        if (value.type == PC_INT || value.type == PC_BOOL) return static_cast<T>(value.as_int);
        double number = detail::expect(PC_FLOAT, value).as_float;
        auto result = static_cast<T>(number);
        if (std::isinf(result) && !std::isinf(number))
            throw Error("OverflowError", "the number is too large for a 32-bit float");
        return result;
    }
    static Value to(T number) { return Value::adopt(pc_float(static_cast<double>(number))); }
};

template <>
struct Convert<void *> : detail::ConvertMember<void *, PC_POINTER, &PCValue::as_pointer> {};
template <>
struct Convert<DataType> : detail::ConvertMember<DataType, PC_DATA_TYPE, &PCValue::as_data_type> {};
template <>
struct Convert<Device> : detail::ConvertMember<Device, PC_DEVICE, &PCValue::as_device> {};

template <>
struct Convert<std::string_view> {
    static std::string_view from(const PCValue &value) {
        if (!pc_is_str(&value)) detail::refuse_type(PC_STR, value.type);
        PCSpan span = pc_value_span(&value);
        return {span.data, span.size};
    }
    static Value to(std::string_view text) {
        PCValue value;
        check(pc_str_create(text.data(), text.size(), &value));
        return Value::adopt(value);
    }
};

template <>
struct Convert<std::string> : Convert<std::string_view> {
    static std::string from(const PCValue &value) {
        return std::string(Convert<std::string_view>::from(value));
    }
};

template <>
struct Convert<const char *> {
    static Value to(const char *text) { return text ? Value(std::string_view(text)) : Value(); }
};
template <>
struct Convert<char *> : Convert<const char *> {};

template <>
struct Convert<Bytes> {
    static Bytes from(const PCValue &value) {
        if (!pc_is_bytes(&value)) detail::refuse_type(PC_BYTES, value.type);
        PCSpan span = pc_value_span(&value);
        return {{span.data, span.size}};
    }
    static Value to(const Bytes &bytes) {
        PCValue value;
        check(pc_bytes_create(bytes.data.data(), bytes.data.size(), &value));
        return Value::adopt(value);
    }
};

namespace detail {

// An array of Values is also an array of PCValues.
inline const PCValue *raw(const Value *values) noexcept {
    static_assert(sizeof(Value) == sizeof(PCValue) && std::is_standard_layout_v<Value>);
    return reinterpret_cast<const PCValue *>(values);
}

} // namespace detail
} // namespace packcall

#endif

// Calling an ordinary C++ function with packed arguments.
#ifndef PACKCALL_CXX_TYPED_HPP
#define PACKCALL_CXX_TYPED_HPP

#include <functional>
#include <optional>
#include <tuple>

#include "tensor.hpp"

namespace packcall {

// As a function's last parameter, any number of further arguments, borrowed until it returns.
class Args {
public:
    Args(const PCValue *values, int32_t count) noexcept : values_(values), count_(count) {}

    int32_t size() const noexcept { return count_; }
    const PCValue *data() const noexcept { return values_; }
    Value operator[](int32_t index) const {
        if (index < 0 || index >= count_)
            throw Error("IndexError", "there are only " + std::to_string(count_) + " arguments");
        return Convert<Value>::from(values_[index]);
    }

private:
    const PCValue *values_;
    int32_t count_;
};

namespace detail {

// Tells the tensors in a parameter which argument they were, for the errors that they raise later.
struct Attribute {
    Origin origin;

    void operator()(TensorView &view) const { view.origin_ = origin; }
    void operator()(Tensor &tensor) const {
        tensor.function_ = std::make_shared<std::string>(origin.function);
        tensor.origin_ = {tensor.function_->c_str(), origin.index};
    }
    template <class T>
    void operator()(std::optional<T> &item) const {
        if (item) (*this)(*item);
    }
    template <class T>
    void operator()(std::vector<T> &items) const {
        for (auto &&item : items) (*this)(item);
    }
    template <class T>
    void operator()(T &) const {}
};

// Inlined, a view stays in registers, and its origin costs nothing until there is an error.
template <class T>
[[gnu::always_inline]] inline T parameter(Origin origin, const PCValue &value) try {
    T converted = Convert<T>::from(value);
    Attribute{origin}(converted);
    return converted;
} catch (const Error &error) {
    origin.refuse(error.kind(), error.what());
}

[[gnu::cold]] inline int refuse_count(const char *name, int32_t wanted, bool or_more, int32_t got) {
    return pc_error_raise("TypeError", "%s takes %s%d argument%s, got %d", name,
                          or_more ? "at least " : "", wanted, wanted == 1 ? "" : "s", got);
}

// Assigned whole, a value is built on the stack in halves and loaded in one piece, which stalls.
inline void store(PCValue value, PCValue *out) noexcept {
    out->type = value.type;
    out->small_size = value.small_size;
    out->as_int = value.as_int;
}

template <class Signature>
struct Typed;

template <class Result, class... Parameters>
struct Typed<std::function<Result(Parameters...)>> {
    static constexpr bool variadic = (std::is_same_v<std::decay_t<Parameters>, Args> || ...);
    static constexpr int32_t fixed = int32_t{sizeof...(Parameters)} - variadic;

    template <class T, int32_t index>
    static T take(const char *name, Args args) {
        static_assert(std::is_same_v<T, Args> == (index == fixed), "Args must come last");
        if constexpr (index == fixed) return {args.data() + fixed, args.size() - fixed};
        else return parameter<T>({name, index}, args.data()[index]);
    }

    template <class F, int32_t... index>
    static Result invoke([[maybe_unused]] const char *name, F &function, [[maybe_unused]] Args args,
                         std::integer_sequence<int32_t, index...>) {
        // Braces convert from left to right, so the first wrong argument is the one reported.
        return std::apply(function, std::tuple<std::decay_t<Parameters>...>{
                                        take<std::decay_t<Parameters>, index>(name, args)...});
    }

    template <class F>
    static int call(const char *name, F &function, Args args, PCValue *result) {
        if (variadic ? args.size() < fixed : args.size() != fixed)
            return refuse_count(name, fixed, variadic, args.size());
        auto indices = std::make_integer_sequence<int32_t, sizeof...(Parameters)>();
        try {
            if constexpr (std::is_void_v<Result>) invoke(name, function, args, indices);
            else store(Value(invoke(name, function, args, indices)).release(), result);
            return 0;
        } catch (...) {
            return raise_current(name);
        }
    }
};

// std::function only deduces the signature here. None is made.
template <class F>
int call_typed(const char *name, F &&function, Args args, PCValue *result) {
    return Typed<decltype(std::function(function))>::call(name, function, args, result);
}

} // namespace detail
} // namespace packcall

#endif

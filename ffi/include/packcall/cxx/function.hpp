// Packed functions, and the global registry.
#ifndef PACKCALL_CXX_FUNCTION_HPP
#define PACKCALL_CXX_FUNCTION_HPP

#include <array>

#include "typed.hpp"

namespace packcall {

class Function : public Handle {
public:
    using Handle::Handle;

    // Packs a function or a lambda. `name` is for messages. `flags` may be PC_FUNCTION_LEAF.
    template <class F>
    Function(std::string name, F function, uint32_t flags = 0)
        : Handle(Closure<F>::create(std::move(name), std::move(function), flags)) {}

    template <class... Ts>
    Value operator()(const Ts &...args) const {
        std::array<Value, sizeof...(Ts)> values{pass(args)...};
        return call({detail::raw(values.data()), sizeof...(Ts)});
    }

    Value call(Args args) const {
        PCValue result;
        check(pc_function_call(get(), args.data(), args.size(), &result));
        return Value::adopt(result);
    }

private:
    template <class T>
    static Value pass(const T &item) {
        if constexpr (std::is_same_v<T, TensorView>) return detail::argument(item);
        else return item;
    }

    template <class F>
    struct Closure {
        std::string name;
        F function;

        static PCObject *create(std::string name, F function, uint32_t flags) {
            PCObject *object;
            auto *closure = new Closure{std::move(name), std::move(function)};
            check(pc_function_create(call, closure, destroy, flags, &object));
            return object;
        }
        static int call(void *context, const PCValue *args, int32_t count, PCValue *result) {
            auto &self = *static_cast<Closure *>(context);
            return detail::call_typed(self.name.c_str(), self.function, {args, count}, result);
        }
        static void destroy(void *context) { delete static_cast<Closure *>(context); }
    };
};

template <>
struct Convert<Function> : detail::ConvertHandle<Function, PC_FUNCTION> {};

// The global function of that name, or an empty Function.
inline Function find_global(const std::string &name) {
    return Function(pc_global_get(name.c_str()));
}

inline Function get_global(const std::string &name) {
    if (Function function = find_global(name)) return function;
    throw Error("ValueError", "there is no global function \"" + name + "\"");
}

// Takes a Function, or anything that one can be made from. A name that is taken is an error,
// unless `replace`.
template <class F>
void register_global(const std::string &name, F function, bool replace = false) {
    if constexpr (std::is_same_v<F, Function>)
        check(pc_global_set(name.c_str(), function.get(), replace));
    else register_global(name, Function(name, std::move(function)), replace);
}

} // namespace packcall

#endif

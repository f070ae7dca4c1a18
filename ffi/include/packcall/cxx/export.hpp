// The macros with which a shared library offers its functions. Use them at namespace scope.
#ifndef PACKCALL_CXX_EXPORT_HPP
#define PACKCALL_CXX_EXPORT_HPP

#include "function.hpp"

// PACKCALL_EXPORT(name, function) makes a function or lambda available as module["name"].
#define PACKCALL_EXPORT(name, ...) PACKCALL_DETAIL_EXPORT(PC_EXPORT(name), #name, __VA_ARGS__)

// The same for a function that neither blocks nor calls back, so that Python may keep the GIL.
#define PACKCALL_EXPORT_LEAF(name, ...)                                                            \
    PACKCALL_DETAIL_EXPORT(PC_EXPORT_LEAF(name), #name, __VA_ARGS__)

// PACKCALL_REGISTER_GLOBAL("my.add", function) registers it as the library is loaded. If the name
// is taken, other than by an earlier build of this library, loading the module fails.
#define PACKCALL_REGISTER_GLOBAL(name, ...)                                                        \
    [[maybe_unused]] static const int PACKCALL_DETAIL_JOIN(packcall_registered_, __COUNTER__) =    \
        ::packcall::detail::register_at_load(name, __VA_ARGS__)

#define PACKCALL_DETAIL_EXPORT(declaration, name, ...)                                             \
    declaration(void *, const PCValue *pc_args, int32_t pc_count, PCValue *pc_result) try {        \
        static auto &&pc_function = __VA_ARGS__;                                                   \
        return ::packcall::detail::call_typed(name, pc_function, {pc_args, pc_count}, pc_result);  \
    } catch (...) {                                                                                \
        return ::packcall::detail::raise_current(name);                                            \
    }                                                                                              \
    static_assert(true, "so that a semicolon may follow")

#define PACKCALL_DETAIL_JOIN(a, b) PACKCALL_DETAIL_PASTE(a, b)
#define PACKCALL_DETAIL_PASTE(a, b) a##b

namespace packcall::detail {

// An exception here would abort the process, so it is left in the slot for pc_module_load.
template <class F>
int register_at_load(const char *name, F function) noexcept {
    try {
        register_global(name, std::move(function));
        return 0;
    } catch (...) {
        return raise_current(name);
    }
}

} // namespace packcall::detail

#endif

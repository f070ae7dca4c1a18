// Modules: shared libraries and models.
#ifndef PACKCALL_CXX_MODULE_HPP
#define PACKCALL_CXX_MODULE_HPP

#include "function.hpp"

namespace packcall {

// Each function that a module gives remains good after the module is dropped.
class Module : public Handle {
public:
    using Handle::Handle;

    static Module load(const std::string &path) {
        PCObject *module;
        check(pc_module_load(path.c_str(), &module));
        return Module(module);
    }

    // The function of that name, or an empty Function.
    Function find(const std::string &name) const {
        PCObject *function;
        check(pc_module_find(get(), name.c_str(), &function));
        return Function(function);
    }

    Function operator[](const std::string &name) const {
        if (Function function = find(name)) return function;
        throw Error("ValueError",
                    std::string(pc_module_name(get())) + " has no function \"" + name + "\"");
    }
};

template <>
struct Convert<Module> : detail::ConvertHandle<Module, PC_MODULE> {};

} // namespace packcall

#endif

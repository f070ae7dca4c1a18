// Errors as exceptions, and exceptions as errors.
#ifndef PACKCALL_CXX_ERROR_HPP
#define PACKCALL_CXX_ERROR_HPP

#include <new>
#include <stdexcept>
#include <string>
#include <system_error>

#include "handle.hpp"

namespace packcall {

// One that began as a Python exception becomes that very object again when it returns to Python,
// whichever threads and futures it has crossed.
class Error : public std::exception {
public:
    // `kind` names the Python exception that this becomes, such as "ValueError".
    Error(const char *kind, const std::string &message)
        : Error((pc_error_raise(kind, "%s", message.c_str()), take())) {}
    Error(const Error &) noexcept = default; // and no move, which would leave an empty one
    Error &operator=(const Error &) noexcept = default;

    // Empties this thread's slot, after a function of packcall.h has failed.
    static Error take() noexcept { return Error(pc_error_take()); }
    // Puts this in the slot, and returns -1.
    int restore() const noexcept {
        return pc_error_restore(reinterpret_cast<PCError *>(pc_retain(error_.get())));
    }

    const char *kind() const noexcept { return fields().kind; }
    const char *what() const noexcept override { return fields().message; }

private:
    explicit Error(PCError *owned) noexcept : error_(&owned->header) {}
    const PCError &fields() const noexcept { return *reinterpret_cast<PCError *>(error_.get()); }

    Handle error_;
};

// Throws if a function of packcall.h has failed.
inline void check(int status) {
    if (status) throw Error::take();
}

namespace detail {

inline const char *kind_of(const std::exception *error) noexcept {
    if (dynamic_cast<const std::bad_alloc *>(error)) return "MemoryError";
    if (dynamic_cast<const std::out_of_range *>(error)) return "IndexError";
    if (dynamic_cast<const std::overflow_error *>(error)) return "OverflowError";
    if (auto *system = dynamic_cast<const std::system_error *>(error)) {
        if (system->code() == std::errc::no_such_file_or_directory) return "FileNotFoundError";
        if (system->code() == std::errc::permission_denied) return "PermissionError";
        return system->code() == std::errc::timed_out ? "TimeoutError" : "OSError";
    }
    bool bad_value = dynamic_cast<const std::invalid_argument *>(error) ||
                     dynamic_cast<const std::domain_error *>(error) ||
                     dynamic_cast<const std::length_error *>(error) ||
                     dynamic_cast<const std::range_error *>(error);
    return bad_value ? "ValueError" : "RuntimeError";
}

// Moves the exception that is being handled to the error slot, and returns -1.
[[gnu::cold]] inline int raise_current(const char *function) noexcept {
    try {
        throw;
    } catch (const Error &error) {
        return error.restore();
    } catch (const std::exception &error) {
        return pc_error_raise(kind_of(&error), "%s", error.what());
    } catch (...) {
        return pc_error_raise("RuntimeError", "%s threw something that is not a std::exception",
                              function);
    }
}

// Which argument of which function a value was, for messages.
struct Origin {
    const char *function = nullptr;
    int32_t index = 0;

    [[noreturn, gnu::cold]] void refuse(const char *kind, const std::string &reason) const {
        if (!function) throw Error(kind, reason);
        throw Error(kind, std::string(function) + ", argument " + std::to_string(index + 1) + ": " +
                              reason);
    }
};

} // namespace detail
} // namespace packcall

#endif

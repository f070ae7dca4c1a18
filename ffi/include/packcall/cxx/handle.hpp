// The counted reference inside every handle.
#ifndef PACKCALL_CXX_HANDLE_HPP
#define PACKCALL_CXX_HANDLE_HPP

#include <utility>

#include "../packcall.h"

namespace packcall {

// A handle that was default-constructed or moved from is empty, and is passed as None.
class Handle {
public:
    Handle() noexcept = default;
    // Takes over the caller's reference.
    explicit Handle(PCObject *owned) noexcept : object_(owned) {}
    Handle(const Handle &other) noexcept : object_(pc_retain(other.object_)) {}
    Handle(Handle &&other) noexcept : object_(std::exchange(other.object_, nullptr)) {}
    Handle &operator=(Handle other) noexcept {
        std::swap(object_, other.object_);
        return *this;
    }
    ~Handle() {
        if (object_) pc_release(object_);
    }

    explicit operator bool() const noexcept { return object_; }
    // Borrowed, for use with packcall.h.
    PCObject *get() const noexcept { return object_; }

private:
    PCObject *object_ = nullptr;
};

} // namespace packcall

#endif

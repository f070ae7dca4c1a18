// An extension: ordinary C++ functions, callable from Python, from C++ and over RPC.
#include <algorithm>
#include <future>
#include <string>
#include <vector>

#include <packcall/packcall.hpp>

using packcall::Function;
using packcall::Tensor;
using packcall::TensorView;

static int64_t clamp(int64_t value, int64_t low, int64_t high) {
    return std::max(low, std::min(value, high));
}

// Writes to the caller's array. data<T>() refuses one of another type, or read-only or strided.
static void threshold(TensorView image, uint8_t level) {
    uint8_t *pixels = image.data<uint8_t>();
    std::transform(pixels, pixels + image.size(), pixels,
                   [=](uint8_t pixel) { return pixel >= level ? 255 : 0; });
}

static Tensor histogram(TensorView image) {
    const uint8_t *pixels = image.data<const uint8_t>();
    Tensor result = Tensor::empty<int64_t>({256});
    int64_t *counts = result.data<int64_t>();
    std::fill_n(counts, 256, 0);
    std::for_each(pixels, pixels + image.size(), [=](uint8_t pixel) { counts[pixel]++; });
    return result;
}

// Calls back from other threads while this one waits. If `describe` raises, so does this call.
static std::vector<std::string> describe_all(Function describe, std::vector<Tensor> images) {
    std::vector<std::future<std::string>> pending;
    for (const Tensor &image : images)
        pending.push_back(
            std::async(std::launch::async, [=] { return describe(image).as<std::string>(); }));
    std::vector<std::string> descriptions;
    for (auto &each : pending) descriptions.push_back(each.get());
    return descriptions;
}

PACKCALL_EXPORT_LEAF(clamp, clamp);
PACKCALL_EXPORT(threshold, threshold);
PACKCALL_EXPORT(histogram, histogram);
PACKCALL_EXPORT(describe_all, describe_all);
PACKCALL_REGISTER_GLOBAL("imaging.histogram", histogram);

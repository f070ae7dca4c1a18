// A model inside a threaded C++ program, with no Python.
//
//     pipeline MODEL.tflite [THREADS [FRAMES]]
//
// One thread loads the model and keeps only three of its functions. Other threads then call those
// with no lock, and each result is checked against what a single thread gets for the same frame.
#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <future>
#include <packcall/packcall.hpp>
#include <random>
#include <stdexcept>

using packcall::Function;
using packcall::Tensor;
using Bytes = std::vector<unsigned char>;

static auto bytes_of(const Tensor &t) { return static_cast<unsigned char *>(t.dl().data); }
static size_t byte_count(const Tensor &t) { return t.size() * t.dtype().bits / 8; }

// What a pipeline keeps of a model. Each thread that calls it has its own inputs and outputs.
struct Stage {
    Function set_input, run, get_output;

    Bytes operator()(const Tensor &frame) const {
        set_input(0, frame);
        run();
        auto output = get_output(0).as<Tensor>();
        return {bytes_of(output), bytes_of(output) + byte_count(output)};
    }
};

// Stands in for a camera: noise, in the type and shape of the model's input.
static std::vector<Tensor> make_frames(const packcall::Module &model, int count) {
    std::vector<Tensor> frames;
    std::mt19937 random;
    while (count--) {
        auto frame = model["new_input"](0).as<Tensor>();
        if (frame.dtype().kind == PC_KIND_FLOAT && frame.dtype().bits == 32)
            std::generate_n(frame.data<float>(), frame.size(), [&] { return random() / 4e9f; });
        else std::generate_n(bytes_of(frame), byte_count(frame), [&] { return random(); });
        frames.push_back(frame);
    }
    return frames;
}

static std::pair<Stage, std::vector<Tensor>> load(const char *path, int frame_count) {
    auto factory = packcall::Module::load(path);
    auto model = factory["default"](packcall::cpu(0)).as<packcall::Module>();
    if (model["get_num_inputs"]().as<int64_t>() != 1)
        throw std::runtime_error("this example takes a model with one input");
    Stage stage{model["set_input"], model["run"], model["get_output"]};
    return {stage, make_frames(model, frame_count)};
} // The factory and the module end here. The functions keep the model alive.

static int count_wrong(const Stage &stage, const std::vector<Tensor> &frames, int thread_count) {
    std::vector<Bytes> expected;
    for (const Tensor &frame : frames) expected.push_back(stage(frame));

    std::atomic<size_t> next{0};
    std::atomic<int> wrong{0};
    std::vector<std::future<void>> threads;
    while (thread_count--)
        threads.push_back(std::async(std::launch::async, [&] {
            for (size_t i; (i = next++) < frames.size();) wrong += stage(frames[i]) != expected[i];
        }));
    for (auto &thread : threads) thread.get();
    return wrong;
}

int main(int argc, char **argv) try {
    int threads = argc > 2 ? std::atoi(argv[2]) : 4, count = argc > 3 ? std::atoi(argv[3]) : 100;
    if (argc < 2 || argc > 4 || threads < 1 || count < 1) {
        std::fprintf(stderr, "usage: %s MODEL.tflite [THREADS [FRAMES]]\n", argv[0]);
        return 2;
    }
    auto [stage, frames] = std::async(std::launch::async, load, argv[1], count).get();
    int wrong = count_wrong(stage, frames, threads);
    std::printf("%d frames on %d threads, %d wrong\n", count, threads, wrong);
    return wrong != 0;
} catch (const std::exception &error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
}

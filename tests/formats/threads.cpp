// Eight threads share three functions that were fetched once from a model of y = 2x + 1.
#include <algorithm>
#include <atomic>
#include <cstdio>
#include <packcall/packcall.hpp>
#include <thread>
#include <vector>

using packcall::Tensor;

int main(int, char **argv) {
    constexpr int THREADS = 8, CALLS = 12500;
    auto factory = packcall::Module::load(argv[1]);
    auto model = factory["default"](packcall::cpu(0)).as<packcall::Module>();
    packcall::Function set_input = model["set_input"], run = model["run"],
                       get_output = model["get_output"];
    std::atomic<int> right{0};
    std::vector<std::thread> threads;
    for (int thread = 0; thread < THREADS; thread++) {
        threads.emplace_back([&, thread, x = model["new_input"](0).as<Tensor>()] {
            for (int call = 0; call < CALLS; call++) {
                float value = static_cast<float>(thread * CALLS + call);
                std::fill_n(x.data<float>(), x.size(), value);
                set_input(0, x);
                run();
                auto y = get_output(0).as<Tensor>();
                right += std::count(y.data<float>(), y.data<float>() + y.size(), 2 * value + 1) ==
                         x.size();
            }
        });
    }
    for (auto &thread : threads) thread.join();
    std::printf("%d wrong of %d\n", THREADS * CALLS - right, THREADS * CALLS);
}

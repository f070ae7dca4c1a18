// The native side of the tests.
#include <packcall/packcall.hpp>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <future>
#include <numeric>
#include <thread>

#include <dlfcn.h>
#include <unistd.h>

using namespace packcall;

// ---- Values ----

static int64_t add(int64_t a, int64_t b) { return a + b; }
PACKCALL_EXPORT(add, add);
PACKCALL_EXPORT_LEAF(leaf_add, add);
PACKCALL_REGISTER_GLOBAL("testing.add", add);

PACKCALL_EXPORT(echo, [](Value value) { return value; });
PACKCALL_EXPORT(type_of, [](Value value) { return pc_type_name(value.type()); });
PACKCALL_EXPORT(count, [](Args args) { return args.size(); });

template <class T>
static T identity(T value) {
    return value;
}
PACKCALL_EXPORT(echo_bool, identity<bool>);
PACKCALL_EXPORT(echo_uint8, identity<uint8_t>);
PACKCALL_EXPORT(echo_uint64, identity<uint64_t>);
PACKCALL_EXPORT(echo_float, identity<float>);
PACKCALL_EXPORT(echo_double, identity<double>);
PACKCALL_EXPORT(echo_string, identity<std::string>);
PACKCALL_EXPORT(echo_bytes, identity<Bytes>);
PACKCALL_EXPORT(echo_pointer, identity<void *>);
PACKCALL_EXPORT(echo_dtype, identity<DataType>);
PACKCALL_EXPORT(echo_device, identity<Device>);
PACKCALL_EXPORT(echo_module, identity<Module>);
PACKCALL_EXPORT(echo_tensor, identity<Tensor>);
PACKCALL_EXPORT(echo_optional, identity<std::optional<int>>);
PACKCALL_EXPORT(echo_tuple, identity<std::tuple<int, std::string>>);
PACKCALL_EXPORT(echo_map, identity<std::map<std::string, std::vector<int>>>);
PACKCALL_EXPORT(largest_uint64, [] { return UINT64_MAX; });
PACKCALL_EXPORT(as_text, [](Bytes bytes) { return bytes.data; });

// ---- Tensors ----

PACKCALL_EXPORT(address, [](TensorView tensor) { return tensor.dl().data; });

PACKCALL_EXPORT(sum, [](TensorView tensor) {
    const float *data = tensor.data<const float>();
    return std::accumulate(data, data + tensor.size(), 0.0);
});

PACKCALL_EXPORT(fill, [](TensorView tensor, float value) {
    std::fill_n(tensor.data<float>(), tensor.size(), value);
});

PACKCALL_EXPORT(firsts, [](Tensor a, std::optional<TensorView> b, std::vector<Tensor> c) {
    return *a.data<float>() + *b->data<float>() + *c.at(0).data<float>();
});

PACKCALL_EXPORT(arange, [](int64_t size) {
    Tensor tensor = Tensor::empty<float>({size});
    std::iota(tensor.data<float>(), tensor.data<float>() + size, 0.0f);
    return tensor;
});

// Passes views of memory that is scribbled on as soon as the callback returns.
PACKCALL_EXPORT(lend_views, [](Function callback) {
    std::vector<int32_t> numbers{1, 2, 3};
    std::string text = "more than seven bytes";
    int64_t shape[] = {3};
    PCDLTensor tensor{numbers.data(), cpu(), 1, dtype_of<int32_t>(), shape, nullptr, 0};
    PCSpan span{text.data(), text.size()};
    PCValue views[] = {{PC_TENSOR_VIEW, 0, {0}}, {PC_C_STR, 0, {0}}, {PC_BYTES_VIEW, 0, {0}}};
    views[0].as_pointer = &tensor, views[1].as_pointer = text.data(), views[2].as_pointer = &span;
    callback.call({views, 3});
    std::fill(numbers.begin(), numbers.end(), -1);
    std::fill(text.begin(), text.end(), '?');
});

// ---- Failures ----

PACKCALL_EXPORT(fail, [](std::string kind, std::string text) { throw Error(kind.c_str(), text); });

PACKCALL_EXPORT(throw_standard, [](std::string name) {
    if (name == "bad_alloc") throw std::bad_alloc();
    if (name == "out_of_range") throw std::out_of_range(name);
    if (name == "invalid_argument") throw std::invalid_argument(name);
    if (name == "domain_error") throw std::domain_error(name);
    if (name == "overflow_error") throw std::overflow_error(name);
    if (name == "runtime_error") throw std::runtime_error(name);
    if (name == "system_error") throw std::system_error(EIO, std::generic_category(), name);
    throw 0;
});

PACKCALL_EXPORT(throw_errno,
                [](int code) { throw std::system_error(code, std::generic_category()); });

PACKCALL_EXPORT(describe_failure, [](Function callback) -> Value {
    try {
        return callback();
    } catch (const Error &error) {
        return std::tuple(error.kind(), error.what());
    }
});

PC_EXPORT(fail_silently)(void *, const PCValue *, int32_t, PCValue *) { return -1; }

// ---- Callbacks and threads ----

static Value apply_here(Function function, Args args) { return function.call(args); }
PACKCALL_EXPORT(apply, apply_here);

static Value apply_in_thread(Function function, Args args) {
    return std::async(std::launch::async, apply_here, function, args).get();
}
PACKCALL_EXPORT(apply_in_thread, apply_in_thread);
PACKCALL_EXPORT_LEAF(leaf_apply_in_thread, apply_in_thread);
PACKCALL_EXPORT_LEAF(leaf_apply_first_in_thread, [](std::vector<Function> functions) {
    return apply_in_thread(functions.at(0), {nullptr, 0});
});

PACKCALL_EXPORT(apply_global_in_thread, [](std::string name, Args args) {
    return apply_in_thread(get_global(name), args);
});

// Each of `threads` threads calls callback(thread, call) `calls` times. Gives the results' sum.
PACKCALL_EXPORT(apply_in_threads, [](Function callback, int threads, int calls) {
    std::vector<std::future<int64_t>> sums;
    for (int thread = 0; thread < threads; thread++)
        sums.push_back(std::async(std::launch::async, [=] {
            int64_t sum = 0;
            for (int call = 0; call < calls; call++) sum += callback(thread, call).as<int64_t>();
            return sum;
        }));
    int64_t total = 0;
    for (auto &sum : sums) total += sum.get();
    return total;
});

static int holds_gil(Args) {
    return reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "PyGILState_Check"))();
}
PACKCALL_EXPORT(holds_gil, holds_gil);
PACKCALL_EXPORT_LEAF(leaf_holds_gil, holds_gil);

PACKCALL_EXPORT(sleep_ms, [](double milliseconds) {
    std::this_thread::sleep_for(std::chrono::duration<double, std::milli>(milliseconds));
});

// ---- Lifetime ----

static Value kept; // If still full, it is released after the interpreter has gone.
PACKCALL_EXPORT(keep, [](Value value) { return std::exchange(kept, value); });
PACKCALL_EXPORT(release_kept_in_thread, [] { std::thread([] { kept = Value(); }).join(); });

PACKCALL_EXPORT(next_ticket, [ticket = 0]() mutable { return ticket++; });

PACKCALL_EXPORT(adder,
                [](int64_t a) { return Function("adder", [a](int64_t b) { return a + b; }); });

struct Joiner {
    Function callback;
    ~Joiner() { std::thread(callback).join(); }
};

// A function and a tensor whose destructors join a thread that calls `callback`.
PACKCALL_EXPORT(joining_function, [](Function callback) {
    return Function("joining", [joiner = std::shared_ptr<Joiner>(new Joiner{callback})] {});
});

PACKCALL_EXPORT(joining_tensor, [](Function callback) {
    static float element;
    PCDLTensor view{&element, cpu(), 0, dtype_of<float>(), nullptr, nullptr, 0};
    auto destroy = [](void *joiner) { delete static_cast<Joiner *>(joiner); };
    PCTensor *tensor;
    check(pc_tensor_wrap(&view, 0, new Joiner{callback}, destroy, &tensor));
    return Tensor(&tensor->header);
});

// The process waits for these threads only once Python has been finalised.
static struct Stragglers {
    std::promise<void> python_gone;
    std::shared_future<void> after_python = python_gone.get_future();
    std::vector<std::future<void>> finished;
    ~Stragglers() {
        python_gone.set_value();
        for (auto &each : finished) each.wait();
    }
} stragglers;

// A detached thread calls `callback` until that fails, prints why, and then releases it.
PACKCALL_EXPORT(call_until_refused, [](Function callback, bool start_after_exit) {
    std::packaged_task<void()> task([=]() mutable {
        if (start_after_exit) stragglers.after_python.wait();
        try {
            for (;;) callback();
        } catch (const Error &error) {
            dprintf(STDOUT_FILENO, "%s: %s\n", error.kind(), error.what());
        }
        callback = Function();
    });
    stragglers.finished.push_back(task.get_future());
    std::thread(std::move(task)).detach();
});

PACKCALL_EXPORT(apply_detached, [](Function callback) { std::thread(callback).detach(); });

// Uses the registry from a thread of its own for as long as `body` runs.
PACKCALL_EXPORT(while_using_registry, [](Function body) {
    std::atomic<bool> done{false};
    std::thread user([&] {
        for (Function function("add", add); !done; pc_global_remove("testing.busy"))
            register_global("testing.busy", function);
    });
    auto result = std::async(std::launch::deferred, body);
    result.wait();
    done = true;
    user.join();
    return result.get();
});

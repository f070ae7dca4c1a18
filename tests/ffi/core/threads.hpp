// What threads share: reference counts, errors, the registry, modules, and a process that forks.
#include <atomic>
#include <future>
#include <memory>
#include <thread>

#include <sys/wait.h>
#include <unistd.h>

#include "check.hpp"

using namespace packcall;

template <class Body>
void in_threads(Body body) {
    std::vector<std::thread> threads;
    for (int index = 0; index < 8; index++) threads.emplace_back(body, index);
    for (auto &thread : threads) thread.join();
}

TEST(the_last_reference_destroys_once_and_sees_every_write) {
    for (int round = 0; round < 100; round++) {
        std::atomic<int> total = 0;
        std::shared_ptr<int[]> marks(new int[8](), [&](int *each) {
            for (int index = 0; index < 8; index++) total += each[index];
            delete[] each;
        });
        Function mark("mark", [marks = std::move(marks)](int index) { marks[index] = 1; });
        std::vector<Function> copies(8, std::exchange(mark, {}));
        in_threads([&](int index) { std::exchange(copies[index], {})(index); });
        CHECK(total == 8);
    }
}

TEST(each_thread_has_its_own_error) {
    in_threads([](int index) {
        for (int round = 0; round < 1000; round++) {
            pc_error_raise("ValueError", "%d", index);
            CHECK(Error::take().what() == std::to_string(index));
        }
        pc_error_raise("ValueError", "left in the slot as the thread ends");
    });
}

TEST(an_error_crosses_a_thread) {
    Function fail("fail", [] { throw std::invalid_argument("no"); });
    Function relay("relay", [=] {
        PCError *error = std::async(std::launch::async, [&] {
                             PCValue result;
                             return pc_function_call(fail.get(), nullptr, 0, &result)
                                        ? pc_error_take()
                                        : nullptr;
                         }).get();
        check(pc_error_restore(error));
    });
    CHECK_FAILS(relay(), "ValueError: no");
}

TEST(the_registry_is_changed_while_it_is_used) {
    register_global("shared", [] { return 0; });
    CHECK_FAILS(register_global("shared", [] {}), "ValueError");
    in_threads([](int index) {
        std::string own = "own " + std::to_string(index);
        for (int round = 0; round < 300; round++) {
            register_global("shared", [=] { return index; }, true);
            register_global(own, [=] { return round; });
            CHECK(get_global("shared")().as<int>() < 8 && get_global(own)().as<int>() == round);
            PCObject *names;
            check(pc_global_names(&names));
            CHECK(!Value::adopt(pc_object(names)).as<std::vector<std::string>>().empty());
            CHECK(pc_global_remove(own.c_str()) && !find_global(own));
        }
    });
    CHECK(pc_global_remove("shared") && !pc_global_remove("shared"));
}

TEST(a_destructor_may_use_the_registry_that_drops_it) {
    std::shared_ptr<void> guard(nullptr, [](void *) { register_global("heir", [] {}); });
    register_global("dying", [guard = std::move(guard)] {});
    CHECK(pc_global_remove("dying") && pc_global_remove("heir"));
}

TEST(a_child_of_fork_finds_the_registry_unlocked) {
    register_global("forked", [] {});
    std::atomic<bool> done = false;
    std::thread busy([&] {
        while (!done) find_global("forked");
    });
    for (int round = 0; round < 20; round++) {
        pid_t child = fork();
        if (!child) _exit(!pc_global_get("forked"));
        int status;
        CHECK(waitpid(child, &status, 0) == child && status == 0);
    }
    done = true;
    busy.join();
    pc_global_remove("forked");
}

TEST(a_function_outlives_its_module) {
    Function lookup("lookup", [](std::string name) -> std::optional<Function> {
        if (name == "missing") return std::nullopt;
        return Function(name, [=] { return name; });
    });
    PCObject *object;
    check(pc_module_create("names", lookup.get(), &object));
    Module module(object);
    CHECK_FAILS(module["missing"], "names has no function \"missing\"");
    Function function = std::exchange(module, {})["a name that is not small"];
    in_threads([&](int) { CHECK(function().as<std::string>() == "a name that is not small"); });
}

TEST(threads_load_one_library_at_once) {
    in_threads([](int) {
        CHECK(Module::load(getenv("LIBRARY"))["add"](1, 2).as<int>() == 3);
        CHECK_FAILS(Module::load("/no/such/library.so"), "FileNotFoundError");
    });
}

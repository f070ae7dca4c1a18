// Just enough of a test framework: TEST defines a case, and the program runs them all.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include <packcall/packcall.hpp>

struct Case {
    const char *name;
    void (*run)();
};
inline std::vector<Case> cases;

#define TEST(name)                                                                                 \
    static void name();                                                                            \
    static const Case &name##_case = cases.emplace_back(Case{#name, name});                        \
    static void name()

#define CHECK(...)                                                                                 \
    ((__VA_ARGS__) ? void()                                                                        \
                   : (fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #__VA_ARGS__), abort()))

// "Kind: message" of what `body` throws.
template <class Body>
std::string failure_of(Body body) {
    try {
        body();
    } catch (const packcall::Error &error) {
        return std::string(error.kind()) + ": " + error.what();
    }
    return "no failure";
}

#define CHECK_FAILS(statement, expected)                                                           \
    CHECK(failure_of([&] { statement; }).find(expected) != std::string::npos)

inline int run_cases() {
    for (const Case &each : cases) {
        each.run();
        printf("%s\n", each.name);
    }
    return 0;
}

// The work behind every peer's functions, so that only the binding differs.
#include <cstdint>
#include <string>
#include <thread>

inline int64_t add(int64_t a, int64_t b) { return a + b; }

inline std::string echo(std::string text) { return text; }

template <class Body>
void in_thread(int64_t calls, Body body) {
    std::thread([&] {
        for (int64_t call = 0; call < calls; call++) body(call);
    }).join();
}

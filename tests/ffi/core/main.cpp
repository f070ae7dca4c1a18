// The core's tests. They make one translation unit, so that packcall.hpp is compiled only once.
#include "threads.hpp"
#include "values.hpp"

int main() { return run_cases(); }

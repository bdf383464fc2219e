// The outside headers that most files include. Parsing them once, for g++ and for clang-tidy,
// saves a quarter to a third of the time of each. A source still includes all that it uses.
#if __has_include(<nanobind/nanobind.h>)
#include <nanobind/nanobind.h>
#else
#include <fmt/format.h>
#endif

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <chrono>
#include <cmath>
#include <complex>
#include <condition_variable>
#include <cstring>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <numeric>
#include <optional>
#include <span>
#include <string>
#include <thread>
#include <unordered_map>
#include <variant>
#include <vector>

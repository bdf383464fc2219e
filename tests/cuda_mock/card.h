// The card that the mock poses as, with the limits that CUDA's programming guide gives it.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string>

#include "runtime/cuda/driver_api.h"

namespace mock {

using namespace ferrule::detail::cuda;

inline constexpr CUresult success = CUresult::Success;

inline int setting(const char* name, int fallback) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::stoi(text) : fallback;
}

struct Card {
  int generation;
  int units;
  // Of one multiprocessor. From sm_80 on, each block takes 1 KiB more shared memory than it asks
  // for.
  int shared_kibibytes;
  int threads;
  int blocks;

  [[nodiscard]] int reserved_bytes() const { return generation >= 80 ? 1024 : 0; }
};

inline constexpr std::array cards{
    Card{61, 28, 96, 2048, 32},   Card{70, 80, 96, 2048, 32},    Card{75, 40, 64, 1024, 16},
    Card{80, 108, 164, 2048, 32}, Card{86, 28, 100, 1536, 16},   Card{89, 128, 100, 1536, 24},
    Card{90, 132, 228, 2048, 32}, Card{100, 148, 228, 2048, 32}, Card{120, 170, 100, 1536, 24}};

struct Machine {
  Card card = *std::ranges::find(cards, setting("MOCK_SM", 86), &Card::generation);
  /// A card of this generation comes before that one, unless it is 0.
  int first_generation = setting("MOCK_FIRST_SM", 0);
  int driver_version = setting("MOCK_DRIVER", 13000);
  std::size_t total_bytes = std::size_t(setting("MOCK_TOTAL_MIB", 24 << 10)) << 20;
  std::size_t free_bytes = std::size_t(setting("MOCK_FREE_MIB", int(total_bytes >> 20))) << 20;
  bool is_integrated = setting("MOCK_INTEGRATED", 0) != 0;
  bool has_virtual_memory = setting("MOCK_VIRTUAL_MEMORY", 1) != 0;
  bool prints_launches = setting("MOCK_TRACE", 0) != 0;
};

inline const Machine& machine() {
  static const Machine one;
  return one;
}

/// The tests look for this line, as ferrule may take another way after a refusal.
inline CUresult refuse(const std::string& what) {
  std::fprintf(stderr, "the mock refuses %s\n", what.c_str());
  return CUresult::InvalidValue;
}

/// A handle that stands for nothing.
template <typename Handle>
CUresult make(Handle* handle) {
  static char nothing = 0;
  *handle = reinterpret_cast<Handle>(&nothing);
  return success;
}

}  // namespace mock

// A function that has nothing to do, and one that only gives a handle.
#define MOCK_SUCCEEDS(name) \
  extern "C" CUresult name() { return mock::success; }
#define MOCK_MAKES(name) \
  extern "C" CUresult name(void** handle) { return mock::make(handle); }

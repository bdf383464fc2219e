#include "kernels/cpu/gemm/amx.h"

#if defined(__x86_64__) && defined(__linux__)
#include <cpuid.h>
#include <immintrin.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>

#define FERRULE_AMX __attribute__((target("amx-tile,amx-bf16")))

namespace ferrule::detail::cpu {
namespace {

struct alignas(64) Configuration {
  std::array<std::uint8_t, 16> palette{1};
  std::array<std::uint16_t, 16> row_bytes{64, 64, 64, 64, 64, 64, 64, 64};
  std::array<std::uint8_t, 16> rows{16, 16, 16, 16, 16, 16, 16, 16};
};
constexpr Configuration configuration;

/// g++'s intrinsics do not tell it that they touch memory.
void order_memory() { asm volatile("" ::: "memory"); }

FERRULE_AMX void configure() { _tile_loadconfig(&configuration); }
FERRULE_AMX void release() { _tile_release(); }

FERRULE_AMX void multiply_tiles(const float* a, std::int64_t a_stride, const float* b,
                                std::int64_t depth, float* sums) {
  constexpr std::int64_t tile = Amx::tile;
  constexpr std::int64_t side = Amx::side;
  constexpr std::int64_t word = sizeof(float);
  order_memory();
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
  for (std::int64_t k = 0; k < depth; k += tile) {
    // Those of `b` are marked as used once, to leave the first cache to `a`.
    _tile_loadd(4, a + k, a_stride * word);
    _tile_stream_loadd(6, b + k * tile, tile * word);
    _tile_dpbf16ps(0, 4, 6);
    _tile_stream_loadd(7, b + (depth + k) * tile, tile * word);
    _tile_dpbf16ps(1, 4, 7);
    _tile_loadd(5, a + tile * a_stride + k, a_stride * word);
    _tile_dpbf16ps(2, 5, 6);
    _tile_dpbf16ps(3, 5, 7);
  }
  _tile_stored(0, sums, side * word);
  _tile_stored(1, sums + tile, side * word);
  _tile_stored(2, sums + tile * side, side * word);
  _tile_stored(3, sums + tile * side + tile, side * word);
  order_memory();
}

}  // namespace

bool has_amx() {
  static const bool has = [] {
    constexpr unsigned tiles_and_bfloat16 = 1U << 24 | 1U << 22;
    constexpr int request_permission = 0x1023;
    constexpr int tile_data = 18;
    unsigned unused = 0;
    unsigned features = 0;
    return __get_cpuid_count(7, 0, &unused, &unused, &unused, &features) != 0 &&
           (features & tiles_and_bfloat16) == tiles_and_bfloat16 &&
           syscall(SYS_arch_prctl, request_permission, tile_data) == 0;
  }();
  return has;
}

Amx::Amx() { configure(); }
Amx::~Amx() { release(); }

void Amx::multiply(const float* a, std::int64_t a_stride, const float* b, std::int64_t depth,
                   float* sums) {
  multiply_tiles(a, a_stride, b, depth, sums);
}

}  // namespace ferrule::detail::cpu
#else
bool ferrule::detail::cpu::has_amx() { return false; }
#endif

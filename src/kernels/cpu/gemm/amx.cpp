#include "kernels/cpu/gemm/amx.h"

#if defined(__x86_64__) && defined(__linux__)
#include <cpuid.h>
#include <immintrin.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cstddef>

#define FERRULE_AMX __attribute__((target("amx-tile,amx-bf16,amx-int8")))

namespace ferrule::detail::cpu {
namespace {

struct alignas(64) Configuration {
  std::array<std::uint8_t, 16> palette{1};
  std::array<std::uint16_t, 16> row_bytes{64, 64, 64, 64, 64, 64, 64, 64};
  std::array<std::uint8_t, 16> rows{16, 16, 16, 16, 16, 16, 16, 16};
};

/// g++'s intrinsics do not tell it that they touch memory.
void order_memory() { asm volatile("" ::: "memory"); }

/// Tiles 0 to 3 are sums, 4 and 5 are of `a`, and 6 and 7 of `b`.
FERRULE_AMX void configure(int depth_bytes) {
  Configuration configuration;
  configuration.row_bytes[4] = configuration.row_bytes[5] = depth_bytes;
  configuration.rows[6] = configuration.rows[7] = depth_bytes / 4;
  asm volatile("ldtilecfg %0" : : "m"(configuration));
}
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

FERRULE_AMX void multiply_byte_tiles(const std::byte* a, std::int64_t a_stride, const std::byte* b,
                                     std::int64_t depth, std::byte* sums) {
  constexpr std::int64_t tile_bytes = 4 * Amx::tile;
  constexpr std::int64_t stride = 4 * tile_bytes;
  order_memory();
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
  for (std::int64_t k = 0; k < depth; k += tile_bytes) {
    const std::byte* const panel = b + k / 4 * stride;
    _tile_loadd(4, a + k, a_stride);
    _tile_loadd(6, panel, stride);
    _tile_dpbsud(0, 4, 6);
    _tile_loadd(7, panel + tile_bytes, stride);
    _tile_dpbsud(1, 4, 7);
    _tile_loadd(6, panel + 2 * tile_bytes, stride);
    _tile_dpbsud(2, 4, 6);
    _tile_loadd(7, panel + 3 * tile_bytes, stride);
    _tile_dpbsud(3, 4, 7);
  }
  _tile_stored(0, sums, stride);
  _tile_stored(1, sums + tile_bytes, stride);
  _tile_stored(2, sums + 2 * tile_bytes, stride);
  _tile_stored(3, sums + 3 * tile_bytes, stride);
  order_memory();
}

}  // namespace

bool has_amx() {
  static const bool has = [] {
    constexpr unsigned tiles_bytes_and_bfloat16 = 1U << 24 | 1U << 25 | 1U << 22;
    constexpr int request_permission = 0x1023;
    constexpr int tile_data = 18;
    unsigned unused = 0;
    unsigned features = 0;
    return __get_cpuid_count(7, 0, &unused, &unused, &unused, &features) != 0 &&
           (features & tiles_bytes_and_bfloat16) == tiles_bytes_and_bfloat16 &&
           syscall(SYS_arch_prctl, request_permission, tile_data) == 0;
  }();
  return has;
}

Amx::Amx(int depth_bytes) { configure(depth_bytes); }
Amx::~Amx() { release(); }

void Amx::multiply(const float* a, std::int64_t a_stride, const float* b, std::int64_t depth,
                   float* sums) {
  multiply_tiles(a, a_stride, b, depth, sums);
}

void Amx::multiply_bytes(const void* a, std::int64_t a_stride, const void* b, std::int64_t depth,
                         void* sums) {
  multiply_byte_tiles(static_cast<const std::byte*>(a), a_stride, static_cast<const std::byte*>(b),
                      depth, static_cast<std::byte*>(sums));
}

}  // namespace ferrule::detail::cpu
#else
bool ferrule::detail::cpu::has_amx() { return false; }
#endif

#include "executor.h"

#include <dlfcn.h>
#include <fmt/format.h>

#include <cstring>
#include <mutex>

#include "threadgroup.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace stand_in {
namespace {

struct Watch {
  const Code* code;
  std::span<const Region> regions;
  std::span<std::byte> stacks;
  Footprint* footprint;
} watch;

bool holds(std::span<const std::byte> range, const std::byte* address, std::size_t size) {
  return address >= range.data() && address + size <= range.data() + range.size();
}

bool is_in_kernel_module(const void* address) {
  Dl_info found{};
  Dl_info own{};
  return dladdr(address, &found) != 0 &&
         dladdr(reinterpret_cast<void*>(watch.code->entry), &own) != 0 &&
         found.dli_fbase == own.dli_fbase;
}

template <bool Writes>
void observe(const void* pointer, std::size_t size) {
  const auto* address = static_cast<const std::byte*>(pointer);
  if (holds(watch.stacks, address, size)) return;
  for (const Region& region : watch.regions) {
    if (!holds({region.begin, region.end}, address, size) || (Writes && region.is_inline)) continue;
    if (region.is_inline) return;
    ByteSet& touched = Writes ? watch.footprint->written : watch.footprint->read;
    return touched.add(reinterpret_cast<std::uintptr_t>(address), size);
  }
  if (holds(threadgroup_memory(), address, size)) return;
  for (const auto& [constant, bytes] : watch.code->constants) {
    if (!Writes && pointer == constant) return;
  }
  if (!Writes && is_in_kernel_module(address)) return;
  broken_rule(fmt::format("{} {} {} bytes outside all that it was given", watch.code->name,
                          Writes ? "writes" : "reads", size));
}

/// As Apple's GPUs may. The fibers inherit it, since a jump leaves the mode alone.
void flush_subnormals() {
#if defined(__x86_64__)
  _mm_setcsr(_mm_getcsr() | 0x8040);
#endif
}

}  // namespace

void execute(const Code& code, Size grid, Size group, std::span<const Region> regions,
             Footprint& footprint) {
  static auto& gpu = *new std::mutex;
  const std::lock_guard lock(gpu);
  flush_subnormals();
  watch = {&code, regions, thread_memory(), &footprint};
  for (const auto& [address, bytes] : code.constants)
    std::memcpy(address, bytes.data(), bytes.size());

  Call call{};
  for (std::size_t i = 0; i < regions.size(); ++i)
    call.buffers[code.bindings[i].index] = regions[i].pointer;
  const UInteger groups[] = {grid.width, grid.height, grid.depth};
  const UInteger threads[] = {group.width, group.height, group.depth};
  for (int axis = 0; axis < 3; ++axis) {
    call.threadgroups_per_grid[axis] = groups[axis];
    call.threads_per_threadgroup[axis] = threads[axis];
    call.threads_per_grid[axis] = groups[axis] * threads[axis];
  }
  // Last to first, so that a kernel which counts on the groups' order goes wrong.
  for (UInteger index = grid.width * grid.height * grid.depth; index-- > 0;) {
    call.threadgroup_position_in_grid[0] = index % grid.width;
    call.threadgroup_position_in_grid[1] = index / grid.width % grid.height;
    call.threadgroup_position_in_grid[2] = index / grid.width / grid.height;
    run_threadgroup(code, call, index % 2 == 1);
  }
}

// What the compiler has kernels call. The names are its own and the linker's.
extern "C" {

void stand_in_load1_noabort(const void* address) { observe<false>(address, 1); }
void stand_in_load2_noabort(const void* address) { observe<false>(address, 2); }
void stand_in_load4_noabort(const void* address) { observe<false>(address, 4); }
void stand_in_load8_noabort(const void* address) { observe<false>(address, 8); }
void stand_in_load16_noabort(const void* address) { observe<false>(address, 16); }
void stand_in_loadN_noabort(const void* address, std::size_t size) {
  observe<false>(address, size);
}
void stand_in_store1_noabort(const void* address) { observe<true>(address, 1); }
void stand_in_store2_noabort(const void* address) { observe<true>(address, 2); }
void stand_in_store4_noabort(const void* address) { observe<true>(address, 4); }
void stand_in_store8_noabort(const void* address) { observe<true>(address, 8); }
void stand_in_store16_noabort(const void* address) { observe<true>(address, 16); }
void stand_in_storeN_noabort(const void* address, std::size_t size) {
  observe<true>(address, size);
}

void* __wrap_memmove(void* to, const void* from, std::size_t size) {
  observe<false>(from, size);
  observe<true>(to, size);
  return std::memmove(to, from, size);
}
void* __wrap_memcpy(void* to, const void* from, std::size_t size) {
  return __wrap_memmove(to, from, size);
}
void* __wrap_memset(void* to, int value, std::size_t size) {
  observe<true>(to, size);
  return std::memset(to, value, size);
}

}  // extern "C"
}  // namespace stand_in

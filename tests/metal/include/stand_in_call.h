// What the stand-in tells a kernel's thread. The host and the kernels both compile this.
#pragma once

namespace stand_in {

enum : unsigned { slot_count = 31, simd_width = 32 };

/// The fields have the names of Metal's attributes.
struct Call {
  void* buffers[slot_count];
  unsigned threadgroups_per_grid[3];
  unsigned threads_per_grid[3];
  unsigned threads_per_threadgroup[3];
  unsigned threadgroup_position_in_grid[3];
  unsigned thread_position_in_grid[3];
  unsigned thread_position_in_threadgroup[3];
  unsigned thread_index_in_threadgroup[1];
  unsigned thread_index_in_simdgroup[1];
  unsigned simdgroup_index_in_threadgroup[1];
};

/// Which of an 8 x 8 matrix's elements, in row-major order, a lane holds. This is not the layout of
/// Apple's GPUs, which no kernel may count on.
constexpr unsigned matrix_element(unsigned lane, unsigned part) { return part * simd_width + lane; }

}  // namespace stand_in

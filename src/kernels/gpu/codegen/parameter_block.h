// The bytes of a kernel's parameter struct, put together on the stack.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "base/sizes.h"
#include "ferrule/error.h"
#include "kernels/encoder.h"
#include "runtime/memory/allocation.h"

namespace ferrule::detail {

/// The `Offset` type of a kernel, by its size in bytes.
enum class OffsetWidth : std::uint8_t { Narrow = 4, Wide = 8 };

/// The template arguments of a kernel's Walk.
struct WalkType {
  OffsetWidth width;
  int operands;
  int capacity;
};

/// The capacity to ask for. It moves in steps, so that most ranks share a kernel.
constexpr int walk_capacity(std::size_t rank) { return round_up(static_cast<int>(rank), 4); }

template <std::size_t Operands>
struct WalkAxis {
  std::int64_t size;
  std::array<std::int64_t, Operands> strides;
};

/// Members are appended in their order in the struct.
class ParameterBlock {
 public:
  // User-provided, so that the bytes are not cleared.
  ParameterBlock() {}  // NOLINT(modernize-use-equals-default)

  template <typename T>
  void append(const T& member) {
    std::memcpy(extend(sizeof(T)), &member, sizeof(T));
  }

  void append_offset(OffsetWidth width, std::uint64_t value) {
    if (width == OffsetWidth::Wide) return append(value);
    append(static_cast<std::uint32_t>(value));
  }

  /// `size_of(axis)` and `stride_of(axis, operand)` describe the walk, from its fastest axis on.
  template <typename SizeOf, typename StrideOf>
  void append_walk(WalkType type, int rank, SizeOf&& size_of, StrideOf&& stride_of) {
    std::int64_t count = 1;
    for (int axis = 0; axis < rank; ++axis) count *= size_of(axis);
    append_offset(type.width, rank);
    append_offset(type.width, count);
    for (int axis = 0; axis < rank; ++axis) {
      append_divisor(type.width, size_of(axis));
      for (int i = 0; i < type.operands; ++i) append_offset(type.width, stride_of(axis, i));
    }
    const int unused_words = (type.capacity - rank) * (3 + type.operands);
    append_zeros(unused_words * static_cast<std::size_t>(type.width));
    align();
  }

  /// A walk with wide offsets and the usual capacity.
  template <typename Axes>
  void append_walk(const Axes& axes) {
    append_walk(axes, walk_capacity(axes.size()));
  }
  template <typename Axes>
  void append_walk(const Axes& axes, int capacity) {
    const auto operands = static_cast<int>(axes[0].strides.size());
    append_walk(
        {OffsetWidth::Wide, operands, capacity}, static_cast<int>(axes.size()),
        [&](int axis) { return axes[axis].size; },
        [&](int axis, int operand) { return axes[axis].strides[operand]; });
  }

  /// Every struct here is aligned to 8.
  void align() { append_zeros(round_up(size_, 8) - size_); }

  template <typename T>
  void overwrite_first(const T& member) {
    std::memcpy(bytes_.data(), &member, sizeof(T));
  }

  [[nodiscard]] std::size_t size_bytes() const { return size_; }
  /// It sees later overwrites, but not later appends.
  [[nodiscard]] Arg arg() const { return Arg::bytes(bytes_.data(), size_); }

 private:
  std::byte* extend(std::size_t size_bytes) {
    if (size_ + size_bytes > bytes_.size()) {
      throw InvalidArgument(
          "This op has too many axes and operands for a GPU kernel. Make its inputs contiguous, or "
          "evaluate some of them first.");
    }
    size_ += size_bytes;
    return bytes_.data() + size_ - size_bytes;
  }

  void append_zeros(std::size_t size_bytes) { std::memset(extend(size_bytes), 0, size_bytes); }

  // Granlund and Montgomery's division by an invariant: n / size is (high(n * m) + n) >> shift.
  void append_divisor(OffsetWidth width, std::uint64_t size) {
    const auto shift = static_cast<int>(std::bit_width(size - 1));
    const __uint128_t excess = (std::uint64_t{1} << shift) - size;
    const __uint128_t scaled = excess << (8 * static_cast<int>(width));
    append_offset(width, size);
    append_offset(width, excess == 0 ? 1 : static_cast<std::uint64_t>(scaled / size) + 1);
    append_offset(width, shift);
  }

  std::size_t size_ = 0;
  alignas(16) std::array<std::byte, max_inline_bytes> bytes_;
};

/// Gathers addresses and steps, to find the power of two that divides them all.
class Alignment {
 public:
  void include(Location location) { bits_ |= address_of(*location.buffer, location.offset); }
  /// An axis of one element takes no step, whatever its stride says.
  void include(std::int64_t size, std::int64_t step_bytes) {
    if (size > 1) bits_ |= static_cast<std::uint64_t>(step_bytes);
  }

  /// At most 16, which is as much as any access needs.
  [[nodiscard]] std::size_t bytes() const { return std::size_t{1} << std::countr_zero(bits_); }

 private:
  std::uint64_t bits_ = 16;
};

}  // namespace ferrule::detail

// The registers of one thread's interpreter. See Note [Tiles and registers].
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "kernels/cpu/elementwise/job.h"
#include "kernels/cpu/support.h"

namespace ferrule::detail::cpu {

/// What a register stands for at the moment.
struct Value {
  Source source;
  /// It lies in an operand's memory, where nothing past its end may be touched.
  bool exact;
  /// Only the piece at hand is there.
  bool is_piece;
  int stored_to;  ///< The operand that has it already, or -1.
  /// If its rows are not dense: the step that made it, and how far apart they are. Only an
  /// assembled strip or a Store takes such a value, and it is laid out for any other step.
  const Step* strided;
  std::int64_t row_stride;

  [[nodiscard]] bool uniform() const { return source.stride == 0 && strided == nullptr; }
};

inline Value in_register(const std::byte* data, std::int64_t stride = 1) {
  return {{data, stride}, false, false, -1, nullptr, 0};
}
inline Value in_operand(const std::byte* data, std::int64_t stride = 1) {
  return {{data, stride}, true, false, -1, nullptr, 0};
}

/// A step's result, which is in the operand `slot` unless that is -1.
inline Value result_at(const std::byte* data, int slot) {
  return {{data, 1}, slot >= 0, false, slot, nullptr, 0};
}

/// They take the thread's workspace. Each starts with a granule for uniform values, which a loop
/// that overwrites the register in place therefore leaves alone.
class Registers {
 public:
  explicit Registers(const FusedJob& job) : Registers(job, job.schedule()) {}

  Value& operator[](int index) { return values_[index]; }

  [[nodiscard]] bool is_element(int index) const { return index >= first_element_; }
  [[nodiscard]] std::byte* head(int index) const {
    if (is_element(index)) return element_base_ + (index - first_element_) * element_bytes_;
    return index >= first_row_ ? row_base_ + (index - first_row_) * row_bytes_
                               : constant_base_ + index * granule_bytes;
  }
  [[nodiscard]] std::byte* body(int index) const { return head(index) + granule_bytes; }
  [[nodiscard]] std::byte* local(int index) const {
    return local_base_ + (max_registers - 1 - index) * local_bytes_;
  }
  [[nodiscard]] std::byte* temporary() const { return body(first_spare_ - 1); }
  /// An Element register that the schedule leaves over, or null if there is no room for it.
  [[nodiscard]] std::byte* spare(int number) const {
    const std::size_t end = element_base_ - constant_base_ +
                            (first_spare_ - first_element_ + number + 1) * element_bytes_;
    return end <= workspace_bytes ? body(first_spare_ + number) : nullptr;
  }

  void set_uniform(const Step& step, const void* element) {
    std::byte* const to = head(step.result);
    visit_width(step.size, [&]<typename T>(std::type_identity<T>) {
      T value;
      std::memcpy(&value, element, sizeof(T));
      for (int i = 0; i < granule; ++i) std::memcpy(to + i * sizeof(T), &value, sizeof(T));
    });
    values_[step.result] = in_register(to, 0);
  }

 private:
  Registers(const FusedJob& job, const Schedule& schedule)
      : first_row_(schedule.constant_registers),
        first_element_(first_row_ + schedule.row_registers),
        first_spare_(first_element_ + schedule.element_registers),
        local_bytes_(schedule.piece * job.program->widest_bytes),
        row_bytes_(granule_bytes + job.tiling.row_bytes),
        element_bytes_(granule_bytes + job.tiling.element_bytes),
        constant_base_(thread_workspace()),
        local_base_(constant_base_ + schedule.constant_registers * granule_bytes),
        row_base_(local_base_ + schedule.local_registers * local_bytes_),
        element_base_(row_base_ + schedule.row_registers * row_bytes_) {}

  const int first_row_;
  const int first_element_;
  const int first_spare_;
  const std::size_t local_bytes_;
  const std::size_t row_bytes_;
  const std::size_t element_bytes_;
  std::byte* const constant_base_;
  std::byte* const local_base_;
  std::byte* const row_base_;
  std::byte* const element_base_;
  std::array<Value, max_registers> values_;
};

}  // namespace ferrule::detail::cpu

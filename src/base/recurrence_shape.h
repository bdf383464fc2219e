// What a linear recurrence and its kernels share.
//
// Note [Recurrences]
// The gated delta rule, gated linear attention and Mamba's scans are one recurrence. Each head has
// a state S, with a row for each feature of v and a column for each feature of k. At each position
// a *gate* scales the columns by g, a *rule* adds to the state, and the output is S q. No row
// depends on another, and neither do the rows of the state's cotangent.
//
// The last state is one node, and the outputs are another, which has the first as a spare input.
// So whatever evaluates the outputs evaluates the state too, and one launch gives both.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ferrule/dtype.h"

namespace ferrule::detail {

// Exported functions store the numbers of these three.

enum class RecurrenceRule : std::uint8_t {
  Additive,  ///< S g + rate v k^T.
  Delta,     ///< S g + rate (v - S g k) k^T.
  LowRank,   ///< S g + rate v k^T + S a b^T.
};

enum class RecurrenceGate : std::uint8_t {
  Head,     ///< g is the decay, of shape (batch, length, heads, 1).
  Channel,  ///< g is the decay, of shape (batch, length, heads, key_size).
  /// g is exp(rate * decay), and the decay is (batch, 1, heads, key_size). Its rule is additive.
  Selective,
};

enum class RecurrencePart : std::uint8_t {
  State,     ///< The last one.
  Outputs,   ///< Its last input is the node of that state.
  Gradient,  ///< Its last inputs are the cotangents of the outputs and of the last state.
};

/// The places of the operands. q, k, a and b are (batch, length, key_heads, key_size), and v and
/// the outputs are (batch, length, heads, value_size), all of one dtype. The rest have the working
/// dtype: the rate is (batch, length, heads, 1), and the state (batch, heads, value_size,
/// key_size). Only the low-rank rule has a and b.
struct RecurrenceOperand {
  enum : std::uint8_t { q, k, v, decay, rate, state, a, b, most };

  static constexpr std::size_t count(RecurrenceRule rule) {
    return rule == RecurrenceRule::LowRank ? most : a;
  }
};

struct RecurrenceShape {
  RecurrenceRule rule = RecurrenceRule::Additive;
  RecurrenceGate gate = RecurrenceGate::Head;
  Dtype dtype = Dtype::Float32;
  std::int64_t batch = 0;
  std::int64_t length = 0;
  std::int64_t key_heads = 0;
  std::int64_t heads = 0;  ///< A multiple of the key heads, each of which serves adjacent ones.
  std::int64_t key_size = 0;
  std::int64_t value_size = 0;

  [[nodiscard]] std::size_t operand_count() const { return RecurrenceOperand::count(rule); }
  /// Of the states of all the heads, for one item of the batch.
  [[nodiscard]] std::int64_t rows() const { return heads * value_size; }
  /// The rows are this many runs, in each of which they share all that has a number for each
  /// column.
  [[nodiscard]] std::int64_t units() const {
    return gate == RecurrenceGate::Channel ? heads : key_heads;
  }

  /// A Gradient has a row for each item of the batch, with a part for each operand in turn. No sums
  /// are taken over what an operand is shared by: the parts of v and the rate have the shape of v,
  /// and the others but the state's are (length, heads, key_size). Its gate is never selective.
  [[nodiscard]] std::int64_t gradient_offset(std::size_t operand) const {
    std::int64_t offset = 0;
    for (std::size_t i = 0; i < operand; ++i) {
      offset += i == RecurrenceOperand::state ? rows() * key_size
                : is_by_row(i)                ? length * rows()
                                              : length * heads * key_size;
    }
    return offset;
  }
  [[nodiscard]] std::int64_t gradient_size() const { return gradient_offset(operand_count()); }
  static constexpr bool is_by_row(std::size_t operand) {
    return operand == RecurrenceOperand::v || operand == RecurrenceOperand::rate;
  }
};

}  // namespace ferrule::detail

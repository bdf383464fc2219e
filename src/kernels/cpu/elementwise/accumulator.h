// A machine whose one register, the *accumulator*, holds a run of float32 in the processor's own.
//
// A loop for each op would store every value and load it again, which takes longer than most ops
// do. Here a formula's values pass from one cheap op to the next without that, and with no
// compiler.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "base/map_ops.h"
#include "ferrule/dtype.h"

namespace ferrule::detail::cpu {

/// In elements: as many as half of AVX-512's registers hold.
inline constexpr std::int64_t piece = 256;

/// Each op of two operands has four orders in a row: the accumulator comes first and then second,
/// with an array and then with a uniform value.
enum class Order : std::uint8_t {
  Add,
  Subtract = Add + 4,
  Multiply = Subtract + 4,
  Divide = Multiply + 4,
  Maximum = Divide + 4,
  Square = Maximum + 4,
  Negative,
  Sqrt,
  Exp,
  Tanh,
  Sigmoid,
  RoundToBFloat16,
  Load,
  LoadUniform,
  LoadBFloat16,
  Store,
  StoreBFloat16,
  Stream,  ///< Stores past the caches, to a multiple of 64.
  End,
};

constexpr Order order_with(Order op, bool accumulator_is_second, bool is_uniform) {
  return static_cast<Order>(static_cast<int>(op) + (accumulator_is_second ? 1 : 0) +
                            (is_uniform ? 2 : 0));
}

/// For an op on float32.
constexpr std::optional<Order> order_of(MapOp op) {
  switch (op) {
    case MapOp::Add: return Order::Add;
    case MapOp::Subtract: return Order::Subtract;
    case MapOp::Multiply: return Order::Multiply;
    case MapOp::Divide: return Order::Divide;
    case MapOp::Maximum: return Order::Maximum;
    case MapOp::Negative: return Order::Negative;
    case MapOp::Sqrt: return Order::Sqrt;
    case MapOp::Exp: return Order::Exp;
    case MapOp::Tanh: return Order::Tanh;
    case MapOp::Sigmoid: return Order::Sigmoid;
    default: return std::nullopt;
  }
}

struct Command {
  Order order;
  /// How many bytes `data` moves on for each element before the piece. It is 0 for a register that
  /// holds only the piece at hand.
  std::uint8_t advance;
  std::byte* data;
};

/// Runs commands up to `End` on the piece that starts at element `first`.
using CommandLoop = void (*)(const Command* commands, std::int64_t first);
CommandLoop command_loop();

/// With more operands than this, the commands run faster if the processor fetches them unasked.
int most_fetched_operands();

}  // namespace ferrule::detail::cpu

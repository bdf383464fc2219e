#include "kernels/cpu/elementwise/accumulator.h"

#include "kernels/cpu/simd/targets.h"
#include "kernels/cpu/tuning.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/elementwise/accumulator.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/elementwise/ops-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::detail::cpu::HWY_NAMESPACE {
namespace {

constexpr int vectors = vector_registers / 2;
using Accumulator = Floats[vectors];

template <typename Body>
HWY_INLINE void for_each_vector(Accumulator& all, const Body& body) {
  FERRULE_UNROLL
  for (int i = 0; i < vectors; ++i) body(all[i], i * lanes<float>);
}

// The cases of a switch cannot come from a template.
#define FERRULE_ORDER(order, statement)                                      \
  case static_cast<int>(order):                                              \
    for_each_vector(all, [&](Floats& own, [[maybe_unused]] std::int64_t at)  \
                             HWY_ATTR FERRULE_INLINE_LAMBDA { statement; }); \
    break;
#define FERRULE_ORDERS(op)                                                                      \
  FERRULE_ORDER(order_with(Order::op, false, false),                                            \
                own = apply<MapOp::op>(own, load(floats + at)))                                 \
  FERRULE_ORDER(order_with(Order::op, true, false),                                             \
                own = apply<MapOp::op>(load(floats + at), own))                                 \
  FERRULE_ORDER(order_with(Order::op, false, true), own = apply<MapOp::op>(own, load(uniform))) \
  FERRULE_ORDER(order_with(Order::op, true, true), own = apply<MapOp::op>(load(uniform), own))

/// On the part of the piece that starts `within` it.
HWY_INLINE void run_part(const Command* command, std::int64_t first, std::int64_t within) {
  Accumulator all;
  for_each_vector(all, [](Floats& own, std::int64_t)
                           HWY_ATTR FERRULE_INLINE_LAMBDA { own = hn::Undefined(float_tag); });
  for (;; ++command) {
    std::byte* const data = command->data + first * command->advance;
    const auto* const uniform = reinterpret_cast<const float*>(data);
    auto* const floats = reinterpret_cast<float*>(data) + within;
    auto* const halves = reinterpret_cast<BFloat16*>(data) + within;
    switch (static_cast<int>(command->order)) {
      FERRULE_ORDERS(Add)
      FERRULE_ORDERS(Subtract)
      FERRULE_ORDERS(Multiply)
      FERRULE_ORDERS(Divide)
      FERRULE_ORDERS(Maximum)
      FERRULE_ORDER(Order::Square, own = apply<MapOp::Multiply>(own, own))
      FERRULE_ORDER(Order::Negative, own = apply<MapOp::Negative>(own))
      FERRULE_ORDER(Order::Sqrt, own = apply<MapOp::Sqrt>(own))
      FERRULE_ORDER(Order::Exp, own = apply<MapOp::Exp>(own))
      FERRULE_ORDER(Order::Tanh, own = apply<MapOp::Tanh>(own))
      FERRULE_ORDER(Order::Sigmoid, own = apply<MapOp::Sigmoid>(own))
      FERRULE_ORDER(Order::RoundToBFloat16, own = round_to<BFloat16>(own))
      FERRULE_ORDER(Order::Load, own = load(floats + at))
      FERRULE_ORDER(Order::LoadUniform, own = load(uniform))
      FERRULE_ORDER(Order::LoadBFloat16, own = load(halves + at))
      FERRULE_ORDER(Order::Store, store(own, floats + at))
      FERRULE_ORDER(Order::StoreBFloat16, store(own, halves + at))
      FERRULE_ORDER(Order::Stream, hn::Stream(own, float_tag, floats + at))
      default: return;
    }
  }
}

#undef FERRULE_ORDERS
#undef FERRULE_ORDER

void run_commands(const Command* commands, std::int64_t first) {
  static_assert(piece % (vectors * lanes<float>) == 0);
  for (std::int64_t within = 0; within < piece; within += vectors * lanes<float>)
    run_part(commands, first, within);
}

}  // namespace

CommandLoop find_command_loop() { return &run_commands; }

}  // namespace ferrule::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferrule::detail::cpu {

HWY_EXPORT(find_command_loop);

CommandLoop command_loop() { return HWY_DYNAMIC_DISPATCH(find_command_loop)(); }
int most_fetched_operands() {
  return best_fetching() == ReadOrder::OneRun ? std::numeric_limits<int>::max() : 2;
}

}  // namespace ferrule::detail::cpu
#endif

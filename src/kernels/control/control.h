// Control kernels: launches that run routines, in turn or as a flag in the device's memory says.
//
// Each `encode_*` takes the routine's operands but for its scratch space. See Note [Routines].
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "kernels/control/routine.h"

namespace ferrule::detail {

class Driver;

class ControlKernel : public Kernel {
 public:
  ControlKernel(std::string name, const Device& device, const Effort& effort);
  [[nodiscard]] const Effort& effort() const { return effort_; }

 protected:
  /// Starts the launches and clears the list. While CUDA records a graph, `native_queue` is the
  /// stream that does so.
  void start(Recording& list, void* native_queue) const;
  void start(const Routine& routine, std::span<const BoundArg> operands, void* native_queue) const;
  [[nodiscard]] bool is_captured(void* native_queue) const;
  /// Whether any of those bools is true, once all that was started is done.
  [[nodiscard]] bool read_flags(const BoundArg& flags, std::size_t count) const;

  const Device& device_;
  Driver& driver_;

 private:
  Effort effort_;
};

using RoutineHandle = std::shared_ptr<const Routine>;

/// A pipeline for `encode_call`.
Pipeline call_pipeline(std::string name, const Device& device, RoutineHandle routine, bool is_long);
void encode_call(Encoder& encoder, const Pipeline& call, std::span<const Arg> operands);

/// Where an operand is in each turn: at an argument, moved on by a stride.
struct Cursor {
  enum class Switch : std::uint8_t { Never, OnOddTurns, OnLastTurn };

  std::size_t arg;
  std::int64_t stride_bytes = 0;
  /// When it is at the argument `other` instead.
  Switch when = Switch::Never;
  std::size_t other = 0;
};

/// A long turn keeps a GPU busy for milliseconds.
enum class TurnLength : std::uint8_t { Short, Long };

/// The routines take turns.
void encode_turns(Encoder& encoder, std::vector<RoutineHandle> routines, std::int64_t count,
                  std::vector<Cursor> cursors, TurnLength length, std::span<const Arg> args);
/// For the CPU: the same for turns that are independent, and so are shared among its threads.
/// The last has a routine of its own.
void encode_shares(Encoder& encoder, RoutineHandle routine, RoutineHandle last, std::int64_t count,
                   std::vector<Cursor> cursors, std::span<const Arg> args);

/// Runs the routine while any of the `flag_count` bools at its first operand is true. Where turns
/// are long, the host may as well be the one that looks.
void encode_while(Encoder& encoder, RoutineHandle routine, std::size_t flag_count,
                  TurnLength length, std::span<const Arg> operands);
/// Runs the first routine if the bool at their first operand is true, and otherwise the second.
void encode_branch(Encoder& encoder, RoutineHandle if_true, RoutineHandle if_false,
                   std::span<const Arg> operands);

/// CUDA's conditional graph nodes, with which the device itself decides.
class ConditionalGraphs {
 public:
  enum class Test : std::uint8_t { While, If, Unless };
  /// Starts work on a stream that records it.
  using Body = std::function<void(void* stream)>;

  virtual ~ConditionalGraphs() = default;
  /// Adds a node to the graph that `stream` records.
  virtual void add(void* stream, Test test, const BoundArg& flags, std::size_t flag_count,
                   const Body& body) const = 0;
  /// Runs what `body` records, or recorded for an equal key, and waits for it. False, with nothing
  /// started, if CUDA refuses. It is a cancellation point, and then ends the graph's loops.
  virtual bool run(void* stream, const std::vector<void*>& key, const Body& body) = 0;
};
/// Null if the driver lacks them.
std::unique_ptr<ConditionalGraphs> make_conditional_graphs(const Device& device);

}  // namespace ferrule::detail

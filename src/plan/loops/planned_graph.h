// A subgraph's graph with a plan of its own, for recording into a routine.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "graph/subgraph.h"
#include "kernels/control/routine.h"
#include "plan/subgraphs.h"

namespace ferrule::detail {

/// How an input lies in memory.
struct InputLayout {
  Strides strides;
  bool is_aligned = true;  ///< As storage is.
};

/// The tape of a graph's nodes, made over inputs that have layouts but no values. They must be
/// destroyed in the reverse order of their making.
class GraphTape {
 public:
  /// Each output is laid out as a computed node is.
  GraphTape(const TracedGraph& graph, std::span<const InputLayout> layouts, DeviceId device);

  [[nodiscard]] Tape& tape() { return tape_; }
  [[nodiscard]] const Tape& tape() const { return tape_; }
  [[nodiscard]] const Arrays& inputs() const { return inputs_; }
  [[nodiscard]] const Arrays& outputs() const { return outputs_; }
  /// None for an input that nothing reads, and for an empty output.
  [[nodiscard]] EntryId entry_of(const Array& a) const;

 private:
  Arrays inputs_;
  Arrays outputs_;
  NestedEval nested_;
  Tape tape_;
};

class PlannedGraph {
 public:
  /// Its first `state_count` outputs are the next values of its first inputs. Outputs that may
  /// not be aligned are kept from libraries.
  PlannedGraph(const TracedGraph& graph, std::span<const InputLayout> layouts, DeviceId device,
               std::size_t state_count = 0, bool has_aligned_outputs = true);

  /// Whether that state's next value may be written over it.
  [[nodiscard]] bool works_in_place(std::size_t state) const;
  [[nodiscard]] std::size_t temporary_bytes() const { return temporary_bytes_; }
  /// The outputs are dense. Throws NotRelocatable.
  void encode(RoutineEncoder& encoder, std::span<const Location> inputs,
              std::span<const Location> outputs, const Location& faults) const;

 private:
  static constexpr int none = -1;

  /// Memory that one value has after another.
  struct Slot {
    StepId first;
    StepId last;
    std::size_t size_bytes;
    int output = none;
    EntryId donor = no_entry;  ///< An input that its first value may be written over.
    std::size_t offset = 0;
  };

  void assign_slots();
  void add_value(StepId id, EntryId value);
  [[nodiscard]] bool can_donate(StepId id, const Donation& donation) const;
  [[nodiscard]] EntryId value_of_output(std::size_t output) const;

  GraphTape graph_;
  const std::shared_ptr<const Plan> plan_;
  const std::size_t state_count_;
  std::vector<int> output_of_;  ///< For each entry: the output that it is written to, if any.
  std::vector<int> slot_of_;    ///< For each entry.
  std::vector<Slot> slots_;
  std::size_t temporary_bytes_ = 0;
};

}  // namespace ferrule::detail

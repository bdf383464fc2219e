// Graphs for the tests of the planner's passes. Nothing is run.
#pragma once

#include <doctest/doctest.h>

#include <string>

#include "ferrule/ferrule.h"
#include "graph/nodes.h"
#include "plan/plan.h"
#include "runtime/device_scope.h"

namespace ferrule::detail {

/// The fixture. The CPU's kernels say what they take, and are never launched.
struct Graphs {
  static Array input(const Shape& shape, Dtype dtype = Dtype::Float32) {
    return Array::from_writer(shape, dtype, [](void* /*never_read*/) {});
  }

  /// The ops on a tape, in its order, without inputs and views.
  static std::string ops_of(const Tape& tape) {
    std::string text;
    for (EntryId id = 0; id < tape.size(); ++id) {
      if (tape[id].kind != Kind::Input && !is_view(tape[id].kind)) add_word(text, tape.node(id));
    }
    return text;
  }

  /// The last op of each step.
  static std::string steps_of(const Tape& tape, const Plan& plan) {
    std::string text;
    for (const Step& step : plan.steps) add_word(text, tape.node(step.root));
    return text;
  }
  /// It takes a function, so that no temporary holds a part of the graph.
  static std::string steps_of(const std::function<Array()>& build, Fusion fusion = Fusion::On) {
    const Arrays targets{build()};
    const Tape tape(targets, fusion);
    return steps_of(tape, *make_plan(tape));
  }

  static void add_word(std::string& text, const Op& op) {
    text.append(text.empty() ? "" : " ").append(op_name(op));
  }

  const DeviceScope scope{cpu};
};

}  // namespace ferrule::detail

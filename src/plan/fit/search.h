// The search for a graph that runs in a given room, and the memory of what it has found.
#pragma once

#include <memory>
#include <optional>

#include "plan/fit/fitted_graph.h"
#include "plan/fit/measuring.h"
#include "plan/fit/remedies.h"

namespace ferrule::detail {

/// The best that a search has seen. It may need more than the room that it was given.
struct Finding {
  std::optional<FittedGraph> graph;  ///< None if nothing was better than the graph as it is.
  std::size_t need = SIZE_MAX;       ///< Beyond that at the start.
  bool is_exact = false;
  bool has_remedies = false;
  std::optional<Obstacle> obstacle;  ///< Unless it fits that room.
  std::int64_t effort = 0;           ///< As `Attempt` counts it.
};

/// Of the effort that a search may take, what it does with this room. In very little, margins and
/// scratch space leave it next to nothing to find.
std::int64_t share_of_effort(std::int64_t effort, std::size_t room);

/// For one tape, which it leaves as it is.
class Search {
 public:
  /// `memory` is the one that is short.
  Search(const Tape& tape, std::shared_ptr<const Plan> plan, const Premises& premises,
         const Forecast::Memory& memory);

  /// It depends only on the graph and on `room`, and is remembered by those.
  [[nodiscard]] std::shared_ptr<const Finding> within(std::size_t room) const;

 private:
  /// How one attempt goes about it.
  struct Thrift {
    std::size_t most_held_bytes;
    bool reloads = false;
    Tactic tactic = Tactic::Tidy;
  };

  /// Whether it has found any remedy.
  bool attempt(std::size_t room, Thrift thrift, Finding& best) const;
  [[nodiscard]] bool holds_any_over(std::size_t size_bytes) const;

  const Tape& tape_;
  std::shared_ptr<const Plan> plan_;
  const Premises& premises_;
  DeviceId memory_;
  std::size_t first_need_;
  std::vector<std::int64_t> words_;
};

}  // namespace ferrule::detail

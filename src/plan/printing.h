// The graph as text after each pass, for FERRULE_DEBUG=graph.
#pragma once

#include <string_view>

#include "plan/plan.h"

namespace ferrule::detail {

// These do nothing unless `debug_prints_graphs()`.
void print_tape(std::string_view pass, const Tape& tape, std::span<const EntryId> originals = {});
void print_steps(std::string_view pass, const Tape& tape, std::span<const Step> steps);

}  // namespace ferrule::detail

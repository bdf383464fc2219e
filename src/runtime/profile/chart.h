// The report's chart of a memory over time.
#pragma once

#include <span>
#include <string>

#include "runtime/profile/report.h"

namespace ferrule::detail {

/// With its key. It marks those of the events that are of this memory.
std::string memory_chart(const Report::Memory& memory, double column_seconds,
                         std::span<const Report::Events> events);

/// A dot in the colour of its marks, and its name.
std::string event_key(Event event);

}  // namespace ferrule::detail

// A traced function as JSON. Ops go by name, so that the file outlives the numbers of the enums.
#pragma once

#include <functional>
#include <nlohmann/json.hpp>

#include "graph/traced_graph.h"

namespace ferrule::detail {

/// `store` keeps a captured array, and gives its name. Rules for derivatives are left out.
nlohmann::json to_json(const TracedGraph& graph, DeviceId traced_on,
                       const std::function<std::string(const Array&)>& store);
/// Throws InvalidArgument, or one of the JSON library's exceptions, if it is not sound.
TracedGraph graph_from(const nlohmann::json& description,
                       const std::function<Array(const std::string&)>& fetch);

}  // namespace ferrule::detail

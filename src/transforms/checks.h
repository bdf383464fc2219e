// Checking what comes from a file or from a user's rule, as the makers of nodes trust their
// arguments.
#pragma once

#include "graph/op.h"

namespace ferrule::detail {

/// Whether the op is one that could have been made from such inputs. A Composite must also give its
/// shape when it is applied. It may throw InvalidArgument instead of giving false.
bool is_sound(const Op& op, std::span<const Array> inputs);

/// The same for a subgraph whose graphs are sound.
bool is_sound(const Subgraph& subgraph, std::span<const Array> inputs);

/// Throws unless each array has the shape of its counterpart, and casts it to that dtype.
Arrays matched(std::string_view op, std::string_view what, const Arrays& given,
               std::string_view counterparts_name, std::span<const Array> counterparts);

/// A user's rules may give other derivatives than the function's ops, while the library's own only
/// refine those. So a file, which keeps no rules, must tell the two apart.
CustomRules as_users(CustomRules rules);
bool are_users(const CustomRules& rules);

}  // namespace ferrule::detail

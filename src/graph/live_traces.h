// Whether anything is being traced. See Note [Traces].
#pragma once

namespace ferrule::detail {

/// On any thread. If not, no node `is_traced`.
bool are_traces_live();

}  // namespace ferrule::detail

// A kernel described without regard to the back end, and the source that each back end makes of it.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "ferrule/device.h"
#include "ferrule/dtype.h"

namespace ferrule::detail {

struct KernelArgument {
  Arg::Kind kind;
  std::string type;  ///< Of a buffer's elements, or of the inline value.
  std::string name;
};

/// All code here is in the portable form, inside the namespace `ferrule::shader`.
struct KernelDefinition {
  std::string label;   ///< What its name begins with.
  std::string header;  ///< The one under ferrule/gpu that has its body.
  std::string declarations = {};
  std::vector<KernelArgument> arguments;
  std::string shared_type = "NothingShared";
  std::uint32_t max_threads = 256;
  /// The call of the body. It may use the arguments, `context` and the shared `memory`.
  std::string call;
  /// Declarations for the call. They may run before the kernel ahead of this one has ended, and so
  /// only read what is settled.
  std::string setup = {};
  /// For CUDA alone: a call after those, which only asks for the cache to be filled.
  std::string prefetch = {};
  /// For CUDA alone, if not 0: it leaves registers for so many threadgroups on a compute unit.
  int resident_groups = 0;
  /// For CUDA alone, if not 0: its room for horizontal fusion (Note [Batches]).
  int jobs = 0;
  /// For CUDA alone, if not 0: `memory` is dynamic, of this size, and aligned to 1024. So it may
  /// pass 48 KiB.
  std::uint32_t dynamic_shared_bytes = 0;
  /// For sm_90 and later: so many threadgroups along x make a cluster.
  int cluster_size = 1;
};

/// The label and a hash of the whole definition, since pipelines are cached by name alone.
std::string unique_name(const KernelDefinition& definition);

/// Source with an entry point of that name. Its includes are not yet inlined.
std::string kernel_source(Backend backend, const KernelDefinition& definition,
                          const std::string& name);

/// What kernels call the dtype.
std::string kernel_type(Dtype dtype);

// Each back end defines its own of these.
std::string cuda_entry_point(const KernelDefinition& definition, const std::string& name);
std::string metal_entry_point(const KernelDefinition& definition, const std::string& name);

}  // namespace ferrule::detail

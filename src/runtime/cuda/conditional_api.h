// The driver's calls for conditional graph nodes, which came with CUDA 12.4.
#pragma once

#include <array>
#include <cstdint>

#include "runtime/cuda/driver_api.h"

namespace ferrule::detail::cuda {

using CUgraphConditionalHandle = std::uint64_t;

inline constexpr unsigned set_capture_dependencies = 1;

/// With the member of its union that a conditional node has.
struct CUgraphNodeParams {
  enum class Conditional : int { If = 0, While = 1 };

  int type = 13;
  std::array<int, 3> reserved = {};
  CUgraphConditionalHandle handle = 0;
  Conditional conditional = Conditional::If;
  unsigned size = 1;
  CUgraph* bodies = nullptr;  ///< The driver sets it.
  CUcontext context = nullptr;
  std::array<std::int64_t, 26> rest = {};
};
static_assert(sizeof(CUgraphNodeParams) == 256);

/// Get it from `Loaded<ConditionalApi>`.
struct ConditionalApi {
  ConditionalApi();

  CUresult (*cuGraphConditionalHandleCreate)(CUgraphConditionalHandle*, CUgraph, CUcontext,
                                             unsigned, unsigned);
  CUresult (*cuGraphAddNode)(CUgraphNode*, CUgraph, const CUgraphNode*, std::size_t,
                             CUgraphNodeParams*);
  CUresult (*cuStreamBeginCaptureToGraph)(CUstream, CUgraph, const CUgraphNode*,
                                          const CUgraphEdgeData*, std::size_t, int mode);
  CUresult (*cuStreamGetCaptureInfo)(CUstream, int* status, std::uint64_t* id, CUgraph*,
                                     const CUgraphNode**, std::size_t*);
  CUresult (*cuStreamUpdateCaptureDependencies)(CUstream, CUgraphNode*, std::size_t, unsigned);
};

}  // namespace ferrule::detail::cuda

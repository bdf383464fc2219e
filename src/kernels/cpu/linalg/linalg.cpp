#include "ferrule/error.h"
#include "kernels/cpu/kernels.h"

namespace ferrule::detail::cpu {

bool CpuKernels::has_selection(const SelectionShape& /*shape*/) const { return false; }
void CpuKernels::select(Encoder& /*encoder*/, const SelectionLaunch& /*launch*/) const {}
void CpuKernels::linalg(Encoder& /*encoder*/, const LinalgLaunch& /*launch*/) const {
  throw BackendError("no op makes this node.");
}

}  // namespace ferrule::detail::cpu

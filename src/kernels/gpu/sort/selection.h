// Launches the kernels of selection.device.h.
#pragma once

#include "kernels/gpu/codegen/pipeline_table.h"
#include "kernels/launches/selection.h"

namespace ferrule::detail {

bool suits_selection_kernel(const SelectionShape& shape);
void encode_selection(Encoder& encoder, const PipelineTable& table, const SelectionLaunch& launch);

enum class SelectedRows : std::uint8_t { Short, Whole, Long };
/// A thread holds `each` elements of a short row.
KernelDefinition define_selection(SelectedRows rows, Dtype dtype, int each);

}  // namespace ferrule::detail

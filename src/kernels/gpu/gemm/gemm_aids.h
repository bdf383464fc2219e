// Launches the kernels of gemm_aids.device.h, which only CUDA has.
#pragma once

#include "kernels/gpu/gemm/gemm_encoding.h"

namespace ferrule::detail {

/// Copies the operand to `to`, which has its `padded_bytes`, and has the launch read it there.
void pad_operand(Encoder& encoder, const PipelineTable& table, GemmLaunch& launch, int side,
                 Location to);
KernelDefinition define_padding(int axes);

/// See Note [Groups].
std::size_t group_table_bytes(std::int64_t rows, std::int64_t row_tiles);
void group_rows(Encoder& encoder, const PipelineTable& table, const QuantizedMatmulLaunch& launch,
                int tile_rows, std::int64_t row_tiles, Location to);
KernelDefinition define_grouping();

}  // namespace ferrule::detail

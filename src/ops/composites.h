// Making each Composite from its parameters, as transforms need to.
#pragma once

#include <span>

#include "graph/composite.h"

namespace ferrule::detail {

// On the default device, for inputs of any layout.
Array composite_of(std::span<const Array> inputs, const RopeParameters& parameters);
Array composite_of(std::span<const Array> inputs, const AttentionParameters& parameters);
Array composite_of(std::span<const Array> inputs, const ConvolutionParameters& parameters);
Array composite_of(std::span<const Array> inputs, const FftParameters& parameters);
Array composite_of(std::span<const Array> inputs, const AttentionGradientParameters& parameters);
Array composite_of(std::span<const Array> inputs, const AttentionLogsumexpParameters& parameters);
Array composite_of(std::span<const Array> inputs,
                   const AttentionBiasGradientParameters& parameters);
Array composite_of(std::span<const Array> inputs,
                   const StackedQuantizedMatmulParameters& parameters);
Array composite_of(std::span<const Array> inputs, const QuantizedMatmulParameters& parameters);
Array composite_of(std::span<const Array> inputs, const MaskedMatmulParameters& parameters);
Array composite_of(std::span<const Array> inputs, const LinalgParameters& parameters);
Array composite_of(std::span<const Array> inputs, const SelectionParameters& parameters);
Array composite_of(std::span<const Array> inputs, const RecurrenceParameters& parameters);

}  // namespace ferrule::detail

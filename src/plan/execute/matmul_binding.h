// Binding matmuls, plain and quantized, alone and with the programs that they have taken in.
#pragma once

#include "plan/execute/binding.h"

namespace ferrule::detail {

struct MatmulLaunch;
struct QuantizedMatmulLaunch;

MatmulLaunch matmul_launch(const Binding& binding, EntryId id);
QuantizedMatmulLaunch quantized_launch(const Binding& binding, EntryId id);

void encode_matmul(const Binding& binding, EntryId id);
void encode_masked_matmul(const Binding& binding, EntryId id);
void encode_quantized_matmul(const Binding& binding, EntryId id);
void encode_anchor(const Binding& binding, const Anchor& anchor);

}  // namespace ferrule::detail

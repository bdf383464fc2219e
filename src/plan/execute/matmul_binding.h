// Binding matmuls, alone and with their epilogues.
#pragma once

#include "plan/execute/binding.h"

namespace ferrule::detail {

void encode_matmul(const Binding& binding, EntryId id);
/// False, with nothing recorded, unless the program reads all of the matmul once and in its order,
/// and the device has a kernel for both.
bool encode_with_epilogue(const Binding& binding, EntryId matmul, const FusedStep& fused);

}  // namespace ferrule::detail

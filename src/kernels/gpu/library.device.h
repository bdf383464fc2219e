// The kernels that `Device::pipeline` offers by name. A thread takes the element of its number.
#pragma once

#include "ferrule/gpu/walk.h"

namespace ferrule::shader::library {

FERRULE_FUNCTION void fill_uint32(Context context, FERRULE_SHARED NothingShared&,
                                  FERRULE_DEVICE uint32* out, uint32 value, uint64 count) {
  const uint64 i = flat_thread_index<uint64>(context);
  if (i < count) out[i] = value;
}

FERRULE_FUNCTION void add_float32(Context context, FERRULE_SHARED NothingShared&,
                                  FERRULE_DEVICE const float* a, FERRULE_DEVICE const float* b,
                                  FERRULE_DEVICE float* out, uint64 count) {
  const uint64 i = flat_thread_index<uint64>(context);
  if (i < count) out[i] = a[i] + b[i];
}

FERRULE_FUNCTION void scale_float32(Context context, FERRULE_SHARED NothingShared&,
                                    FERRULE_DEVICE const float* x, FERRULE_DEVICE float* out,
                                    float factor, uint64 count, bool accumulates, int exponent) {
  const uint64 i = flat_thread_index<uint64>(context);
  if (i >= count) return;
  float power = 1;
  for (int step = 0; step < exponent; ++step) power *= x[i];
  out[i] = accumulates ? out[i] + factor * power : factor * power;
}

}  // namespace ferrule::shader::library

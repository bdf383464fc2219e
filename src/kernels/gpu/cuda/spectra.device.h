// Prepares half spectra for cuFFT's inverse, which writes over them and needs their ends to be
// real.
#pragma once

#include "ferrule/gpu/vector.h"
#include "ferrule/gpu/walk.h"

namespace ferrule::shader {

FERRULE_FUNCTION void copy_spectra(Context context, NothingShared&, const Complex64* input,
                                   Complex64* out, int64 count, int64 length, float scale) {
  const int64 index = flat_thread_index<int64>(context);
  if (index >= count) return;
  Vector<Complex64, 1> term = load_vector<1>(input + index);
  const int64 k = index % (length / 2 + 1);
  if (k == 0 || 2 * k == length) term.lanes[0].imag = 0;
  term.lanes[0] = {term.lanes[0].real * scale, term.lanes[0].imag * scale};
  store_vector(out + index, term);
}

}  // namespace ferrule::shader

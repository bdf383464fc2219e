// What the host tells the kernel of fft.device.h. Both compile this file.
#pragma once

namespace ferrule::shader {

/// Line (batch, frame, inner) of the input, with strides in its elements. The result is dense.
struct FftLines {
  long count;
  long frames;
  long inner;
  long batch_stride;
  long frame_stride;
  long inner_stride;
  long point_stride;
  int given;  ///< Elements that a line has. Zeros follow them.
  float scale;
};

}  // namespace ferrule::shader

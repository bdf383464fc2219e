// Metal source to C++ for NVRTC and for the host's compiler. See Note [Metal elsewhere].
#pragma once

#include <string>
#include <string_view>

namespace ferrule::detail {

/// What a kernel's threads do together.
struct Cooperation {
  bool in_simd_groups = false;
  bool in_threadgroups = false;  ///< By barriers or memory.

  [[nodiscard]] bool is_any() const { return in_simd_groups || in_threadgroups; }
};

/// Every line keeps its number. What cannot run becomes an error for the compiler to give, so it
/// does no harm where the preprocessor leaves it out.
struct Translation {
  std::string header;
  std::string body;
  Cooperation cooperation;
  bool has_loops = false;
};

Translation translate_metal(std::string_view header, std::string_view body);

}  // namespace ferrule::detail

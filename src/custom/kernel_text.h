// The whole source of a custom kernel, from its body and a call.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "ferrule/custom_kernel.h"

namespace ferrule::detail {

using InlineBytes = std::vector<std::byte>;

template <typename T>
InlineBytes bytes_of(const T* values, std::size_t count = 1) {
  const auto* first = reinterpret_cast<const std::byte*>(values);
  return {first, first + count * sizeof(T)};
}

/// The entry point takes the inputs, the outputs, and then `inlines`.
struct KernelText {
  std::string entry_point;  ///< It differs for texts that differ.
  std::string text;
  std::vector<InlineBytes> inlines;
};

KernelText kernel_text(const fast::KernelSource& source, const fast::KernelCall& call,
                       Backend backend);

}  // namespace ferrule::detail

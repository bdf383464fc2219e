// The whole source of a custom kernel, from its body and a call.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "custom/msl/translation.h"
#include "ferrule/custom_kernel.h"
#include "kernels/gpu/codegen/definition.h"
#include "kernels/msl/msl_place.device.h"

namespace ferrule::detail {

using InlineBytes = std::vector<std::byte>;

template <typename T>
InlineBytes bytes_of(const T* values, std::size_t count = 1) {
  const auto* first = reinterpret_cast<const std::byte*>(values);
  return {first, first + count * sizeof(T)};
}

/// A source, and what would take too long to find out at each call.
struct PreparedKernel : fast::KernelSource {
  explicit PreparedKernel(fast::KernelSource source);

  [[nodiscard]] bool uses(std::string_view word) const {
    return body.find(word) != std::string::npos;
  }

  /// For a kernel in Metal.
  [[nodiscard]] Cooperation cooperation() const;

  struct Described {
    bool shape;
    bool strides;
    bool rank;
  };
  std::vector<Described> described;  ///< What the body asks of each input.
  std::string fingerprint;
};

/// Its threadgroup is no larger than its grid.
msl::Geometry geometry_of(const fast::KernelCall& call);

/// It borrows the kernel and the call. The entry point takes the inputs, the outputs, and then the
/// inline bytes.
class KernelText {
 public:
  KernelText(const PreparedKernel& kernel, const fast::KernelCall& call, Backend backend);

  /// It differs for texts that differ, and is far quicker to make.
  [[nodiscard]] std::string entry_point() const;
  [[nodiscard]] const std::vector<InlineBytes>& inlines() const { return inlines_; }
  /// Of a Metal kernel that has no argument left for it, and so is compiled for this one.
  [[nodiscard]] const std::optional<msl::Geometry>& fixed_geometry() const {
    return fixed_geometry_;
  }
  [[nodiscard]] std::string write() const;

 private:
  /// How a Metal kernel is given an argument.
  enum class Passing : char { Pointer, ConstantPointer, Reference };
  /// Text for the template arguments: as a template's parameters, and in a call of it.
  struct Template {
    std::string heading;
    std::string arguments;
  };

  void add_inline(std::string type, std::string name, InlineBytes bytes);
  void describe(std::size_t input);
  [[nodiscard]] Passing passing(std::size_t slot) const;
  [[nodiscard]] std::uint32_t most_threads() const;

  [[nodiscard]] std::string numbered(std::string_view text, std::string_view part) const;
  [[nodiscard]] Template as_template() const;
  [[nodiscard]] std::string body_with_constants() const;
  [[nodiscard]] std::string portable() const;
  [[nodiscard]] std::string cuda() const;

  // In metal_text.cpp.
  [[nodiscard]] std::string pointee(std::size_t slot) const;
  [[nodiscard]] std::size_t own_arguments() const;
  [[nodiscard]] std::string geometry_constant() const;
  [[nodiscard]] std::string attributes() const;
  [[nodiscard]] std::string metal() const;
  [[nodiscard]] std::string translated() const;
  [[nodiscard]] std::string translated_entry_point() const;

  const PreparedKernel& kernel_;
  const fast::KernelCall& call_;
  Backend backend_;
  std::vector<KernelArgument> arguments_;
  std::vector<InlineBytes> inlines_;
  std::optional<msl::Geometry> fixed_geometry_;
};

/// The user's line at which a compiler's `message` finds its first error. Empty if there is none.
std::string quote_faulty_line(const fast::KernelSource& source, std::string_view message);

}  // namespace ferrule::detail

#include "linalg/lapack.h"

#include <string>
#include <string_view>

#include "runtime/process/shared_library.h"

namespace ferrule::detail::lapack {
namespace {

/// In the order of `Routine`: the real name and the complex one.
constexpr std::array<std::array<std::string_view, 2>, 9> names{{{"getrf", "getrf"},
                                                                {"gesv", "gesv"},
                                                                {"trtrs", "trtrs"},
                                                                {"potrf", "potrf"},
                                                                {"geqrf", "geqrf"},
                                                                {"orgqr", "ungqr"},
                                                                {"gesdd", "gesdd"},
                                                                {"syevd", "heevd"},
                                                                {"geev", "geev"}}};

struct Api {
  Api() {
    const SharedLibrary library({"libscipy_openblas.so", "libopenblas.so.0", "liblapack.so.3",
                                 "/System/Library/Frameworks/Accelerate.framework/Accelerate"});
    for (std::size_t routine = 0; routine < names.size(); ++routine) {
      for (std::size_t variant = 0; variant < 3; ++variant) {
        const std::string name = "sdc"[variant] + std::string(names[routine][variant / 2]);
        void (*&function)() = functions[routine][variant];
        // SciPy's wheel has a prefix, and Apple's current interface a suffix.
        library.bind_if_present(function, ("scipy_" + name + "_").c_str());
        if (function == nullptr) library.bind_if_present(function, (name + "$NEWLAPACK").c_str());
        if (function == nullptr) library.bind(function, (name + "_").c_str());
      }
    }
  }

  std::array<Variants, names.size()> functions{};
};

}  // namespace

const Variants& variants_of(Routine routine) {
  const Api* api = Loaded<Api>::find();
  if (api == nullptr) {
    throw BackendError("linalg needs LAPACK, but " + Loaded<Api>::failure() +
                       ". Install the Python package scipy-openblas32, or the system's OpenBLAS.");
  }
  return api->functions[static_cast<std::size_t>(routine)];
}

}  // namespace ferrule::detail::lapack

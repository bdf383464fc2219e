#include "kernels/cpu/linalg/lapack.h"

#include <string>
#include <string_view>

#include "runtime/process/shared_library.h"

namespace ferrule::detail::lapack {
namespace {

/// In the order of `Routine`: the real name and the complex one.
constexpr std::array<std::array<std::string_view, 2>, 11> names{{{"getrf", "getrf"},
                                                                 {"getrs", "getrs"},

                                                                 {"potrf", "potrf"},
                                                                 {"geqrf", "geqrf"},
                                                                 {"orgqr", "ungqr"},
                                                                 {"gesdd", "gesdd"},
                                                                 {"syevd", "heevd"},
                                                                 {"geev", "geev"},
                                                                 {"gemv", "gemv"},
                                                                 {"trsv", "trsv"},
                                                                 {"trsm", "trsm"}}};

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
    for (const std::string prefix : {"scipy_", ""}) {
      if (set_threads != nullptr) break;
      library.bind_if_present(get_threads, (prefix + "openblas_get_num_threads").c_str());
      library.bind_if_present(set_threads, (prefix + "openblas_set_num_threads").c_str());
    }
  }

  std::array<Variants, names.size()> functions{};
  // Null unless it is OpenBLAS.
  int (*get_threads)() = nullptr;
  void (*set_threads)(int) = nullptr;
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

SingleThreaded::SingleThreaded() {
  const Api& api = Loaded<Api>::get();
  if (api.set_threads == nullptr) return;
  threads_ = api.get_threads();
  api.set_threads(1);
}

SingleThreaded::~SingleThreaded() {
  if (threads_ > 1) Loaded<Api>::find()->set_threads(threads_);
}

}  // namespace ferrule::detail::lapack

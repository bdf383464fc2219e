// The module `ferrule.core`.
#include <nanobind/stl/string_view.h>

#include <limits>
#include <numbers>

#include "bindings.h"
#include "ferrule/version.h"
#include "runtime.h"

NB_MODULE(core, m) {  // NOLINT(performance-unnecessary-value-param)
  using namespace ferrule::python;
  // The dtypes and the array class live as long as the process.
  nb::set_leak_warnings(false);
  m.doc() = "Lazy arrays and the ops on them, with MLX's names and signatures.";
  m.attr("__version__") = ferrule::mlx_version();
  m.attr("e") = std::numbers::e;
  m.attr("euler_gamma") = std::numbers::egamma;
  m.attr("inf") = std::numeric_limits<double>::infinity();
  m.attr("nan") = std::numeric_limits<double>::quiet_NaN();
  m.attr("newaxis") = nb::none();
  m.attr("pi") = std::numbers::pi;

  guard_fork_and_exit();
  bind_errors(m);
  bind_dtypes(m);
  bind_devices(m);
  bind_array(m);
  bind_host_access();
  bind_operators();
  bind_subscripts(m);
  bind_creation(m);
  bind_elementwise(m);
  bind_reductions(m);
  bind_shapes(m);
  bind_products(m);
  bind_ordering(m);
  bind_matrices(m);
  bind_counting(m);
  bind_convolutions(m);
  bind_quantized(m);
  bind_printing(m);
  bind_dlpack(m);
  bind_differentiation(m);
  bind_transforms(m);
  bind_compiling(m);
  bind_export(m);
  bind_activations(m);
  bind_config(m);
  bind_fft(m);
  bind_linalg(m);
  bind_random(m);
  bind_fast(m);
  bind_distributed(m);
  bind_files(m);
  bind_evaluation(m);
  bind_backends(m);
  bind_runtime(m);

  // importlib.util.find_spec refuses a loaded module that has no spec.
  const nb::object spec = nb::module_::import_("importlib.machinery").attr("ModuleSpec");
  for (const nb::handle member : nb::cast<nb::dict>(m.attr("__dict__")).values()) {
    if (PyModule_Check(member.ptr()))
      member.attr("__spec__") = spec(member.attr("__name__"), nb::none());
  }
}

// The custom kernels of the submodule `fast`.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <memory>

#include "array/from_python.h"
#include "ferrule/custom_kernel.h"
#include "ferrule/error.h"
#include "ferrule/transforms.h"
#include "transforms/trees.h"

namespace ferrule::python {
namespace {

using fast::KernelLanguage;
using Names = std::vector<std::string>;

Size3 size_from(const std::vector<std::int64_t>& sizes, const std::string& what) {
  const auto fits = [](std::int64_t size) { return size >= 0 && size <= UINT32_MAX; };
  if (sizes.size() != 3 || !std::all_of(sizes.begin(), sizes.end(), fits))
    throw InvalidArgument("The " + what + " must be three numbers from 0 to 2**32 - 1.");
  return {static_cast<std::uint32_t>(sizes[0]), static_cast<std::uint32_t>(sizes[1]),
          static_cast<std::uint32_t>(sizes[2])};
}

fast::KernelCall call_from(const nb::sequence& inputs, const nb::sequence& shapes,
                           const std::vector<Dtype>& dtypes, const std::vector<std::int64_t>& grid,
                           const std::vector<std::int64_t>& threadgroup,
                           std::optional<double> initial_value) {
  if (nb::len(shapes) != dtypes.size())
    throw InvalidArgument("A kernel needs as many output_shapes as output_dtypes.");
  fast::KernelCall call{
      {}, {}, size_from(grid, "grid"), size_from(threadgroup, "threadgroup"), {}, initial_value};
  for (const nb::handle input : inputs) call.inputs.push_back(to_array(input));
  for (const nb::handle shape : shapes)
    call.outputs.push_back({nb::cast<ShapeArgument>(shape), dtypes[call.outputs.size()]});
  return call;
}

fast::TemplateArgument template_argument(nb::handle pair) {
  if (nb::len(pair) == 2 && nb::isinstance<nb::str>(pair[0])) {
    auto name = nb::cast<std::string>(pair[0]);
    const nb::object value = pair[1];
    if (nb::isinstance<nb::bool_>(value)) return {name, nb::cast<bool>(value)};
    if (nb::isinstance<nb::int_>(value)) return {name, to_integer(value)};
    if (Dtype dtype{}; nb::try_cast(value, dtype)) return {name, dtype};
  }
  throw InvalidArgument("A template argument is a name and a bool, an int or a dtype.");
}

nb::object callable_for(fast::KernelSource source) {
  const bool is_metal = source.language == KernelLanguage::Metal;
  const auto run = [is_metal, kernel = fast::CustomKernel(std::move(source))](
                       const nb::sequence& inputs, const nb::sequence& shapes,
                       const std::vector<Dtype>& dtypes, const std::vector<std::int64_t>& grid,
                       const std::vector<std::int64_t>& threadgroup, nb::handle arguments,
                       std::optional<double> initial_value, bool verbose, StreamArgument s) {
    fast::KernelCall call = call_from(inputs, shapes, dtypes, grid, threadgroup, initial_value);
    if (!arguments.is_none()) {
      for (const nb::handle pair : arguments)
        call.template_arguments.push_back(template_argument(pair));
    }
    const StreamOrDevice where = s;
    const Backend backend = Device::get(where.device()).info().backend;
    if (verbose && (is_metal || backend != Backend::Cpu))
      nb::print(kernel.text(call, backend).c_str());
    return kernel(call, where);
  };
  return nb::cpp_function(run, nb::kw_only(), "inputs"_a, "output_shapes"_a, "output_dtypes"_a,
                          "grid"_a, "threadgroup"_a, "template"_a = nb::none(),
                          "init_value"_a = nb::none(), "verbose"_a = false, stream_keyword(),
                          "Gives the kernel's outputs, as a list. The grid is in threads.");
}

nb::object portable_kernel(const std::string& name, const Names& inputs, const Names& outputs,
                           const std::string& body, const std::string& header,
                           const std::string& shared, const std::optional<nb::callable>& on_cpu,
                           const std::optional<nb::callable>& vjp) {
  fast::KernelSource source{KernelLanguage::Portable, name, inputs, outputs, body, header, shared};
  if (on_cpu) {
    source.cpu = [function = shared_under_gil(*on_cpu)](const Arrays& arrays) {
      return only_arrays_in(call_python(*function, *nb::cast(arrays)), "kernel: the result of cpu");
    };
  }
  if (vjp) {
    source.rules.vjp = [function = shared_under_gil(*vjp)](
                           const Arrays& primals, const Arrays& cotangents, const Arrays& results) {
      return only_arrays_in(call_python(*function, primals, cotangents, results),
                            "kernel: the result of vjp");
    };
  }
  return callable_for(std::move(source));
}

Arrays precompiled(const std::string& name, const nb::bytes& image, const nb::sequence& inputs,
                   const nb::sequence& shapes, const std::vector<Dtype>& dtypes,
                   const nb::sequence& numbers, const std::vector<std::int64_t>& grid,
                   const std::vector<std::int64_t>& threadgroup, std::uint32_t shared_bytes,
                   std::optional<double> initial_value, bool /*ensure_row_contiguous*/,
                   StreamArgument s) {
  std::vector<std::variant<bool, std::int32_t, float>> scalars;
  for (const nb::handle number : numbers) {
    if (nb::isinstance<nb::bool_>(number)) {
      scalars.emplace_back(nb::cast<bool>(number));
    } else if (nb::isinstance<nb::float_>(number)) {
      scalars.emplace_back(static_cast<float>(nb::cast<double>(number)));
    } else if (std::int32_t integer = 0; nb::try_cast(number, integer)) {
      scalars.emplace_back(integer);
    } else {
      throw InvalidArgument(
          "precompiled_cuda_kernel: a scalar is a bool, a float, or an int of 32 bits.");
    }
  }
  return fast::precompiled_cuda_kernel(
      name, {image.c_str(), image.size()},
      call_from(inputs, shapes, dtypes, grid, threadgroup, initial_value), scalars, shared_bytes,
      s);
}

}  // namespace

void bind_custom_kernels(nb::module_& m) {
  m.def("kernel", &portable_kernel, "name"_a, "input_names"_a, "output_names"_a, "source"_a,
        "header"_a = "", nb::kw_only(), "shared"_a = "", "cpu"_a = nb::none(), "vjp"_a = nb::none(),
        "A kernel for CUDA and Metal alike, from the body of its function.\n\n"
        "`shared` declares the members of the threadgroup's `memory`. `cpu(*inputs)` computes the "
        "same from other ops: it runs on the CPU, and gives the derivatives "
        "unless there is a `vjp(inputs, cotangents, outputs)`.");
  m.def(
      "cuda_kernel",
      [](const std::string& name, const Names& inputs, const Names& outputs,
         const std::string& body, const std::string& header, bool /*ensure_row_contiguous*/,
         std::uint32_t shared_bytes) {
        return callable_for(
            {KernelLanguage::Cuda, name, inputs, outputs, body, header, "", shared_bytes});
      },
      "name"_a, "input_names"_a, "output_names"_a, "source"_a, "header"_a = "",
      "ensure_row_contiguous"_a = true, "shared_memory"_a = 0,
      "A kernel from the body of a function in CUDA. Its inputs are always row-major.");
  m.def(
      "metal_kernel",
      [](const std::string& name, const Names& inputs, const Names& outputs,
         const std::string& body, const std::string& header, bool /*ensure_row_contiguous*/,
         bool atomic_outputs, nb::handle /*options*/) {
        return callable_for(
            {KernelLanguage::Metal, name, inputs, outputs, body, header, "", 0, atomic_outputs});
      },
      "name"_a, "input_names"_a, "output_names"_a, "source"_a, "header"_a = "",
      "ensure_row_contiguous"_a = true, "atomic_outputs"_a = false,
      "compile_options"_a = nb::none(),
      "A kernel from the body of a function in Metal. It runs on CUDA too, and on the CPU if there "
      "is a C++ compiler. Its inputs are always row-major, and its maths always safe.");
  m.def("precompiled_cuda_kernel", &precompiled, nb::kw_only(), "name"_a, "compiled_source"_a,
        "inputs"_a, "output_shapes"_a, "output_dtypes"_a, "scalars"_a, "grid"_a, "threadgroup"_a,
        "shared_memory"_a = 0, "init_value"_a = nb::none(), "ensure_row_contiguous"_a = false,
        stream_keyword(),
        "Runs an entry point of PTX or a cubin, which takes the inputs, the outputs and then the "
        "scalars.");
}

}  // namespace ferrule::python

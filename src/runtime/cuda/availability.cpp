// The functions of ferrule/cuda.h.
#include <fmt/format.h>

#include <charconv>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "ferrule/cuda.h"
#include "ferrule/device.h"
#include "runtime/compile/library.h"
#include "runtime/cuda/blas_api.h"
#include "runtime/cuda/compiler.h"
#include "runtime/cuda/device_facts.h"
#include "runtime/cuda/dnn_api.h"
#include "runtime/cuda/driver_api.h"
#include "runtime/cuda/fft_api.h"
#include "runtime/cuda/solver_api.h"
#include "runtime/cuda_survey.h"
#include "runtime/driver.h"
#include "runtime/process/shared_library.h"

namespace ferrule::cuda {

using namespace detail::cuda;
using detail::Loaded;

namespace {

std::string version_of(const DriverApi& driver) {
  return fmt::format("CUDA {}.{}", driver.version / 1000, driver.version % 1000 / 10);
}
std::string version_of(const CompilerApi& compiler) {
  return fmt::format("{}.{}", compiler.major, compiler.minor);
}
std::string version_of(const BlasApi& blas) {
  return fmt::format("{}.{}.{}", blas.version / 10000, blas.version / 100 % 100,
                     blas.version % 100);
}

std::string version_of(const DnnApi& dnn) {
  return fmt::format("{}.{}.{}", dnn.version / 10000, dnn.version / 100 % 100, dnn.version % 100);
}
/// cuFFT's and cuSOLVER's.
template <typename Api>
std::string version_of(const Api& library) {
  return fmt::format("{}.{}.{}", library.version / 1000, library.version / 100 % 10,
                     library.version % 100);
}

template <typename Api>
LibraryStatus status_of(const char* name) {
  const Api* library = Loaded<Api>::find();
  if (library == nullptr) return {name, false, Loaded<Api>::failure()};
  return {name, true, fmt::format("{}, {}", version_of(*library), library->path)};
}

int visible_devices() {
  int count = 0;
  return api().cuDeviceGetCount(&count) == CUresult::Success ? count : 0;
}

int parse_generation(std::string_view architecture) {
  int generation = 0;
  if (architecture.starts_with("sm_")) {
    const char* end = architecture.data() + architecture.size();
    const auto parsed = std::from_chars(architecture.data() + 3, end, generation);
    if (parsed.ptr == end && generation > 0) return generation;
  }
  throw InvalidArgument(
      fmt::format("'{}' is not a CUDA architecture: write it as in sm_90.", architecture));
}

}  // namespace

bool is_available() { return unavailable_reason().empty(); }

std::string unavailable_reason() {
  if (is_forked_child()) return std::string(forked_child_reason);
  const DriverApi* driver = Loaded<DriverApi>::find();
  if (driver == nullptr) return "no usable NVIDIA driver: " + Loaded<DriverApi>::failure();
  if (driver->initialized != CUresult::Success && driver->initialized != CUresult::NoDevice) {
    return "the NVIDIA driver does not start: " + describe(driver->initialized);
  }
  const int count = visible_devices();
  if (count == 0) return "the NVIDIA driver sees no GPU";
  for (int index = 0; index < count; ++index) {
    if (detail::cuda_unsupported_reason(index).empty()) return {};
  }
  return detail::cuda_unsupported_reason(0);
}

std::vector<LibraryStatus> libraries() {
  return {status_of<DriverApi>("driver"), status_of<CompilerApi>("NVRTC"),
          status_of<BlasApi>("cuBLASLt"), status_of<DnnApi>("cuDNN"),
          status_of<FftApi>("cuFFT"),     status_of<SolverApi>("cuSOLVER")};
}

void add_library_directory(const std::string& directory) {
  detail::add_search_directory(directory);
}

void synchronize_context(DeviceId device) {
  const ContextScope scope(static_cast<CUcontext>(Device::get(device).native_handle()));
  check(api().cuCtxSynchronize(), "wait for the GPU");
}

std::size_t precompile_library(const std::filesystem::path& folder, std::string_view architecture) {
  const int generation = parse_generation(architecture);
  const std::vector<detail::LibraryKernel> kernels = detail::gpu_library_kernels();
  for (const detail::LibraryKernel& kernel : kernels) {
    const auto source = detail::gpu_library_source(Backend::Cuda, kernel.name, kernel.constants);
    compile_into(folder, kernel.name, source.value().text, generation);
  }
  return kernels.size();
}

}  // namespace ferrule::cuda

int ferrule::detail::cuda_device_count() {
  return ferrule::cuda::is_available() ? ferrule::cuda::visible_devices() : 0;
}

bool ferrule::detail::has_nvidia_gpu() {
  namespace fs = std::filesystem;
  const char* const visible = std::getenv("CUDA_VISIBLE_DEVICES");
  const bool is_hidden = visible != nullptr && (visible[0] == '\0' || visible[0] == '-');
  if (is_hidden || cuda::is_forked_child()) return false;
  if (const cuda::DriverApi* driver = Loaded<cuda::DriverApi>::find())
    return driver->initialized != cuda::CUresult::NoDevice;
  // One that is too old. Under WSL and on Jetson, the bus does not show the GPU.
  if (Loaded<cuda::DriverApi>::failure().find("supports CUDA") != std::string::npos) return true;
  std::error_code no_bus;
  for (const fs::directory_entry& device : fs::directory_iterator("/sys/bus/pci/devices", no_bus)) {
    std::string vendor;
    std::string kind;
    std::ifstream(device.path() / "vendor") >> vendor;
    std::ifstream(device.path() / "class") >> kind;
    if (vendor == "0x10de" && kind.starts_with("0x03")) return true;  // A display controller.
  }
  return false;
}

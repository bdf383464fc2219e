#include "runtime/cuda/compiler.h"

#include <dlfcn.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <chrono>
#include <memory>
#include <optional>
#include <utility>

#include "base/environment.h"
#include "ferrule/error.h"
#include "runtime/compile/disk_cache.h"
#include "runtime/cuda/driver_api.h"
#include "runtime/cuda/posing.h"
#include "runtime/process/shared_library.h"

namespace ferrule::detail::cuda {

namespace {

const CompilerApi& nvrtc() { return Loaded<CompilerApi>::get(); }

bool makes_cubin(int generation) {
  return target_generation(generation) == generation && !posed_generation();
}

std::vector<std::string> options_for(int generation) {
  const int target = target_generation(generation);
  if (target == 0) {
    throw PipelineError(fmt::format("NVRTC {}.{} cannot compile for sm_{}: its oldest is sm_{}.",
                                    nvrtc().major, nvrtc().minor, generation,
                                    nvrtc().generations.front()));
  }
  // Only sm_90a has wgmma.
  std::vector<std::string> options{
      fmt::format("--gpu-architecture={}_{}{}", makes_cubin(generation) ? "sm" : "compute", target,
                  generation == 90 && target == 90 ? "a" : ""),
      "--std=c++17",
      "-default-device",  // Without it, a generic lambda counts as host code.
      "--fmad=false",
      "--ftz=false",
      "--prec-div=true",
      "--prec-sqrt=true"};
  if (std::pair(nvrtc().major, nvrtc().minor) >= std::pair(12, 4)) {
    options.emplace_back("--minimal");
  }
  return options;
}

std::string cache_key(const std::string& source, int generation) {
  return fmt::format("NVRTC {}.{} {}\n{}", nvrtc().major, nvrtc().minor,
                     fmt::join(options_for(generation), " "), source);
}

class Compilation {
 public:
  Compilation(const std::string& name, const std::string& source) : name_(name) {
    check(nvrtc().nvrtcCreateProgram(&program_, source.c_str(), "source", 0, nullptr, nullptr));
  }
  Compilation(const Compilation&) = delete;
  Compilation& operator=(const Compilation&) = delete;
  ~Compilation() { Loaded<CompilerApi>::find()->nvrtcDestroyProgram(&program_); }

  std::string run(int generation) {
    const std::vector<std::string> options = options_for(generation);
    std::vector<const char*> pointers;
    pointers.reserve(options.size());
    for (const std::string& option : options) pointers.push_back(option.c_str());
    const int status =
        nvrtc().nvrtcCompileProgram(program_, static_cast<int>(pointers.size()), pointers.data());
    if (status != 0) {
      const std::string log = fetch(nvrtc().nvrtcGetProgramLogSize, nvrtc().nvrtcGetProgramLog);
      throw PipelineError(fmt::format("The kernel '{}' does not compile ({}):\n{}", name_,
                                      nvrtc().nvrtcGetErrorString(status), log.c_str()));
    }
    return makes_cubin(generation) ? fetch(nvrtc().nvrtcGetCUBINSize, nvrtc().nvrtcGetCUBIN)
                                   : fetch(nvrtc().nvrtcGetPTXSize, nvrtc().nvrtcGetPTX);
  }

 private:
  void check(int status) const {
    if (status == 0) return;
    throw PipelineError(fmt::format("NVRTC failed on the kernel '{}': {}", name_,
                                    nvrtc().nvrtcGetErrorString(status)));
  }

  std::string fetch(int (*size_of)(nvrtcProgram, std::size_t*),
                    int (*contents_of)(nvrtcProgram, char*)) const {
    std::size_t size_bytes = 0;
    check(size_of(program_, &size_bytes));
    std::string bytes(size_bytes, '\0');
    check(contents_of(program_, bytes.data()));
    return bytes;
  }

  const std::string& name_;
  nvrtcProgram program_ = nullptr;
};

// Null if there is nowhere to keep one. It follows the variable, should the program change that.
std::shared_ptr<DiskCache> user_cache() {
  struct Current {
    std::mutex mutex;
    std::optional<std::filesystem::path> folder;
    std::shared_ptr<DiskCache> cache;
  };
  static auto* const current = new Current;
  const std::lock_guard lock(current->mutex);
  if (auto folder = kernel_cache_folder(); folder != current->folder) {
    current->cache = folder ? std::make_shared<DiskCache>(*folder) : nullptr;
    current->folder = std::move(folder);
  }
  return current->cache;
}

}  // namespace

CompilerApi::CompilerApi() {
  const SharedLibrary library(toolkit_library_names("nvrtc"));
  const std::filesystem::path file = library.path("nvrtcVersion");
  path = file;
  library.bind(nvrtcGetErrorString, "nvrtcGetErrorString");
  library.bind(nvrtcCreateProgram, "nvrtcCreateProgram");
  library.bind(nvrtcDestroyProgram, "nvrtcDestroyProgram");
  library.bind(nvrtcCompileProgram, "nvrtcCompileProgram");
  library.bind(nvrtcGetProgramLogSize, "nvrtcGetProgramLogSize");
  library.bind(nvrtcGetProgramLog, "nvrtcGetProgramLog");
  library.bind(nvrtcGetCUBINSize, "nvrtcGetCUBINSize");
  library.bind(nvrtcGetCUBIN, "nvrtcGetCUBIN");
  library.bind(nvrtcGetPTXSize, "nvrtcGetPTXSize");
  library.bind(nvrtcGetPTX, "nvrtcGetPTX");

  int (*version)(int*, int*) = nullptr;
  int (*count_generations)(int*) = nullptr;
  int (*list_generations)(int*) = nullptr;
  library.bind(version, "nvrtcVersion");
  library.bind(count_generations, "nvrtcGetNumSupportedArchs");
  library.bind(list_generations, "nvrtcGetSupportedArchs");
  int count = 0;
  if (version(&major, &minor) != 0 || count_generations(&count) != 0 || count <= 0) {
    throw BackendError(fmt::format("{} does not work", path));
  }
  generations.resize(count);
  list_generations(generations.data());
  std::sort(generations.begin(), generations.end());

  // NVRTC opens this by its bare name, which fails in a folder that the loader does not search.
  const auto builtins =
      file.parent_path() / fmt::format("libnvrtc-builtins.so.{}.{}", major, minor);
  dlopen(builtins.c_str(), RTLD_LAZY | RTLD_LOCAL);
}

int target_generation(int generation) {
  const std::vector<int>& known = nvrtc().generations;
  const auto newer = std::upper_bound(known.begin(), known.end(), generation);
  return newer == known.begin() ? 0 : *std::prev(newer);
}

std::string compile(const std::string& name, const std::string& source, int generation) {
  const auto start = std::chrono::steady_clock::now();
  std::string image = Compilation(name, source).run(generation);
  const std::chrono::duration<double, std::milli> took = std::chrono::steady_clock::now() - start;
  debug_log(fmt::format("compiled {} for sm_{} in {:.0f} ms", name, generation, took.count()));
  return image;
}

std::string compile_cached(const std::string& name, const std::string& source, int generation) {
  const std::string key = cache_key(source, generation);
  if (const auto library = kernel_library_folder()) {
    if (auto image = DiskCache(*library).peek(key)) return std::move(*image);
  }
  const std::shared_ptr<DiskCache> cache = user_cache();
  if (cache) {
    if (auto image = cache->find(key)) return std::move(*image);
  }
  std::string image = compile(name, source, generation);
  if (cache) cache->store(key, image);
  return image;
}

void compile_into(const std::filesystem::path& folder, const std::string& name,
                  const std::string& source, int generation) {
  const std::string key = cache_key(source, generation);
  DiskCache library(folder);
  if (library.peek(key) || library.store(key, compile(name, source, generation))) return;
  throw IoError(fmt::format("Cannot write the kernel library to {}.", folder.string()));
}

}  // namespace ferrule::detail::cuda

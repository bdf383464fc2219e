#include "custom/host/host_compiler.h"

#include <dlfcn.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <system_error>
#include <vector>

#include "base/environment.h"
#include "base/recent_cache.h"
#include "custom/host/subprocess.h"
#include "custom/host/threadgroup.h"
#include "ferrule/error.h"
#include "runtime/compile/digest.h"
#include "runtime/compile/disk_cache.h"

namespace ferrule::detail {
namespace {

namespace fs = std::filesystem;

/// A new folder that only the user can enter, and that goes with all that it holds.
class PrivateFolder {
 public:
  PrivateFolder() {
    std::string name = fs::path(environment_text("TMPDIR").value_or("/tmp")) / "ferrule-XXXXXX";
    if (mkdtemp(name.data()) == nullptr)
      throw IoError(fmt::format("Cannot make the folder {} for a kernel: {}.", name,
                                std::generic_category().message(errno)));
    path_ = fs::absolute(name);
  }
  PrivateFolder(const PrivateFolder&) = delete;
  PrivateFolder& operator=(const PrivateFolder&) = delete;
  ~PrivateFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  [[nodiscard]] const fs::path& path() const { return path_; }

  fs::path write(std::string_view name, std::string_view contents) const {
    fs::path file = path_ / name;
    if (!(std::ofstream(file, std::ios::binary) << contents << std::flush))
      throw IoError(fmt::format("Cannot write {}.", file.string()));
    return file;
  }

 private:
  fs::path path_;
};

struct Compiler {
  std::vector<std::string> command;
  std::string identity;  ///< It differs with the version, the options and the processor's features.
};

Compiler ask_compiler(const std::string& program) {
#ifdef __aarch64__
  std::vector<std::string> command{program, "-mcpu=native"};
#else
  std::vector<std::string> command{program, "-march=native"};
#endif
  const PrivateFolder folder;
  std::vector<std::string> question = command;
  question.insert(question.end(), {"-dM", "-E", "-x", "c++", "/dev/null"});
  run_program(question, folder.path() / "log");
  const std::string macros = file_contents(folder.path() / "log");
  if (macros.find("__GNUC__") == std::string::npos)
    throw std::system_error(ENOEXEC, std::generic_category(), program + " " + macros);

  // Metal's kernels pun types and overflow integers freely.
  command.insert(command.end(),
                 {"-std=c++17", "-O3", "-shared", "-fPIC", "-fvisibility=hidden", "-w",
                  "-Wfatal-errors", "-fno-exceptions", "-fno-rtti", "-fno-strict-aliasing",
                  "-fwrapv", "-fsigned-char", "-ffp-contract=off", "-fno-math-errno",
                  "-fno-trapping-math", "-fno-stack-protector", "-fstack-usage"});
  if (macros.find("__clang__") != std::string::npos) {
    command.insert(command.end(), {"-fno-caret-diagnostics", "-Wno-c++11-narrowing"});
  } else {  // It would quote the line from any file that has the kernel's name.
    command.insert(command.end(), {"-fno-diagnostics-show-caret", "-fno-gnu-unique"});
  }
  std::string identity = fmt::format("{} {}", digest(macros), fmt::join(command, " "));
  return {std::move(command), std::move(identity)};
}

Compiler system_compiler() {
  static const auto& found = *new RecentCache<std::string, Compiler>(4);
  std::vector<std::string> programs{"c++", "g++", "clang++"};
  if (const auto chosen = environment_text("FERRULE_CXX")) programs = {*chosen};
  for (const std::string& program : programs) {
    if (auto known = found.find(program)) return std::move(*known);
  }
  std::vector<std::string> reasons;
  for (const std::string& program : programs) {
    try {
      Compiler compiler = ask_compiler(program);
      return found.get(program, [&] { return std::move(compiler); });
    } catch (const std::system_error& error) {
      reasons.emplace_back(error.what());
    }
  }
  throw BackendError(fmt::format(
      "A Metal kernel needs a C++ compiler to run on the CPU, and none works ({}). Install g++ or "
      "clang, or name one in FERRULE_CXX.",
      fmt::join(reasons, "; ")));
}

/// Null unless the folder is the user's alone, as whoever can write there can run code here.
std::shared_ptr<DiskCache> private_cache() {
  static const auto& caches = *new RecentCache<fs::path, std::shared_ptr<DiskCache>>(1);
  const std::optional<fs::path> parent = kernel_cache_folder();
  if (!parent) return nullptr;
  const fs::path folder = *parent / fmt::format("cpu-{}", geteuid());
  std::error_code ignored;
  fs::create_directories(*parent, ignored);
  mkdir(folder.c_str(), S_IRWXU);
  struct stat status {};
  if (lstat(folder.c_str(), &status) != 0 || !S_ISDIR(status.st_mode) ||
      status.st_uid != geteuid() || (status.st_mode & (S_IWGRP | S_IWOTH)) != 0)
    return nullptr;
  return caches.get(folder, [&] { return std::make_shared<DiskCache>(folder, 128 * mebibyte); });
}

/// Of all the functions together, from the compiler's lines of a name, a size and a kind. Metal has
/// no recursion, so that bounds the stack.
std::size_t frame_bytes(const fs::path& folder) {
  std::size_t total = 0;
  for (const fs::path& file : fs::directory_iterator(folder)) {
    if (file.extension() != ".su") continue;
    std::istringstream lines(file_contents(file));
    for (std::string line; std::getline(lines, line);)
      total += std::strtoull(line.c_str() + (line.find('\t') + 1), nullptr, 10);
  }
  return total;
}

std::string compile(const Compiler& compiler, const std::string& name, const std::string& source) {
  const auto start = std::chrono::steady_clock::now();
  const PrivateFolder folder;
  const fs::path library = folder.path() / "kernel.so";
  std::vector<std::string> command = compiler.command;
  command.insert(command.end(), {folder.write("kernel.cpp", source), "-o", library});
  if (!run_program(command, folder.path() / "log") || !fs::exists(library))
    throw PipelineError(fmt::format("The kernel '{}' does not compile:\n{}", name,
                                    file_contents(folder.path() / "log")));
  if (const std::size_t bytes = frame_bytes(folder.path()); bytes > Threadgroup::most_frame_bytes)
    throw PipelineError(fmt::format(
        "Each thread of the kernel '{}' has {} bytes of variables, but may have only {}.", name,
        bytes, Threadgroup::most_frame_bytes));
  const std::chrono::duration<double, std::milli> took = std::chrono::steady_clock::now() - start;
  debug_log(fmt::format("compiled {} for the CPU in {:.0f} ms", name, took.count()));
  return file_contents(library);
}

std::shared_ptr<void> load(const std::string& entry_point, const std::string& image) {
  const PrivateFolder folder;
  void* const library = dlopen(folder.write(entry_point.substr(0, 200), image).c_str(), RTLD_NOW);
  void* const function = library != nullptr ? dlsym(library, entry_point.c_str()) : nullptr;
  if (function == nullptr)
    throw PipelineError(fmt::format(
        "The kernel '{}' does not load: {}. TMPDIR must be a folder whose files may be run.",
        entry_point, dlerror()));
  return {function, [library](void*) { dlclose(library); }};
}

}  // namespace

std::shared_ptr<void> compile_for_host(const std::string& entry_point, const std::string& source) {
  const Compiler compiler = system_compiler();
  const std::string key = compiler.identity + "\n" + digest(source);
  const std::shared_ptr<DiskCache> cache = private_cache();
  std::optional<std::string> image = cache ? cache->find(key) : std::nullopt;
  if (!image) {
    image = compile(compiler, entry_point, source);
    if (cache) cache->store(key, *image);
  }
  return load(entry_point, *image);
}

}  // namespace ferrule::detail

#include "compiler.h"

#include <dlfcn.h>
#include <fmt/format.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <set>
#include <sstream>
#include <vector>

#include "custom/host/subprocess.h"
#include "state.h"

namespace stand_in {
namespace {

namespace fs = std::filesystem;

using ferrule::detail::file_contents;

/// All the headers of the language, as a changed one outdates every module.
const std::string& headers() {
  static const auto* const text = [] {
    auto* all = new std::string;
    for (const fs::path& path :
         std::set<fs::path>(fs::recursive_directory_iterator(STAND_IN_HEADERS), {})) {
      if (fs::is_regular_file(path)) *all += file_contents(path);
    }
    return all;
  }();
  return *text;
}

/// The words of `options` have no blanks in them, but `paths` may.
bool run(const std::string& options, const std::vector<std::string>& paths,
         const std::string& log) {
  std::istringstream stream(options);
  std::vector<std::string> words(std::istream_iterator<std::string>(stream), {});
  words.insert(words.end(), paths.begin(), paths.end());
  std::string search_path = "PATH=" + environment("PATH");
  char* variables[] = {search_path.data(), nullptr};
  try {
    return ferrule::detail::run_program(words, log, variables);
  } catch (const std::system_error&) {
    broken_rule("cannot run " + words[0]);
  }
}

// C++ for OpenCL has address spaces, and can be denied double. The kernel's address sanitizer is
// only a way to have a function called at each access to memory.
constexpr auto compile_options =
    "clang -x clcpp -cl-std=clc++1.0 -cl-no-stdinc -Xclang -cl-ext=-cl_khr_fp64 -nostdinc -c -fPIC "
    "-O1 -march=native -ffp-contract=off "
    "-fno-math-errno -Wno-unknown-pragmas -Werror=unknown-attributes -include metal_language "
    "-fsanitize=kernel-address -mllvm -asan-instrumentation-with-call-threshold=0 "
    "-mllvm -asan-stack=0 -mllvm -asan-globals=0 -mllvm "
    "-asan-memory-access-callback-prefix=stand_in_";
constexpr auto link_options = "ld -shared -s -Bsymbolic --wrap=memcpy --wrap=memmove --wrap=memset";

}  // namespace

Compiled compile(const std::string& text, unsigned long language_version) {
  const std::string options = fmt::format("{} -D__METAL_VERSION__={}{}0", compile_options,
                                          language_version >> 16, language_version & 0xffff);
  const fs::path folder = environment("STAND_IN_CACHE", STAND_IN_DEFAULT_CACHE);
  const std::string stem =
      folder /
      fmt::format("{:016x}", std::hash<std::string>()(headers() + options + link_options + text));
  Compiled result;
  if (!fs::exists(stem + ".so")) {
    fs::create_directories(folder);
    const std::string own = fmt::format("{}-{}", stem, gettid());
    std::ofstream(own + ".metal") << text;
    const bool built =
        run(options, {"-I", STAND_IN_HEADERS, own + ".metal", "-o", own + ".o"}, own + ".log") &&
        run(link_options, {own + ".o", "-o", own + ".so"}, own + ".log");
    result.messages = file_contents(own + ".log");
    fs::remove(own + ".log");
    fs::remove(own + ".o");
    fs::rename(own + ".metal", stem + (built ? ".metal" : ".failed"));
    if (!built) return result;
    fs::rename(own + ".so", stem + ".so");
  }
  result.module = dlopen((stem + ".so").c_str(), RTLD_NOW | RTLD_LOCAL);
  if (result.module == nullptr) result.messages = dlerror();
  return result;
}

}  // namespace stand_in

// Inlining headers, the compiler's errors, and compiling through the caches.
#include <doctest/doctest.h>

#include <fstream>

#include "ferrule/cuda.h"
#include "ferrule/error.h"
#include "gpu/needs.h"
#include "gpu/scratch.h"
#include "kernels/gpu/codegen/headers.h"
#include "kernels/launches/rope.h"
#include "runtime/compile/library.h"

namespace ferrule::detail::testing {
namespace {

constexpr int generation = 90;

int occurrences(const std::string& text, std::string_view part) {
  int count = 0;
  for (auto at = text.find(part); at != std::string::npos; at = text.find(part, at + 1)) ++count;
  return count;
}

std::string inlined(const std::string& source) { return inline_gpu_headers(Backend::Cuda, source); }

std::string compile_error(const std::string& source) {
  try {
    cuda::compile("broken", inlined(source), generation);
  } catch (const PipelineError& error) {
    return error.what();
  }
  return "";
}

std::string library_source(const char* name, const Constants& constants = {}) {
  return gpu_library_source(Backend::Cuda, name, constants).value().text;
}

}  // namespace

TEST_CASE("gpu headers: each is inlined once, however it is reached") {
  const std::string text = inlined(
      "#include \"ferrule/gpu/vector.h\"\n"
      "  #  include \"ferrule/gpu/types.h\"  // Again.\r\n"
      "// #include \"ferrule/gpu/rope.h\"\n"
      "#include \"ferrule/gpu/walk.h\"");
  CHECK(occurrences(text, "struct Float16 {") == 1);
  CHECK(occurrences(text, "Offset flat_thread_index(") == 1);
  CHECK(occurrences(text, "RopeLaunch") == 0);
  CHECK(occurrences(text, "#include") == 1);
  CHECK(inlined(text) == text);
  CHECK(inlined("").empty());
}

TEST_CASE("gpu headers: each compiles alone, and a user's kernel can call them" * needs_nvrtc()) {
  for (const EmbeddedHeader& header : embedded_gpu_headers()) {
    const std::string name(header.name);
    if (name != "types.h" && !header.path.starts_with("metal/") && !name.starts_with("msl_"))
      CHECK(compile_error("#include \"ferrule/gpu/" + name + "\"") == std::string());
  }
  CHECK(compile_error("#include \"ferrule/gpu/vector.h\"\n"
                      "using namespace ferrule::shader;\n"
                      "extern \"C\" __global__ void twice(BFloat16* x) {\n"
                      "  *x = narrow<BFloat16>(2 * widen(*x));\n"
                      "}\n")
            .empty());
}

TEST_CASE("gpu compiler: an error has the kernel's name, and the line of the user's source" *
          needs_nvrtc()) {
  const std::string message = compile_error("\n#include \"ferrule/gpu/rows.h\"\n\nint x = oops;\n");
  CHECK(occurrences(message, "'broken'") == 1);
  CHECK(occurrences(message, "source(4): error: identifier \"oops\"") == 1);
  CHECK(occurrences(compile_error("#include \"ferrule/gpu/absent.h\"\n"), "absent.h") > 0);
}

TEST_CASE("gpu compiler: a GPU that is newer than NVRTC gets PTX, and an older one an error" *
          needs_nvrtc()) {
  const std::string source = library_source("add_float32");
  CHECK(cuda::compile("add_float32", source, generation).starts_with("\177ELF"));
  CHECK(occurrences(cuda::compile("add_float32", source, 990), ".entry add_float32") == 1);
  CHECK_THROWS_AS(cuda::compile("add_float32", source, 20), PipelineError);
}

TEST_CASE("gpu compiler: products and sums are not contracted" * needs_nvrtc()) {
  const std::string ptx =
      cuda::compile("scale_float32", library_source("scale_float32", {{0, true}}), 990);
  CHECK(occurrences(ptx, "mul.rn.f32") == 1);
  CHECK(occurrences(ptx, "add.rn.f32") == 1);
}

TEST_CASE("gpu compiler: the cache is keyed by source and architecture, and mends itself" *
          needs_nvrtc()) {
  const ScratchFolder folder;
  const ScopedVariable cache("FERRULE_CACHE_DIR", folder.path());
  const std::string source = library_source("fill_uint32");
  const std::string image = cuda::compile_cached("fill_uint32", source, generation);
  const std::filesystem::path entry = folder.files().at(0);
  const auto size_bytes = std::filesystem::file_size(entry);
  CHECK(cuda::compile_cached("fill_uint32", source, generation) == image);
  CHECK(folder.files().size() == 1);

  std::ofstream(entry) << "damaged";
  CHECK(cuda::compile_cached("fill_uint32", source, generation) == image);
  CHECK(std::filesystem::file_size(entry) == size_bytes);

  CHECK(cuda::compile_cached("fill_uint32", source, 80) != image);
  cuda::compile_cached("fill_uint32", source + " ", generation);
  CHECK(folder.files().size() == 3);
}

TEST_CASE("gpu compiler: a precompiled library is looked in first" * needs_nvrtc()) {
  const ScratchFolder library;
  const ScratchFolder folder;
  const std::size_t count = ferrule::cuda::precompile_library(library.path(), "sm_90");
  CHECK(library.files().size() == count);
  CHECK_THROWS_AS(ferrule::cuda::precompile_library(library.path(), "sm_"), InvalidArgument);
  CHECK_THROWS_AS(ferrule::cuda::precompile_library(library.files()[0], "sm_90"), IoError);

  const ScopedVariable cache("FERRULE_CACHE_DIR", folder.path());
  const ScopedVariable present("FERRULE_KERNEL_LIBRARY", library.path());
  const std::string source = library_source("scale_float32", {{1, 3}});
  CHECK(cuda::compile_cached("scale_float32", source, generation) ==
        cuda::compile("scale_float32", source, generation));
  CHECK(folder.files().empty());

  const ScopedVariable absent("FERRULE_KERNEL_LIBRARY", library.path() / "absent");
  CHECK_THROWS_AS(cuda::compile_cached("scale_float32", source, generation), LibraryError);
}

TEST_CASE("gpu library: unknown names and constants are refused") {
  CHECK_FALSE(gpu_library_source(Backend::Cuda, "absent", {}));
  CHECK_THROWS_AS(library_source("fill_uint32", {{0, true}}), InvalidArgument);
  for (const Constant& wrong : Constants{{0, 1}, {1, true}, {1, -1}, {1, 17}, {2, 0}}) {
    CHECK_THROWS_AS(library_source("scale_float32", {wrong}), InvalidArgument);
  }
}

}  // namespace ferrule::detail::testing

// Source to machine code, by NVRTC and through the disk cache. None of it needs a GPU.
#pragma once

#include <cstddef>
#include <filesystem>
#include <string>
#include <vector>

namespace ferrule::detail::cuda {

/// Get it from `Loaded<CompilerApi>`. Each function returns 0 on success.
struct CompilerApi {
  using Program = struct OpaqueProgram*;

  CompilerApi();

  int major = 0;
  int minor = 0;
  std::string path;
  std::vector<int> generations;  ///< Those that it can compile for, ascending.

  const char* (*error_string)(int);
  int (*create)(Program*, const char*, const char*, int, const char* const*, const char* const*);
  int (*destroy)(Program*);
  int (*compile)(Program, int, const char* const*);
  int (*log_size)(Program, std::size_t*);
  int (*log)(Program, char*);
  int (*cubin_size)(Program, std::size_t*);
  int (*cubin)(Program, char*);
  int (*ptx_size)(Program, std::size_t*);
  int (*ptx)(Program, char*);
};

/// The newest generation that NVRTC knows and that a GPU of `generation` can run; 0 if none.
int target_generation(int generation);

/// A cubin, or PTX for a GPU that is newer than NVRTC. `name` is for messages. Throws
/// PipelineError.
std::string compile(const std::string& name, const std::string& source, int generation);

/// The same, from the precompiled library or the disk cache where it is there.
std::string compile_cached(const std::string& name, const std::string& source, int generation);

/// Compiles into a folder that FERRULE_KERNEL_LIBRARY can name. Throws IoError too.
void compile_into(const std::filesystem::path& folder, const std::string& name,
                  const std::string& source, int generation);

}  // namespace ferrule::detail::cuda

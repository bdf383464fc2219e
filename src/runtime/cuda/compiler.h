// Source to machine code, by NVRTC and through the disk cache. None of it needs a GPU.
#pragma once

#include <cstddef>
#include <filesystem>
#include <string>
#include <vector>

namespace ferrule::detail::cuda {

using nvrtcProgram = struct nvrtcProgramOpaque*;

/// Get it from `Loaded<CompilerApi>`. Each function returns 0 on success.
struct CompilerApi {
  CompilerApi();

  int major = 0;
  int minor = 0;
  std::string path;
  std::vector<int> generations;  ///< Those that it can compile for, ascending.

  const char* (*nvrtcGetErrorString)(int);
  int (*nvrtcCreateProgram)(nvrtcProgram*, const char*, const char*, int, const char* const*,
                            const char* const*);
  int (*nvrtcDestroyProgram)(nvrtcProgram*);
  int (*nvrtcCompileProgram)(nvrtcProgram, int, const char* const*);
  int (*nvrtcGetProgramLogSize)(nvrtcProgram, std::size_t*);
  int (*nvrtcGetProgramLog)(nvrtcProgram, char*);
  int (*nvrtcGetCUBINSize)(nvrtcProgram, std::size_t*);
  int (*nvrtcGetCUBIN)(nvrtcProgram, char*);
  int (*nvrtcGetPTXSize)(nvrtcProgram, std::size_t*);
  int (*nvrtcGetPTX)(nvrtcProgram, char*);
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

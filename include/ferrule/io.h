// Arrays in files.
#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "ferrule/array.h"

namespace ferrule {

using NamedArrays = std::map<std::string, Array>;
using Metadata = std::map<std::string, std::string>;

struct Checkpoint {
  NamedArrays arrays;
  Metadata metadata;
};

/// Reads and checks the header; a tensor is mapped when it is first needed. The arrays keep their
/// values if the path is replaced or removed, but not if another program writes into the file.
///
/// Throws IoError if the file is unreadable, cut off or inconsistent, if a tensor has a dtype that
/// ferrule lacks, or if the header is over 100 MB or nested more than 8 deep.
Checkpoint load_safetensors(const std::filesystem::path& path, StreamOrDevice where = {});

/// Writes a new file and renames it, so a failure leaves what was at `path`. The arrays are
/// evaluated one at a time, and each is aligned to its dtype in the file.
void save_safetensors(const std::filesystem::path& path, const NamedArrays& arrays,
                      const Metadata& metadata = {});

}  // namespace ferrule

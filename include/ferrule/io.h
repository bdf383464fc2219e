// Arrays in files.
//
// Loading checks the whole header against the file, and throws IoError if the file is unreadable,
// cut off or inconsistent, or has a dtype that ferrule lacks. A header may have 100 MB (in npy,
// 1 MB) and be nested 8 deep. From a path, a tensor is read into memory when it is first needed,
// and from then on does not depend on its file. If the file was written to before that, needing it
// throws IoError.
//
// Saving evaluates the arrays one at a time. To a path, it follows links, writes a new file and
// renames it, so a failure leaves what was there, and arrays that were loaded from that keep their
// values.
#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <variant>
#include <vector>

#include "ferrule/array.h"

namespace ferrule {

/// Bytes that are not at a path. All that is needed of them is read before the load returns.
struct Reader {
  std::string name;  ///< For messages.
  std::size_t size_bytes = 0;
  std::function<void(void* destination, std::size_t offset, std::size_t size_bytes)> read;
};
/// Takes the bytes of a file in order.
using Writer = std::function<void(const void* data, std::size_t size_bytes)>;

using LoadFrom = std::variant<std::filesystem::path, Reader>;
using SaveTo = std::variant<std::filesystem::path, Writer>;

using NamedArrays = std::map<std::string, Array>;
using Metadata = std::map<std::string, std::string>;

struct Checkpoint {
  NamedArrays arrays;
  Metadata metadata;
};

struct LoadOptions {
  /// Whether tensors that need no decoding are mapped from their file, rather than read. Nothing
  /// may then write to that file while the arrays live.
  bool mapped = false;
};

/// F8_E4M3 and F8_E8M0 load as their bytes.
Checkpoint load_safetensors(const LoadFrom& from, StreamOrDevice where = {},
                            LoadOptions options = {});
/// Each array is aligned to its dtype in the file.
void save_safetensors(const SaveTo& to, const NamedArrays& arrays, const Metadata& metadata = {});

/// complex128 narrows to complex64. Raw items of two bytes are bfloat16, which is saved so.
Array load_npy(const LoadFrom& from, StreamOrDevice where = {}, LoadOptions options = {});
void save_npy(const SaveTo& to, const Array& a);

enum class Compression : std::uint8_t { None, Deflate };

/// A member that is damaged, or has a dtype that ferrule lacks, throws only when its values are
/// needed. Members that are not npy files are left out.
NamedArrays load_npz(const LoadFrom& from, StreamOrDevice where = {}, LoadOptions options = {});
void save_npz(const SaveTo& to, const NamedArrays& arrays,
              Compression compression = Compression::None);

/// A number or a vector of them, text, or a list of values of one kind.
struct GgufValue {
  std::variant<std::string, Array, std::vector<GgufValue>> value;
};
using GgufMetadata = std::map<std::string, GgufValue>;

struct GgufFile {
  NamedArrays arrays;
  GgufMetadata metadata;
};

/// A matrix "x.weight" of type Q4_0, Q4_1 or Q8_0 stays quantized, as `dequantize` takes it in
/// groups of 32, beside "x.scales" and "x.biases". Other quantized tensors become float16. A tensor
/// that float16 cannot hold has float32 in its place.
GgufFile load_gguf(const LoadFrom& from, StreamOrDevice where = {}, LoadOptions options = {});
/// The format has tensors of floats and of signed integers.
void save_gguf(const SaveTo& to, const NamedArrays& arrays, const GgufMetadata& metadata = {});

}  // namespace ferrule

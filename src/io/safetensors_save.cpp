// Writing safetensors.
#include <algorithm>
#include <nlohmann/json.hpp>
#include <vector>

#include "base/sizes.h"
#include "ferrule/error.h"
#include "ferrule/io.h"
#include "io/input.h"
#include "io/output.h"
#include "io/safetensors.h"

namespace ferrule {

using namespace detail;
using namespace detail::safetensors;
using nlohmann::json;

namespace {

/// Where the data starts: a cache line, and the widest vector.
constexpr std::size_t data_alignment = 64;

using Tensor = const NamedArrays::value_type*;

/// The format allows no padding between tensors. With the widest dtypes first, none is needed.
std::vector<Tensor> in_file_order(const NamedArrays& arrays) {
  std::vector<Tensor> tensors;
  tensors.reserve(arrays.size());
  for (const auto& tensor : arrays) tensors.push_back(&tensor);
  std::stable_sort(tensors.begin(), tensors.end(),
                   [](Tensor a, Tensor b) { return a->second.itemsize() > b->second.itemsize(); });
  return tensors;
}

std::string header_for(const std::vector<Tensor>& tensors, const Metadata& metadata) {
  json header = json::object();
  if (!metadata.empty()) header[metadata_key] = metadata;
  std::size_t offset = 0;
  for (const Tensor tensor : tensors) {
    const auto& [name, array] = *tensor;
    if (name == metadata_key) {
      throw InvalidArgument("save_safetensors: the format reserves the name " + name + ".");
    }
    header[name] = {{"dtype", dtype_codes[static_cast<std::size_t>(array.dtype())]},
                    {"shape", std::vector(array.shape().begin(), array.shape().end())},
                    {"data_offsets", {offset, offset + array.nbytes()}}};
    offset += array.nbytes();
  }
  std::string text;
  try {
    text = header.dump();
  } catch (const json::type_error&) {
    throw InvalidArgument("save_safetensors: names and metadata must be valid UTF-8.");
  }
  text.resize(round_up(length_bytes + text.size(), data_alignment) - length_bytes, ' ');
  if (text.size() > max_header_bytes) {
    throw InvalidArgument(
        "save_safetensors: the names and metadata pass the format's limit of 100 MB.");
  }
  return text;
}

}  // namespace

void save_safetensors(const SaveTo& to, const NamedArrays& arrays, const Metadata& metadata) {
  const std::vector<Tensor> tensors = in_file_order(arrays);
  const std::string header = header_for(tensors, metadata);
  Output output(to);
  output.write(packed(std::uint64_t{header.size()}) + header);
  for (const Tensor tensor : tensors) StreamedBytes(tensor->second).write_to(output);
  output.commit();
}

}  // namespace ferrule

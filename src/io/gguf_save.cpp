// Writing GGUF.
#include <algorithm>

#include "base/sizes.h"
#include "io/gguf.h"
#include "io/input.h"
#include "io/output.h"
#include "ops/checks.h"

namespace ferrule {

using namespace detail;
using namespace detail::gguf;

namespace {

constexpr std::string_view op = "save_gguf";

std::string counted(std::string_view text) {
  return packed(std::uint64_t{text.size()}).append(text);
}

struct Encoded {
  std::uint32_t code;
  std::string bytes;
};

Encoded encode(std::string_view key, const GgufValue& item, int depth = 0) {
  if (const auto* text = std::get_if<std::string>(&item.value)) return {text_code, counted(*text)};
  const Array* a = std::get_if<Array>(&item.value);
  if (depth == max_nesting) refuse(op, "the metadata {} is nested too deep.", shown(key));
  if (a != nullptr) {
    const TypeCode* type = find_row(number_codes, &TypeCode::dtype, a->dtype());
    if (type == nullptr || a->ndim() > 1) {
      refuse(op,
             "the metadata {} is {} of shape {}. It may have one axis at most, and no 16-bit "
             "floats or complex numbers.",
             shown(key), name_of(a->dtype()), a->shape());
    }
    const std::string numbers(DenseBytes(*a).bytes());
    return a->ndim() == 0 ? Encoded{type->code, numbers}
                          : Encoded{list_code, packed(type->code, a->size()) + numbers};
  }
  const auto& items = std::get<std::vector<GgufValue>>(item.value);
  Encoded list{text_code, {}};
  for (const GgufValue& each : items) {
    const Encoded next = encode(key, each, depth + 1);
    if (!list.bytes.empty() && next.code != list.code)
      refuse(op, "the list {} holds values of several kinds.", shown(key));
    list.code = next.code;
    list.bytes += next.bytes;
  }
  return {list_code, packed(list.code, std::uint64_t{items.size()}) + list.bytes};
}

std::size_t alignment_of(const GgufMetadata& metadata) {
  const auto found = metadata.find(std::string(alignment_key));
  if (found == metadata.end()) return default_alignment;
  const Array* value = std::get_if<Array>(&found->second.value);
  if (value == nullptr || value->ndim() != 0 || value->dtype() != Dtype::UInt32 ||
      !std::has_single_bit(value->item<std::uint32_t>()))
    refuse(op, "{} must be one uint32, and a power of two.", alignment_key);
  return value->item<std::uint32_t>();
}

}  // namespace

void save_gguf(const SaveTo& to, const NamedArrays& arrays, const GgufMetadata& metadata) {
  const std::size_t alignment = alignment_of(metadata);
  std::string header = std::string(magic) + packed(latest_version, std::uint64_t{arrays.size()},
                                                   std::uint64_t{metadata.size()});
  for (const auto& [key, value] : metadata) {
    const Encoded encoded = encode(key, value);
    header += counted(key) + packed(encoded.code) + encoded.bytes;
  }
  std::uint64_t offset = 0;
  for (const auto& [name, a] : arrays) {
    const TypeCode* type = find_row(tensor_codes, &TypeCode::dtype, a.dtype());
    if (type == nullptr)
      refuse<IoError>(op, "{} is {}, but the format has only floats and signed integers.",
                      shown(name), name_of(a.dtype()));
    header += counted(name) + packed(static_cast<std::uint32_t>(a.ndim()));
    for (int axis = a.ndim(); axis-- > 0;) header += packed(a.shape(axis));
    header += packed(type->code, offset);
    offset += round_up(a.nbytes(), alignment);
  }
  if (header.size() > max_header_bytes)
    refuse(op, "the names and metadata pass the limit of {} bytes.", max_header_bytes);

  Output output(to);
  const auto write_padded = [&](std::string_view bytes) {
    output.write(bytes);
    output.write(std::string(round_up(bytes.size(), alignment) - bytes.size(), '\0'));
  };
  write_padded(header);
  for (const auto& tensor : arrays) write_padded(DenseBytes(tensor.second).bytes());
  output.commit();
}

}  // namespace ferrule

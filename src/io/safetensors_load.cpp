// Reading safetensors. Nothing in the header is trusted before it is checked against the file.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <vector>

#include "ferrule/io.h"
#include "io/input.h"
#include "io/safetensors.h"
#include "runtime/device_scope.h"

namespace ferrule {

using namespace detail;
using namespace detail::safetensors;
using nlohmann::json;

namespace {

/// As `from_fp8` and `dequantize` take them. The bytes of other 8-bit floats would be misread.
constexpr std::array<std::string_view, 2> codes_read_as_bytes{"F8_E4M3", "F8_E8M0"};

struct Entry {
  std::string name;
  Dtype dtype = Dtype::Float32;
  Shape shape;
  std::size_t begin = 0;
  std::size_t end = 0;
};

bool is_list_of_sizes(const json& value) {
  return value.is_array() && std::all_of(value.begin(), value.end(), [](const json& item) {
           return item.is_number_unsigned() && item.get<std::uint64_t>() <= INT64_MAX;
         });
}

class Loader {
 public:
  Loader(const LoadFrom& from, LoadOptions options) : input_(from, options) {}

  Checkpoint read() {
    const json header = read_header();
    Checkpoint checkpoint;
    std::vector<Entry> entries;
    for (auto item = header.begin(); item != header.end(); ++item) {
      if (item.key() == metadata_key) {
        checkpoint.metadata = read_metadata(item.value());
      } else {
        entries.push_back(read_entry(item.key(), item.value()));
      }
    }
    check_ranges(entries);
    for (Entry& entry : entries) {
      auto source = input_.part(data_offset_ + entry.begin, entry.end - entry.begin, entry.dtype);
      checkpoint.arrays.emplace(std::move(entry.name),
                                stored_array(std::move(source), entry.shape, entry.dtype));
    }
    return checkpoint;
  }

 private:
  [[noreturn]] void fail(const std::string& cause) const { fail_to_load(input_.name(), cause); }

  json read_header() {
    if (input_.size() < length_bytes) {
      fail(fmt::format("it has only {} bytes, so it is cut off or is no safetensors file.",
                       input_.size()));
    }
    std::uint64_t length = 0;
    input_.read(&length, 0, length_bytes);
    if (length > input_.size() - length_bytes) {
      fail(
          fmt::format("its header claims {} bytes and the file has {}, so it is cut off or is no "
                      "safetensors file.",
                      length, input_.size()));
    }
    if (length > max_header_bytes) {
      fail(fmt::format("its header has {} bytes, and the limit is {}.", length, max_header_bytes));
    }
    data_offset_ = length_bytes + length;
    const std::string text = input_.text(length_bytes, length);
    if (is_too_deep(text))
      fail(fmt::format("its header is nested more than {} deep.", max_nesting));
    json header = json::parse(text, nullptr, /*allow_exceptions=*/false);
    if (!header.is_object())
      fail("its header is not a JSON object, so it is damaged or is no safetensors file.");
    return header;
  }

  [[nodiscard]] Metadata read_metadata(const json& value) const {
    Metadata metadata;
    if (value.is_null()) return metadata;
    if (!value.is_object()) fail("its metadata is not a JSON object.");
    for (auto item = value.begin(); item != value.end(); ++item) {
      // The format asks for strings, but some writers store numbers as they are.
      metadata[item.key()] = item->is_string() ? item->get<std::string>() : item->dump();
    }
    return metadata;
  }

  [[nodiscard]] Entry read_entry(const std::string& name, const json& value) const {
    const auto code = value.find("dtype");
    const auto shape = value.find("shape");
    const auto range = value.find("data_offsets");
    if (code == value.end() || !code->is_string() || shape == value.end() ||
        !is_list_of_sizes(*shape) || range == value.end() || !is_list_of_sizes(*range) ||
        range->size() != 2) {
      fail(fmt::format("tensor {} lacks a valid dtype, shape or data_offsets.", shown(name)));
    }
    const auto& code_text = code->get_ref<const std::string&>();
    const bool is_bytes =
        std::count(codes_read_as_bytes.begin(), codes_read_as_bytes.end(), code_text) != 0;
    const auto* known =
        std::find(dtype_codes.begin(), dtype_codes.end(), is_bytes ? "U8" : code_text);
    if (known == dtype_codes.end()) {
      fail(fmt::format("tensor {} has the dtype {}, which is not supported. These are: {}, {}.",
                       shown(name), shown(code_text), fmt::join(dtype_codes, ", "),
                       fmt::join(codes_read_as_bytes, ", ")));
    }
    Entry entry{.name = name,
                .dtype = dtype_table[known - dtype_codes.begin()].dtype,
                .shape = {},
                .begin = range->front().get<std::size_t>(),
                .end = range->back().get<std::size_t>()};
    for (const json& size : *shape) entry.shape.push_back(size.get<std::int64_t>());
    check_size(entry);
    return entry;
  }

  void check_size(const Entry& entry) const {
    const std::size_t bytes = input_.checked_bytes(entry.name, entry.shape, size_of(entry.dtype));
    if (entry.end != entry.begin + bytes) {
      fail(fmt::format("tensor {} is {} of shape {}, which takes {} bytes, but lies from {} to {}.",
                       shown(entry.name), name_of(entry.dtype), to_string(entry.shape), bytes,
                       entry.begin, entry.end));
    }
  }

  /// Bytes that no tensor claims are allowed, as some writers pad.
  void check_ranges(std::vector<Entry>& entries) const {
    std::sort(entries.begin(), entries.end(),
              [](const Entry& a, const Entry& b) { return a.end < b.end; });
    if (!entries.empty() && entries.back().end > input_.size() - data_offset_) {
      fail(
          fmt::format("it is cut off: its header describes {} bytes and the file has {}. Download "
                      "or copy it again.",
                      data_offset_ + entries.back().end, input_.size()));
    }
    const Entry* previous = nullptr;
    for (const Entry& entry : entries) {
      if (entry.begin == entry.end) continue;
      if (previous != nullptr && entry.begin < previous->end) {
        fail(fmt::format("tensors {} and {} overlap.", shown(previous->name), shown(entry.name)));
      }
      previous = &entry;
    }
  }

  Input input_;
  std::size_t data_offset_ = 0;
};

}  // namespace

Checkpoint load_safetensors(const LoadFrom& from, StreamOrDevice where, LoadOptions options) {
  const DeviceScope scope(where);
  return Loader(from, options).read();
}

}  // namespace ferrule

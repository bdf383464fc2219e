// Reading GGUF. Nothing in the header is trusted before it is checked against the file.
#include <algorithm>
#include <cstring>

#include "base/sizes.h"
#include "io/gguf.h"
#include "io/gguf_blocks.h"
#include "io/input.h"
#include "runtime/device_scope.h"

namespace ferrule {

using namespace detail;
using namespace detail::gguf;

namespace {

/// A dtype is settled at the load, and only reading a tensor tells whether it needs float32. No
/// trained weight does, so a large file is not read for that, and the rare overflow is an error.
constexpr std::size_t most_bytes_surveyed = 16 * mebibyte;

/// Goes through the header, which has no length of its own.
class Cursor {
 public:
  explicit Cursor(const Input& input) : input_(input) {}

  [[nodiscard]] std::size_t place() const { return place_; }

  /// Fails unless that many items could follow.
  void require(std::uint64_t count, std::size_t item_bytes) const {
    if (count > (input_.size() - place_) / item_bytes)
      input_.fail(
          "it is cut off or damaged: its header claims {} items at byte {}, and the file has {}.",
          count, place_, input_.size());
    if (place_ + count * item_bytes > max_header_bytes)
      input_.fail("its header passes the limit of {} bytes.", max_header_bytes);
  }

  /// Valid until the next call.
  std::string_view take(std::uint64_t size_bytes) {
    require(size_bytes, 1);
    if (place_ + size_bytes > start_ + window_.size()) {
      start_ = place_;
      window_ = input_.text(place_, std::min(std::max<std::size_t>(size_bytes, 64 * kibibyte),
                                             input_.size() - place_));
    }
    place_ += size_bytes;
    return std::string_view(window_).substr(place_ - size_bytes - start_, size_bytes);
  }

  void read_numbers(void* destination, std::size_t count, std::size_t item_bytes) {
    auto* next = static_cast<char*>(destination);
    std::memcpy(next, take(count * item_bytes).data(), count * item_bytes);
    for (; order == std::endian::big && count > 0; --count, next += item_bytes)
      std::reverse(next, next + item_bytes);
  }

  template <typename T>
  T number() {
    T value;
    read_numbers(&value, 1, sizeof value);
    return value;
  }

  std::string text() { return std::string(take(number<std::uint64_t>())); }

  std::endian order = std::endian::little;

 private:
  const Input& input_;
  std::string window_;
  std::size_t start_ = 0;
  std::size_t place_ = 0;
};

struct Entry {
  std::string name;
  Shape shape;
  const TypeCode* plain = nullptr;
  const BlockType* blocks = nullptr;
  std::uint64_t offset = 0;
  std::size_t size_bytes = 0;
};

class Loader {
 public:
  Loader(const LoadFrom& from, LoadOptions options) : input_(from, options) {}

  GgufFile read() && {
    read_version();
    const auto tensors = cursor_.number<std::uint64_t>();
    const auto values = cursor_.number<std::uint64_t>();
    cursor_.require(tensors, 24);
    cursor_.require(values, 13);
    for (std::uint64_t i = 0; i < values; ++i) {
      std::string key = cursor_.text();
      file_.metadata.insert_or_assign(std::move(key),
                                      read_value(cursor_.number<std::uint32_t>(), 0));
    }
    std::vector<Entry> entries;
    while (entries.size() < tensors) entries.push_back(read_entry());
    const std::size_t data_offset = round_up(cursor_.place(), alignment());
    check_ranges(entries, data_offset);
    std::size_t end = input_.size();
    std::reverse(entries.begin(), entries.end());
    for (Entry& entry : entries) {
      const std::size_t offset = entry.size_bytes == 0 ? 0 : data_offset + entry.offset;
      if (entry.size_bytes != 0) settle_q8_1(entry, offset, std::exchange(end, offset));
      add_tensor(entry, offset);
    }
    return std::move(file_);
  }

 private:
  void read_version() {
    if (input_.size() < magic.size() || cursor_.take(magic.size()) != magic)
      input_.fail("it does not start as a GGUF file does.");
    auto version = cursor_.number<std::uint32_t>();
    if (version > UINT16_MAX) {
      cursor_.order = std::endian::big;
      version = __builtin_bswap32(version);
    }
    if (version < 2 || version > latest_version)
      input_.fail("it has version {} of GGUF, and only 2 and 3 are read.", version);
  }

  Array read_numbers(Dtype dtype, const Shape& shape) {
    const std::size_t count = element_count(shape);
    return Array::from_writer(shape, dtype, [&](void* data) {
      cursor_.read_numbers(data, count, size_of(dtype));
      auto* bytes = static_cast<std::uint8_t*>(data);
      if (dtype == Dtype::Bool)
        std::transform(bytes, bytes + count, bytes, [](std::uint8_t byte) { return byte != 0; });
    });
  }

  GgufValue read_value(std::uint32_t code, int depth) {
    if (code == text_code) return {cursor_.text()};
    if (code != list_code) return {read_numbers(number_type(code), {})};
    if (depth == max_nesting) input_.fail("its metadata is nested more than {} deep.", max_nesting);
    const auto item_code = cursor_.number<std::uint32_t>();
    const auto count = cursor_.number<std::uint64_t>();
    if (item_code != text_code && item_code != list_code) {
      cursor_.require(count, size_of(number_type(item_code)));
      return {read_numbers(number_type(item_code), {static_cast<std::int64_t>(count)})};
    }
    cursor_.require(count, sizeof(std::uint64_t));
    std::vector<GgufValue> items;
    while (items.size() < count) items.push_back(read_value(item_code, depth + 1));
    return {std::move(items)};
  }

  [[nodiscard]] Dtype number_type(std::uint32_t code) const {
    const TypeCode* row = find_row(number_codes, &TypeCode::code, code);
    if (row == nullptr) input_.fail("its metadata has the unknown type {}.", code);
    return row->dtype;
  }

  [[nodiscard]] std::size_t alignment() const {
    const auto found = file_.metadata.find(std::string(alignment_key));
    if (found == file_.metadata.end()) return default_alignment;
    const Array* value = std::get_if<Array>(&found->second.value);
    if (value == nullptr || value->ndim() != 0 || value->item<std::uint32_t>() == 0)
      input_.fail("its {} is not a positive number.", alignment_key);
    return value->item<std::uint32_t>();
  }

  Entry read_entry() {
    Entry entry{cursor_.text(), {}};
    const auto rank = cursor_.number<std::uint32_t>();
    if (rank > max_rank)
      input_.fail("tensor {} has {} axes, and the limit is {}.", shown(entry.name), rank, max_rank);
    for (std::uint32_t axis = 0; axis < rank; ++axis)
      entry.shape.insert(entry.shape.begin(), cursor_.number<std::int64_t>());
    const auto code = cursor_.number<std::uint32_t>();
    entry.offset = cursor_.number<std::uint64_t>();
    entry.plain = find_row(tensor_codes, &TypeCode::code, code);
    entry.blocks = block_type(code);
    entry.size_bytes =
        input_.checked_bytes(entry.name, entry.shape,
                             size_of(entry.plain != nullptr ? entry.plain->dtype : Dtype::Float16));
    if (entry.plain != nullptr) return entry;
    if (entry.blocks == nullptr) {
      input_.fail("tensor {} has the type {}, which is not supported. Plain numbers are, and {}.",
                  shown(entry.name), code, block_type_names());
    }
    if (cursor_.order == std::endian::big)
      input_.fail("tensor {} is quantized, which is read only in little-endian files.",
                  shown(entry.name));
    if (rank == 0 || entry.shape.back() % entry.blocks->elements != 0) {
      input_.fail("tensor {} has the shape {}, but {} comes in blocks of {}.", shown(entry.name),
                  to_string(entry.shape), entry.blocks->name, entry.blocks->elements);
    }
    entry.size_bytes =
        element_count(entry.shape) / entry.blocks->elements * entry.blocks->size_bytes;
    return entry;
  }

  void check_ranges(std::vector<Entry>& entries, std::size_t data_offset) const {
    std::sort(entries.begin(), entries.end(),
              [](const Entry& a, const Entry& b) { return a.offset < b.offset; });
    const Entry* previous = nullptr;
    for (const Entry& entry : entries) {
      if (entry.size_bytes == 0) continue;
      input_.require(data_offset, entry.offset);
      input_.require(data_offset + entry.offset, entry.size_bytes);
      if (previous != nullptr && entry.offset < previous->offset + previous->size_bytes)
        input_.fail("tensors {} and {} overlap.", shown(previous->name), shown(entry.name));
      previous = &entry;
    }
  }

  /// Its two layouts have one code. The wider goes on where the other would have only padding.
  void settle_q8_1(Entry& entry, std::size_t offset, std::size_t end) const {
    if (entry.blocks != block_type(wide_q8_1.code)) return;
    const std::size_t wide_bytes =
        entry.size_bytes / entry.blocks->size_bytes * wide_q8_1.size_bytes;
    if (wide_bytes > end - offset) return;
    if (const std::size_t more = wide_bytes - entry.size_bytes;
        end - offset < entry.size_bytes + alignment() &&
        input_.text(offset + entry.size_bytes, more) == std::string(more, '\0'))
      return;
    entry.blocks = &wide_q8_1;
    entry.size_bytes = wide_bytes;
  }

  Dtype floats_for(const std::shared_ptr<const Source>& blocks, const BlockType& type,
                   BlockPart part) {
    if (input_.is_lazy() && surveyed_bytes_ + blocks->size_bytes() > most_bytes_surveyed)
      return Dtype::Float16;
    surveyed_bytes_ += blocks->size_bytes();
    return fits_float16(blocks, type, part) ? Dtype::Float16 : Dtype::Float32;
  }

  void add_tensor(const Entry& entry, std::size_t offset) {
    const Dtype stored = entry.plain != nullptr ? entry.plain->dtype : Dtype::UInt8;
    const auto bytes = input_.part(offset, entry.size_bytes, stored);
    if (entry.plain != nullptr)
      return add(entry.name, stored_array(bytes, entry.shape, stored, cursor_.order));
    const BlockType& type = *entry.blocks;
    const bool stays_quantized =
        type.affine_bits != 0 && entry.shape.size() >= 2 && entry.name.ends_with(".weight");
    const Dtype floats =
        floats_for(bytes, type, stays_quantized ? BlockPart::Biases : BlockPart::Values);
    const auto part = [&](BlockPart which, std::int64_t per_block, Dtype dtype) {
      Shape shape = entry.shape;
      shape.back() = shape.back() / type.elements * per_block;
      return stored_array(block_source(bytes, type, which, floats, input_.name(), entry.name),
                          shape, dtype);
    };
    constexpr std::string_view suffix = "weight";
    if (!stays_quantized) return add(entry.name, part(BlockPart::Values, type.elements, floats));
    const std::string stem = entry.name.substr(0, entry.name.size() - suffix.size());
    add(entry.name, part(BlockPart::Codes, type.affine_bits, Dtype::UInt32));
    add(stem + "scales", part(BlockPart::Scales, 1, floats));
    add(stem + "biases", part(BlockPart::Biases, 1, floats));
  }

  void add(const std::string& name, Array a) {
    if (!file_.arrays.emplace(name, std::move(a)).second)
      input_.fail("it gives two tensors named {}.", shown(name));
  }

  Input input_;
  Cursor cursor_{input_};
  GgufFile file_;
  std::size_t surveyed_bytes_ = 0;
};

}  // namespace

GgufFile load_gguf(const LoadFrom& from, StreamOrDevice where, LoadOptions options) {
  const DeviceScope scope(where);
  return Loader(from, options).read();
}

}  // namespace ferrule

#include "io/input.h"

#include <cstring>
#include <nlohmann/json.hpp>

#include "ferrule/error.h"
#include "ferrule/ops.h"
#include "graph/nodes.h"
#include "runtime/device_state.h"
#include "runtime/memory/file.h"

namespace ferrule::detail {
namespace {

/// The bytes of a Reader, which is gone by the time that they are needed.
class KeptSource final : public Source {
 public:
  explicit KeptSource(Buffer bytes) : bytes_(std::move(bytes)) {}

  [[nodiscard]] std::size_t size_bytes() const override { return bytes_.size(); }
  [[nodiscard]] Buffer fetch(bool /*maps*/) const override { return bytes_; }
  [[nodiscard]] std::size_t counted_bytes(bool /*maps*/) const override { return 0; }
  void read(void* destination, std::size_t offset, std::size_t size_bytes) const override {
    if (size_bytes != 0)
      std::memcpy(destination, static_cast<const char*>(bytes_.contents()) + offset, size_bytes);
  }

 private:
  Buffer bytes_;
};

}  // namespace

void fail_to_load(std::string_view name, std::string_view cause) {
  throw IoError(fmt::format("cannot load {}: {}", name, cause));
}

Input::Input(const LoadFrom& from, LoadOptions options)
    : options_(options), reader_(std::get_if<Reader>(&from)) {
  if (reader_ == nullptr) file_ = File::open(std::get<std::filesystem::path>(from));
  name_ = file_ ? std::get<std::filesystem::path>(from).string() : reader_->name;
  size_bytes_ = file_ ? file_->size() : reader_->size_bytes;
}

void Input::require(std::size_t offset, std::size_t size_bytes) const {
  if (offset > size_bytes_ || size_bytes > size_bytes_ - offset) {
    fail(
        "it is cut off or damaged: {} bytes should follow byte {}, and the file has {}. Download "
        "or copy it again.",
        size_bytes, offset, size_bytes_);
  }
}

void Input::read(void* destination, std::size_t offset, std::size_t size_bytes) const {
  require(offset, size_bytes);
  if (size_bytes == 0) return;
  file_ ? file_->read(destination, offset, size_bytes)
        : reader_->read(destination, offset, size_bytes);
}

std::string Input::text(std::size_t offset, std::size_t size_bytes) const {
  require(offset, size_bytes);
  std::string bytes(size_bytes, '\0');
  read(bytes.data(), offset, size_bytes);
  return bytes;
}

std::shared_ptr<const Source> Input::part(std::size_t offset, std::size_t size_bytes,
                                          Dtype dtype) const {
  require(offset, size_bytes);
  if (file_) return file_source(file_, offset, size_bytes, dtype, options_.mapped);
  Buffer bytes = Device::cpu().state().allocator.allocate(
      {.size_bytes = size_bytes, .label = {"a tensor read from a file"}});
  read(bytes.contents(), offset, size_bytes);
  return std::make_shared<KeptSource>(std::move(bytes));
}

std::size_t Input::checked_bytes(std::string_view tensor, const Shape& shape,
                                 std::size_t item_bytes) const {
  if (shape.size() > max_rank)
    fail("tensor {} has {} axes, and the limit is {}.", shown(tensor), shape.size(), max_rank);
  // Sizes of 0 are left out, so that an empty tensor's strides are checked too.
  auto bytes = static_cast<std::int64_t>(item_bytes);
  for (const std::int64_t size : shape) {
    if (size < 0 || (size != 0 && __builtin_mul_overflow(bytes, size, &bytes)))
      fail("tensor {} has the impossible shape {}.", shown(tensor), to_string(shape));
  }
  return element_count(shape) == 0 ? 0 : bytes;
}

Array stored_array(std::shared_ptr<const Source> source, const Shape& shape, Dtype dtype,
                   std::endian order) {
  const DeviceId device = default_device();
  // Kernels rely on a bool being 0 or 1, which a file does not promise.
  if (dtype == Dtype::Bool)
    return astype(make_load(std::move(source), shape, Dtype::UInt8, device), dtype);
  if (order == std::endian::little || size_of(dtype) == 1)
    return make_load(std::move(source), shape, dtype, device);
  const auto word = static_cast<std::int64_t>(dtype == Dtype::Complex64 ? 4 : size_of(dtype));
  const Shape words{static_cast<std::int64_t>(source->size_bytes()) / word, word};
  return reshape(
      view(flatten(flip(make_load(std::move(source), words, Dtype::UInt8, device), 1)), dtype),
      shape);
}

bool is_too_deep(std::string_view text, int deepest) {
  int depth = 0;
  bool in_string = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '"') {
      in_string = !in_string;
    } else if (in_string) {
      if (c == '\\') ++i;
    } else if (c == '{' || c == '[') {
      if (++depth > deepest) return true;
    } else if (c == '}' || c == ']') {
      --depth;
    }
  }
  return false;
}

std::string shown(std::string_view text) {
  using nlohmann::json;
  return json(text.substr(0, 200)).dump(-1, ' ', false, json::error_handler_t::replace);
}

}  // namespace ferrule::detail

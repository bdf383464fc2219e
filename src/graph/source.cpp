#include "graph/source.h"

#include "base/sizes.h"
#include "runtime/device_state.h"

namespace ferrule::detail {
namespace {

/// A mapping takes whole pages, and a process may have only some tens of thousands.
constexpr std::size_t fewest_bytes_mapped = 16 * kibibyte;

class FileSource final : public Source {
 public:
  FileSource(std::shared_ptr<const File> file, std::size_t offset, std::size_t size_bytes,
             Dtype dtype)
      : file_(std::move(file)), offset_(offset), size_bytes_(size_bytes), dtype_(dtype) {}

  [[nodiscard]] std::size_t size_bytes() const override { return size_bytes_; }
  [[nodiscard]] Buffer fetch() const override {
    return is_mapped() ? file_->map(offset_, size_bytes_) : Source::fetch();
  }

  [[nodiscard]] bool is_aligned(std::size_t bytes) const override {
    return !is_mapped() || offset_ % bytes == 0;
  }

  void read(void* destination, std::size_t offset, std::size_t size_bytes) const override {
    file_->read(destination, offset_ + offset, size_bytes);
  }

 private:
  [[nodiscard]] bool is_mapped() const {
    return size_bytes_ >= fewest_bytes_mapped && offset_ % size_of(dtype_) == 0;
  }

  std::shared_ptr<const File> file_;
  std::size_t offset_;
  std::size_t size_bytes_;
  Dtype dtype_;
};

}  // namespace

Buffer Source::fetch() const {
  Buffer buffer = Device::cpu().state().allocator.allocate(
      {.size_bytes = size_bytes(), .label = {"a tensor read from a file"}});
  read(buffer.contents(), 0, size_bytes());
  return buffer;
}

std::shared_ptr<const Source> file_source(std::shared_ptr<const File> file, std::size_t offset,
                                          std::size_t size_bytes, Dtype dtype) {
  return std::make_shared<FileSource>(std::move(file), offset, size_bytes, dtype);
}

}  // namespace ferrule::detail

#include "storage/source.h"

#include <algorithm>

#include "base/sizes.h"
#include "ferrule/memory.h"
#include "runtime/device_state.h"
#include "runtime/memory/file.h"
#include "runtime/memory/mapping.h"

namespace ferrule::detail {
namespace {

/// A mapped tensor counts in whole pages.
constexpr std::size_t fewest_bytes_mapped = 16 * kibibyte;
constexpr std::size_t widest_alignment = 16;

class FileSource final : public Source {
 public:
  FileSource(std::shared_ptr<File> file, std::size_t offset, std::size_t size_bytes, Dtype dtype,
             bool is_mapped)
      : file_(std::move(file)),
        offset_(offset),
        size_bytes_(size_bytes),
        dtype_(dtype),
        is_mapped_(is_mapped),
        // Kernels are told now how it is aligned, and are slower if it is not.
        may_map_(size_bytes >= fewest_bytes_mapped &&
                 offset %
                         (is_mapped || memory::is_spilling() ? size_of(dtype) : widest_alignment) ==
                     0) {}

  [[nodiscard]] std::size_t size_bytes() const override { return size_bytes_; }
  [[nodiscard]] bool maps(bool is_streamed) const override {
    return may_map_ && (is_mapped_ || is_streamed);
  }

  [[nodiscard]] Buffer fetch(bool maps) const override {
    const std::shared_ptr<Mapping> mapping = maps ? file_->shared_mapping() : nullptr;
    if (!mapping) return Source::fetch(false);
    Buffer buffer = mapping->part(offset_, size_bytes_, Locking::SharedPages);
    buffer.allocation()->tensor_file = file_;
    return buffer;
  }

  [[nodiscard]] bool is_aligned(std::size_t bytes) const override {
    return !may_map_ || offset_ % bytes == 0;
  }

  [[nodiscard]] std::size_t counted_bytes(bool maps) const override {
    return maps ? Mapping::counted_bytes(offset_, size_bytes_) : Source::counted_bytes(false);
  }

  void expect() const override { file_->expect(offset_, size_bytes_); }
  [[nodiscard]] bool is_readable() const override { return file_->is_readable(); }

  [[nodiscard]] std::shared_ptr<const Source> part(std::size_t offset,
                                                   std::size_t size_bytes) const override {
    return file_source(file_, offset_ + offset, size_bytes, dtype_, is_mapped_);
  }

  void read(void* destination, std::size_t offset, std::size_t size_bytes) const override {
    file_->read(destination, offset_ + offset, size_bytes);
  }

 private:
  std::shared_ptr<File> file_;
  std::size_t offset_;
  std::size_t size_bytes_;
  Dtype dtype_;
  bool is_mapped_;
  bool may_map_;
};

class SpilledSource final : public Source {
 public:
  SpilledSource(const void* data, std::size_t size_bytes) : bytes_(data, size_bytes) {}

  [[nodiscard]] std::size_t size_bytes() const override { return bytes_.size_bytes(); }
  void expect() const override { bytes_.expect(); }
  void read(void* destination, std::size_t offset, std::size_t size_bytes) const override {
    bytes_.read(destination, offset, size_bytes);
  }

 private:
  SpilledBytes bytes_;
};

class JoinedSource final : public Source {
 public:
  explicit JoinedSource(std::vector<Run> runs) : runs_(std::move(runs)) {
    std::sort(runs_.begin(), runs_.end(),
              [](const Run& a, const Run& b) { return a.start < b.start; });
  }

  [[nodiscard]] std::size_t size_bytes() const override {
    return runs_.back().start + runs_.back().size_bytes;
  }

  [[nodiscard]] bool is_readable() const override {
    const Source* last = nullptr;
    return std::all_of(runs_.begin(), runs_.end(), [&](const Run& run) {
      return std::exchange(last, run.source.get()) == run.source.get() || run.source->is_readable();
    });
  }

  [[nodiscard]] std::shared_ptr<const Source> part(std::size_t offset,
                                                   std::size_t size_bytes) const override {
    const Run& run = *run_at(offset);
    if (offset + size_bytes > run.start + run.size_bytes) return nullptr;
    return run.source->part(run.offset + offset - run.start, size_bytes);
  }

  void read(void* destination, std::size_t offset, std::size_t size_bytes) const override {
    std::size_t done = 0;
    for (auto run = run_at(offset); done < size_bytes; ++run) {
      const std::size_t skipped = offset + done - run->start;
      const std::size_t count = std::min(run->size_bytes - skipped, size_bytes - done);
      run->source->read(static_cast<char*>(destination) + done, run->offset + skipped, count);
      done += count;
    }
  }

 private:
  [[nodiscard]] std::vector<Run>::const_iterator run_at(std::size_t offset) const {
    return std::partition_point(runs_.begin(), runs_.end(), [&](const Run& run) {
      return run.start + run.size_bytes <= offset;
    });
  }

  std::vector<Run> runs_;
};

}  // namespace

std::size_t Source::counted_bytes(bool /*maps*/) const {
  return Device::cpu().state().allocator.counted_size({size_bytes()});
}

std::shared_ptr<const Source> spilled_source(const void* data, std::size_t size_bytes) {
  return std::make_shared<SpilledSource>(data, size_bytes);
}

std::shared_ptr<const Source> joined_source(std::vector<Run> runs) {
  return std::make_shared<JoinedSource>(std::move(runs));
}

Buffer Source::fetch(bool /*maps*/) const {
  Buffer buffer = Device::cpu().state().allocator.allocate(
      {.size_bytes = size_bytes(), .label = {"a tensor read from a file"}});
  read(buffer.contents(), 0, size_bytes());
  return buffer;
}

std::shared_ptr<const Source> file_source(std::shared_ptr<File> file, std::size_t offset,
                                          std::size_t size_bytes, Dtype dtype, bool is_mapped) {
  return std::make_shared<FileSource>(std::move(file), offset, size_bytes, dtype, is_mapped);
}

}  // namespace ferrule::detail

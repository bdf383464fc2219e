#include "storage/stored_source.h"

namespace ferrule::detail {
namespace {

class StoredSource final : public Source {
 public:
  explicit StoredSource(std::shared_ptr<Storage> storage) : storage_(std::move(storage)) {}

  [[nodiscard]] std::size_t size_bytes() const override { return storage_->size_bytes(); }
  void read(void* destination, std::size_t offset, std::size_t size_bytes) const override {
    storage_->read(destination, offset, size_bytes);
  }

 private:
  const std::shared_ptr<Storage> storage_;
};

}  // namespace

std::shared_ptr<const Source> stored_source(std::shared_ptr<Storage> storage) {
  return std::make_shared<StoredSource>(std::move(storage));
}

}  // namespace ferrule::detail

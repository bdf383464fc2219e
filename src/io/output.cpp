#include "io/output.h"

#include "ferrule/ops/shapes.h"

namespace ferrule::detail {

DenseBytes::DenseBytes(const Array& a)
    : view_(contiguous(a).host_view()), size_bytes_(a.nbytes()) {}

Output::Output(const SaveTo& to) : writer_(std::get_if<Writer>(&to)) {
  if (writer_ == nullptr) file_.emplace(std::get<std::filesystem::path>(to));
}

void Output::write(std::string_view bytes) {
  if (bytes.empty()) return;
  file_ ? file_->write(bytes.data(), bytes.size()) : (*writer_)(bytes.data(), bytes.size());
  size_bytes_ += bytes.size();
}

void Output::commit() {
  if (file_) file_->commit();
}

}  // namespace ferrule::detail

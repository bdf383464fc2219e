#include "io/output.h"

#include <algorithm>

#include "ferrule/memory.h"
#include "ferrule/ops/shapes.h"
#include "plan/rewrite/narrowing.h"
#include "runtime/device_state.h"

namespace ferrule::detail {

DenseBytes::DenseBytes(const Array& a)
    : view_(contiguous(a).host_view()), size_bytes_(a.nbytes()) {}

StreamedBytes::StreamedBytes(const Array& a) : array_(a) {
  const auto room_on = [](DeviceId device) { return Device::get(device).state().allocator.room(); };
  const std::size_t room = std::min(room_on(cpu), room_on(a.device()));
  const bool is_on_host = a.is_evaluated() && a.is_contiguous() && a.node()->storage->is_on(cpu);
  if (a.size() < 2 || is_on_host || a.nbytes() <= room / 2) {
    chunk_.emplace(a);
    return;
  }
  // A chunk's sources and temporaries need room too.
  constexpr std::size_t chunks_in_room = 8;
  while (a.shape(axis_) == 1) ++axis_;
  chunk_length_ = std::max<std::int64_t>(room / chunks_in_room / (a.nbytes() / a.shape(axis_)), 1);
  compute_from(0);
}

void StreamedBytes::compute_from(std::int64_t start) {
  chunk_.reset();
  chunk_.emplace(chunk_by_itself(array_, axis_,
                                 {start, std::min(start + chunk_length_, array_.shape(axis_))}));
}

void StreamedBytes::write_to(Output& output) && {
  output.write(chunk_->bytes());
  for (std::int64_t start = chunk_length_; start != 0 && start < array_.shape(axis_);
       start += chunk_length_) {
    compute_from(start);
    output.write(chunk_->bytes());
  }
}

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

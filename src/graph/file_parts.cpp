#include "graph/file_parts.h"

#include "storage/stored_source.h"

namespace ferrule::detail {

bool can_be_read_in_parts(const Node& node) {
  if (!node.is_evaluated() || !node.contiguous || node.size == 0) return false;
  Storage& storage = *node.storage;
  if (storage.is_on(memory_of(Device::get(node.device))) || storage.index_check) return false;
  if (storage.is_on(cpu)) return !storage.is_pinned();
  const std::shared_ptr<const Source> source = storage.source();
  return source && source->reads_parts();
}

bool is_in_file(const Node& node) {
  if (!can_be_read_in_parts(node) || node.storage->is_on(cpu)) return false;
  const std::shared_ptr<const Source> source = node.storage->source();
  return source && !source->maps(false);
}

Array load_window(const Array& a, const Window& window) {
  const Node& whole = *a.node();
  Layout from = whole.layout;
  for (std::size_t axis = 0; axis < window.shape.size(); ++axis) {
    from.offset += window.starts[axis] * from.strides[axis];
    from.strides[axis] *= window.steps[axis];
  }
  std::shared_ptr<const Source> source = whole.storage->source();
  if (!source) source = stored_source(whole.storage);
  std::vector<Run> runs;
  add_runs(window.shape, whole.dtype, source, from, {contiguous_strides(window.shape)}, SIZE_MAX,
           runs);
  return make_load(joined_source(std::move(runs)), window.shape, whole.dtype, whole.device);
}

bool add_runs(Shape shape, Dtype dtype, const std::shared_ptr<const Source>& source, Layout from,
              Layout to, std::size_t most_runs, std::vector<Run>& runs) {
  std::int64_t length = 1;
  while (!shape.empty()) {
    const std::size_t last = shape.size() - 1;
    if (shape[last] != 1 && (from.strides[last] != length || to.strides[last] != length)) break;
    length *= shape[last];
    shape.pop_back();
  }
  const std::int64_t count = element_count(shape);
  if (runs.size() + count > most_runs) return false;

  const std::size_t item = size_of(dtype);
  for (std::int64_t number = 0; number < count; ++number) {
    std::int64_t start = to.offset;
    std::int64_t offset = from.offset;
    std::int64_t rest = number;
    for (std::size_t axis = shape.size(); axis-- > 0; rest /= shape[axis]) {
      start += rest % shape[axis] * to.strides[axis];
      offset += rest % shape[axis] * from.strides[axis];
    }
    runs.push_back({start * item, length * item, source, offset * item});
  }
  return true;
}

}  // namespace ferrule::detail

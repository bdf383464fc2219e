#include "plan/offload/partial_fetch.h"

#include <algorithm>
#include <numeric>

#include "base/counters.h"
#include "base/sizes.h"
#include "ferrule/function.h"
#include "ferrule/ops/indexing.h"
#include "ops/remaking.h"
#include "plan/index_checks.h"
#include "plan/offload/host_reads.h"
#include "runtime/device_scope.h"
#include "runtime/device_state.h"

namespace ferrule::detail {
namespace {

/// A row of this size is worth keeping by itself, in case it is picked again.
constexpr std::size_t fewest_bytes_kept = 16 * kibibyte;
// As shares of the limit.
constexpr std::size_t largest_whole_matrix = 4;
constexpr std::size_t largest_band = 12;

const QuantizedMatmulParameters* quantized_matmul_in(const Tape& tape, EntryId id) {
  if (tape[id].kind != Kind::Composite) return nullptr;
  return tape.node(id).composite<QuantizedMatmulParameters>();
}

/// The inputs from whose first axis the last input picks.
std::span<const EntryId> tables_of(const Tape& tape, EntryId id) {
  const std::span<const EntryId> inputs = tape.inputs(id);
  if (tape[id].kind == Kind::Gather && inputs.size() == 2 &&
      tape.node(id).places().indexed_axes[0] == 0)
    return inputs.first(1);
  const QuantizedMatmulParameters* product = quantized_matmul_in(tape, id);
  if (product == nullptr || !product->has_indices) return {};
  return inputs.subspan(1, product->format.parts());
}

/// Evaluated, with rows that lie one after another.
class Table {
 public:
  /// With `is_turned`, its rows are the columns of a matrix.
  static std::optional<Table> of(const Tape& tape, EntryId id, bool is_turned = false) {
    const EntryId base = tape.base_of(id);
    if (tape[base].kind != Kind::Input || may_have_bad_indices(*tape.node(base).storage))
      return std::nullopt;
    const Array rows = is_turned ? make_transpose(tape[id].array, {1, 0}) : tape[id].array;
    if (!rows.is_contiguous()) return std::nullopt;
    return Table(rows, tape.node(base).storage);
  }

  [[nodiscard]] std::size_t size_bytes() const { return array_.nbytes(); }
  [[nodiscard]] std::int64_t rows() const { return array_.shape(0); }

  [[nodiscard]] bool can_be_fetched_in_parts(const Device& device) const {
    if (size_bytes() < fewest_bytes_evicted || storage_->is_on(memory_of(device))) return false;
    const std::shared_ptr<const Source> source = storage_->source();
    return source ? source->reads_parts() : !storage_->is_pinned();
  }

  [[nodiscard]] Array band(std::int64_t first, std::int64_t count, const Device& device) const {
    const Shape shape = with_rows(count);
    if (!can_be_fetched_in_parts(device)) {
      Window window{Shape(shape.size(), 0), Shape(shape.size(), 1), shape};
      window.starts[0] = first;
      return make_slice(array_, window);
    }
    std::shared_ptr<Storage> part = Storage::part(storage_, offset_of(first), count * row_bytes());
    const std::shared_ptr<const Source> source = part->source();
    const bool is_aligned = !source || source->is_aligned(storage_alignment);
    Array result = new_input(std::move(part), array_.dtype(), shape, device.id());
    result.node()->has_aligned_storage = is_aligned;
    return result;
  }

  [[nodiscard]] Array pick(std::span<const std::int64_t> rows, const Device& device) const {
    if (row_bytes() < fewest_bytes_kept && can_be_fetched_in_parts(device)) {
      return Array::from_writer(with_rows(rows.size()), array_.dtype(), [&](void* elements) {
        for (std::size_t i = 0; i < rows.size(); ++i)
          storage_->read(static_cast<char*>(elements) + i * row_bytes(), offset_of(rows[i]),
                         row_bytes());
        // A GPU counts them when it takes them.
        if (device.id() == cpu) bytes_fetched.add(rows.size() * row_bytes());
      });
    }
    Arrays parts;
    for (const std::int64_t row : rows) parts.push_back(band(row, 1, device));
    return make_concatenate(parts, 0, device.id());
  }

 private:
  Table(Array array, std::shared_ptr<Storage> storage)
      : array_(std::move(array)), storage_(std::move(storage)) {}

  [[nodiscard]] std::size_t row_bytes() const { return size_bytes() / rows(); }
  [[nodiscard]] std::size_t offset_of(std::int64_t row) const {
    return array_.node()->layout.offset * array_.itemsize() + row * row_bytes();
  }
  [[nodiscard]] Shape with_rows(std::int64_t count) const {
    Shape shape = array_.shape();
    shape[0] = count;
    return shape;
  }

  Array array_;
  std::shared_ptr<Storage> storage_;
};

/// None unless all are tables, and one is absent.
std::vector<Table> absent_tables(const Tape& tape, EntryId reader, std::span<const EntryId> entries,
                                 bool is_turned = false) {
  if (entries.empty() || tape.node(reader).keeps_inputs) return {};
  const Device& device = Device::get(tape.node(reader).device);
  const auto is_absent = [&](EntryId entry) {
    const EntryId base = tape.base_of(entry);
    return tape[base].kind == Kind::Input && !tape.node(base).storage->is_on(memory_of(device));
  };
  if (std::none_of(entries.begin(), entries.end(), is_absent)) return {};
  std::vector<Table> tables;
  for (const EntryId entry : entries) {
    std::optional<Table> table = Table::of(tape, entry, is_turned);
    if (!table) return {};
    tables.push_back(std::move(*table));
  }
  const auto can_be_fetched_in_parts = [&](const Table& table) {
    return table.can_be_fetched_in_parts(device);
  };
  if (std::none_of(tables.begin(), tables.end(), can_be_fetched_in_parts)) return {};
  return tables;
}

bool is_large(const Tape& tape, EntryId reader, std::span<const Table> tables) {
  std::size_t bytes = 0;
  for (const Table& table : tables) bytes += table.size_bytes();
  return bytes >
         Device::get(tape.node(reader).device).state().allocator.limit() / largest_whole_matrix;
}

/// Those of which the op is to fetch only what it picks. For that the host must wait for a discrete
/// GPU, which rather reads them where they lie, or fetches all if it picks most.
std::vector<Table> picked_tables(const Tape& tape, EntryId op) {
  std::vector<Table> tables = absent_tables(tape, op, tables_of(tape, op));
  if (tables.empty() || memory_of(Device::get(tape.node(op).device)) == cpu) return tables;
  const std::optional<HostRead> read = host_read_of(tape, op);
  const bool fits = !is_large(tape, op, tables);
  if (!read) return fits ? std::vector<Table>() : tables;
  const bool may_stay = fits || read->what == HostRead::Of::Experts;
  return may_stay && is_on_host(tape, *read) ? std::vector<Table>() : tables;
}

/// The weights of a matmul, if they are absent and too large to be fetched whole.
std::vector<Table> banded_tables(const Tape& tape, EntryId op) {
  const Node& node = tape.node(op);
  const auto* quantized = node.composite<QuantizedMatmulParameters>();
  const bool is_plain = node.kind == Kind::Matmul && node.inputs[1].ndim() == 2;
  if (!is_plain && (quantized == nullptr || quantized->has_indices || quantized->across_groups))
    return {};
  std::vector<Table> tables = absent_tables(tape, op, tape.inputs(op).subspan(1), is_plain);
  return !tables.empty() && is_large(tape, op, tables) ? tables : std::vector<Table>();
}

/// A large stack is read only when it is picked from again.
bool leave_on_host(const Tape& tape, EntryId op, std::span<const Table> tables) {
  const std::optional<HostRead> read = host_read_of(tape, op);
  if (read && is_large(tape, op, tables)) {
    UseHistory& history = tape.node(tape.base_of(read->weights[0])).storage->history;
    const bool is_first = !history.is_streamed();
    history.mark_streamed();
    if (is_first || read->what != HostRead::Of::Experts) return false;
  }
  return read && bring_to_host(tape, *read);
}

/// Whether the tape's inputs would all fit beside what is there.
bool has_room_for_inputs(const Tape& tape, const Device& device) {
  std::size_t absent = 0;
  for (EntryId id = 0; id < tape.size(); ++id) {
    if (tape[id].kind != Kind::Input) continue;
    const Storage& storage = *tape.node(id).storage;
    if (storage.is_on(memory_of(device))) continue;
    absent += storage.size_bytes();
  }
  return absent <= device.state().allocator.room();
}

/// Counted from the front. Unless it clamps, those that are out of range stay as they are.
std::vector<std::int64_t> rows_picked(const Array& indices, std::int64_t count, bool clamps) {
  std::vector<std::byte> bytes(indices.nbytes());
  indices.copy_to(bytes.data());
  std::vector<std::int64_t> rows;
  rows.reserve(indices.size());
  for (std::size_t offset = 0; offset < bytes.size(); offset += indices.itemsize()) {
    const auto index = Scalar::load(&bytes[offset], indices.dtype()).as<std::int64_t>();
    const std::int64_t row = index < 0 && index >= -count ? index + count : index;
    rows.push_back(clamps ? std::clamp<std::int64_t>(row, 0, count - 1) : row);
  }
  return rows;
}

Array indices_from(std::span<const std::int64_t> values, const Shape& shape) {
  const std::vector<std::uint32_t> narrow(values.begin(), values.end());
  return Array::from_host(narrow.data(), shape, Dtype::UInt32);
}

std::optional<Array> gather_from_rows(const Node& node, const Table& table,
                                      std::vector<std::int64_t> picks) {
  const auto is_outside = [&](std::int64_t row) { return row < 0 || row >= table.rows(); };
  std::vector<std::int64_t> rows = picks;
  std::ranges::replace_if(rows, is_outside, 0);
  std::sort(rows.begin(), rows.end());
  rows.erase(std::unique(rows.begin(), rows.end()), rows.end());
  if (2 * static_cast<std::int64_t>(rows.size()) > table.rows()) return {};
  for (std::int64_t& pick : picks) {
    if (!is_outside(pick)) pick = std::lower_bound(rows.begin(), rows.end(), pick) - rows.begin();
  }
  const Array inputs[] = {table.pick(rows, Device::get(node.device)),
                          Array::from_host(picks.data(), node.inputs.back().shape(), Dtype::Int64)};
  return apply_one(node, inputs);
}

/// One product for each expert, so that only one need be there at a time.
Array multiply_by_experts(const Node& node, std::span<const Table> tables,
                          std::span<const std::int64_t> picks) {
  const DeviceScope scope(node.device);
  const auto count = static_cast<std::int64_t>(picks.size());
  std::vector<std::int64_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](auto a, auto b) { return picks[a] < picks[b]; });
  const Array lefts = take(*(node.inputs.end() - 2), indices_from(order, {count}));
  Arrays results;
  for (std::int64_t first = 0, end = 0; first < count; first = end) {
    const std::int64_t expert = picks[order[first]];
    while (end < count && picks[order[end]] == expert) ++end;
    Arrays inputs{node.inputs[0]};
    for (const Table& table : tables)
      inputs.push_back(table.band(expert, 1, Device::get(node.device)));
    inputs.push_back(make_slice(lefts, {{first}, {1}, {end - first}}));
    inputs.push_back(inputs.back());  // Any index is clamped to the one expert.
    results.push_back(apply_one(node, inputs));
  }
  std::vector<std::int64_t> places(count);
  for (std::int64_t i = 0; i < count; ++i) places[order[i]] = i;
  return take(make_concatenate(results, 0, node.device), indices_from(places, {count}), 0);
}

}  // namespace

std::uint64_t sparsity(const Tape& tape, EntryId reader, EntryId table) {
  for (const EntryId entry : tables_of(tape, reader)) {
    if (tape.base_of(entry) != table) continue;
    return std::max<std::int64_t>(
        tape.node(entry).shape[0] / tape.node(tape.inputs(reader).back()).size, 1);
  }
  return 1;
}

std::vector<Arrays> indices_of_pickers(const Tape& tape) {
  std::vector<Arrays> pickers;
  std::vector<Array> effects;
  bool is_first = true;
  for (EntryId id = 0; id < tape.size(); ++id) {
    if (tape[id].kind == Kind::Output) effects.push_back(tape[id].array);
    const std::vector<Table> tables = picked_tables(tape, id);
    if (tables.empty()) continue;
    if (std::exchange(is_first, false) &&
        has_room_for_inputs(tape, Device::get(tape.node(id).device)))
      break;
    if (leave_on_host(tape, id, tables)) continue;
    effects.push_back(tape[tape.inputs(id).back()].array);
    pickers.push_back(std::exchange(effects, {}));
  }
  return pickers;
}

bool may_fetch_in_parts(const Tape& tape) {
  for (EntryId id = 0; id < tape.size(); ++id) {
    const Kind kind = tape[id].kind;
    if (kind == Kind::Input) {
      Storage& storage = *tape.node(id).storage;
      if (storage.is_backed(cpu) && !storage.is_on(cpu) && !storage.is_on(tape.node(id).device) &&
          storage.is_unplaced())
        return true;
    } else if (kind == Kind::Matmul || kind == Kind::Composite || kind == Kind::Gather) {
      if (!picked_tables(tape, id).empty() || !banded_tables(tape, id).empty()) return true;
    }
  }
  return false;
}

std::optional<Array> read_picks(const Match& match) {
  const Node& node = match.root();
  const std::vector<Table> tables = picked_tables(match.tape, match.id);
  if (tables.empty() || !node.inputs.back().is_evaluated()) return {};
  const bool clamps =
      node.kind != Kind::Gather || node.places().out_of_bounds == OutOfBounds::Ignore;
  const std::vector<std::int64_t> picks = rows_picked(node.inputs.back(), tables[0].rows(), clamps);
  if (node.kind == Kind::Gather) return gather_from_rows(node, tables[0], picks);
  return multiply_by_experts(node, tables, picks);
}

std::optional<Array> multiply_in_bands(const Match& match) {
  const Tape& tape = match.tape;
  const Node& node = match.root();
  const std::vector<Table> tables = banded_tables(tape, match.id);
  const Device& device = Device::get(node.device);
  if (tables.empty() || has_room_for_inputs(tape, device)) return {};
  std::size_t bytes = 0;
  for (const Table& table : tables) bytes += table.size_bytes();
  const std::size_t limit = device.state().allocator.limit();

  const std::int64_t rows = tables[0].rows();
  const auto count = static_cast<std::int64_t>(ceil_div(bytes, limit / largest_band + 1));
  const std::int64_t step = round_up(ceil_div(rows, count), 16);
  if (step >= rows) return {};
  Op op = op_of(node);
  Arrays results;
  for (std::int64_t first = 0; first < rows; first += step) {
    op.shape.back() = std::min(step, rows - first);
    Arrays operands{node.inputs[0]};
    for (const Table& table : tables)
      operands.push_back(table.band(first, op.shape.back(), device));
    if (node.kind == Kind::Matmul) operands[1] = make_transpose(operands[1], {1, 0});
    results.push_back(apply_one(op, operands));
  }
  return make_concatenate(results, static_cast<int>(node.shape.size()) - 1, node.device);
}

}  // namespace ferrule::detail

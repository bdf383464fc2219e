#include "runtime/memory/holders.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/sizes.h"

namespace ferrule::detail {
namespace {

constexpr std::size_t holders_named = 3;

std::string describe(const BufferInfo& buffer) {
  std::string text = buffer.dtype ? array_text(buffer) + " " : "";
  if (!buffer.file.empty()) {
    text += "mapped from " + buffer.file;
  } else {
    text += (buffer.dtype ? "from " : "") + buffer.op;
  }
  return buffer.where.empty() ? text : text + " at " + buffer.where;
}

std::string largest_holders(const Allocation* live) {
  std::size_t count = 0;
  for (const Allocation* each = live; each != nullptr; each = each->next) ++count;
  if (count == 0) return {};
  std::string text = fmt::format(" The largest of {} live buffers:", count);
  for (const BufferInfo& holder : list_buffers(live, holders_named))
    text += fmt::format(" {} ({}),", format_size(holder.bytes), describe(holder));
  text.back() = '.';
  return text;
}

}  // namespace

BufferInfo info_of(std::size_t bytes, const Label& label) {
  BufferInfo info;
  info.bytes = bytes;
  info.op = label.purpose;
  if (label.shape != nullptr) {
    info.shape = *label.shape;
    info.dtype = label.dtype;
  }
  if (label.where != nullptr) info.where = *label.where;
  return info;
}

std::vector<BufferInfo> list_buffers(const Allocation* live, std::size_t most,
                                     std::span<const Allocation* const> left_out) {
  std::vector<const Allocation*> holders;
  for (; live != nullptr; live = live->next) {
    if (!std::binary_search(left_out.begin(), left_out.end(), live)) holders.push_back(live);
  }
  const std::size_t count = std::min(holders.size(), most);
  std::partial_sort(
      holders.begin(), holders.begin() + count, holders.end(),
      [](const Allocation* a, const Allocation* b) { return a->counted > b->counted; });
  std::vector<BufferInfo> buffers;
  for (const Allocation* holder : std::span(holders).first(count)) {
    buffers.push_back(
        info_of(holder->counted, {holder->purpose, holder->holds_array ? &holder->shape : nullptr,
                                  holder->dtype, &holder->where}));
    if (holder->kind == Allocation::Kind::Mapping) buffers.back().file = holder->file;
  }
  return buffers;
}

void sort_by_size(std::vector<BufferInfo>& buffers) {
  std::stable_sort(buffers.begin(), buffers.end(),
                   [](const BufferInfo& a, const BufferInfo& b) { return a.bytes > b.bytes; });
}

std::string array_text(const BufferInfo& buffer) {
  if (!buffer.dtype) return {};
  return fmt::format("{} {}", name_of(*buffer.dtype), to_string(buffer.shape));
}

std::string describe(const Shortage& shortage) {
  std::string text = fmt::format(
      "out of memory on {}: {} ({} bytes) is needed for {}, with {} in use",
      to_string(shortage.device), format_size(shortage.request_bytes), shortage.request_bytes,
      describe(info_of(0, shortage.label)), format_size(shortage.in_use_bytes));
  if (shortage.fragmented_bytes >= mebibyte) {
    text += fmt::format(", {} in partly used pages", format_size(shortage.fragmented_bytes));
  }
  text += fmt::format(" and a memory limit of {}", format_size(shortage.limit_bytes));
  if (!shortage.cause.empty()) text += fmt::format(", but {}", shortage.cause);
  text += "." + largest_holders(shortage.live);
  if (!shortage.cause.empty()) return text + " Free memory or ask for less, and try again.";
  return text + fmt::format(
                    " Raise the limit ({}, FERRULE_MEMORY_LIMIT), {}free "
                    "arrays, or use smaller ones, and try again.",
                    shortage.is_ceiling ? "--memory-limit" : "set_memory_limit",
                    memory::is_spilling() || shortage.is_for_eval
                        ? ""
                        : "turn spilling on (FERRULE_SPILL=1), ");
}

}  // namespace ferrule::detail

std::string ferrule::memory::table(std::span<const BufferInfo> buffers, std::size_t most_rows) {
  const std::span<const BufferInfo> shown = buffers.first(std::min(buffers.size(), most_rows));
  std::size_t array_width = 5;
  std::size_t op_width = 2;
  for (const BufferInfo& buffer : shown) {
    array_width = std::max(array_width, detail::array_text(buffer).size());
    op_width = std::max(op_width, buffer.op.size());
  }
  std::string text;
  const auto add_row = [&](std::string_view size, std::string_view array, std::string_view op,
                           std::string_view origin) {
    text +=
        fmt::format("{:>11}  {:<{}}  {:<{}}  {}", size, array, array_width, op, op_width, origin);
    text.erase(text.find_last_not_of(' ') + 1).push_back('\n');
  };
  add_row("size", "array", "op", "file, source line");
  std::size_t total = 0;
  for (const BufferInfo& buffer : buffers) total += buffer.bytes;
  std::size_t rest = total;
  for (const BufferInfo& buffer : shown) {
    const bool has_both = !buffer.file.empty() && !buffer.where.empty();
    add_row(format_size(buffer.bytes), detail::array_text(buffer), buffer.op,
            buffer.file + (has_both ? ", " : "") + buffer.where);
    rest -= buffer.bytes;
  }
  if (shown.size() < buffers.size())
    add_row(format_size(rest), fmt::format("in {} more", buffers.size() - shown.size()), "", "");
  add_row(format_size(total), "in all", "", "");
  return text;
}

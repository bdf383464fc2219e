#include "runtime/out_of_memory.h"

#include <fmt/format.h>

#include <algorithm>
#include <vector>

#include "base/sizes.h"

namespace ferrule::detail {
namespace {

constexpr std::size_t holders_named = 3;

std::string describe(const Label& label) {
  if (label.shape == nullptr) return std::string(label.purpose);
  return fmt::format("{} {} from {}", name_of(label.dtype), to_string(*label.shape), label.purpose);
}

std::string largest_holders(const Allocation* live) {
  std::vector<const Allocation*> holders;
  for (; live != nullptr; live = live->next) holders.push_back(live);
  if (holders.empty()) return {};
  const std::size_t named = std::min(holders.size(), holders_named);
  std::partial_sort(
      holders.begin(), holders.begin() + named, holders.end(),
      [](const Allocation* a, const Allocation* b) { return a->counted > b->counted; });
  std::string text = fmt::format(" The largest of {} live buffers:", holders.size());
  for (std::size_t i = 0; i < named; ++i) {
    const Allocation& holder = *holders[i];
    const std::string what =
        holder.kind == Allocation::Kind::Mapping
            ? "mapped from " + holder.file
            : describe(
                  {holder.purpose, holder.holds_array ? &holder.shape : nullptr, holder.dtype});
    text += fmt::format(" {} ({}){}", format_size(holder.counted), what, i + 1 < named ? ',' : '.');
  }
  return text;
}

}  // namespace

std::string describe(const Shortage& shortage) {
  std::string text = fmt::format(
      "out of memory on {}: {} ({} bytes) is needed for {}, with {} in use",
      to_string(shortage.device), format_size(shortage.request_bytes), shortage.request_bytes,
      describe(shortage.label), format_size(shortage.in_use_bytes));
  if (shortage.fragmented_bytes >= mebibyte) {
    text += fmt::format(", {} in partly used pages", format_size(shortage.fragmented_bytes));
  }
  text += fmt::format(" and a memory limit of {}", format_size(shortage.limit_bytes));
  if (!shortage.cause.empty()) text += fmt::format(", but {}", shortage.cause);
  text += "." + largest_holders(shortage.live);
  text += shortage.cause.empty()
              ? " Raise the limit (set_memory_limit, FERRULE_MEMORY_LIMIT), free arrays, or use "
                "smaller ones, and try again."
              : " Free memory or ask for less, and try again.";
  return text;
}

}  // namespace ferrule::detail

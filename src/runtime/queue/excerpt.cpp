#include "runtime/queue/excerpt.h"

#include <algorithm>
#include <cstring>

namespace ferrule::detail {
namespace {

Address number(const void* pointer) { return reinterpret_cast<Address>(pointer); }

/// Whether any word could be an address in an operand. It would go stale.
bool hides_address(std::span<const Recording::InlineChunk> chunks, Excerpt::Operands operands) {
  const std::span<const std::byte> bytes = std::as_bytes(chunks);
  for (std::size_t at = 0; at < bytes.size(); at += sizeof(Address)) {
    Address word = 0;
    std::memcpy(&word, &bytes[at], sizeof(word));
    const auto contains = [&](const BoundArg* base) {
      return word >= base->reach.begin && word < base->reach.end;
    };
    if (word != 0 && std::ranges::any_of(operands, contains)) return true;
  }
  return false;
}

}  // namespace

Excerpt::Mark::Mark(const Recording& recording)
    : launches(recording.launches.size()),
      args(recording.args.size()),
      inline_chunks(recording.inline_chunks.size()),
      embedded(recording.embedded.size()),
      effects(recording.timeline_waits.size() + recording.work_waits.size() +
              recording.signals.size() + recording.handlers.size()) {}

std::optional<Excerpt> Excerpt::take(const Recording& recording, const Mark& start,
                                     Operands operands) {
  if (Mark(recording).effects != start.effects) return std::nullopt;
  const auto relative = [&](const BoundArg& arg) -> std::optional<Relative> {
    using enum Relative::Form;
    if (arg.kind == Arg::Kind::Inline)
      return Relative{Inline,         arg.kind, 0, number(arg.address) - start.inline_chunks,
                      arg.size_bytes, {}};
    const auto found = std::ranges::find(operands, arg.handle, &BoundArg::handle);
    if (found == operands.end()) return std::nullopt;
    const BoundArg* base = *found;
    const Address origin = number(base->address);
    const bool is_within = arg.reach.begin >= base->reach.begin && arg.reach.end <= base->reach.end;
    return Relative{arg.size_bytes == 0 ? Unused
                    : is_within         ? Within
                                        : Beyond,
                    arg.kind,
                    static_cast<std::uint32_t>(found - operands.begin()),
                    number(arg.address) - origin,
                    0,
                    {arg.reach.begin - origin, arg.reach.end - origin}};
  };

  Excerpt made;
  made.args_.reserve(recording.args.size() - start.args);
  for (const BoundArg& arg : std::span(recording.args).subspan(start.args)) {
    const std::optional<Relative> found = relative(arg);
    if (!found) return std::nullopt;
    made.args_.push_back(*found);
  }
  const auto chunks = std::span(recording.inline_chunks).subspan(start.inline_chunks);
  made.inline_chunks_.assign(chunks.begin(), chunks.end());
  const auto bytes = std::as_writable_bytes(std::span(made.inline_chunks_));
  for (const auto& [position, arg] : std::span(recording.embedded).subspan(start.embedded)) {
    const std::optional<Relative> found = relative(arg);
    if (!found) return std::nullopt;
    const std::size_t at = position - start.inline_chunks * sizeof(Recording::InlineChunk);
    made.embedded_.emplace_back(at, *found);
    std::memset(&bytes[at], 0, sizeof(Address));
  }
  if (hides_address(made.inline_chunks_, operands)) return std::nullopt;
  for (const Launch& launch : std::span(recording.launches).subspan(start.launches)) {
    made.launches_.push_back(launch);
    made.kernels_.push_back(launch.kernel->shared_from_this());
  }
  return made;
}

void Excerpt::Relative::resolve(const BoundArg& base, BoundArg& bound) const {
  const Address origin = number(base.address);
  const std::size_t offset = form == Form::Unused ? base.size_bytes : address;
  bound.address = reinterpret_cast<void*>(origin + offset);
  bound.size_bytes = base.size_bytes - offset;
  bound.native = base.native;
  bound.handle = base.handle;
  if (form == Form::Within) bound.reach = {origin + reach.begin, origin + reach.end};
  if (form == Form::Beyond) bound.reach = {0, UINTPTR_MAX};
}

void Excerpt::append_to(Recording& recording, Operands operands) const {
  const std::size_t first_chunk = recording.inline_chunks.size();
  const bool copies_bytes = !embedded_.empty();
  if (copies_bytes)
    recording.inline_chunks.insert(recording.inline_chunks.end(), inline_chunks_.begin(),
                                   inline_chunks_.end());
  for (const auto& [position, arg] : embedded_) {
    BoundArg bound{};
    arg.resolve(*operands[arg.operand], bound);
    std::memcpy(reinterpret_cast<std::byte*>(&recording.inline_chunks[first_chunk]) + position,
                static_cast<const void*>(&bound.address), sizeof(Address));
  }
  for (const Relative& arg : args_) {
    BoundArg& bound = recording.args.emplace_back();
    bound.kind = arg.kind;
    if (arg.form == Relative::Form::Inline) {
      // Kernels only read them.
      const Address own = number(inline_chunks_.data() + arg.address);
      bound.address = reinterpret_cast<void*>(copies_bytes ? first_chunk + arg.address : own);
      if (!copies_bytes) bound.reach = {own, own};
      bound.size_bytes = arg.inline_bytes;
    } else {
      arg.resolve(*operands[arg.operand], bound);
    }
  }
  for (const Launch& launch : launches_) recording.launches.push_back(launch);
}

}  // namespace ferrule::detail

#include "runtime/queue/excerpt.h"

#include <algorithm>
#include <cstring>

#include "base/prefetch.h"

namespace ferrule::detail {
namespace {

/// A recording is used again, after the thread that starts launches has read it.
constexpr std::size_t prefetch_distance_bytes = 1024;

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

Excerpt::Relative Excerpt::relative(const BoundArg& arg, const Mark& start,
                                    const FindOrigin& find_origin) {
  using enum Relative::Form;
  if (arg.kind == Arg::Kind::Inline)
    return {Inline, arg.kind, 0, number(arg.address) - start.inline_chunks, arg.size_bytes, {}};
  const std::optional<Origin> origin = find_origin(arg);
  if (!origin) {
    unmoved_.push_back(arg);
    unmoved_.back().handle = nullptr;
    return {Unmoved, arg.kind, static_cast<std::uint32_t>(unmoved_.size() - 1), 0, 0, {}};
  }
  const auto& [operand, address, reach] = *origin;
  const bool is_whole = arg.reach.begin == reach.begin && arg.reach.end == reach.end;
  const bool is_within = arg.reach.begin >= reach.begin && arg.reach.end <= reach.end;
  return {arg.size_bytes == 0 ? Unused
          : is_whole          ? Whole
          : is_within         ? Within
                              : Beyond,
          arg.kind,
          static_cast<std::uint32_t>(operand),
          number(arg.address) - address,
          0,
          {arg.reach.begin - address, arg.reach.end - address}};
}

Excerpt::Excerpt(const Recording& recording, const Mark& start, const FindOrigin& find_origin) {
  args_.reserve(recording.args.size() - start.args);
  for (const BoundArg& arg : std::span(recording.args).subspan(start.args))
    args_.push_back(relative(arg, start, find_origin));
  const auto chunks = std::span(recording.inline_chunks).subspan(start.inline_chunks);
  inline_chunks_.assign(chunks.begin(), chunks.end());
  const auto bytes = std::as_writable_bytes(std::span(inline_chunks_));
  for (const auto& [position, arg] : std::span(recording.embedded).subspan(start.embedded)) {
    const Relative found = relative(arg, start, find_origin);
    if (found.form == Relative::Form::Unmoved) continue;
    const std::size_t at = position - start.inline_chunks * sizeof(Recording::InlineChunk);
    embedded_.emplace_back(at, found);
    std::memset(&bytes[at], 0, sizeof(Address));
  }
  for (const Launch& launch : std::span(recording.launches).subspan(start.launches)) {
    launches_.push_back(launch);
    kernels_.push_back(launch.kernel->shared_from_this());
  }
}

std::optional<Excerpt> Excerpt::take(const Recording& recording, const Mark& start,
                                     Operands operands) {
  if (Mark(recording).effects != start.effects) return std::nullopt;
  Excerpt made(recording, start, [&](const BoundArg& arg) -> std::optional<Origin> {
    const auto found = std::ranges::find(operands, arg.handle, &BoundArg::handle);
    if (found == operands.end()) return std::nullopt;
    return Origin{static_cast<std::size_t>(found - operands.begin()), number((*found)->address),
                  (*found)->reach};
  });
  if (!made.unmoved_.empty() || hides_address(made.inline_chunks_, operands)) return std::nullopt;
  return made;
}

void Excerpt::Relative::resolve(const BoundArg& base, BoundArg& bound) const {
  const Address origin = number(base.address);
  const std::size_t offset = form == Form::Unused ? base.size_bytes : address;
  bound.address = reinterpret_cast<void*>(origin + offset);
  bound.size_bytes = base.size_bytes - offset;
  bound.native = base.native;
  bound.handle = base.handle;
  if (form == Form::Whole) bound.reach = base.reach;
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
    prefetch_for_writing(number(&bound) + prefetch_distance_bytes);
    bound.kind = arg.kind;
    if (arg.form == Relative::Form::Inline) {
      // Kernels only read them.
      const Address own = number(inline_chunks_.data() + arg.address);
      bound.address = reinterpret_cast<void*>(copies_bytes ? first_chunk + arg.address : own);
      if (!copies_bytes) bound.reach = {own, own};
      bound.size_bytes = arg.inline_bytes;
    } else if (arg.form == Relative::Form::Unmoved) {
      bound = unmoved_[arg.operand];
    } else {
      arg.resolve(*operands[arg.operand], bound);
    }
  }
  for (const Launch& launch : launches_)
    prefetch_for_writing(number(&recording.launches.emplace_back(launch)) +
                         prefetch_distance_bytes);
}

}  // namespace ferrule::detail

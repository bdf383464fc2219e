// A scan of a few long lines by decoupled look-back, which reads and writes each element once.
//
// A threadgroup takes a tile and posts its total. Tiles come in *gangs* of one for each thread, and
// the last of a gang also posts the total so far. A tile starts from that of the gang before, and
// the totals of the earlier tiles of its own, always combined in the same way. So the result
// repeats exactly, which it would not if each tile looked back only as far as it had to. It relies
// on threadgroups starting in their order, as they do on CUDA.
#pragma once

#include "ferrule/gpu/scan.h"

namespace ferrule::shader {

/// A post has a total of up to 4 bytes in its low half, and is 0 until it is made.
template <typename Total>
FERRULE_FUNCTION void post(uint64* place, Total total) {
  uint32 bits = 0;
  memcpy(&bits, &total, sizeof(total));
  *static_cast<volatile uint64*>(place) = uint64(1) << 32 | bits;
}

template <typename Total>
FERRULE_FUNCTION Total await_post(const uint64* place) {
  uint64 word;
  do {
    word = *static_cast<const volatile uint64*>(place);
  } while (word == 0);
  Total total;
  memcpy(&total, &word, sizeof(total));
  return total;
}

/// A first dispatch, in the phase Parts, clears the posts: two for each tile.
template <typename Op, typename T, typename Shared, typename Input>
FERRULE_FUNCTION void lookback_scan(Context context, Shared& memory, Input input, T* out,
                                    uint8* scratch, const ScanParameters& sizes) {
  using Total = Wide<T>;
  const Team<Along::X> team = {context};
  const int tiles = sizes.split.parts;
  uint64* posts = reinterpret_cast<uint64*>(scratch);
  if (sizes.split.phase == Phase::Parts) {
    const int64 index = int64(context.group_index().x) * team.size() + team.member();
    if (index < 2 * tiles * sizes.lines) posts[index] = 0;
    return;
  }
  const int64 line = context.group_index().x / tiles;
  const int tile = context.group_index().x % tiles;
  posts += 2 * tiles * line;
  const auto part_from = [&](int half) {
    const int64 first = (int64(2 * tile + half) * team.size() + team.member()) * scan_lanes;
    return ScanPart<Op, Along::X, T>(input, line * sizes.length, sizes.length, first, sizes);
  };
  const auto low = part_from(0);
  const auto high = part_from(1);
  const Prefix<Total> in_low = scan_team<Op>(team, low.total(), memory);
  const Prefix<Total> in_high = scan_team<Op>(team, high.total(), memory);
  const Total total = Op::apply(in_low.total, in_high.total);
  if (team.member() == 0) post(posts + tile, total);

  const int in_gang = tile % team.size();
  const int gang = tile / team.size();
  Total earlier = Op::template identity<Total>();
  if (team.member() < in_gang) earlier = await_post<Total>(posts + tile - in_gang + team.member());
  if (team.member() == in_gang && gang > 0) earlier = await_post<Total>(posts + tiles + gang - 1);
  earlier = scan_team<Op>(team, earlier, memory).total;
  if (team.member() == 0 && in_gang == team.size() - 1)
    post(posts + tiles + gang, Op::apply(earlier, total));
  low.store(team, out, Op::apply(earlier, in_low.before), sizes);
  high.store(team, out, Op::apply(Op::apply(earlier, in_low.total), in_high.before), sizes);
}

}  // namespace ferrule::shader

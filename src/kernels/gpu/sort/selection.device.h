// Radix selection. The key at the place `kth` is narrowed down from its highest bits, until one
// element is left or only equal ones are. Then each element knows its side, and counts its place.
#pragma once

#include "ferrule/gpu/selection_parameters.h"
#include "ferrule/gpu/sort.h"

namespace ferrule::shader {

/// The keys that are left are those that begin with `prefix`, above the bit `shift`: the *ties*.
template <typename Key>
struct Threshold {
  Key prefix;
  int shift;
  uint32 below;  ///< The count of smaller keys.
  uint32 ties;
  // How many of each lie before the elements at hand.
  uint32 below_before;
  uint32 ties_before;

  FERRULE_FUNCTION bool is_found() const { return ties == 1 || shift == 0; }
  FERRULE_FUNCTION bool is_below(Key key) const { return key < prefix; }
  FERRULE_FUNCTION bool is_tie(Key key) const {
    return shift == 8 * sizeof(Key) || (key ^ prefix) >> shift == 0;
  }

  /// In the partition, for element `index`, which comes after so many more of each.
  FERRULE_FUNCTION uint32 place_of(Key key, uint32 index, uint32 kth, uint32 more_below,
                                   uint32 more_ties) const {
    const uint32 quota = kth - below;
    const uint32 earlier_ties = ties_before + more_ties;
    const uint32 low = below_before + more_below + smaller(earlier_ties, quota);
    if (is_below(key) || (is_tie(key) && earlier_ties < quota)) return low;
    if (is_tie(key) && earlier_ties == quota) return kth;
    return kth + index - low + (earlier_ties > quota ? 0 : 1);
  }
};

template <typename T>
FERRULE_FUNCTION Threshold<Word<T>> whole_row(FERRULE_CONSTANT SelectionSizes& sizes) {
  return {0, 8 * sizeof(T), 0, uint32(sizes.length), 0, 0};
}

template <typename Key>
struct SelectionMemory {
  enum : int { warps = selection_threads / warp_size };
  SortEntry<Key> chosen[warps * most_sorted_by_warp];
  uint32 counts[selection_threads];
  uint32 totals[3][warps];
  Threshold<Key> found;
};

/// Of entry `own`, if the first `count` were sorted.
template <typename Key>
FERRULE_FUNCTION int place_among(FERRULE_SHARED SortEntry<Key>* entries, int count, int own) {
  const SortEntry<Key> entry = entries[own];
  int place = 0;
  for (int i = 0; i < count; ++i) {
    const SortEntry<Key> other = entries[i];
    place += other.key < entry.key || (other.key == entry.key && other.index < entry.index);
  }
  return place;
}

/// Writes the indices of `count` entries in their order. Each of `step` threads takes some.
template <typename Key>
FERRULE_FUNCTION void write_in_order(FERRULE_SHARED SortEntry<Key>* chosen, int count, int first,
                                     int step, FERRULE_DEVICE uint32* out) {
  for (int i = first; i < count; i += step)
    out[place_among(chosen, count, i)] = uint32(chosen[i].index);
}

/// A row lies in the registers of a warp, or of some of its lanes, and goes one bit at a time.
template <int Each, typename T>
FERRULE_FUNCTION void select_short_rows(Context context,
                                        FERRULE_SHARED SelectionMemory<Word<T>>& memory,
                                        FERRULE_DEVICE const T* input, FERRULE_DEVICE uint32* out,
                                        FERRULE_CONSTANT SelectionSizes& sizes) {
  using Key = Word<T>;
  const int member = context.thread_index().x;
  const int lane = member & (sizes.lanes - 1);
  const int64 row =
      int64(context.group_index().x) * (selection_threads / sizes.lanes) + member / sizes.lanes;
  const int length = row < sizes.rows ? int(sizes.length) : 0;
  const uint32 kth = uint32(sizes.kth);
  const uint32 team = ~0U >> (warp_size - sizes.lanes) << ((member - lane) % warp_size);
  // What lies past the row has the last key, and comes after those that have it too.
  Key keys[Each];
#pragma unroll
  for (int i = 0; i < Each; ++i) {
    keys[i] = ~Key(0) >> (8 * (sizeof(Key) - sizeof(T)));
    if (i * sizes.lanes + lane < length)
      keys[i] = sort_key<T>(input[row * sizes.length + i * sizes.lanes + lane]);
  }
  Threshold<Key> threshold = whole_row<T>(sizes);
  threshold.ties = length == 0 ? 1 : Each * sizes.lanes;
  while (context.ballot(!threshold.is_found()) != 0) {
    const Key middle = threshold.prefix | Key(1) << (threshold.shift > 0 ? threshold.shift - 1 : 0);
    uint32 below = 0;
#pragma unroll
    for (int i = 0; i < Each; ++i) below += keys[i] < middle;
    for (int mask = 1; mask < sizes.lanes; mask *= 2) below += context.shuffle_xor(below, mask);
    if (threshold.is_found()) continue;
    const uint32 lower_ties = below - threshold.below;
    --threshold.shift;
    threshold.ties = below > kth ? lower_ties : threshold.ties - lower_ties;
    threshold.prefix = below > kth ? threshold.prefix : middle;
    threshold.below = below > kth ? threshold.below : below;
  }
  const uint32 earlier = team & ((1U << (member % warp_size)) - 1);
  FERRULE_SHARED SortEntry<Key>* chosen =
      memory.chosen + (member - lane) * (most_sorted_by_warp / warp_size);
  out += row * sizes.count;
#pragma unroll
  for (int i = 0; i < Each; ++i) {
    const uint32 below = context.ballot(threshold.is_below(keys[i]));
    const uint32 ties = context.ballot(threshold.is_tie(keys[i]));
    const int index = i * sizes.lanes + lane;
    const uint32 place = threshold.place_of(keys[i], index, kth, math::count_bits(below & earlier),
                                            math::count_bits(ties & earlier)) -
                         uint32(sizes.first);
    threshold.below_before += math::count_bits(below & team);
    threshold.ties_before += math::count_bits(ties & team);
    if (index >= length || place >= uint32(sizes.count)) continue;
    if (sizes.is_sorted) {
      chosen[place] = {keys[i], Key(index)};
    } else {
      out[place] = index;
    }
  }
  context.warp_barrier();
  if (sizes.is_sorted && length != 0)
    write_in_order(chosen, int(sizes.count), lane, sizes.lanes, out);
}

/// The part of a longer row that a threadgroup takes.
template <typename T>
struct RowPart {
  using Key = Word<T>;
  enum : int { rounds = selection_tile / selection_threads };

  Context context;
  FERRULE_SHARED SelectionMemory<Key>* memory;
  FERRULE_DEVICE const T* row;
  int64 begin;
  int64 end;

  FERRULE_FUNCTION int member() const { return context.thread_index().x; }
  /// A warp has a stretch of a tile, and takes 32 neighbours in each round.
  FERRULE_FUNCTION int64 index_in(int64 tile, int round) const {
    return tile + (member() / warp_size * rounds + round) * warp_size + member() % warp_size;
  }
  FERRULE_FUNCTION Vector<Key, rounds> load(int64 tile) const {
    T values[rounds];  // All loads are in flight before any is looked at.
#pragma unroll
    for (int i = 0; i < rounds; ++i) values[i] = row[smaller(index_in(tile, i), end - 1)];
    Vector<Key, rounds> keys;
#pragma unroll
    for (int i = 0; i < rounds; ++i) keys.lanes[i] = sort_key<T>(values[i]);
    return keys;
  }

  /// Thread d gets how many of the part's ties have d as their next digit.
  FERRULE_FUNCTION uint32 count_digits(Threshold<Key> threshold) const {
    memory->counts[member()] = 0;
    context.barrier();
    for (int64 tile = begin; tile < end; tile += selection_tile) {
      const Vector<Key, rounds> keys = load(tile);
#pragma unroll
      for (int i = 0; i < rounds; ++i) {
        if (index_in(tile, i) < end && threshold.is_tie(keys.lanes[i]))
          count_atomically(&memory->counts[keys.lanes[i] >> (threshold.shift - 8) & 255]);
      }
    }
    context.barrier();
    return memory->counts[member()];
  }

  /// The sum over the threads before this one. Calls with one `slot` have a barrier between them.
  FERRULE_FUNCTION uint32 sum_before(uint32 value, int slot) const {
    uint32 before = 0;
    for (int mask = 1; mask < warp_size; mask *= 2) {
      const uint32 other = context.shuffle_xor(value, mask);
      before += (member() & mask) != 0 ? other : 0;
      value += other;
    }
    if (member() % warp_size == 0) memory->totals[slot][member() / warp_size] = value;
    context.barrier();
    for (int warp = 0; warp < member() / warp_size; ++warp) before += memory->totals[slot][warp];
    return before;
  }

  /// By one digit. Thread d has its count in the whole row, and in the parts before this one.
  FERRULE_FUNCTION Threshold<Key> narrow(Threshold<Key> threshold, uint32 kth, uint32 count,
                                         uint32 earlier) const {
    const uint32 below = threshold.below + sum_before(count, 0);
    const uint32 below_before = threshold.below_before + sum_before(earlier, 1);
    const int shift = threshold.shift - 8;
    if (below <= kth && kth - below < count)
      memory->found = {
          threshold.prefix | Key(member()) << shift, shift, below, count, below_before, earlier};
    context.barrier();
    return memory->found;
  }

  FERRULE_FUNCTION void write_places(Threshold<Key> threshold, FERRULE_DEVICE uint32* out,
                                     FERRULE_CONSTANT SelectionSizes& sizes) const {
    const uint32 earlier = (1U << (member() % warp_size)) - 1;
    for (int64 tile = begin; tile < end; tile += selection_tile) {
      const Vector<Key, rounds> keys = load(tile);
      // Counts have the smaller keys in their low half, and the ties in the high one.
      uint32 before[rounds];
      uint32 total = 0;
#pragma unroll
      for (int i = 0; i < rounds; ++i) {
        const uint32 below = context.ballot(threshold.is_below(keys.lanes[i]));
        const uint32 ties = context.ballot(threshold.is_tie(keys.lanes[i]));
        before[i] =
            total + math::count_bits(below & earlier) + (math::count_bits(ties & earlier) << 16);
        total += math::count_bits(below) + (math::count_bits(ties) << 16);
      }
      if (member() % warp_size == 0) memory->totals[2][member() / warp_size] = total;
      context.barrier();
      uint32 start = 0;
      total = 0;
      for (int warp = 0; warp < SelectionMemory<Key>::warps; ++warp) {
        start = warp == member() / warp_size ? total : start;
        total += memory->totals[2][warp];
      }
      context.barrier();
#pragma unroll
      for (int i = 0; i < rounds; ++i) {
        const uint32 index = uint32(index_in(tile, i));
        const uint32 counts = start + before[i];
        const uint32 place = threshold.place_of(keys.lanes[i], index, uint32(sizes.kth),
                                                counts & 0xffff, counts >> 16) -
                             uint32(sizes.first);
        if (index_in(tile, i) < end && place < uint32(sizes.count)) out[place] = index;
      }
      threshold.below_before += total & 0xffff;
      threshold.ties_before += total >> 16;
    }
  }

  /// For a few places at one end of a whole row, in two passes. Each team of threads finds its
  /// element that is nearest to that end. The wanted elements are no farther than so many of those,
  /// and few others are. False, with nothing written, if too many are.
  FERRULE_FUNCTION bool write_few(FERRULE_DEVICE uint32* out,
                                  FERRULE_CONSTANT SelectionSizes& sizes) const {
    constexpr int room = SelectionMemory<Key>::warps * most_sorted_by_warp;
    const bool is_top = sizes.first != 0;
    const Key flip = is_top ? ~Key(0) : 0;
    const int count = int(sizes.count);
    Key nearest = ~Key(0);
    for (int64 tile = begin; tile < end; tile += selection_tile) {
      const Vector<Key, rounds> keys = load(tile);
#pragma unroll
      for (int i = 0; i < rounds; ++i) {
        if (index_in(tile, i) < end) nearest = smaller<Key>(nearest, keys.lanes[i] ^ flip);
      }
    }
    // Fewer of them are quicker to rank.
    int team = 1;
    for (; team < 8 && 4 * team * count <= selection_threads; team *= 2)
      nearest = smaller<Key>(nearest, context.shuffle_xor(nearest, team));
    if (member() % team == 0) memory->chosen[member() / team] = {nearest, Key(member())};
    if (member() == 0) memory->counts[0] = 0;
    context.barrier();
    const int teams = selection_threads / team;
    if (member() < teams && place_among(&memory->chosen[0], teams, member()) == count - 1)
      memory->found.prefix = memory->chosen[member()].key;
    context.barrier();
    const Key farthest = memory->found.prefix;
    for (int64 tile = begin; tile < end; tile += selection_tile) {
      const Vector<Key, rounds> keys = load(tile);
#pragma unroll
      for (int i = 0; i < rounds; ++i) {
        if ((keys.lanes[i] ^ flip) > farthest || index_in(tile, i) >= end) continue;
        const uint32 slot = count_atomically(&memory->counts[0]);
        if (slot < room) memory->chosen[slot] = {keys.lanes[i], Key(index_in(tile, i))};
      }
    }
    context.barrier();
    const uint32 found = memory->counts[0];
    context.barrier();
    if (found > room) return false;
    for (int i = member(); i < int(found); i += selection_threads) {
      const int place =
          place_among(&memory->chosen[0], int(found), i) - (is_top ? int(found) - count : 0);
      if (place >= 0 && place < count) out[place] = uint32(memory->chosen[i].index);
    }
    return true;
  }

  /// Of the indices that all parts have written.
  FERRULE_FUNCTION void sort_chosen(FERRULE_DEVICE uint32* out, int count) const {
    if (member() < count)
      memory->chosen[member()] = {sort_key<T>(row[out[member()]]), out[member()]};
    context.barrier();
    context.buffer_barrier();
    write_in_order(&memory->chosen[0], count, member(), selection_threads, out);
  }
};

/// A threadgroup takes a row.
template <typename T>
FERRULE_FUNCTION void select_rows(Context context, FERRULE_SHARED SelectionMemory<Word<T>>& memory,
                                  FERRULE_DEVICE const T* input, FERRULE_DEVICE uint32* out,
                                  FERRULE_CONSTANT SelectionSizes& sizes) {
  const int64 row = context.group_index().x;
  const RowPart<T> part = {context, &memory, input + row * sizes.length, 0, sizes.length};
  if (sizes.is_sorted && part.write_few(out + row * sizes.count, sizes)) return;
  Threshold<Word<T>> threshold = whole_row<T>(sizes);
  while (!threshold.is_found())
    threshold = part.narrow(threshold, uint32(sizes.kth), part.count_digits(threshold), 0);
  part.write_places(threshold, out + row * sizes.count, sizes);
  if (!sizes.is_sorted) return;
  context.buffer_barrier();
  part.sort_chosen(out + row * sizes.count, int(sizes.count));
}

/// One of the passes over long rows, whose parts lie along x. It narrows by the counts that the
/// pass before left, and then counts the next digit or, after the last, writes the places. One more
/// sorts. Passes take turns at the two halves of `counts`.
template <typename T>
FERRULE_FUNCTION void select_long_rows(Context context,
                                       FERRULE_SHARED SelectionMemory<Word<T>>& memory,
                                       FERRULE_DEVICE const T* input, FERRULE_DEVICE uint32* out,
                                       FERRULE_CONSTANT SelectionSizes& sizes,
                                       FERRULE_DEVICE uint32* counts,
                                       FERRULE_DEVICE uint8* states) {
  const int64 group = context.group_index().x;
  const int64 row = group / sizes.parts;
  const int own = int(group % sizes.parts);
  const RowPart<T> part = {context, &memory, input + row * sizes.length, own * sizes.span,
                           smaller((own + 1) * sizes.span, int64(sizes.length))};
  out += row * sizes.count;
  if (sizes.pass > int(sizeof(T))) return part.sort_chosen(out, int(sizes.count));
  auto state =
      reinterpret_cast<FERRULE_DEVICE Threshold<Word<T>>*>(states + group * selection_state_bytes);
  const int64 bank = sizes.rows * sizes.parts * selection_threads;
  counts += row * sizes.parts * selection_threads + part.member();
  Threshold<Word<T>> threshold = whole_row<T>(sizes);
  if (sizes.pass > 0) threshold = *state;
  if (sizes.pass > 0 && !threshold.is_found()) {
    uint32 count = 0;
    uint32 earlier = 0;
#pragma unroll 8
    for (int other = 0; other < sizes.parts; ++other) {
      earlier = other == own ? count : earlier;
      count += counts[(sizes.pass + 1) % 2 * bank + other * selection_threads];
    }
    threshold = part.narrow(threshold, uint32(sizes.kth), count, earlier);
  }
  if (sizes.pass == int(sizeof(T))) return part.write_places(threshold, out, sizes);
  context.buffer_barrier();
  if (part.member() == 0) *state = threshold;
  if (!threshold.is_found())
    counts[sizes.pass % 2 * bank + own * selection_threads] = part.count_digits(threshold);
}

}  // namespace ferrule::shader

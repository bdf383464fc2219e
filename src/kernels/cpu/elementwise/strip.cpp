#include "kernels/cpu/elementwise/strip.h"

#include <algorithm>
#include <cstring>
#include <span>
#include <utility>

#include "base/sizes.h"
#include "kernels/cpu/copy/copy.h"

namespace ferrule::detail::cpu {
namespace {

/// Runs the last elements of a step, which are less than a granule, through padded copies.
void run_tail(const Step& step, std::byte* out, const Source* sources, int arity,
              std::int64_t first, std::int64_t count) {
  alignas(64) std::byte padded[4][granule_bytes];
  std::array<Source, 3> tails{};
  for (int i = 0; i < arity; ++i) {
    tails[i] = sources[i];
    if (sources[i].stride == 0) continue;
    const std::size_t size = step.arg_sizes[std::min<int>(i, step.arity - 1)];
    std::memset(padded[i], 0, granule_bytes);
    std::memcpy(padded[i], sources[i].data + first * size, count * size);
    tails[i].data = padded[i];
  }
  step.loop(padded[3], tails.data(), granule);
  std::memcpy(out + first * step.size, padded[3], count * step.size);
}

using Call = Strip::Call;

bool suits_accumulator(const Call& call) {
  return call.step->order &&
         (call.step->order != Order::LoadBFloat16 || call.sources[0].stride != 0);
}

/// Writes the commands that leave the call's result in the accumulator, which has register `held`.
Command* write_op(const Call& call, int held, Command* next) {
  const Step& step = *call.step;
  const auto with_source = [&](Order order, int i) {
    *next++ = {order, call.advances[i], const_cast<std::byte*>(call.sources[i].data)};
  };
  const auto is_uniform = [&](int i) { return call.sources[i].stride == 0; };
  const Order order = *step.order;
  if (order == Order::LoadBFloat16) return with_source(order, 0), next;
  const bool is_second =
      step.arity == 2 && step.args[0] != held && (step.args[1] == held || is_uniform(0));
  const int own = is_second ? 1 : 0;
  if (step.args[own] != held) with_source(is_uniform(own) ? Order::LoadUniform : Order::Load, own);
  if (order == Order::Multiply && step.args[0] == step.args[1]) {
    *next++ = {Order::Square, 0, nullptr};
  } else if (step.arity == 2) {
    with_source(order_with(order, is_second, is_uniform(1 - own)), 1 - own);
  } else if (order != Order::StoreBFloat16) {
    *next++ = {order, 0, nullptr};
  }
  return next;
}

/// Whether the next call, which is the only reader, takes the result from the accumulator alone.
bool is_handed_on(const Call& call, const Call& next) {
  const Step& reader = *next.step;
  return call.step->is_local() && call.step->feeds_only_next && suits_accumulator(next) &&
         (reader.args[0] != reader.args[1] || reader.order == Order::Multiply);
}

/// It takes `count` elements from the one at `first`.
void run_call(const Call& call, std::int64_t first, std::int64_t count) {
  std::array<Source, 3> sources = call.sources;
  for (int i = 0; i < 3; ++i) sources[i].data += first * call.advances[i];
  std::byte* const out = call.out + first * call.advances[3];
  if (call.is_exact && count % granule != 0) {
    run_exactly(*call.step, out, sources.data(), call.step->arity, count);
  } else {
    call.step->loop(out, sources.data(), round_up(count, granule));
  }
}

void stream_result(const Call& call, std::int64_t first, std::int64_t count) {
  copy_non_temporal(call.non_temporal_out + first * call.step->size, call.out,
                    count * call.step->size);
}

}  // namespace

void run_exactly(const Step& step, std::byte* out, const Source* sources, int arity,
                 std::int64_t count) {
  const std::int64_t whole = round_down(count, granule);
  if (whole > 0) step.loop(out, sources, whole);
  if (whole < count) run_tail(step, out, sources, arity, whole, count - whole);
}

std::span<const Strip::Move> Strip::choose_moves(std::span<const Call> calls) {
  constexpr int nothing = -2;
  Move* move = moves_.data();
  Command* next = commands_.data();
  const Command* open = nullptr;
  int held = nothing;
  for (const Call& call : calls) {
    bool streams = call.non_temporal_out != nullptr;
    if (!suits_accumulator(call)) {
      *move++ = {nullptr, &call, streams};
      continue;
    }
    if (open == nullptr) open = next, held = nothing;
    next = write_op(call, held, next);
    const Step& step = *call.step;
    const bool is_last = &call == &calls.back() || !suits_accumulator((&call)[1]);
    held = step.result;
    if (step.order == Order::StoreBFloat16) {
      *next++ = {Order::StoreBFloat16, call.advances[3], call.out};
      held = step.args[0] != step.result ? step.args[0] : nothing;
    } else {
      bool is_needed = is_last || !is_handed_on(call, (&call)[1]);
      if (streams && reinterpret_cast<std::uintptr_t>(call.non_temporal_out) % 64 == 0) {
        *next++ = {Order::Stream, step.size, call.non_temporal_out};
        streams = false;
        is_needed = step.feeds_a_map;
      }
      if (is_needed) *next++ = {Order::Store, call.advances[3], call.out};
    }
    if (!is_last && !streams) continue;
    *next++ = {Order::End, 0, nullptr};
    *move++ = {std::exchange(open, nullptr), &call, streams};
  }
  return {moves_.data(), move};
}

void Strip::run(std::int64_t elements, const TilePrefetcher& prefetcher) {
  const std::span<const Call> calls(calls_.data(), std::exchange(call_count_, 0));
  const Step& first = *calls.front().step;
  const auto prefetched_by = [&](std::int64_t done) {
    return (elements * first.prefetch_from + done * (first.prefetch_to - first.prefetch_from)) / 16;
  };
  std::int64_t done = 0;
  if (elements >= piece) {
    const std::span<const Move> moves = choose_moves(calls);
    for (; done + piece <= elements; done += piece) {
      prefetcher.prefetch(prefetched_by(done), prefetched_by(done + piece));
      for (const Move& move : moves) {
        move.commands != nullptr ? run_commands_(move.commands, done)
                                 : run_call(*move.call, done, piece);
        if (move.streams) stream_result(*move.call, done, piece);
      }
    }
  }
  if (done == elements) return;
  prefetcher.prefetch(prefetched_by(done), prefetched_by(elements));
  for (const Call& call : calls) {
    run_call(call, done, elements - done);
    if (call.non_temporal_out != nullptr) stream_result(call, done, elements - done);
  }
}

}  // namespace ferrule::detail::cpu

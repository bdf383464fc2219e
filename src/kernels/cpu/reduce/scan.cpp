// Running totals. Floats accumulate in double.
#include <algorithm>
#include <limits>
#include <numbers>

#include "base/system.h"
#include "kernels/cpu/copy/copy.h"
#include "kernels/cpu/elementwise/blocks.h"
#include "kernels/cpu/elementwise/fused.h"
#include "kernels/cpu/elementwise/scalar_ops.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/reduce/running_sums.h"
#include "kernels/cpu/support.h"
#include "kernels/launches/reduce.h"

namespace ferrule::detail::cpu {
namespace {

constexpr std::int64_t task_elements = 32 * 1024;
/// The columns that one task carries along.
constexpr std::int64_t strip_width = 256;
/// Long axes are cut until there are this many tasks. It does not follow the pool's size, so that
/// results do not either.
constexpr std::int64_t least_tasks = 8;
constexpr std::int64_t shortest_in_vectors = 32;

/// A prologue makes about so many elements at a time.
constexpr std::int64_t piece_elements = 8 * 1024;

/// Makes the positions from `begin` to `end` of a line. Whole lines may be followed by others.
void run_prologue(const FusedJob& job, const ScanShape& shape, std::int64_t line, Range positions) {
  const bool mirrors = shape.reverse && positions.end <= shape.length;
  const std::int64_t first =
      line * shape.length + (mirrors ? shape.length - positions.end : positions.begin);
  run_block(job, {first * shape.inner, (first + positions.size()) * shape.inner});
}

template <ScanOp op, typename T>
class Scanner {
  using Total = std::conditional_t<is_half_type<T> || std::is_floating_point_v<T>, double, T>;
  using Totals = std::array<Total, strip_width>;
  static constexpr bool sums_floats =
      op == ScanOp::Sum && std::is_same_v<Total, double> && sizeof(T) <= 4;

 public:
  Scanner(const Launch& launch, const FusedJob* prologue)
      : shape_(launch.value<ScanShape>(2)),
        prologue_(prologue),
        in_(launch.pointer<const T>(0)),
        out_(launch.pointer<T>(1)),
        strips_(ceil_div(shape_.inner, strip_width)),
        width_(std::min(shape_.inner, strip_width)),
        in_vectors_(sums_floats && shape_.inner == 1 && shape_.length >= shortest_in_vectors),
        is_non_temporal_(in_vectors_ && std::is_same_v<T, float> && shape_.inclusive &&
                         !shape_.reverse && in_ != out_ &&
                         outgrows_caches(product(shape_.outer, shape_.length, 2 * sizeof(T)))) {}

  void run() const {
    const std::int64_t lines = shape_.outer * strips_;
    const std::int64_t elements = shape_.length * width_;
    const std::int64_t parts = std::min(least_tasks / lines, elements / (8 * task_elements));
    if (parts > 1) return run_in_parts(lines, parts);
    parallel_ranges(lines, task_elements / elements, [&](std::int64_t begin, std::int64_t end) {
      // A prologue makes short lines several at a time, and others in pieces.
      const bool is_short = prologue_ != nullptr && elements <= 4 * piece_elements;
      const std::int64_t group =
          is_short ? std::max<std::int64_t>(2, piece_elements / elements) : end - begin;
      for (std::int64_t first = begin; first < end; first += group) {
        const std::int64_t last = std::min(end, first + group);
        if (is_short) run_prologue(*prologue_, shape_, first, {0, (last - first) * shape_.length});
        scan_lines(first, last, is_short ? nullptr : prologue_);
      }
      if (is_non_temporal_) fence_non_temporal();
    });
  }

 private:
  static Total identity() {
    if constexpr (op == ScanOp::Sum || op == ScanOp::Product) {
      return Total(op == ScanOp::Product ? 1 : 0);
    } else {
      return convert<Total>((op == ScanOp::Min ? 1 : -1) * std::numeric_limits<double>::infinity());
    }
  }

  static Total combine(Total a, Total b) {
    if constexpr (op == ScanOp::Sum) return scalar::apply<MapOp::Add>(a, b);
    if constexpr (op == ScanOp::Product) return scalar::apply<MapOp::Multiply>(a, b);
    if constexpr (op == ScanOp::Max) return scalar::apply<MapOp::Maximum>(a, b);
    if constexpr (op == ScanOp::Min) return scalar::apply<MapOp::Minimum>(a, b);
    if constexpr (op == ScanOp::LogSumExp) {
      return a == b ? a + std::numbers::ln2
                    : std::max(a, b) + std::log1p(std::exp(-std::abs(a - b)));
    }
  }

  void scan_lines(std::int64_t begin, std::int64_t end, const FusedJob* prologue) const {
    Totals totals{};
    for (std::int64_t line = prologue == nullptr ? scan_in_pairs(begin, end) : begin; line < end;
         ++line) {
      std::fill_n(totals.begin(), width_, identity());
      advance_in_pieces<true>(line, {0, shape_.length}, totals, prologue);
    }
  }

  template <bool Writes>
  void advance_in_pieces(std::int64_t line, Range positions, Totals& totals,
                         const FusedJob* prologue) const {
    const std::int64_t piece = prologue == nullptr ? positions.size() : piece_elements / width_;
    for (std::int64_t first = positions.begin; first < positions.end; first += piece) {
      const std::int64_t last = std::min(positions.end, first + piece);
      if (prologue != nullptr) run_prologue(*prologue, shape_, line, {first, last});
      advance<Writes>(line, first, last, totals);
    }
  }

  /// Takes the totals of a strip over the positions from `begin` to `end`.
  template <bool Writes>
  void advance(std::int64_t line, std::int64_t begin, std::int64_t end, Totals& totals) const {
    const std::int64_t column = line % strips_ * strip_width;
    const std::int64_t width = std::min(strip_width, shape_.inner - column);
    const std::int64_t step = shape_.reverse ? -shape_.inner : shape_.inner;
    const std::int64_t first = shape_.reverse ? shape_.length - 1 - begin : begin;
    std::int64_t at = (line / strips_ * shape_.length + first) * shape_.inner + column;
    if constexpr (std::is_same_v<Total, double> && op != ScanOp::LogSumExp && Writes) {
      if (in_vectors_) {
        if (shape_.reverse) at -= end - begin - 1;
        totals[0] =
            running_sums(shape_, in_ + at, out_ + at, end - begin, totals[0], is_non_temporal_);
        return;
      }
      if (width >= 8)
        return running_column_totals(shape_, in_ + at, out_ + at, step, {end - begin, width},
                                     totals.data());
    }
    const T* const in = in_;
    T* const out = out_;
    const bool inclusive = shape_.inclusive;
    const auto take = [=](Total before, std::int64_t i) {
      const Total after = combine(before, convert<Total>(in[i]));
      if constexpr (Writes) out[i] = convert<T>(inclusive ? after : before);
      return after;
    };
    if (width == 1) {
      Total total = totals[0];
      for (std::int64_t i = begin; i < end; ++i, at += step) total = take(total, at);
      totals[0] = total;
      return;
    }
    for (std::int64_t i = begin; i < end; ++i, at += step) {
      for (std::int64_t j = 0; j < width; ++j) totals[j] = take(totals[j], at + j);
    }
  }

  /// Each step of a line of floats waits for the last, so two lines go together. Returns the first
  /// line that is left.
  [[nodiscard]] std::int64_t scan_in_pairs(std::int64_t line, std::int64_t end) const {
    if constexpr (std::is_same_v<Total, double> && op != ScanOp::LogSumExp) {
      const std::int64_t length = shape_.length;
      const std::int64_t step = shape_.reverse ? -1 : 1;
      for (; shape_.inner == 1 && shape_.inclusive && !in_vectors_ && line + 2 <= end; line += 2) {
        const T* const in = in_ + line * length;
        T* const out = out_ + line * length;
        Total first = identity();
        Total second = identity();
        for (std::int64_t i = 0, at = step < 0 ? length - 1 : 0; i < length; ++i, at += step) {
          first = combine(first, convert<Total>(in[at]));
          second = combine(second, convert<Total>(in[at + length]));
          out[at] = convert<T>(first);
          out[at + length] = convert<T>(second);
        }
      }
    }
    return line;
  }

  /// Each part is reduced, and then scanned from the total of those before it.
  void run_in_parts(std::int64_t lines, std::int64_t parts) const {
    std::array<Totals, least_tasks> totals;
    const auto cut = [&](std::int64_t part) { return shape_.length * part / parts; };
    parallel_for(lines * parts, [&](std::int64_t task) {
      const std::int64_t part = task % parts;
      totals[task].fill(identity());
      if (part > 0) {
        advance_in_pieces<false>(task / parts, {cut(part - 1), cut(part)}, totals[task], prologue_);
      } else if (prologue_ != nullptr) {
        run_prologue(*prologue_, shape_, task / parts, {cut(parts - 1), shape_.length});
      }
    });
    for (std::int64_t task = 1; task < lines * parts; ++task) {
      for (std::int64_t j = 0; j < width_ && task % parts != 0; ++j)
        totals[task][j] = combine(totals[task - 1][j], totals[task][j]);
    }
    parallel_for(lines * parts, [&](std::int64_t task) {
      advance<true>(task / parts, cut(task % parts), cut(task % parts + 1), totals[task]);
      if (is_non_temporal_) fence_non_temporal();
    });
  }

  const ScanShape& shape_;
  const FusedJob* prologue_;  ///< If not null, it makes the input.
  const T* in_;
  T* out_;
  std::int64_t strips_;
  std::int64_t width_;
  bool in_vectors_;
  bool is_non_temporal_;
};

template <ScanOp op>
void run(const Launch& launch, const FusedJob* prologue) {
  visit_dtype(launch.value<ScanShape>(2).dtype, [&]<typename T>(std::type_identity<T>) {
    if constexpr (accepts(op, dtype_of<T>())) Scanner<op, T>(launch, prologue).run();
  });
}

struct Kernels {
  const PipelinesByDtype& alone;
  InterpretedKernel::Anchor after_prologue;
};

template <ScanOp op>
Kernels kernels_of() {
  static const auto& pipelines = *new PipelinesByDtype(
      std::string(name_of(op)), [](const Launch& launch) { run<op>(launch, nullptr); });
  return {pipelines, [](const Launch& launch, const FusedJob& job) { run<op>(launch, &job); }};
}

Kernels kernels_of(ScanOp op) {
  using enum ScanOp;
  constexpr std::array by_op{kernels_of<Sum>, kernels_of<Product>, kernels_of<Max>, kernels_of<Min>,
                             kernels_of<LogSumExp>};
  return by_op[static_cast<std::size_t>(op)]();
}

}  // namespace

void CpuKernels::scan(Encoder& encoder, const ScanLaunch& launch) const {
  const ScanShape& shape = launch.shape;
  const std::uint64_t elements = product(shape.outer, shape.length, shape.inner);
  encoder.commands().dispatch(kernels_of(shape.op).alone[shape.dtype], {}, {},
                              {launch.input.read(), launch.out.write(), Arg::value(shape)},
                              {2 * elements * size_of(shape.dtype), elements});
}

bool CpuKernels::scan_with_prologue(Encoder& encoder, const ScanLaunch& launch,
                                    const Prologue& prologue) const {
  const ScanShape& shape = launch.shape;
  const auto& kernel = static_cast<const InterpretedKernel&>(prologue.kernel);
  const std::uint64_t elements = product(shape.outer, shape.length, shape.inner);
  // The program would have to run in strips, or in the few tasks of a scan with few lines.
  if (shape.inner > strip_width ||
      (shape.outer < pool_size() && elements < product(8, task_elements, least_tasks)))
    return false;
  const BlockedLaunch blocked(prologue.launch, 0, {piece_elements, 1});
  Tiling tiling = blocked.tiling(kernel.program());
  tiling.non_temporal_outputs = 0;
  const Arg args[] = {launch.out.read(), launch.out.write(), Arg::value(shape)};
  return kernel.encode_within(
      encoder, {name_of(shape.op), kernels_of(shape.op).after_prologue, args, {0, elements}},
      blocked.launch, tiling);
}

}  // namespace ferrule::detail::cpu

// Writes the code of a loop kernel: see Note [Loop kernels].
//
// In that code a member is `lane`. `v3[s]` is its slot s of value 3, which has element `i`. `m3` is
// a region of shared memory, `b3` a buffer, and `r3` registers that were loaded from one.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>

#include "base/sizes.h"
#include "kernels/gpu/codegen/definition.h"
#include "kernels/gpu/codegen/headers.h"
#include "kernels/gpu/loops/sharing.h"

namespace ferrule::detail {
namespace {

using fmt::format;
using Value = LoopProgram::Value;
using View = LoopProgram::View;

std::string op_name(ReduceOp op) {
  constexpr std::array ops{MapOp::Add, MapOp::Multiply, MapOp::Maximum, MapOp::Minimum};
  return format("op::{}", device_op_name(ops[static_cast<std::size_t>(op)]));
}

std::string coordinate(const Shape& shape, std::size_t axis, std::string_view index) {
  return format("int({} / {}U % {}U)", index,
                element_count({shape.begin() + axis + 1, shape.end()}), shape[axis]);
}

/// Terms, each with its plus sign, for the offset of the point `index` of `shape`.
std::string offset_terms(const Shape& shape, const Strides& strides, std::string_view index) {
  Shape merged;
  Strides steps;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) continue;
    if (!merged.empty() && steps.back() == strides[axis] * shape[axis]) {
      merged.back() *= shape[axis];
      steps.back() = strides[axis];
    } else {
      merged.push_back(shape[axis]);
      steps.push_back(strides[axis]);
    }
  }
  std::string text;
  for (std::size_t axis = 0; axis < merged.size(); ++axis) {
    if (steps[axis] == 0) continue;
    text += format(" + {} * {}",
                   merged.size() == 1 ? format("int({})", index) : coordinate(merged, axis, index),
                   steps[axis]);
  }
  return text;
}

std::string offset_in(const View& view, const Shape& domain, std::string_view index) {
  return format("{}{}", view.offset,
                offset_terms(domain, strides_over(view, domain.size()), index));
}

/// Loops that are unrolled, and so can index registers.
struct Site {
  std::string head;
  std::string tail;
  std::string slot;
  std::int64_t count;

  [[nodiscard]] std::string around(const std::string& statements) const {
    return head + statements + tail;
  }
};

class LoopWriter {
 public:
  LoopWriter(const LoopProgram& program, const Sharing& sharing)
      : program_(program),
        sharing_(sharing),
        width_(sharing.width),
        spare_registers_(sharing.spare_registers),
        region_of_(program.values.size()) {}

  LoopSource write() && {
    number(0);  // The turns.
    find_row();
    for (int id = 0; id < std::ssize(program_.values); ++id) write_value(id);
    write_outputs();
    const std::string regions = declare_regions();
    if (!is_grid(width_) && is_overwritten_early()) barrier();
    source_.body = format(
        "{}{}#pragma unroll 1\n"
        "for (int64 turn = 0; turn < p.of[0]{}; ++turn) {{\n{}{}{}{}}}\n{}",
        row_, before_, program_.is_while ? " && v0[0]" : "", regions, ahead_, turn_, moves_,
        after_);
    return std::move(source_);
  }

 private:
  /// Shared memory, from the barrier before it is written to that after it is last read.
  struct Region {
    std::string type;
    std::size_t size_bytes;
    int first;
    int last;
    std::size_t offset = 0;

    [[nodiscard]] bool overlaps(const Region& other) const {
      return other.offset < offset + size_bytes && offset < other.offset + other.size_bytes;
    }
  };

  std::string number(std::int64_t value) {
    source_.numbers.push_back(value);
    return format("p.of[{}]", source_.numbers.size() - 1);
  }

  [[nodiscard]] std::string type_of(int id) const { return kernel_type(program_.values[id].dtype); }

  /// Moves each buffer to the team's row. Teams past the last row repeat it.
  void find_row() {
    const int teams = teams_in_a_group(width_);
    if (is_grid(width_)) {
      row_ =
          format("const uint32 lane = context.group_index().x * {} + context.thread_index().x;\n",
                 threads_in_grid_group);
    } else {
      row_ = format(
          "const uint32 lane = context.thread_index().x % {0}U;\n"
          "const uint32 neighbour = {1} == 1 ? 0 : context.thread_index().x / {0}U;\n"
          "uint32 team = smaller(context.group_index().x * {1} + neighbour, uint32({2} - 1));\n",
          width_, teams, number(element_count(program_.rows)));
    }
    for (std::size_t axis = program_.rows.size(); axis-- > 0;) {
      row_ += format("const uint32 row{0} = team % uint32({1});\nteam /= uint32({1});\n", axis,
                     number(program_.rows[axis]));
    }
    for (std::size_t i = 0; i < program_.places.size(); ++i) {
      const LoopProgram::Place& place = program_.places[i];
      if (place.packed_offset) {
        row_ += format("auto b{} = reinterpret_cast<FERRULE_DEVICE const {}*>(packed + {});\n", i,
                       type_of(static_cast<int>(i)), *place.packed_offset);
      }
      for (std::size_t axis = 0; axis < place.row_strides.size(); ++axis) {
        if (place.row_strides[axis] != 0)
          row_ += format("b{} += row{} * {};\n", i, axis, number(place.row_strides[axis]));
      }
      turn_strides_.push_back(place.turn_stride != 0 ? number(place.turn_stride) : "0");
      if (place.turn_stride != 0) moves_ += format("b{} += {};\n", i, turn_strides_.back());
    }
  }

  /// Members past the last element repeat it, so every member has a value of one element.
  [[nodiscard]] Site elements(std::int64_t count) const {
    const std::string index = count == 1 ? "0"
                              : count % width_ == 0
                                  ? format("lane + s * {}", width_)
                                  : format("smaller(lane + s * {}, {}U)", width_, count - 1);
    return {format("#pragma unroll\nfor (uint32 s = 0; s < {}; ++s) {{\nconst uint32 i = {};\n",
                   sharing_.slots(count), index),
            "}\n", "s", sharing_.slots(count)};
  }

  void barrier() {
    turn_ += is_grid(width_) ? "grid_barrier();\n"
             : width_ <= 32  ? "context.warp_barrier();\n"
                             : "context.barrier();\n";
    ++epoch_;
    for (const std::size_t region : reading_) regions_[region].last = epoch_;
  }

  std::size_t add_region(const std::string& type, std::size_t size_bytes) {
    regions_.push_back({type, round_up(size_bytes, 16), epoch_, epoch_});
    return regions_.size() - 1;
  }

  /// Its name, for code that is added to the turn after this call.
  std::string read_region(std::size_t region) {
    if (regions_[region].first == epoch_) barrier();
    regions_[region].last = epoch_;
    reading_.push_back(region);
    return format("m{}", region);
  }

  std::string declare_regions() {
    std::string text;
    for (auto region = regions_.begin(); region != regions_.end(); ++region) {
      const auto is_in_the_way = [&](const Region& other) {
        return other.last >= region->first && other.overlaps(*region);
      };
      for (auto other = region;
           (other = std::find_if(regions_.begin(), region, is_in_the_way)) != region;)
        region->offset = other->offset + other->size_bytes;
      source_.shared_bytes = std::max(source_.shared_bytes, region->offset + region->size_bytes);
    }
    // A grid's turns alternate between two copies, which spares them a barrier.
    const std::string start =
        format("{} * {}", is_grid(width_) ? "scratch + turn % 2" : "memory.bytes + neighbour",
               source_.shared_bytes);
    for (std::size_t i = 0; i < regions_.size(); ++i) {
      text += format("const auto m{} = reinterpret_cast<FERRULE_SHARED {}*>({} + {});\n", i,
                     regions_[i].type, start, regions_[i].offset);
    }
    return text;
  }

  /// Whether any region that is read after the last barrier lies where one is written before the
  /// first.
  [[nodiscard]] bool is_overwritten_early() const {
    return std::ranges::any_of(regions_, [&](const Region& late) {
      return late.last == epoch_ && std::ranges::any_of(regions_, [&](const Region& early) {
               return early.first == 0 && late.overlaps(early);
             });
    });
  }

  /// An element at any offset.
  std::string read_at(const View& view, const std::string& offset) {
    const Value& source = program_.values[view.value];
    if (source.is_in_memory()) return format("b{}[{}]", view.value, offset);
    if (source.size() == 1) return format("v{}[0]", view.value);
    if (width_ == 1) return format("v{}[{}]", view.value, offset);
    return format("{}[{}]", read_region(region_of_[view.value]), offset);
  }

  /// Loads what a site reads of a buffer before the loop, or a turn ahead.
  std::string preload(const View& view, const std::string& offset, const Site& site) {
    const int id = view.value;
    const std::string name = format("r{}", preloads_++);
    const bool is_ahead = program_.values[id].opcode == LoopOp::Slice;
    const std::string loaded = is_ahead ? name + "_ahead" : name;
    before_ += format("{} {}[{}] = {{}};\n", type_of(id), loaded, site.count) +
               site.around(format("{}[{}] = b{}[{}];\n", loaded, site.slot, id, offset));
    if (is_ahead) {
      ahead_ += format("{} {}[{}];\n", type_of(id), name, site.count) +
                site.around(format("{0}[{1}] = {2}[{1}];\n"
                                   "{2}[{1}] = b{3}[(turn + 1 < p.of[0] ? {4} : 0) + {5}];\n",
                                   name, site.slot, loaded, id, turn_strides_[id], offset));
    }
    return format("{}[{}]", name, site.slot);
  }

  /// Element `i` of a view that is broadcast to `domain`, at the site of that domain's elements.
  std::string read(const View& view, const Shape& domain) {
    const Value& source = program_.values[view.value];
    const std::int64_t count = element_count(domain);
    const std::string offset = offset_in(view, domain, "i");
    if (!source.is_in_memory()) {
      return source.size() != 1 && Sharing::is_own(program_, view, count)
                 ? format("v{}[s]", view.value)
                 : read_at(view, offset);
    }
    const bool is_same = offset.find('i') == std::string::npos;
    const Site site = is_same ? Site{"", "", "0", 1} : elements(count);
    const std::string key = format("{} {} {}", view.value, offset, site.head);
    if (const auto found = preloaded_.find(key); found != preloaded_.end()) return found->second;
    // Waiting for a sequence would take longer than a small turn does.
    const bool is_urgent = source.opcode == LoopOp::Slice && site.count <= 4;
    if (site.count > spare_registers_ && !is_urgent) return read_at(view, offset);
    spare_registers_ -= site.count;
    return preloaded_[key] = preload(view, offset, site);
  }

  void write_value(int id) {
    const Value& value = program_.values[id];
    const Site site = elements(value.size());
    const std::string declaration = format("{} v{}[{}];\n", type_of(id), id, site.count);
    if (value.is_in_memory()) return;
    if (value.opcode == LoopOp::Scalar) {
      before_ += format("{0}v{1}[0] = scalar<{2}, 1>(uint64({3})).get(0);\n", declaration, id,
                        type_of(id), number(static_cast<std::int64_t>(value.bits)));
    } else if (value.opcode == LoopOp::State) {
      before_ += declaration +
                 site.around(format("v{0}[s] = b{0}[0{1}];\n", id,
                                    offset_terms(value.shape, program_.places[id].strides, "i")));
    } else {
      const std::string statements = statements_for(id);
      turn_ += declaration + site.around(statements);
      reading_.clear();
    }
    if (!sharing_.is_exchanged[id]) return;
    region_of_[id] = add_region(type_of(id), value.size() * size_of(value.dtype));
    turn_ += site.around(format("if (lane + s * {} < {}) m{}[i] = v{}[s];\n", width_, value.size(),
                                region_of_[id], id));
  }

  /// They set the value's slot `s`. What must come before them is added to the turn.
  std::string statements_for(int id) {
    const Value& value = program_.values[id];
    const std::string slot = format("v{}[s]", id);
    switch (value.opcode) {
      case LoopOp::Map: return format("{} = {};\n", slot, map(value));
      case LoopOp::Reduce:
      case LoopOp::Matmul: return contraction(id, slot);
      case LoopOp::ArgReduce: return arg_reduce(value, slot);
      case LoopOp::Scan: return scan(value, slot);
      case LoopOp::Gather: return gather(value, slot);
      case LoopOp::Scatter: return scatter(value, slot);
      case LoopOp::Concatenate: return concatenate(value, slot);
      case LoopOp::Update: return update(value, slot);
      default: return format("{} = i;\n", slot);
    }
  }

  std::string map(const Value& value) {
    std::vector<std::string> args;
    args.reserve(value.args.size());
    for (const View& arg : value.args) args.push_back(read(arg, value.shape));
    const std::string type = kernel_type(value.dtype);
    std::string op(device_op_name(value.map_op));
    if (value.map_op == MapOp::Cast) {
      if (program_.values[value.args[0].value].dtype == value.dtype) return args[0];
      op += format("<Wide<{}>>", type);
    }
    return format("map_one<op::{}, {}>({})", op, type, fmt::join(args, ", "));
  }

  /// The loops over a member's terms `k` of results `o`. `start` and `end` come around those of
  /// one.
  [[nodiscard]] Site terms_site(const LoopSum& sum, const Division& division,
                                const std::string& start, const std::string& end) const {
    const auto [lanes, parts, rounds, steps, keeps_constant] = division;
    const bool is_unrolled = keeps_constant || width_ == 1 || (sum.results == 1 && steps <= 32);
    const std::string term = lanes == 1
                                 ? format("part * {} + j", steps)
                                 : format("(j * {0} + part) * {1} + lane % {1}", parts, lanes);
    return {format("#pragma unroll{}\nfor (uint32 r = 0; r < {}; ++r) {{\n"
                   "const uint32 item = smaller((lane + r * {}) / {}, {}U);\n"
                   "const uint32 o = item % {}, part = item / {};\n{}"
                   "#pragma unroll{}\nfor (uint32 j = 0; j < {}; ++j) {{\n"
                   "const uint32 k = {};\nif ({}) {{\n",
                   is_unrolled || !division.is_shared() || rounds <= 4 ? "" : " 4", rounds, width_,
                   lanes, sum.results * parts - 1, sum.results, sum.results, start,
                   is_unrolled || steps <= 16 ? "" : " 8", steps, term,
                   steps * lanes * parts == sum.terms ? "true" : format("k < {}", sum.terms)),
            format("}}\n}}\n{}}}\n", end), format("r * {} + j", steps), rounds * steps};
  }

  std::string factor_of(const LoopSum& sum, const LoopSum::Factor& factor, const Division& division,
                        bool& may_keep) {
    const View& view = *factor.view;
    const Value& source = program_.values[view.value];
    const std::string offset =
        format("{}{}{}", view.offset, offset_terms(sum.outer, factor.outer, "o"),
               offset_terms(sum.inner, factor.inner, "k"));
    if (source.opcode == LoopOp::Constant && std::exchange(may_keep, false))
      return preload(view, offset, terms_site(sum, division, "", ""));
    const bool is_own = sum.results == 1 && !source.is_in_memory() && source.size() != 1 &&
                        Sharing::is_own(program_, view, sum.terms);
    return is_own ? format("v{}[j]", view.value) : read_at(view, offset);
  }

  std::string contraction(int id, const std::string& slot) {
    const Value& value = program_.values[id];
    const LoopSum sum(value);
    const Division& division = sharing_.divisions[id];
    const std::string wide = format("Wide<{}>", type_of(id));
    const std::string op = op_name(value.reduce_op.value_or(ReduceOp::Sum));
    std::vector<std::string> factors;
    factors.reserve(sum.factors.size());
    bool may_keep = division.keeps_constant;
    for (const LoopSum::Factor& factor : sum.factors)
      factors.push_back(format("widen({})", factor_of(sum, factor, division, may_keep)));
    const std::string step =
        factors.size() == 2 ? format("total = math::fma({}, total);\n", fmt::join(factors, ", "))
                            : format("total = {}::apply(total, {});\n", op, factors[0]);
    const std::string start = format("{0} total = {1}::identity<{0}>();\n", wide, op);
    std::string end;
    if (division.lanes > 1)
      end = format("total = combine_neighbours<{}, {}>(context, total);\n", op, division.lanes);
    const std::string result = format("{} = narrow<{}>(", slot, type_of(id));
    if (!division.is_shared() || (sum.results == 1 && width_ <= 32)) {
      turn_ += format("{} t{}[{}];\n", wide, id, division.rounds) +
               terms_site(sum, division, start, end + format("t{}[r] = total;\n", id)).around(step);
      return format("{}t{}[s]);\n", result, id);
    }
    const std::size_t region = add_region(
        wide, sum.results * division.parts * std::max<std::size_t>(size_of(value.dtype), 4));
    if (sum.results == 1 && is_grid(width_)) {
      end += format("store_part<{}>(context, memory, total, m{});\n", op, region);
      turn_ += terms_site(sum, division, start, end).around(step);
      return format("{}combine_parts<{}>(context, {}, {}));\n", result, op, read_region(region),
                    width_ / threads_in_grid_group);
    }
    end += format("if (lane % {} == 0) m{}[item] = total;\n", division.lanes, region);
    turn_ += terms_site(sum, division, start, end).around(step);
    return format(
        "{0} total = {1}[i];\n#pragma unroll\nfor (int part = 1; part < {2}; ++part)\n"
        "total = {3}::apply(total, {1}[part * {4} + i]);\n{5}total);\n",
        wide, read_region(region), division.parts, op, sum.results, result);
  }

  /// Element `j` of the line along the op's axis on which element `i` lies.
  std::string read_along(const Value& value) {
    View line = value.args[0];
    const std::int64_t stride = std::exchange(line.strides[value.axes[0]], 0);
    return format("widen({})",
                  read_at(line, format("{} + j * {}", offset_in(line, value.shape, "i"), stride)));
  }

  [[nodiscard]] static std::string loop_along(const Value& value) {
    const std::int64_t length = value.args[0].shape[value.axes[0]];
    return format("#pragma unroll{}\nfor (int j = 0; j < {}; ++j)", length <= 32 ? "" : " 8",
                  length);
  }

  std::string arg_reduce(const Value& value, const std::string& slot) {
    return format(
        "Wide<{0}> best = {{}};\n{1} {{\nconst auto x = {2};\n"
        "if (j == 0 || is_more_extreme<{3}>(x, best)) {{ best = x; {4} = j; }}\n}}\n",
        type_of(value.args[0].value), loop_along(value), read_along(value),
        value.reduce_op == ReduceOp::Min, slot);
  }

  std::string scan(const Value& value, const std::string& slot) {
    return format(
        "auto total = {0}::identity<Wide<{1}>>();\n{2}\n"
        "if (j {3}{4} {5}) total = {0}::apply(total, {6});\n{7} = narrow<{1}>(total);\n",
        op_name(*value.reduce_op), kernel_type(value.dtype), loop_along(value),
        value.reverse ? '>' : '<', value.inclusive ? "=" : "",
        coordinate(value.shape, value.axes[0], "i"), read_along(value), slot);
  }

  /// Statements that set `at` to the offset in a table of the point `point` of the domain, and
  /// `outside` to any index that is out of range.
  std::string locate(const Value& value, const View& table, const Shape& domain,
                     std::string_view point, std::span<const std::string> indices) const {
    const Strides strides = strides_over(table, table.shape.size());
    Strides walked;
    for (const int axis : value.walked_axes) walked.push_back(axis >= 0 ? strides[axis] : 0);
    std::string text = format("int64 outside = 0;\nconst int at = {}{}", table.offset,
                              offset_terms(domain, walked, point));
    for (std::size_t i = 0; i < indices.size(); ++i) {
      text += format(" + place_along({}, {}, outside) * {}", indices[i], table.shape[value.axes[i]],
                     strides[value.axes[i]]);
    }
    return text + (value.out_of_bounds == OutOfBounds::Raise
                       ? ";\nif (outside != 0) faults[0] = outside;\n"
                       : ";\n");
  }

  std::string gather(const Value& value, const std::string& slot) {
    std::vector<std::string> indices;
    for (const View& index : std::span(value.args).subspan(1))
      indices.push_back(read(index, value.shape));
    std::string text = locate(value, value.args[0], value.shape, "i", indices);
    text += format("{} = {};\n", slot, read_at(value.args[0], "at"));
    if (value.out_of_bounds != OutOfBounds::Fill) return text;
    return text + format("if (outside != 0) {} = narrow<{}>(bit_cast<float>(0x7fc00000));\n", slot,
                         kernel_type(value.dtype));
  }

  /// Each element looks through all updates for its own.
  std::string scatter(const Value& value, const std::string& slot) {
    const Shape& domain = value.args[1].shape;
    const auto at_point = [&](const View& view) {
      return read_at(view, offset_in(view, domain, "q"));
    };
    std::vector<std::string> indices;
    for (const View& index : std::span(value.args).subspan(2)) indices.push_back(at_point(index));
    std::string update = at_point(value.args[1]);
    if (value.reduce_op) {
      update = format("map_one<{}, {}>({}, {})", op_name(*value.reduce_op),
                      kernel_type(value.dtype), slot, update);
    }
    const View result{0, value.shape, contiguous_strides(value.shape)};
    const std::string first = read(value.args[0], value.shape);
    return format(
        "{0} = {1};\n#pragma unroll 4\nfor (uint32 q = 0; q < {2}; ++q) {{\n{3}"
        "if (outside == 0 && at == int(i)) {0} = {4};\n}}\n",
        slot, first, element_count(domain), locate(value, result, domain, "q", indices), update);
  }

  std::string concatenate(const Value& value, const std::string& slot) {
    const int axis = value.axes[0];
    std::string text = format("const int along = {};\n", coordinate(value.shape, axis, "i"));
    std::int64_t start = 0;
    for (View part : value.args) {
      const std::int64_t end = start + part.shape[axis];
      if (part.shape[axis] != 1) part.offset -= start * part.strides[axis];
      text += format("{}{} {} = {};\n", start == 0 ? "" : "else ",
                     end == value.shape[axis] ? "" : format("if (along < {})", end), slot,
                     read_at(part, offset_in(part, value.shape, "i")));
      start = end;
    }
    return text;
  }

  std::string update(const Value& value, const std::string& slot) {
    const View& items = value.args[1];
    std::string text = format("{} = {};\n", slot, read(value.args[0], value.shape));
    std::string is_inside = "true";
    std::string offset = std::to_string(items.offset);
    for (std::size_t axis = 0; axis < value.shape.size(); ++axis) {
      text += format("const int c{} = {} - {};\n", axis, coordinate(value.shape, axis, "i"),
                     value.starts[axis]);
      is_inside += format(" && c{0} % {1} == 0 && uint32(c{0} / {1}) < {2}U", axis,
                          value.steps[axis], items.shape[axis]);
      offset += format(" + c{} / {} * {}", axis, value.steps[axis], items.strides[axis]);
    }
    return text + format("if ({}) {} = {};\n", is_inside, slot, read_at(items, offset));
  }

  /// Of an output that several rows have, the first stores it.
  [[nodiscard]] std::string store(std::size_t output, const std::string& element) const {
    const std::size_t id = program_.input_count() + output;
    const LoopProgram::Place& place = program_.places[id];
    const Shape& shape = program_.outputs[output].shape;
    std::string owns = format("lane + s * {} < {}", width_, element_count(shape));
    for (std::size_t axis = 0; axis < place.row_strides.size(); ++axis) {
      if (place.row_strides[axis] == 0) owns += format(" && row{} == 0", axis);
    }
    return elements(element_count(shape))
        .around(format("if ({}) b{}[0{}] = {};\n", owns, id,
                       offset_terms(shape, place.strides, "i"), element));
  }

  void write_outputs() {
    std::string handover;
    for (std::size_t i = 0; i < program_.outputs.size(); ++i) {
      const View& output = program_.outputs[i];
      const std::string element = read(output, output.shape);
      if (i >= program_.state_count) {
        turn_ += store(i, element);
        continue;
      }
      const Site site = elements(element_count(output.shape));
      turn_ += format("{} next{}[{}];\n", type_of(output.value), i, site.count) +
               site.around(format("next{}[s] = {};\n", i, element));
      handover += site.around(format("v{0}[s] = next{0}[s];\n", i));
      after_ += store(i, format("v{}[s]", i));
    }
    turn_ += handover;
  }

  const LoopProgram& program_;
  const Sharing& sharing_;
  const int width_;
  std::int64_t spare_registers_;
  LoopSource source_;
  // The parts of the code, in their order.
  std::string row_;
  std::string before_;
  std::string ahead_;
  std::string turn_;
  std::string moves_;
  std::string after_;

  std::vector<std::string> turn_strides_;  ///< For each place.
  std::map<std::string, std::string> preloaded_;
  int preloads_ = 0;
  std::vector<Region> regions_;
  std::vector<std::size_t> region_of_;  ///< For each value that is exchanged.
  std::vector<std::size_t> reading_;  ///< The regions of the op at hand, which follows any barrier.
  int epoch_ = 0;                     ///< The barriers so far.
};

}  // namespace

LoopSource write_loop(const LoopProgram& program, const Sharing& sharing) {
  return LoopWriter(program, sharing).write();
}

}  // namespace ferrule::detail

#include "kernels/gpu/gemm/kernel_programs.h"

#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <string_view>
#include <type_traits>

#include "kernels/gpu/elementwise/fused_kernel.h"
#include "kernels/gpu/reduce/teams.h"

namespace ferrule::detail {
namespace {

using Source = DerivedProgram::Operand::Source;

enum class Form : std::uint8_t { Whole, Partial, SplitDepth };

std::uint64_t mix(std::uint64_t hash, std::uint64_t value) {
  hash = (hash ^ value) * 0x9e3779b97f4a7c15;
  return hash ^ hash >> 29;
}

std::uint64_t hash_of(const MatrixProgram& program) {
  static_assert(std::has_unique_object_representations_v<Instruction>);
  if (!program) return 0;
  const std::vector<Instruction>& code = program_of(program).code;
  const std::string_view bytes(reinterpret_cast<const char*>(code.data()),
                               code.size() * sizeof(Instruction));
  return mix(std::hash<std::string_view>()(bytes), program.slot);
}

/// Of the rows, times `row_stride`, and then `column_stride`.
Strides dense_strides(const Shape& shape, std::int64_t row_stride, std::int64_t column_stride) {
  Strides strides(shape.size(), column_stride);
  for (std::size_t axis = shape.size() - 1; axis-- > 0; row_stride *= shape[axis])
    strides[axis] = row_stride;
  return strides;
}

/// `partials` are laid over the same shape.
BoundProgram bind(const DerivedProgram& derived, const MatrixProgram& given, const Shape& shape,
                  const ProductLayout& product, std::span<const FusedOperand> partials = {}) {
  BoundProgram bound{shape, {}, {}};
  for (const auto& [source, index] : derived.operands) {
    if (source == Source::Given || source == Source::Partial) {
      bound.operands.push_back(source == Source::Given ? given.operands[index] : partials[index]);
    } else if (source == Source::Product) {
      bound.operands.push_back({product.out, dense_strides(shape, product.out_lead, 1)});
    } else {
      bound.operands.push_back({{}, dense_strides(shape, 0, source == Source::Column ? 1 : 0)});
    }
  }
  for (const auto& [slot, bits] : derived.scalars)
    bound.scalars.push_back(slot >= 0 ? given.scalars[slot] : bits);
  return bound;
}

}  // namespace

struct PreparedPrograms {
  PreparedPrograms(Dtype product, const MatmulFusion& fusion, Form its_form) : form(its_form) {
    const GivenEpilogue given{fusion.epilogue ? &program_of(fusion.epilogue) : nullptr,
                              fusion.epilogue.slot, product, fusion.stores_product};
    if (form == Form::Whole) {
      programs.tile = whole_program(given);
    } else if (form == Form::Partial) {
      programs = partial_programs(given);
    } else {
      const Dtype sums = KernelPrograms::handed_dtype(product, 2);
      programs = {whole_program({nullptr, -1, sums, true}), after_split_depth(given, sums), {sums}};
    }
    if (form != Form::Whole) finish.emplace(programs.finish.program);
    for (const int side : {0, 1}) {
      if (fusion.prologues[side])
        prologues[side] = prologue_program(program_of(fusion.prologues[side]));
    }
  }

  Form form;
  PartialPrograms programs;
  std::optional<GpuFusedKernel> finish;
  std::array<DerivedProgram, 2> prologues;
  PipelineTable pipelines;
};

const Program& program_of(const MatrixProgram& program) {
  return static_cast<const GpuFusedKernel&>(*program.kernel).traits.program;
}

bool fits_in_a_kernel(const MatmulFusion& fusion) {
  // A kernel has up to nine arguments of its own. Each program has a struct of parameters.
  constexpr int most_arguments = max_arguments - 9;
  constexpr int most_scalars = 64;
  // Rows that only spread what another kernel has reduced would leave nothing to finish.
  if (fusion.reduced != Reduced::Nothing &&
      std::ranges::none_of(program_of(fusion.epilogue).code, is_reduction, &Instruction::opcode))
    return false;
  int arguments = 1;
  int scalars = 0;
  for (const MatrixProgram* each : {&fusion.epilogue, &fusion.prologues[0], &fusion.prologues[1]}) {
    if (!*each) continue;
    const Program& program = program_of(*each);
    arguments += program.operand_count;
    scalars += program.scalar_count;
    for (const Instruction& instruction : program.code)
      arguments += is_reduction(instruction.opcode) ? 2 : 0;
  }
  return arguments <= most_arguments && scalars <= most_scalars;
}

KernelPrograms::KernelPrograms(Encoder& encoder, const ProgramCache& cache,
                               const ProductLayout& product, const MatmulFusion& fusion,
                               const Partition& partition)
    : encoder_(encoder), product_(product), fusion_(fusion), held_bytes_(partition.held_bytes) {
  const bool is_whole = fusion.reduced == Reduced::Nothing ||
                        (fusion.reduced == Reduced::EachRow && partition.column_tiles == 1);
  const Form form = partition.splits > 1 ? Form::SplitDepth
                    : is_whole           ? Form::Whole
                                         : Form::Partial;
  std::uint64_t hash = variant_key(form, product.dtype, fusion.stores_product);
  for (const MatrixProgram* each : {&fusion.epilogue, &fusion.prologues[0], &fusion.prologues[1]})
    hash = mix(hash, hash_of(*each));
  prepared_ = cache.get(
      hash, [&] { return std::make_shared<PreparedPrograms>(product.dtype, fusion, form); });

  const Shape shape =
      fusion.epilogue ? fusion.epilogue.shape : Shape{product.rows, product.columns};
  if (form == Form::Whole && held_bytes_ != 0) take_scratch(0);
  const DerivedProgram& tile = prepared_->programs.tile;
  BoundProgram bound = form == Form::Whole     ? bind(tile, fusion.epilogue, shape, product)
                       : form == Form::Partial ? bind_partials(shape, partition)
                                               : bind_split_depth(shape, partition.splits);
  epilogue_.emplace(tile, std::move(bound), partition.epilogue_lanes,
                    fusion.reduced == Reduced::EachColumn);
  for (const int side : {0, 1}) {
    const MatrixProgram& given = fusion.prologues[side];
    if (!given) continue;
    const DerivedProgram& derived = prepared_->prologues[side];
    prologues_[side].emplace(derived, bind(derived, given, given.shape, product),
                             ChunkWidth{partition.prologue_lanes[side]}, false);
  }
}

/// A kernel that finishes partial results may split its rows too, and then takes the start of the
/// scratch space. The parts of a depth are too few for that.
Location KernelPrograms::take_scratch(std::size_t partial_bytes) {
  const std::size_t most = prepared_->form == Form::Partial ? most_partial_bytes : 0;
  const std::size_t start = round_up(std::min(4 * partial_bytes, most), 256);
  const std::size_t end = start + round_up(partial_bytes, 256);
  const Location scratch = encoder_.scratch(end + held_bytes_);
  held_ = scratch + end;
  return scratch + start;
}

/// Binds the finishing program, and gives the tile's.
BoundProgram KernelPrograms::bind_split_depth(const Shape& shape, std::int64_t splits) {
  const PartialPrograms& programs = prepared_->programs;
  const std::int64_t size = product_.rows * product_.columns;
  const Location sums = take_scratch(splits * size * size_of(programs.partials[0]));
  const FusedOperand parts{sums, dense_strides(shape, shape.back(), 1)};
  finish_ = bind(programs.finish, fusion_.epilogue, shape, product_, {&parts, 1});
  finish_.shape.push_back(splits);
  for (std::size_t slot = 0; slot < finish_.operands.size(); ++slot) {
    const bool is_part = programs.finish.operands[slot].source == Source::Partial;
    finish_.operands[slot].strides.push_back(is_part ? size : 0);
  }
  return bind(programs.tile, {}, {splits * product_.rows, product_.columns},
              {programs.partials[0], 0, product_.columns, sums});
}

/// The same. The partial results are (row, tile), or for the columns (warp, column).
BoundProgram KernelPrograms::bind_partials(const Shape& shape, const Partition& partition) {
  const PartialPrograms& programs = prepared_->programs;
  const bool are_columns = fusion_.reduced == Reduced::EachColumn;
  const std::int64_t parts = are_columns ? partition.warps_in_column : partition.column_tiles;
  const std::int64_t count = parts * (are_columns ? product_.columns : product_.rows);
  const auto room_for = [&](Dtype dtype) { return round_up(count * size_of(dtype), 256); };
  std::size_t total_bytes = 0;
  for (const Dtype dtype : programs.partials) total_bytes += room_for(dtype);
  Location next = take_scratch(total_bytes);
  SmallVector<FusedOperand, 4> partials;
  for (const Dtype dtype : programs.partials) {
    partials.push_back(
        {next, are_columns ? dense_strides(shape, 0, 1) : dense_strides(shape, parts, 0)});
    next = next + room_for(dtype);
  }

  finish_ = bind(programs.finish, fusion_.epilogue, shape, product_, partials);
  finish_.shape.back() = parts;
  if (fusion_.reduced != Reduced::EachRow)
    finish_.shape = are_columns ? Shape{product_.columns, parts} : Shape{1, count};
  for (std::size_t slot = 0; slot < finish_.operands.size(); ++slot) {
    Strides& strides = finish_.operands[slot].strides;
    const int step = programs.finish.operands[slot].source == Source::Partial ? 1 : 0;
    if (fusion_.reduced == Reduced::EachRow) {
      strides.back() = step;
    } else {
      strides = are_columns ? Strides{strides.back(), step * product_.columns} : Strides{0, step};
    }
  }
  return bind(programs.tile, fusion_.epilogue, shape, product_, partials);
}

std::string KernelPrograms::prologue_source(int side) {
  return side == 0 ? "ProgramSource<PrologueA>{before_a_buffers, &before_a_parameters}"
                   : "ProgramSource<PrologueB>{before_b_buffers, &before_b_parameters}";
}

const Buffer& KernelPrograms::any_buffer() const {
  SmallVector<Arg, max_arguments> args;
  epilogue_->append_arguments(args);
  return *args.front().buffer;
}

const PipelineTable& KernelPrograms::table() const { return prepared_->pipelines; }
bool KernelPrograms::has_finish() const { return prepared_->finish.has_value(); }

std::uint64_t KernelPrograms::full_key(std::uint64_t key) const {
  key = mix(mix(0, key), epilogue_->key());
  for (const std::optional<MatrixCode>& prologue : prologues_)
    key = mix(key, prologue ? prologue->key() : 0);
  return key;
}

KernelDefinition KernelPrograms::with_programs(KernelDefinition definition) const {
  if (fusion_.epilogue && prepared_->form != Form::SplitDepth)
    definition.label += "_" + program_of(fusion_.epilogue).name();
  epilogue_->define(definition, "Epilogue", "epilogue");
  if (prologues_[0]) prologues_[0]->define(definition, "PrologueA", "before_a");
  if (prologues_[1]) prologues_[1]->define(definition, "PrologueB", "before_b");
  return definition;
}

void KernelPrograms::record(const Pipeline& pipeline, Size3 grid, Size3 group,
                            SmallVector<Arg, max_arguments> args, Work work) const {
  epilogue_->append_arguments(args);
  for (const std::optional<MatrixCode>& prologue : prologues_) {
    if (prologue) prologue->append_arguments(args);
  }
  encoder_.commands().dispatch(pipeline, grid, group, args, work);
  if (!has_finish()) return;
  const FusedLaunch finish{finish_.shape, 1, finish_.operands, finish_.scalars};
  if (prepared_->form == Form::SplitDepth)
    return prepared_->finish->encode_unsplit(encoder_, finish);
  prepared_->finish->encode(encoder_, finish);
}

std::string define_results(KernelDefinition& definition, Results results, Dtype dtype,
                           std::string_view columns) {
  if (results == Results::ToEpilogue)
    return fmt::format("ProgramResult<Epilogue>{{{}}}", KernelPrograms::epilogue_members);
  definition.arguments.push_back({Arg::Kind::Write, kernel_type(dtype), "out"});
  return fmt::format("DenseResult<{}>{{out, {}}}", kernel_type(dtype), columns);
}

}  // namespace ferrule::detail

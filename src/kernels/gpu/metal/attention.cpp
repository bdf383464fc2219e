// Launches the kernel of matrix_attention.device.h.
#include "kernels/gpu/attention/attention.h"

#include <fmt/format.h>

#include "kernels/gpu/codegen/pipeline_table.h"
#include "kernels/gpu/reduce/teams.h"
#include "runtime/metal/gpu.h"

namespace ferrule::detail {
namespace {

constexpr int threads = 4 * shader::matrix_attention_queries;

class MatrixAttention final : public AttentionKernel {
 public:
  /// A lane holds its share of 8 queries and of their results in registers.
  [[nodiscard]] bool takes(const AttentionShape& shape,
                           const AttentionLayout& layout) const override {
    return metal::the_gpu().has_matrix_instructions && layout.is_plain() && shape.queries > 16 &&
           shape.head_size() <= 256;
  }

  void encode(Encoder& encoder, const AttentionLaunch& launch) const override {
    const AttentionShape& shape = launch.shape;
    const AttentionForm form = AttentionForm::of(shape, launch.layout);
    const auto key_blocks = static_cast<int>(ceil_div(shape.key_size, 16));
    const auto value_blocks = static_cast<int>(ceil_div(shape.value_size, 16));
    const Pipeline& pipeline =
        pipelines_.get(encoder, variant_key(key_blocks, value_blocks) << 32 | form.key(), [&] {
          KernelDefinition definition =
              form.define("matrix_attention", "matrix_attention.h",
                          {{Arg::Kind::Write, kernel_type(form.dtype), "out"},
                           {Arg::Kind::Inline, "AttentionParameters", "sizes"}});
          definition.declarations += fmt::format("using Flash = MatrixAttention<{}, {}>;",
                                                 16 * key_blocks, 16 * value_blocks);
          definition.shared_type = "Flash::Memory";
          definition.max_threads = threads;
          definition.call = "Flash::run(context, memory, inputs, out, sizes)";
          return definition;
        });
    const shader::AttentionParameters sizes = attention_parameters(shape, launch.layout);
    AttentionArguments args = attention_inputs(launch);
    args.push_back(launch.out.write());
    args.push_back(Arg::value(sizes));
    const std::int64_t tiles = ceil_div(shape.queries, shader::matrix_attention_queries);
    encoder.commands().dispatch(pipeline, make_size(shape.batch * tiles * shape.query_heads),
                                make_size(threads), args, launch.work());
  }

 private:
  PipelineTable pipelines_;
};

}  // namespace

std::unique_ptr<AttentionKernel> make_matrix_attention() {
  return std::make_unique<MatrixAttention>();
}

}  // namespace ferrule::detail

// Launches the kernel of flash_attention.device.h.
#include <fmt/format.h>

#include "kernels/gpu/kernels.h"
#include "kernels/launches/attention.h"

namespace ferrule::detail {
namespace {

constexpr std::int64_t group_threads = 128;
constexpr std::int64_t group_queries = 64;

class TensorCoreAttention final : public FlashAttention {
 public:
  explicit TensorCoreAttention(const Device& device)
      : has_instructions_(device.info().generation >= 80) {}

  [[nodiscard]] bool takes(const AttentionShape& shape,
                           const AttentionLayout& layout) const override {
    return has_instructions_ && layout.is_plain() && shape.queries > 16 &&
           suits_flash_attention(shape, layout) &&
           std::max(shape.rows(), shape.keys) <= INT32_MAX / 4;
  }

  void encode(Encoder& encoder, const AttentionLaunch& launch) const override {
    const AttentionShape& shape = launch.shape;
    const auto features =
        static_cast<int>(round_up(std::max(shape.key_size, shape.value_size), 32));
    const auto& [q, k, v, mask, cotangent, is_aligned, has_logsumexp] = launch.layout;
    const auto narrow = [](std::int64_t size) { return static_cast<int>(size); };
    const shader::FlashAttentionParameters parameters{{q[0], q[1], q[2]},
                                                      {k[0], k[1], k[2]},
                                                      {v[0], v[1], v[2]},
                                                      {mask[0], mask[1], mask[2], mask[3]},
                                                      narrow(shape.query_heads),
                                                      narrow(shape.query_heads / shape.key_heads),
                                                      narrow(shape.queries),
                                                      narrow(shape.keys),
                                                      narrow(shape.key_size),
                                                      narrow(shape.value_size),
                                                      launch.scale,
                                                      masking_of(shape.mask),
                                                      shape.has_sinks};
    const Arg unused = unused_argument(*launch.out.buffer);
    encoder.commands().dispatch(
        table_.get(encoder, variant_key(shape.dtype, features),
                   [&] { return define_flash_attention(shape.dtype, features); }),
        make_size(shape.batch * shape.query_heads * ceil_div(shape.queries, group_queries)),
        make_size(group_threads),
        {launch.q.read(), launch.k.read(), launch.v.read(),
         shape.has_mask_array() ? launch.mask.read() : unused,
         shape.has_sinks ? launch.sinks.read() : unused, launch.out.write(),
         Arg::value(parameters)},
        launch.work());
  }

 private:
  bool has_instructions_;
  PipelineTable table_;
};

}  // namespace

bool suits_flash_attention(const AttentionShape& shape, const AttentionLayout& layout) {
  return is_half(shape.dtype) && layout.is_aligned && shape.key_size % 8 == 0 &&
         shape.value_size % 8 == 0 && std::max(shape.key_size, shape.value_size) <= 256;
}

std::unique_ptr<FlashAttention> make_tensor_core_attention(const Device& device) {
  return std::make_unique<TensorCoreAttention>(device);
}

KernelDefinition define_flash_attention(Dtype dtype, int features) {
  const std::string type = kernel_type(dtype);
  return {.label = fmt::format("flash_attention_{}", name_of(dtype)),
          .header = "flash_attention.h",
          .arguments = attention_arguments(
              dtype, {{Arg::Kind::Inline, "FlashAttentionParameters", "sizes"}}),
          .shared_type = fmt::format("AttentionTiles<{}, {}>", type, features),
          .max_threads = group_threads,
          .call = "flash_attention(context, memory, q, k, v, mask, sinks, out, sizes)"};
}

}  // namespace ferrule::detail

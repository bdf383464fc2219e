#include "kernels/gpu/cuda/wgmma_source.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <vector>

namespace ferrule::detail::cuda {

std::string wgmma_function(const WgmmaForm& form) {
  const int count = form.columns / 2;
  std::vector<std::string> sums;
  std::vector<std::string> operands;
  for (int i = 0; i < count; ++i) {
    sums.push_back(fmt::format("%{}", i));
    operands.push_back(fmt::format("\"+f\"(sums[{}])", i));
  }
  // After the sums come b, whether it adds, and a.
  const int a = count + 2;
  const std::string rest =
      form.a_in_registers
          ? fmt::format("{{%{}, %{}, %{}, %{}}}, %{}, p, 1, 1", a, a + 1, a + 2, a + 3, count)
          : fmt::format("%{}, %{}, p, 1, 1, {:d}", a, count, !form.a_along_depth);
  return fmt::format(
      "  static FERRULE_FUNCTION void run(float (&sums)[{0}], {1} a, uint64 b, int adds) {{\n"
      "    asm volatile(\"{{.reg .pred p; setp.ne.b32 p, %{2}, 0; "
      "wgmma.mma_async.sync.aligned.m64n{3}k16.f32.{4}.{4} {{{5}}}, {6}, {7:d};}}\"\n"
      "        : {8} : \"l\"(b), \"r\"(adds), {9});\n"
      "  }}\n",
      count, form.a_in_registers ? "Fragment" : "uint64", count + 1, form.columns,
      form.dtype == Dtype::Float16 ? "f16" : "bf16", fmt::join(sums, ", "), rest,
      !form.b_along_depth, fmt::join(operands, ", "),
      form.a_in_registers
          ? R"("r"(a.blocks[0]), "r"(a.blocks[1]), "r"(a.blocks[2]), "r"(a.blocks[3]))"
          : R"("l"(a))");
}

}  // namespace ferrule::detail::cuda

// The kernels that users of the bare runtime dispatch by name. As on a GPU, thread i of the grid
// handles element i if that is below the count.
#include "runtime/compile/library.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <utility>
#include <variant>

#include "ferrule/error.h"
#include "kernels/cpu/support.h"

namespace ferrule::detail {
namespace {

constexpr std::size_t pointer = sizeof(void*);
constexpr std::size_t word = 4;  ///< Every element here has this size.
constexpr int highest_power = 16;

/// The buffers come first and the count last. `written` is the index of the buffer that is output.
template <typename Body>
void for_each_thread(const Launch& launch, std::size_t written, const Body& body) {
  const std::uint64_t count = std::min(launch.value<std::uint64_t>(launch.args.size() - 1),
                                       cpu::product(launch.grid.x, launch.group.x));
  for (std::size_t i = 0; i <= written; ++i) {
    const BoundArg& arg = launch.args[i];
    if (arg.kind == Arg::Kind::Inline || (i == written && arg.kind != Arg::Kind::Write)) {
      throw InvalidArgument(fmt::format("{}: argument {} must be a buffer{}.",
                                        launch.kernel->name(), i,
                                        i == written ? " that is bound for writing" : ""));
    }
    if (count > arg.size_bytes / word) {
      throw InvalidArgument(
          fmt::format("{}: argument {} has {} bytes, too few for {} elements of {}.",
                      launch.kernel->name(), i, arg.size_bytes, count, word));
    }
  }
  cpu::parallel_items(static_cast<std::int64_t>(count), 32 * 1024, body);
}

/// A buffer's offset may leave its elements unaligned.
float read(const std::byte* buffer, std::int64_t index) {
  float value = 0;
  std::memcpy(&value, buffer + index * word, word);
  return value;
}

template <typename T>
void write(std::byte* buffer, std::int64_t index, T value) {
  std::memcpy(buffer + index * word, &value, word);
}

void fill(const Launch& launch, void* /*native_queue*/) {
  for_each_thread(launch, 0,
                  [out = launch.pointer<std::byte>(0), value = launch.value<std::uint32_t>(1)](
                      std::int64_t i) { write(out, i, value); });
}

void add(const Launch& launch, void* /*native_queue*/) {
  for_each_thread(launch, 2,
                  [a = launch.pointer<std::byte>(0), b = launch.pointer<std::byte>(1),
                   out = launch.pointer<std::byte>(2)](std::int64_t i) {
                    write(out, i, read(a, i) + read(b, i));
                  });
}

struct Scale {
  bool accumulate = false;
  int power = 1;

  void operator()(const Launch& launch, void* /*native_queue*/) const {
    const std::byte* x = launch.pointer<std::byte>(0);
    auto* out = launch.pointer<std::byte>(1);
    const auto factor = launch.value<float>(2);
    for_each_thread(launch, 1, [&](std::int64_t i) {
      float raised = 1;
      for (int done = 0; done < power; ++done) raised *= read(x, i);
      write(out, i, accumulate ? read(out, i) + factor * raised : factor * raised);
    });
  }
};

Scale scale_with(const Constants& constants) {
  Scale scale;
  for (const Constant& constant : constants) {
    const bool* flag = std::get_if<bool>(&constant.value);
    const int* number = std::get_if<int>(&constant.value);
    if (constant.index == 0 && flag != nullptr) {
      scale.accumulate = *flag;
    } else if (constant.index == 1 && number != nullptr && *number >= 0 &&
               *number <= highest_power) {
      scale.power = *number;
    } else {
      throw InvalidArgument(fmt::format(
          "scale_float32 cannot take that value for constant {}. Constant 0 is a bool, and "
          "constant 1 is an int from 0 to {}.",
          constant.index, highest_power));
    }
  }
  return scale;
}

}  // namespace

std::optional<Pipeline> cpu_library_pipeline(std::string_view name, const Constants& constants) {
  const auto make = [&](const std::vector<std::size_t>& sizes, auto function) {
    return function_pipeline(std::string(name), {.device = DeviceId{}, .parameter_sizes = sizes},
                             function);
  };
  constexpr std::size_t count = sizeof(std::uint64_t);
  if (name == "scale_float32") return make({pointer, pointer, word, count}, scale_with(constants));
  if (name != "fill_uint32" && name != "add_float32") return std::nullopt;
  if (!constants.empty()) {
    throw InvalidArgument(fmt::format("{} takes no constants, but was given constant {}.", name,
                                      constants.front().index));
  }
  if (name == "fill_uint32") return make({pointer, word, count}, fill);
  return make({pointer, pointer, pointer, count}, add);
}

}  // namespace ferrule::detail

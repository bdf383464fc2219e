// libFuzzer's entry points, for the parser that FUZZ_PARSER names. tests/fuzz/run.py runs it.
#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <nlohmann/json.hpp>
#include <random>

#include "base/environment.h"
#include "base/sizes.h"
#include "ferrule/error.h"
#include "ferrule/memory.h"
#include "parsers.h"

// NOLINTBEGIN(readability-identifier-naming)
extern "C" std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t room);

namespace {

using ferrule::testing::Parser;
using nlohmann::json;

const Parser& chosen() {
  static const Parser& parser = []() -> const Parser& {
    ferrule::memory::set_memory_limit(256 * ferrule::detail::mebibyte);
    for (const Parser& each : ferrule::testing::parsers()) {
      if (each.name == ferrule::detail::environment_text("FUZZ_PARSER")) return each;
    }
    throw std::invalid_argument("FUZZ_PARSER names no parser.");
  }();
  return parser;
}

/// Changes one value, and leaves the text JSON. Changes of bytes would seldom get past its parser.
void mutate(json& document, std::minstd_rand& random) {
  constexpr std::array<std::int64_t, 14> edges{
      0, 1, -1, 2, 3, 7, 33, 64, 65537, INT32_MAX, INT32_MIN, 1LL << 32, INT64_MAX, INT64_MIN};
  constexpr std::array dtypes{"bool",   "uint8",   "int16",    "int32",   "uint32",  "int64",
                              "uint64", "float16", "bfloat16", "float32", "float64", "complex64"};
  std::vector<json*> values{&document};
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (!values[i]->is_structured()) continue;
    for (json& child : *values[i]) values.push_back(&child);
  }
  const auto pick = [&](const auto& list) { return list[random() % list.size()]; };
  json& value = *pick(values);
  const json other = *pick(values);
  const bool heads = random() % 2 == 0;
  if (value.is_number() && heads) {
    value = pick(edges);
  } else if (value.is_number_integer()) {
    value = static_cast<std::int64_t>(value.get<std::uint64_t>() + random() % 5 - 2);
  } else if (value.is_boolean()) {
    value = !value.get<bool>();
  } else if (value.is_string() && heads) {
    value = pick(dtypes);
  } else if (value.is_array() && !value.empty()) {
    heads ? value.erase(random() % value.size()) : value.push_back(pick(value));
  } else {
    value = other;
  }
}

}  // namespace

extern "C" std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size,
                                               std::size_t room, unsigned seed) {
  std::minstd_rand random(seed);
  if (chosen().name == "function" && random() % 8 != 0) {
    if (json traces = json::parse(data, data + size, nullptr, false); !traces.is_discarded()) {
      mutate(traces, random);
      const std::string text = traces.dump();
      if (text.size() <= room) return std::copy(text.begin(), text.end(), data) - data;
    }
  }
  return LLVMFuzzerMutate(data, size, room);
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  try {
    chosen().run({reinterpret_cast<const char*>(data), size});
  } catch (const ferrule::Error&) {  // The right answer to bad input. Any other is a finding.
  }
  return 0;
}
// NOLINTEND(readability-identifier-naming)

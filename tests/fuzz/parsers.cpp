#include "parsers.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "ferrule/ferrule.h"
#include "io/deflate.h"
#include "io/output.h"

namespace ferrule::testing {
namespace {

/// More is sound, but slow.
constexpr std::int64_t most_elements = 1 << 16;

Reader reader_of(std::string_view bytes) {
  return {"input", bytes.size(), [bytes](void* destination, std::size_t offset, std::size_t size) {
            std::copy_n(bytes.begin() + offset, size, static_cast<char*>(destination));
          }};
}

/// Into memory that AddressSanitizer guards.
void read_values(const Array& a) {
  if (a.size() == 0 || a.size() > most_elements) return;
  std::vector<char> values(a.nbytes());
  a.copy_to(values.data());
}

void read_values(const NamedArrays& arrays) {
  for (const auto& named : arrays) read_values(named.second);
}

/// A sound file around the traces, as no fuzzer would guess the checksum.
std::string function_file(std::string_view traces) {
  const NamedArrays captured{{"0", reshape(arange(6.0), {2, 3})}};
  const std::uint32_t checksum = detail::extend_crc(detail::extend_crc(0, traces),
                                                    detail::DenseBytes(captured.at("0")).bytes());
  std::string file;
  const Writer append = [&](const void* data, std::size_t size_bytes) {
    file.append(static_cast<const char*>(data), size_bytes);
  };
  save_safetensors(append, captured,
                   {{"format", "ferrule.function"},
                    {"version", "1"},
                    {"traces", std::string(traces)},
                    {"metadata", ""},
                    {"checksum", std::to_string(checksum)}});
  return file;
}

Shape shape_of(const nlohmann::json& value) {
  const auto sizes = value.at("shape").get<std::vector<std::int64_t>>();
  return Shape(sizes.begin(), sizes.end());
}

void call_trace(const ExportedFunction& function, const nlohmann::json& trace) {
  const auto is_large = [](const nlohmann::json& value) {
    return element_count(shape_of(value)) > most_elements;
  };
  const nlohmann::json& specs = trace.at("inputs");
  const nlohmann::json& ops = trace.at("ops");
  if (std::any_of(specs.begin(), specs.end(), is_large) ||
      std::any_of(ops.begin(), ops.end(), is_large))
    return;
  Arrays inputs;
  for (const nlohmann::json& spec : specs) {
    const Shape shape = shape_of(spec);
    const auto* row = std::find_if(dtype_table.begin(), dtype_table.end(), [&](const auto& each) {
      return each.name == spec.at("dtype").get<std::string>();
    });
    inputs.push_back(
        astype(reshape(arange(static_cast<double>(element_count(shape))) - 2, shape), row->dtype));
  }
  inputs.erase(inputs.end() - trace.at("random_keys").get<int>(), inputs.end());
  for (const Array& result : function(inputs)) read_values(result);
}

void run_function(std::string_view traces) {
  const std::string file = function_file(traces);
  const ExportedFunction function = ExportedFunction::load(reader_of(file));
  for (const nlohmann::json& trace : nlohmann::json::parse(traces)) call_trace(function, trace);
}

constexpr std::array table{
    Parser{"npy", [](std::string_view bytes) { read_values(load_npy(reader_of(bytes))); }},
    Parser{"npz", [](std::string_view bytes) { read_values(load_npz(reader_of(bytes))); }},
    Parser{"safetensors",
           [](std::string_view bytes) { read_values(load_safetensors(reader_of(bytes)).arrays); }},
    Parser{"gguf", [](std::string_view bytes) { read_values(load_gguf(reader_of(bytes)).arrays); }},
    Parser{"function", run_function},
    Parser{"size", [](std::string_view text) { memory::format_size(memory::parse_size(text)); }},
};

}  // namespace

std::span<const Parser> parsers() { return table; }

}  // namespace ferrule::testing

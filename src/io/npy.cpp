#include "io/npy.h"

#include <algorithm>
#include <cstring>

#include "base/sizes.h"
#include "base/text.h"
#include "ferrule/ops.h"
#include "io/output.h"
#include "runtime/device_scope.h"

namespace ferrule {
namespace detail::npy {
namespace {

constexpr std::size_t max_dict_bytes = 1'000'000;
constexpr std::size_t data_alignment = 64;

std::string code_of(Dtype dtype) {
  constexpr std::string_view letters = "buifc";  // In the order of DtypeKind.
  return (dtype == Dtype::BFloat16 ? 'V' : letters[static_cast<std::size_t>(kind_of(dtype))]) +
         std::to_string(size_of(dtype));
}

/// The dict, as NumPy and other writers spell it.
class DictParser {
 public:
  DictParser(const Input& input, std::string_view name, std::string_view text)
      : input_(input), name_(name), rest_(text) {}

  Header parse() {
    Header header;
    unsigned seen = 0;
    expect("{");
    while (!accept("}")) {
      const std::string_view key = quoted();
      expect(":");
      if (key == "descr") {
        read_dtype(header);
        seen |= 1;
      } else if (key == "shape") {
        header.shape = sizes();
        seen |= 2;
      } else if (key == "fortran_order") {
        header.is_column_major = accept("True");
        if (!header.is_column_major) expect("False");
        seen |= 4;
      } else {
        refuse();
      }
      accept(",");
    }
    if (seen != 7) refuse();
    return header;
  }

 private:
  [[noreturn]] void refuse() const {
    input_.fail("the header of {} is damaged, before {}.", shown(name_), shown(rest_));
  }

  bool accept(std::string_view token) {
    rest_ = trim(rest_);
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }
  void expect(std::string_view token) {
    if (!accept(token)) refuse();
  }
  std::string_view take(std::size_t count) {
    if (count == std::string_view::npos) refuse();
    return std::exchange(rest_, rest_.substr(count)).substr(0, count);
  }

  std::string_view quoted() {
    const std::string_view quote = accept("\"") ? "\"" : "'";
    if (quote == "'") expect(quote);
    const std::string_view text = take(rest_.find(quote));
    expect(quote);
    return text;
  }

  Shape sizes() {
    Shape shape;
    expect("(");
    while (!accept(")")) {
      const auto size = parse_integer<std::int64_t>(take(rest_.find_first_not_of("0123456789")));
      if (!size) refuse();
      shape.push_back(*size);
      accept("L");  // Python 2's.
      accept(",");
    }
    return shape;
  }

  void read_dtype(Header& header) {
    const bool is_structure = accept("[");
    if (is_structure) {
      take(rest_.rfind(']'));
      expect("]");
    }
    const std::string_view given = is_structure ? "a structure" : quoted();
    header.order = given.starts_with('>') ? std::endian::big : std::endian::little;
    const std::string_view code =
        given.substr(std::min(given.find_first_not_of("<>|="), given.size()));
    header.is_complex128 = code == "c16";
    for (const DtypeRow& row : dtype_table) {
      header.dtype = row.dtype;
      if (code_of(row.dtype) == (header.is_complex128 ? "c8" : code)) return;
    }
    header.refusal =
        fmt::format("{} has the dtype {}. Only bool and numbers of up to 64 bits are supported.",
                    shown(name_), shown(given));
  }

  const Input& input_;
  std::string_view name_;
  std::string_view rest_;
};

}  // namespace

Header read_header(const Input& input, std::string_view name,
                   const std::function<std::string(std::size_t)>& first_bytes) {
  constexpr std::size_t length_at = magic.size() + 2;
  const std::string start = first_bytes(length_at + 4);
  if (!start.starts_with(magic)) input.fail("{} does not start as an npy file does.", shown(name));
  const int version = static_cast<unsigned char>(start[magic.size()]);
  if (version < 1 || version > 3)
    input.fail("{} has version {} of npy, and the last known is 3.", shown(name), version);
  const std::size_t length_bytes = version == 1 ? 2 : 4;
  std::size_t length = 0;
  std::memcpy(&length, start.data() + length_at, length_bytes);
  if (length > max_dict_bytes)
    input.fail("the header of {} has {} bytes, and the limit is {}.", shown(name), length,
               max_dict_bytes);
  const std::string all = first_bytes(length_at + length_bytes + length);
  Header header =
      DictParser(input, name, std::string_view(all).substr(length_at + length_bytes)).parse();
  header.size_bytes = all.size();
  header.data_bytes = input.checked_bytes(name, header.shape,
                                          size_of(header.dtype) * (header.is_complex128 ? 2 : 1));
  return header;
}

Array array_from(const Header& header, std::shared_ptr<const Source> elements) {
  Shape shape = header.shape;
  if (header.is_column_major) std::reverse(shape.begin(), shape.end());
  Array a = stored_array(std::move(elements),
                         header.is_complex128 ? Shape{2 * element_count(shape)} : shape,
                         header.stored_dtype(), header.order);
  if (header.is_complex128) a = reshape(view(astype(a, Dtype::Float32), Dtype::Complex64), shape);
  return header.is_column_major ? transpose(a) : a;
}

std::string header_for(const Array& a) {
  constexpr std::size_t before = magic.size() + 4;
  std::string dict =
      fmt::format("{{'descr': '{}{}', 'fortran_order': False, 'shape': {}, }}",
                  a.itemsize() == 1 ? '|' : '<', code_of(a.dtype()), to_string(a.shape()));
  dict.resize(round_up(before + dict.size() + 1, data_alignment) - before, ' ');
  dict.back() = '\n';
  return std::string(magic) +
         packed(std::uint8_t{1}, std::uint8_t{0}, static_cast<std::uint16_t>(dict.size())) + dict;
}

}  // namespace detail::npy

using namespace detail;

Array load_npy(const LoadFrom& from, StreamOrDevice where, LoadOptions options) {
  const DeviceScope scope(where);
  const Input input(from, options);
  const std::string name = std::filesystem::path(input.name()).filename().string();
  const npy::Header header =
      npy::read_header(input, name, [&](std::size_t count) { return input.text(0, count); });
  if (!header.refusal.empty()) input.fail("{}", header.refusal);
  return npy::array_from(header,
                         input.part(header.size_bytes, header.data_bytes, header.stored_dtype()));
}

void save_npy(const SaveTo& to, const Array& a) {
  StreamedBytes elements(a);
  Output output(to);
  output.write(npy::header_for(a));
  std::move(elements).write_to(output);
  output.commit();
}

}  // namespace ferrule

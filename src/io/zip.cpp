#include "io/zip.h"

#include <algorithm>
#include <cstring>

#include "ferrule/error.h"
#include "io/deflate.h"

namespace ferrule::detail::zip {
namespace {

using U16 = std::uint16_t;
using U32 = std::uint32_t;
using U64 = std::uint64_t;

constexpr U32 local_mark = 0x04034b50;
constexpr U32 descriptor_mark = 0x08074b50;
constexpr U32 entry_mark = 0x02014b50;
constexpr U32 end_mark = 0x06054b50;
constexpr U32 end64_mark = 0x06064b50;
constexpr U32 locator_mark = 0x07064b50;

constexpr std::size_t local_bytes = 30;
constexpr std::size_t entry_bytes = 46;
constexpr std::size_t end_bytes = 22;
constexpr std::size_t end64_bytes = 56;
constexpr std::size_t locator_bytes = 20;

/// A field with this value is in the zip64 extra field.
constexpr U32 elsewhere = UINT32_MAX;
constexpr U16 zip64_field = 1;
constexpr U16 zip64_version = 45;
constexpr U16 deflate_method = 8;
constexpr U16 encrypted_flag = 1;
constexpr U16 descriptor_flag = 8;
constexpr U16 utf8_flag = 0x800;
/// 1980-01-01, so that equal arrays make equal files.
constexpr U32 first_date = 0x21 << 16;

/// Bytes of the archive's own structures.
struct Record {
  const Input& input;
  std::string_view bytes;

  [[noreturn]] void refuse() const { input.fail("its zip directory is damaged."); }
  [[nodiscard]] Record part(std::size_t offset, std::size_t size_bytes) const {
    if (offset > bytes.size() || size_bytes > bytes.size() - offset) refuse();
    return {input, bytes.substr(offset, size_bytes)};
  }
  template <typename T>
  [[nodiscard]] T at(std::size_t offset) const {
    T value;
    std::memcpy(&value, part(offset, sizeof value).bytes.data(), sizeof value);
    return value;
  }
};

std::string read_directory(const Input& input) {
  const std::size_t tail_bytes = std::min(input.size(), locator_bytes + end_bytes + UINT16_MAX);
  const std::string text = input.text(input.size() - tail_bytes, tail_bytes);
  const std::size_t end = tail_bytes < end_bytes
                              ? std::string::npos
                              : text.rfind(packed(end_mark), tail_bytes - end_bytes);
  if (end == std::string::npos)
    input.fail("it has no zip directory, so it is cut off or is no npz file.");
  const Record tail{input, text};
  U64 size_bytes = tail.at<U32>(end + 12);
  U64 offset = tail.at<U32>(end + 16);
  if (end >= locator_bytes && tail.at<U32>(end - locator_bytes) == locator_mark) {
    const std::string wide_text = input.text(tail.at<U64>(end - locator_bytes + 8), end64_bytes);
    const Record wide{input, wide_text};
    if (wide.at<U32>(0) != end64_mark) wide.refuse();
    size_bytes = wide.at<U64>(40);
    offset = wide.at<U64>(48);
  }
  if (size_bytes > max_header_bytes)
    input.fail("its zip directory has {} bytes, and the limit is {}.", size_bytes,
               max_header_bytes);
  if (size_bytes == 0 && tail.at<U16>(end + 10) != 0) tail.refuse();
  return input.text(offset, size_bytes);
}

void read_wide_fields(const Record& extra, Member& member) {
  for (std::size_t next = 0; next + 4 <= extra.bytes.size(); next += 4 + extra.at<U16>(next + 2)) {
    if (extra.at<U16>(next) != zip64_field) continue;
    const Record fields = extra.part(next + 4, extra.at<U16>(next + 2));
    std::size_t used = 0;
    for (U64* field : {&member.size_bytes, &member.stored_bytes, &member.header_offset}) {
      if (*field == elsewhere) *field = fields.at<U64>(sizeof(U64) * used++);
    }
  }
}

Member read_entry(const Record& entry) {
  const Input& input = entry.input;
  const std::size_t name_bytes = entry.at<U16>(28);
  const auto method = entry.at<U16>(10);
  Member member{std::string(entry.part(entry_bytes, name_bytes).bytes),
                method == deflate_method,
                entry.at<U32>(16),
                entry.at<U32>(24),
                entry.at<U32>(20),
                entry.at<U32>(42)};
  read_wide_fields(entry.part(entry_bytes + name_bytes, entry.at<U16>(30)), member);
  const auto spoiled = [&](std::string_view cause) {
    member.fault = fmt::format("{} {}.", shown(member.name), cause);
    return member;
  };
  if ((entry.at<U16>(8) & encrypted_flag) != 0 || (method != 0 && !member.is_deflated))
    return spoiled("is encrypted, or compressed by another method than deflate");
  if (member.is_deflated ? member.size_bytes / most_deflate_ratio > member.stored_bytes
                         : member.size_bytes != member.stored_bytes)
    return spoiled(fmt::format("claims {} bytes, which its {} cannot hold", member.size_bytes,
                               member.stored_bytes));

  const auto lies_outside = [&](U64 offset, U64 size_bytes) {
    return offset > input.size() || size_bytes > input.size() - offset;
  };
  constexpr std::string_view misplaced = "is damaged: it is not where the zip directory says";
  if (lies_outside(member.header_offset, local_bytes + name_bytes)) return spoiled(misplaced);
  const std::string text = input.text(member.header_offset, local_bytes + name_bytes);
  const Record local{input, text};
  if (local.at<U32>(0) != local_mark) return spoiled(misplaced);
  // There is no telling which name is right, nor so which arrays the file has.
  if (!text.ends_with(member.name)) local.refuse();
  member.data_offset = member.header_offset + local_bytes + local.at<U16>(26) + local.at<U16>(28);
  return lies_outside(member.data_offset, member.stored_bytes) ? spoiled(misplaced) : member;
}

}  // namespace

std::vector<Member> read_members(const Input& input) {
  const std::string text = read_directory(input);
  const Record directory{input, text};
  std::vector<Member> members;
  for (std::size_t next = 0; next < text.size();) {
    if (directory.at<U32>(next) != entry_mark) directory.refuse();
    const std::size_t size_bytes = entry_bytes + directory.at<U16>(next + 28) +
                                   directory.at<U16>(next + 30) + directory.at<U16>(next + 32);
    members.push_back(read_entry(directory.part(next, size_bytes)));
    next += size_bytes;
  }
  std::sort(members.begin(), members.end(),
            [](const Member& a, const Member& b) { return a.header_offset < b.header_offset; });
  Member* previous = nullptr;
  for (Member& member : members) {
    if (!member.fault.empty()) continue;
    if (previous != nullptr &&
        previous->data_offset + previous->stored_bytes > member.header_offset)
      previous->fault = shown(previous->name) + " overlaps the next member.";
    previous = &member;
  }
  return members;
}

void Archive::add(const std::string& name, std::initializer_list<std::string_view> parts,
                  Compression compression) {
  if (name.size() > UINT16_MAX)
    throw InvalidArgument("savez: a name may have at most 65,535 bytes.");
  const bool deflates = compression == Compression::Deflate;
  U32 checksum = 0;
  U64 size_bytes = 0;
  for (const std::string_view part : parts) {
    checksum = extend_crc(checksum, part);
    size_bytes += part.size();
  }
  // A deflated member's sizes follow its data, as the output cannot go back.
  const auto shared_fields = [&](U32 crc, U16 wide_bytes) {
    return packed(zip64_version, static_cast<U16>(utf8_flag | (deflates ? descriptor_flag : 0)),
                  deflates ? deflate_method : U16{0}, first_date, crc, elsewhere, elsewhere,
                  static_cast<U16>(name.size()), static_cast<U16>(4 + wide_bytes));
  };
  const U64 header_offset = output_.size();
  const U64 known_bytes = deflates ? 0 : size_bytes;
  output_.write(packed(local_mark) + shared_fields(deflates ? 0 : checksum, 16) + name +
                packed(zip64_field, U16{16}, known_bytes, known_bytes));
  const U64 data_offset = output_.size();
  const auto write = [&](std::string_view bytes) { output_.write(bytes); };
  if (deflates) {
    deflate_to(write, parts);
  } else {
    std::for_each(parts.begin(), parts.end(), write);
  }
  const U64 stored_bytes = output_.size() - data_offset;
  if (deflates) write(packed(descriptor_mark, checksum, stored_bytes, size_bytes));
  directory_ += packed(entry_mark, zip64_version) + shared_fields(checksum, 24) +
                packed(U16{0}, U16{0}, U16{0}, U32{0}, elsewhere) + name +
                packed(zip64_field, U16{24}, size_bytes, stored_bytes, header_offset);
  ++count_;
}

void Archive::commit() {
  const U64 offset = output_.size();
  const U64 size_bytes = directory_.size();
  output_.write(directory_);
  if (count_ >= UINT16_MAX || offset + size_bytes >= elsewhere) {
    output_.write(packed(end64_mark, U64{end64_bytes - 12}, zip64_version, zip64_version, U32{0},
                         U32{0}, count_, count_, size_bytes, offset) +
                  packed(locator_mark, U32{0}, offset + size_bytes, U32{1}));
  }
  const auto count = static_cast<U16>(std::min<U64>(count_, UINT16_MAX));
  const auto narrowed = [](U64 value) { return static_cast<U32>(std::min<U64>(value, elsewhere)); };
  output_.write(packed(end_mark, U16{0}, U16{0}, count, count, narrowed(size_bytes),
                       narrowed(offset), U16{0}));
  output_.commit();
}

}  // namespace ferrule::detail::zip

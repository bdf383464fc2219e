// NumPy's format for several arrays: a zip archive of npy files.
#include <algorithm>
#include <optional>
#include <vector>

#include "base/sizes.h"
#include "ferrule/error.h"
#include "io/deflate.h"
#include "io/npy.h"
#include "io/zip.h"
#include "runtime/device_scope.h"

namespace ferrule {

using namespace detail;

namespace {

constexpr std::string_view suffix = ".npy";

struct StoredMember {
  std::string file;
  zip::Member facts;
  std::shared_ptr<const Source> bytes;

  [[noreturn]] void refuse(std::string_view cause) const {
    fail_to_load(file, shown(facts.name) + " is damaged: " + std::string(cause));
  }
};

/// Goes through a member from its start.
class MemberCursor {
 public:
  explicit MemberCursor(const StoredMember& member) : member_(member) {
    if (member.facts.is_deflated) inflater_.emplace(*member.bytes);
  }

  void read(char* destination, std::size_t size_bytes) {
    if (size_bytes > member_.facts.size_bytes - place_) member_.refuse("it is too short.");
    if (!inflater_) {
      member_.bytes->read(destination, place_, size_bytes);
    } else if (!inflater_->read(destination, size_bytes)) {
      member_.refuse("it does not inflate.");
    }
    checksum_ = extend_crc(checksum_, {destination, size_bytes});
    place_ += size_bytes;
  }

  void skip_to(std::size_t place) {
    std::vector<char> passed(std::min(place - place_, mebibyte));
    while (place_ < place) read(passed.data(), std::min(place - place_, passed.size()));
  }

  void finish() {
    skip_to(member_.facts.size_bytes);
    if (checksum_ != member_.facts.checksum) member_.refuse("its checksum is wrong.");
  }

 private:
  const StoredMember& member_;
  std::optional<Inflater> inflater_;
  std::size_t place_ = 0;
  std::uint32_t checksum_ = 0;
};

/// The elements of a member. Every read goes through all of it, for the checksum.
class MemberSource final : public Source {
 public:
  MemberSource(StoredMember member, std::size_t offset)
      : member_(std::move(member)), offset_(offset) {}

  [[nodiscard]] std::size_t size_bytes() const override {
    return member_.facts.size_bytes - offset_;
  }
  [[nodiscard]] bool reads_parts() const override { return false; }
  [[nodiscard]] bool is_readable() const override { return member_.bytes->is_readable(); }
  void read(void* destination, std::size_t offset, std::size_t size_bytes) const override {
    MemberCursor cursor(member_);
    cursor.skip_to(offset_ + offset);
    cursor.read(static_cast<char*>(destination), size_bytes);
    cursor.finish();
  }

 private:
  StoredMember member_;
  std::size_t offset_;
};

/// Stands for a member that cannot be read, so that the others can.
class SpoiledSource final : public Source {
 public:
  SpoiledSource(std::string message, std::size_t size_bytes)
      : message_(std::move(message)), size_bytes_(size_bytes) {}

  [[nodiscard]] std::size_t size_bytes() const override { return size_bytes_; }
  [[nodiscard]] Buffer fetch(bool /*maps*/) const override { throw IoError(message_); }
  void read(void* /*destination*/, std::size_t /*offset*/,
            std::size_t /*size_bytes*/) const override {
    throw IoError(message_);
  }

 private:
  std::string message_;
  std::size_t size_bytes_;
};

/// If it throws, `shape` has what is known of that.
Array read_member(const Input& input, const zip::Member& facts, Shape& shape) {
  if (!facts.fault.empty()) input.fail("{}", facts.fault);
  StoredMember member{input.name(), facts, input.part(facts.data_offset, facts.stored_bytes)};
  const npy::Header header = npy::read_header(input, facts.name, [&](std::size_t count) {
    std::string bytes(count, '\0');
    MemberCursor(member).read(bytes.data(), count);
    return bytes;
  });
  // An array with no elements would never be read.
  if (const std::uint64_t count = element_count(header.shape);
      count != 0 && count <= facts.size_bytes)
    shape = header.shape;
  if (!header.refusal.empty()) input.fail("{}", header.refusal);
  if (header.data_bytes != facts.size_bytes - header.size_bytes) {
    member.refuse(fmt::format("the shape {} takes {} bytes, and it has {}.",
                              to_string(header.shape), header.data_bytes,
                              facts.size_bytes - header.size_bytes));
  }
  if (header.data_bytes == 0) MemberCursor(member).finish();
  return npy::array_from(header,
                         std::make_shared<MemberSource>(std::move(member), header.size_bytes));
}

Array load_member(const Input& input, const zip::Member& facts) {
  Shape shape;
  try {
    return read_member(input, facts, shape);
  } catch (const IoError& error) {
    return stored_array(std::make_shared<SpoiledSource>(error.what(), element_count(shape)), shape,
                        Dtype::UInt8);
  }
}

/// Those that a Mac adds have an npy file's name, and are none.
bool is_array(std::string_view name) {
  return name.ends_with(suffix) && !name.starts_with("__MACOSX/");
}

}  // namespace

NamedArrays load_npz(const LoadFrom& from, StreamOrDevice where, LoadOptions options) {
  const DeviceScope scope(where);
  const Input input(from, options);
  NamedArrays arrays;
  for (const zip::Member& member : zip::read_members(input)) {
    if (is_array(member.name))
      arrays.insert_or_assign(member.name.substr(0, member.name.size() - suffix.size()),
                              load_member(input, member));
  }
  return arrays;
}

void save_npz(const SaveTo& to, const NamedArrays& arrays, Compression compression) {
  zip::Archive archive(to);
  for (const auto& [name, a] : arrays)
    archive.add(name + std::string(suffix), {npy::header_for(a), DenseBytes(a).bytes()},
                compression);
  archive.commit();
}

}  // namespace ferrule

// NumPy's format for several arrays: a zip archive of npy files.
#include <algorithm>
#include <optional>
#include <vector>

#include "base/sizes.h"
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

Array load_member(const Input& input, const zip::Member& facts) {
  StoredMember member{input.name(), facts, input.part(facts.data_offset, facts.stored_bytes)};
  const npy::Header header = npy::read_header(input, facts.name, [&](std::size_t count) {
    std::string bytes(count, '\0');
    MemberCursor(member).read(bytes.data(), count);
    return bytes;
  });
  if (header.data_bytes != facts.size_bytes - header.size_bytes) {
    member.refuse(fmt::format("the shape {} takes {} bytes, and it has {}.",
                              to_string(header.shape), header.data_bytes,
                              facts.size_bytes - header.size_bytes));
  }
  if (header.data_bytes == 0) MemberCursor(member).finish();
  return npy::array_from(header,
                         std::make_shared<MemberSource>(std::move(member), header.size_bytes));
}

/// Those that a Mac adds have an npy file's name, and are none.
bool is_array(std::string_view name) {
  return name.ends_with(suffix) && !name.starts_with("__MACOSX/");
}

}  // namespace

NamedArrays load_npz(const LoadFrom& from, StreamOrDevice where) {
  const DeviceScope scope(where);
  const Input input(from);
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

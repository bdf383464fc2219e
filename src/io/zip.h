// Zip archives, zip64 included, by PKWARE's APPNOTE.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <vector>

#include "io/input.h"
#include "io/output.h"

namespace ferrule::detail::zip {

struct Member {
  std::string name;
  bool is_deflated = false;
  std::uint32_t checksum = 0;
  std::uint64_t size_bytes = 0;
  std::uint64_t stored_bytes = 0;
  std::uint64_t header_offset = 0;
  std::uint64_t data_offset = 0;
  std::string fault = {};  ///< Why it cannot be read, if it cannot.
};

/// The stored bytes of those with no fault lie inside the file and apart, and could hold what they
/// claim.
std::vector<Member> read_members(const Input& input);

class Archive {
 public:
  explicit Archive(const SaveTo& to) : output_(to) {}

  void add(const std::string& name, std::initializer_list<std::string_view> parts,
           Compression compression);
  void commit();

 private:
  Output output_;
  std::string directory_;
  std::uint64_t count_ = 0;
};

}  // namespace ferrule::detail::zip

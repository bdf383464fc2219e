#include "runtime/compile/disk_cache.h"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <random>
#include <system_error>
#include <utility>
#include <vector>

#include "base/environment.h"
#include "ferrule/error.h"
#include "runtime/compile/digest.h"

namespace ferrule::detail {

namespace fs = std::filesystem;

namespace {

// An entry is `heading(key)`, the value, and the digest of the value.
constexpr std::size_t digest_length = 32;
constexpr std::string_view entry_extension = ".kernel";
constexpr std::string_view unfinished_extension = ".kernel-part";

std::string heading(std::string_view key) {
  return fmt::format("ferrule kernel 1\n{}\n{}", key.size(), key);
}

std::optional<std::string> read_file(const fs::path& path, std::size_t most_bytes) {
  std::error_code error;
  const auto size_bytes = fs::file_size(path, error);
  if (error || size_bytes > most_bytes) return std::nullopt;
  std::string bytes(size_bytes, '\0');
  std::ifstream file(path, std::ios::binary);
  if (!file.read(bytes.data(), static_cast<std::streamsize>(size_bytes))) return std::nullopt;
  return bytes;
}

struct Entry {
  fs::file_time_type last_used;
  std::size_t size_bytes;
  fs::path path;
};

// The folder may hold other things too, which are left alone.
std::vector<Entry> list_entries(const fs::path& folder) {
  std::vector<Entry> entries;
  std::error_code error;
  for (fs::directory_iterator it(folder, error), end; !error && it != end; it.increment(error)) {
    const fs::path extension = it->path().extension();
    if (extension != entry_extension && extension != unfinished_extension) continue;
    if (it->path().filename().string().find('.') != digest_length) continue;
    std::error_code vanished;
    const auto size_bytes = it->file_size(vanished);
    if (!vanished) entries.push_back({it->last_write_time(vanished), size_bytes, it->path()});
  }
  return entries;
}

}  // namespace

DiskCache::DiskCache(fs::path folder, std::size_t capacity_bytes)
    : folder_(std::move(folder)),
      capacity_bytes_(capacity_bytes),
      bytes_since_trim_(capacity_bytes) {}

fs::path DiskCache::path_of(std::string_view key) const {
  return folder_ / digest(key).append(entry_extension);
}

std::optional<std::string> DiskCache::peek(std::string_view key) const {
  const std::optional<std::string> bytes = read_file(path_of(key), capacity_bytes_);
  const std::string expected = heading(key);
  if (!bytes || bytes->size() < expected.size() + digest_length || !bytes->starts_with(expected)) {
    return std::nullopt;
  }
  std::string value =
      bytes->substr(expected.size(), bytes->size() - expected.size() - digest_length);
  if (!bytes->ends_with(digest(value))) return std::nullopt;
  return value;
}

std::optional<std::string> DiskCache::find(std::string_view key) const {
  std::optional<std::string> value = peek(key);
  std::error_code ignored;
  if (value) fs::last_write_time(path_of(key), fs::file_time_type::clock::now(), ignored);
  return value;
}

bool DiskCache::store(std::string_view key, std::string_view value) {
  std::error_code error;
  fs::create_directories(folder_, error);
  const fs::path path = path_of(key);
  fs::path unfinished = path;
  unfinished.replace_extension(fmt::format("{:x}{}", std::random_device()(), unfinished_extension));

  const std::string bytes = heading(key).append(value).append(digest(value));
  std::ofstream file(unfinished, std::ios::binary);
  file << bytes;
  file.close();
  if (file) fs::rename(unfinished, path, error);
  if (!file || error) {
    fs::remove(unfinished, error);
    return false;
  }
  if (bytes_since_trim_.fetch_add(bytes.size()) + bytes.size() > capacity_bytes_ / 8) {
    bytes_since_trim_ = 0;
    trim();
  }
  return true;
}

// Leaves room for all that this process stores before it trims again.
void DiskCache::trim() const {
  std::vector<Entry> entries = list_entries(folder_);
  std::sort(entries.begin(), entries.end(),
            [](const Entry& a, const Entry& b) { return a.last_used > b.last_used; });
  std::size_t total_bytes = 0;
  for (const Entry& entry : entries) {
    total_bytes += entry.size_bytes;
    std::error_code ignored;
    if (total_bytes > capacity_bytes_ - capacity_bytes_ / 8) fs::remove(entry.path, ignored);
  }
}

std::optional<fs::path> kernel_cache_folder() {
  if (const auto folder = environment_text("FERRULE_CACHE_DIR")) return *folder;
  if (const auto base = environment_text("XDG_CACHE_HOME"); base && base->starts_with('/')) {
    return fs::path(*base) / "ferrule";
  }
  if (const auto home = environment_text("HOME")) return fs::path(*home) / ".cache" / "ferrule";
  return std::nullopt;
}

std::optional<fs::path> kernel_library_folder() {
  const auto folder = environment_text("FERRULE_KERNEL_LIBRARY");
  if (!folder) return std::nullopt;
  std::error_code error;
  if (!fs::is_directory(*folder, error)) {
    throw LibraryError(fmt::format(
        "FERRULE_KERNEL_LIBRARY names {}, which is not a folder. Unset it to compile kernels as "
        "they are needed.",
        *folder));
  }
  return *folder;
}

}  // namespace ferrule::detail

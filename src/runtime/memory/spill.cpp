#include "runtime/memory/spill.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <map>
#include <mutex>
#include <set>
#include <system_error>

#include "base/environment.h"
#include "base/sizes.h"
#include "base/system.h"
#include "ferrule/error.h"
#include "ferrule/memory.h"
#include "runtime/memory/file.h"

namespace ferrule {
namespace detail {

namespace {

std::atomic<std::uint64_t> forks{0};
[[maybe_unused]] const int fork_handler = pthread_atfork([] { ++forks; }, nullptr, nullptr);

}  // namespace

class SpillFile {
 public:
  explicit SpillFile(std::filesystem::path directory) : directory_(std::move(directory)) {
#ifdef O_TMPFILE
    descriptor_ = open(directory_.c_str(), O_TMPFILE | O_EXCL | O_RDWR | O_CLOEXEC, 0600);
    if (descriptor_ >= 0) return;
#endif
    std::string name = (directory_ / "ferrule-spill-XXXXXX").string();
    descriptor_ = mkostemp(name.data(), O_CLOEXEC);
    if (descriptor_ < 0) fail("make", errno);
    unlink(name.c_str());
  }
  SpillFile(const SpillFile&) = delete;
  SpillFile& operator=(const SpillFile&) = delete;
  ~SpillFile() { close(descriptor_); }

  [[nodiscard]] const std::filesystem::path& directory() const { return directory_; }
  /// After a fork, both processes read the file and leave it as it is. Each spills to a new one.
  [[nodiscard]] bool is_own() const { return forks == forks_before_; }

  std::size_t write(const void* data, std::size_t size_bytes) {
    const std::size_t offset = take(round_up(size_bytes, page_size()));
    for (std::size_t done = 0; done < size_bytes;) {
      const ssize_t count =
          pwrite(descriptor_, static_cast<const char*>(data) + done,
                 std::min(size_bytes - done, gibibyte), static_cast<off_t>(offset + done));
      if (count < 0 && errno == EINTR) continue;
      if (count <= 0) {
        const int cause = count < 0 ? errno : ENOSPC;
        give_back(offset, size_bytes);
        fail(fmt::format("write {} to", format_size(size_bytes)), cause);
      }
      done += static_cast<std::size_t>(count);
    }
    return offset;
  }

  void read(void* destination, std::size_t offset, std::size_t size_bytes) const {
    if (const int cause = read_fully(descriptor_, destination, offset, size_bytes))
      fail("read", cause == end_of_file ? EIO : cause);
  }
  void expect(std::size_t offset, std::size_t size_bytes) const {
    read_ahead(descriptor_, offset, size_bytes);
  }

  void give_back(std::size_t offset, std::size_t size_bytes) noexcept {
    if (!is_own()) return;
    std::size_t size = round_up(size_bytes, page_size());
#ifdef FALLOC_FL_PUNCH_HOLE
    fallocate(descriptor_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(offset),
              static_cast<off_t>(size));
#endif
    const std::lock_guard lock(mutex_);
    if (const auto after = gaps_.find(offset + size); after != gaps_.end())
      size += remove_gap(after);
    const auto next = gaps_.lower_bound(offset);
    if (next != gaps_.begin() && std::prev(next)->first + std::prev(next)->second == offset) {
      offset = std::prev(next)->first;
      size += remove_gap(std::prev(next));
    }
    add_gap(offset, size);
  }

 private:
  using Gaps = std::map<std::size_t, std::size_t>;

  std::size_t take(std::size_t size) {
    const std::lock_guard lock(mutex_);
    const auto [length, offset] = *gaps_by_length_.lower_bound({size, 0});
    remove_gap(gaps_.find(offset));
    if (length > size) add_gap(offset + size, length - size);
    return offset;
  }

  void add_gap(std::size_t offset, std::size_t length) {
    gaps_.emplace(offset, length);
    gaps_by_length_.emplace(length, offset);
  }

  /// Returns its length.
  std::size_t remove_gap(Gaps::iterator gap) {
    gaps_by_length_.erase({gap->second, gap->first});
    return gaps_.extract(gap).mapped();
  }

  [[noreturn]] void fail(std::string_view action, int cause) const {
    throw IoError(fmt::format(
        "cannot {} a spill file in {}: {}. Name another folder (set_spill, FERRULE_SPILL), or "
        "raise the memory limit.",
        action, directory_.string(), std::generic_category().message(cause)));
  }

  const std::filesystem::path directory_;
  const std::uint64_t forks_before_ = forks;
  int descriptor_ = -1;
  std::mutex mutex_;
  /// Lengths by offset. The last has no end.
  Gaps gaps_{{0, SIZE_MAX / 2}};
  std::set<std::pair<std::size_t, std::size_t>> gaps_by_length_{{SIZE_MAX / 2, 0}};
};

namespace {

/// /tmp is often memory itself.
std::filesystem::path default_directory() {
  if (const std::optional<std::string> named = environment_text("TMPDIR")) return *named;
  return access("/var/tmp", W_OK) == 0 ? "/var/tmp" : "/tmp";
}

std::shared_ptr<SpillFile> open_in(const std::optional<std::filesystem::path>& directory) {
  if (directory && directory->empty()) throw InvalidArgument("set_spill: the folder has no name.");
  return std::make_shared<SpillFile>(
      std::filesystem::absolute(directory.value_or(default_directory())));
}

struct Setting {
  Setting() {
    constexpr const char* name = "FERRULE_SPILL";
    std::optional<std::filesystem::path> directory;
    try {
      if (!environment_flag(name, false)) return;
    } catch (const InvalidArgument&) {
      directory = *environment_text(name);
    }
    try {
      file = open_in(directory);
    } catch (const IoError& error) {
      throw InvalidArgument(fmt::format("{}: {}", name, error.what()));
    }
    is_on = true;
  }

  std::atomic<bool> is_on{false};
  std::mutex mutex;
  std::shared_ptr<SpillFile> file;  ///< The last that was chosen.
};

Setting& setting() {
  static auto* const instance = new Setting;  // Threads may outlive static destructors.
  return *instance;
}

std::shared_ptr<SpillFile> current_file() {
  const std::lock_guard lock(setting().mutex);
  std::shared_ptr<SpillFile>& file = setting().file;
  if (!file) file = open_in({});
  if (!file->is_own()) file = open_in(file->directory());
  return file;
}

std::atomic<Evictor> the_evictor{nullptr};

}  // namespace

void set_evictor(Evictor evictor) { the_evictor = evictor; }

bool make_room(DeviceId memory, std::size_t size_bytes, Victims victims) {
  const Evictor evictor = the_evictor;
  return evictor != nullptr && memory::is_spilling() && evictor(memory, size_bytes, victims);
}

SpilledBytes::SpilledBytes(const void* data, std::size_t size_bytes)
    : file_(current_file()), offset_(file_->write(data, size_bytes)), size_bytes_(size_bytes) {}

SpilledBytes::~SpilledBytes() { file_->give_back(offset_, size_bytes_); }

void SpilledBytes::read(void* destination, std::size_t offset, std::size_t size_bytes) const {
  file_->read(destination, offset_ + offset, size_bytes);
}

void SpilledBytes::expect() const { file_->expect(offset_, size_bytes_); }

}  // namespace detail

bool memory::set_spill(bool on, const std::optional<std::filesystem::path>& directory) {
  detail::Setting& setting = detail::setting();
  const std::lock_guard lock(setting.mutex);
  if (on) setting.file = detail::open_in(directory);
  return setting.is_on.exchange(on);
}

bool memory::is_spilling() { return detail::setting().is_on.load(std::memory_order_relaxed); }

}  // namespace ferrule

#include "runtime/memory/file.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <map>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "base/sizes.h"
#include "base/thread_pool.h"
#include "ferrule/error.h"
#include "runtime/compile/digest.h"
#include "runtime/memory/mapping.h"

namespace ferrule::detail {
namespace {

using namespace std::chrono_literals;
using std::chrono::nanoseconds;

constexpr std::size_t most_descriptors = 64;
constexpr std::size_t most_mappings = 1024;
constexpr std::size_t most_bytes_digested = mebibyte;
constexpr std::int64_t fewest_bytes_in_a_task = 128 * kibibyte;

constexpr std::string_view cut_short = "the file is shorter than it was, or than it should be";
constexpr std::string_view written_over =
    "the file has changed since it was loaded. Load it again, or evaluate its arrays before it is "
    "written to";

using Inode = std::pair<dev_t, ino_t>;
Inode inode_of(const struct stat& status) { return {status.st_dev, status.st_ino}; }

struct Files {
  std::mutex mutex;
  std::map<Inode, File*> by_inode;
  std::vector<File*> open;  ///< The last to be used is last.
};

Files& files() {
  static auto* const instance = new Files;  // Threads may outlive static destructors.
  return *instance;
}

[[maybe_unused]] const int fork_handlers = pthread_atfork(
    [] { files().mutex.lock(); }, [] { files().mutex.unlock(); }, [] { files().mutex.unlock(); });

[[noreturn]] void fail(std::string_view verb, const std::filesystem::path& path,
                       std::string_view cause) {
  throw IoError(fmt::format("cannot {} {}: {}.", verb, path.string(), cause));
}

std::string system_message(int cause) { return std::generic_category().message(cause); }

nanoseconds since_epoch(const timespec& time) { return 1s * time.tv_sec + 1ns * time.tv_nsec; }

#ifdef __APPLE__
constexpr clockid_t file_clock = CLOCK_REALTIME;
nanoseconds write_time(const struct stat& status) { return since_epoch(status.st_mtimespec); }
nanoseconds change_time(const struct stat& status) { return since_epoch(status.st_ctimespec); }
#else
constexpr clockid_t file_clock = CLOCK_REALTIME_COARSE;
nanoseconds write_time(const struct stat& status) { return since_epoch(status.st_mtim); }
nanoseconds change_time(const struct stat& status) { return since_epoch(status.st_ctim); }
#endif

/// Whether a write could now be given the time of the file's last change. A round time suggests a
/// file system with coarse ones: FAT's go by 2 s, and exFAT's by 10 ms.
bool is_recent(const struct stat& status) {
  const nanoseconds changed = change_time(status);
  const nanoseconds tick = changed % 1s == 0ns ? 2s : changed % 10ms == 0ns ? 10ms : 0ns;
  timespec now{};
  clock_gettime(file_clock, &now);
  // A time that is far ahead is by another machine's clock.
  return since_epoch(now) <= changed + tick && changed < since_epoch(now) + 20ms;
}

std::string digest_of(int descriptor, std::size_t size_bytes) {
  std::string bytes(size_bytes, '\0');
  read_fully(descriptor, bytes.data(), 0, size_bytes);
  return digest(bytes);
}

/// Most descriptors are left to the program.
std::size_t descriptors_allowed() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return std::min<rlim_t>(limit.rlim_cur / 4, most_descriptors);
}

}  // namespace

int read_fully(int descriptor, void* destination, std::size_t offset, std::size_t size_bytes) {
  std::atomic<int> cause{0};
  const auto read_range = [&](std::size_t done, std::size_t end) {
    while (done < end && cause == 0) {
      // macOS refuses counts above 2 GiB.
      const ssize_t count =
          pread(descriptor, static_cast<char*>(destination) + done, std::min(end - done, gibibyte),
                static_cast<off_t>(offset + done));
      if (count > 0) {
        done += static_cast<std::size_t>(count);
      } else if (count == 0 || errno != EINTR) {
        cause = count == 0 ? end_of_file : errno;
      }
    }
  };
  parallel_ranges(static_cast<std::int64_t>(size_bytes), fewest_bytes_in_a_task, read_range);
  return cause;
}

void read_ahead(int descriptor, std::size_t offset, std::size_t size_bytes) {
#ifdef __APPLE__
  radvisory advice{static_cast<off_t>(offset), static_cast<int>(std::min(size_bytes, gibibyte))};
  fcntl(descriptor, F_RDADVISE, &advice);
#else
  posix_fadvise(descriptor, static_cast<off_t>(offset), static_cast<off_t>(size_bytes),
                POSIX_FADV_WILLNEED);
#endif
}

File::File(const std::filesystem::path& path) : name_(path) {
  std::unique_lock lock(files().mutex);
  descriptor_ = open_descriptor(path);
  if (!descriptor_) fail("open", path, system_message(errno));
  lock.unlock();
  if (fstat(*descriptor_, &status_) != 0 || !S_ISREG(status_.st_mode))
    fail("read", path, S_ISDIR(status_.st_mode) ? "it is a folder" : "it is not a regular file");
  size_bytes_ = static_cast<std::size_t>(status_.st_size);
  std::error_code has_no_path;
  path_ = std::filesystem::canonical(path, has_no_path);
  if (size_bytes_ > most_bytes_digested) {
    while (is_recent(status_)) std::this_thread::sleep_for(500us);
  } else if (is_recent(status_)) {
    digest_ = digest_of(*descriptor_, size_bytes_);
  }
}

File::~File() {
  const std::lock_guard lock(files().mutex);
  std::erase(files().open, this);
  const auto known = files().by_inode.find(inode_of(status_));
  if (known != files().by_inode.end() && known->second == this) files().by_inode.erase(known);
}

std::shared_ptr<File> File::open(const std::filesystem::path& path) {
  // Both outlive the lock, which their destructors take.
  const std::shared_ptr<File> opened(new File(path));
  std::shared_ptr<File> earlier;
  const std::lock_guard lock(files().mutex);
  File*& known = files().by_inode[inode_of(opened->status_)];
  if (known != nullptr) earlier = known->weak_from_this().lock();
  if (!earlier || earlier->copy_ || !earlier->is_unchanged(*opened->descriptor_))
    known = opened.get();
  known->name_ = path;
  known->path_ = opened->path_;
  known->keep(known->descriptor_ ? known->descriptor_ : opened->descriptor_);
  return known == opened.get() ? opened : earlier;
}

std::shared_ptr<void> File::hold(const struct stat& status) {
  const std::lock_guard lock(files().mutex);
  const auto known = files().by_inode.find(inode_of(status));
  if (known == files().by_inode.end() || known->second->copy_) return nullptr;
  return std::make_shared<Descriptor>(known->second->find_descriptor());
}

/// Null, with the cause in errno, if it fails.
File::Descriptor File::open_descriptor(const std::filesystem::path& path) {
  // Without O_NONBLOCK, opening a pipe by mistake would hang.
  constexpr int flags = O_RDONLY | O_CLOEXEC | O_NONBLOCK;
  int number = ::open(path.c_str(), flags);
  if (number < 0 && errno == EMFILE) {
    close_all_but(files().open.size() / 2);
    number = ::open(path.c_str(), flags);
  }
  if (number < 0) return nullptr;
  return {new int(number), [](const int* held) { close(*std::unique_ptr<const int>(held)); }};
}

void File::close_all_but(std::size_t count) {
  while (files().open.size() > count) {
    File* victim = nullptr;
    bool is_lost = true;
    for (File* file : files().open) {
      if (file->descriptor_.use_count() > 1) continue;
      is_lost = file->change_.empty() && !file->is_at_path();
      if (!is_lost || victim == nullptr || file->size() < victim->size()) victim = file;
      if (!is_lost) break;
    }
    if (victim == nullptr || (is_lost && !victim->copy_to_spill_file())) return;
    victim->descriptor_.reset();
    std::erase(files().open, victim);
  }
}

bool File::copy_to_spill_file() {
  if (size_bytes_ == 0) return true;
  try {
    // The system reads the pages, so it is an error and no signal if some are missing.
    const Mapping mapping(*descriptor_, size_bytes_, name_);
    auto copy = std::make_unique<const SpilledBytes>(mapping.pages(), size_bytes_);
    if (is_unchanged(*descriptor_)) copy_ = std::move(copy);
    return true;
  } catch (const Error&) {
    return false;  // One descriptor too many is better than a loss.
  }
}

void File::keep(Descriptor descriptor) {
  descriptor_ = std::move(descriptor);
  const Descriptor in_use = descriptor_;  // Or it could be the one that is closed.
  std::erase(files().open, this);
  files().open.push_back(this);
  close_all_but(descriptors_allowed());
}

File::Descriptor File::find_descriptor() {
  std::vector<File*>& open = files().open;
  if (descriptor_) {
    const auto place = std::find(open.rbegin(), open.rend(), this).base();
    std::rotate(place - 1, place, open.end());
    return descriptor_;
  }
  if (!is_at_path()) return nullptr;
  Descriptor opened = open_descriptor(path_);
  if (!opened) fail("open", name_, system_message(errno));
  keep(opened);
  return opened;
}

File::Descriptor File::descriptor() {
  if (!change_.empty()) fail("read", name_, change_);
  if (Descriptor found = find_descriptor()) return found;
  fail("read", name_,
       fmt::format("the file was removed or replaced, and only the last {} files that were used "
                   "are kept open. Evaluate its arrays before that",
                   descriptors_allowed()));
}

bool File::is_at_path() const {
  struct stat there {};
  return stat(path_.c_str(), &there) == 0 && inode_of(there) == inode_of(status_);
}

/// The time of the last write can be set back, as `cp -p` does. That of the last change cannot, but
/// a rename, a link or a new mode moves it too.
bool File::is_unchanged(int descriptor) {
  if (!change_.empty()) return false;
  const bool needs_digest_later = !digest_.empty() && is_recent(status_);
  struct stat now {};
  fstat(descriptor, &now);
  const auto is_only_moved = [&] {
    return now.st_nlink != status_.st_nlink || now.st_mode != status_.st_mode ||
           now.st_uid != status_.st_uid || now.st_gid != status_.st_gid || !is_at_path();
  };
  if (inode_of(now) != inode_of(status_) || now.st_size != status_.st_size ||
      write_time(now) != write_time(status_) ||
      (change_time(now) != change_time(status_) && !is_only_moved()) ||
      (!digest_.empty() && digest_ != digest_of(descriptor, size_bytes_))) {
    change_ = now.st_size < status_.st_size ? cut_short : written_over;
    return false;
  }
  status_ = now;
  if (!needs_digest_later) digest_.clear();
  return true;
}

void File::require_unchanged(int descriptor) {
  if (!is_unchanged(descriptor)) fail("read", name_, change_);
}

void File::read(void* destination, std::size_t offset, std::size_t size_bytes) {
  std::unique_lock lock(files().mutex);
  const Descriptor held = copy_ ? nullptr : descriptor();
  lock.unlock();
  if (!held) return copy_->read(destination, offset, size_bytes);
  const int cause = read_fully(*held, destination, offset, size_bytes);
  lock.lock();
  require_unchanged(*held);
  if (cause == end_of_file) fail("read", name_, cut_short);
  if (cause != 0) fail("read", name_, system_message(cause));
}

void File::expect(std::size_t offset, std::size_t size_bytes) {
  std::unique_lock lock(files().mutex);
  const Descriptor held = copy_ ? nullptr : descriptor();
  lock.unlock();
  if (held) read_ahead(*held, offset, size_bytes);
}

bool File::is_readable() {
  const std::lock_guard lock(files().mutex);
  if (copy_) return true;
  const Descriptor held = find_descriptor();
  return held && is_unchanged(*held);
}

std::shared_ptr<Mapping> File::shared_mapping() {
  const std::lock_guard lock(files().mutex);
  if (copy_) return nullptr;
  const Descriptor held = descriptor();
  require_unchanged(*held);
  std::shared_ptr<Mapping> mapping = mapping_.lock();
  if (mapping || Mapping::count() >= most_mappings) return mapping;
  try {
    mapping_ = mapping = std::make_shared<Mapping>(*held, size_bytes_, name_);
    mapping->guard();
  } catch (const Error&) {  // Its tensors can still be read.
  }
  return mapping;
}

std::shared_ptr<Mapping> File::new_mapping() {
  const std::lock_guard lock(files().mutex);
  return std::make_shared<Mapping>(*descriptor(), size_bytes_, name_);
}

void File::check_mapping() {
  const std::lock_guard lock(files().mutex);
  if (!change_.empty()) fail("read", name_, change_);
  // The mapping itself keeps the bytes of a file that is gone.
  if (const Descriptor held = copy_ ? nullptr : find_descriptor()) require_unchanged(*held);
  if (const std::shared_ptr<Mapping> mapping = mapping_.lock(); mapping && mapping->has_faulted())
    fail("read", name_, system_message(EIO));
}

}  // namespace ferrule::detail

#include "runtime/profile/profile.h"

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <mutex>

#include "base/environment.h"
#include "base/text.h"
#include "runtime/queue/queue.h"

namespace ferrule {
namespace {

bool asked_by_environment() {
  const std::optional<std::string> text = detail::environment_text("FERRULE_PROFILE");
  return text && detail::trim(*text) != "0";
}

struct Profile {
  const bool prints_at_exit = asked_by_environment();
  std::atomic<bool> on{prints_at_exit};
  std::mutex mutex;
  detail::KernelTotals kernels;
};

Profile& the_profile() {
  static auto* const instance = new Profile;  // Threads may outlive static destructors.
  return *instance;
}

double time_for(std::uint64_t amount, double per_second) {
  return per_second > 0 ? static_cast<double>(amount) / per_second : 0;
}

}  // namespace

std::string detail::rate_text(std::uint64_t amount, double seconds) {
  if (amount == 0 || seconds <= 0) return "-";
  return fmt::format("{:.1f}", static_cast<double>(amount) / seconds / 1e9);
}

std::string detail::percent_text(double share) {
  return share > 0 ? fmt::format("{:.0f}%", 100 * share) : "-";
}

void detail::KernelTotals::add(DeviceId device, Ceilings ceilings, const Launch& launch,
                               double seconds) {
  const std::string& name = launch.kernel->name();
  Totals& totals = kernels_[{device.type, device.index, name}];
  totals.entry.kernel = name;
  totals.entry.device = device;
  totals.entry.dispatches += 1;
  totals.entry.seconds += seconds;
  totals.entry.bytes += launch.work.bytes;
  totals.entry.flops += launch.work.flops;
  totals.floor_seconds += std::max(time_for(launch.work.bytes, ceilings.bytes_per_second),
                                   time_for(launch.work.flops, ceilings.flops_per_second));
}

std::vector<profile::Entry> detail::KernelTotals::entries() const {
  using profile::Entry;
  std::vector<Entry> entries;
  for (const auto& [key, totals] : kernels_) {
    Entry& entry = entries.emplace_back(totals.entry);
    if (entry.seconds > 0) entry.share_of_ceiling = totals.floor_seconds / entry.seconds;
  }
  std::stable_sort(entries.begin(), entries.end(),
                   [](const Entry& a, const Entry& b) { return a.seconds > b.seconds; });
  return entries;
}

void detail::add_to_profile(DeviceId device, Ceilings ceilings, const Launch& launch,
                            double seconds) {
  const std::lock_guard lock(the_profile().mutex);
  the_profile().kernels.add(device, ceilings, launch, seconds);
}

void detail::print_profile_if_asked() {
  if (the_profile().prints_at_exit) std::fputs(profile::table().c_str(), stderr);
}

bool profile::enabled() { return the_profile().on.load(std::memory_order_relaxed); }

bool profile::enable(bool on) {
  detail::Queue::settle_all();  // So that work is timed or not according to when it was committed.
  return the_profile().on.exchange(on);
}

std::vector<profile::Entry> profile::report() {
  detail::Queue::settle_all();
  const std::lock_guard lock(the_profile().mutex);
  return the_profile().kernels.entries();
}

std::string profile::table() {
  using detail::percent_text;
  using detail::rate_text;
  constexpr auto row = "{:>10} {:>6} {:>10} {:>9} {:>9} {:>8}  {:<6} {}\n";
  const std::vector<Entry> entries = report();
  double total = 0;
  for (const Entry& entry : entries) total += entry.seconds;
  std::string text = fmt::format(row, "ms", "share", "dispatches", "GB/s", "GFLOP/s", "ceiling",
                                 "device", "kernel");
  for (const Entry& entry : entries) {
    text +=
        fmt::format(row, fmt::format("{:.3f}", entry.seconds * 1e3),
                    percent_text(entry.seconds / total), entry.dispatches,
                    rate_text(entry.bytes, entry.seconds), rate_text(entry.flops, entry.seconds),
                    percent_text(entry.share_of_ceiling), to_string(entry.device), entry.kernel);
  }
  return text;
}

void profile::reset() {
  detail::Queue::settle_all();
  const std::lock_guard lock(the_profile().mutex);
  the_profile().kernels = {};
}

}  // namespace ferrule

#include "state.h"

#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>

#include "controls.h"

namespace stand_in {
namespace {

Pose read_pose() {
  Pose made;
  const std::string macos = environment("STAND_IN_MACOS", "26.2");
  require(std::sscanf(macos.c_str(), "%ld.%ld", &made.macos_major, &made.macos_minor) == 2,
          "STAND_IN_MACOS is a version such as 15.4");
  made.architecture = environment("STAND_IN_GPU", "applegpu_g16s");
  made.name = "Stand-in for " + made.architecture;
  int generation = 0;
  if (std::sscanf(made.architecture.c_str(), "applegpu_g%d", &generation) == 1) {
    made.apple_family = generation >= 17 ? 10 : generation >= 15 ? 9 : generation - 6;
  } else if (made.architecture == "virtual") {
    made.apple_family = 5;
    made.has_metal3 = false;
  } else if (made.architecture == "amd") {
    made.has_unified_memory = false;
  } else {
    require(made.architecture == "none", "STAND_IN_GPU is applegpu_g..., virtual, amd or none");
    made.has_device = false;
  }
  return made;
}

struct Tallies {
  std::mutex mutex;
  std::map<std::string, long, std::less<>> counts;
  std::map<std::string, long, std::less<>> events_until_failure;
};

Tallies& tallies() {
  static auto* const made = new Tallies;
  return *made;
}

}  // namespace

const Pose& pose() {
  static const auto* const made = new Pose(read_pose());
  return *made;
}

std::string environment(const char* name, const std::string& otherwise) {
  const char* value = std::getenv(name);
  return value == nullptr ? otherwise : value;
}

void broken_rule(const std::string& why) {
  std::fprintf(stderr, "\nMetal stand-in: %s\n", why.c_str());
  std::abort();
}

void count(std::string_view what, long change) {
  const std::lock_guard lock(tallies().mutex);
  tallies().counts[std::string(what)] += change;
}

bool should_fail(std::string_view kind) {
  const std::lock_guard lock(tallies().mutex);
  const auto found = tallies().events_until_failure.find(kind);
  if (found == tallies().events_until_failure.end() || found->second == 0) return false;
  return found->second < 0 || --found->second == 0;
}

}  // namespace stand_in

using stand_in::tallies;

void stand_in_fail(const char* kind, long nth) {
  const std::lock_guard lock(tallies().mutex);
  tallies().events_until_failure[kind] = nth;
}

long stand_in_count(const char* what) {
  const std::lock_guard lock(tallies().mutex);
  return tallies().counts[what];
}

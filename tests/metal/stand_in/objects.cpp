#include "objects.h"

#include <pthread.h>

#include <mutex>
#include <set>
#include <vector>

#include "controls.h"

namespace stand_in {
namespace {

struct Registry {
  std::recursive_mutex mutex;
  std::set<std::string> selectors;
  std::map<std::string, Class> classes;
  std::map<std::string, std::pair<Id, Integer>> published;
};

Registry& registry() {
  static auto* const made = new Registry;
  return *made;
}

bool is_forked_child = false;

void define_classes() {
  static std::once_flag once;
  std::call_once(once, [] {
    for (const auto define : {define_foundation, define_device, define_memory, define_libraries,
                              define_commands, define_capture})
      define();
    pthread_atfork(nullptr, nullptr, [] { is_forked_child = true; });
  });
}

/// A pool may be pushed after a thread's destructors have run, so this has none.
struct OpenPool {
  OpenPool* outer;
  std::vector<Id> objects;
};
thread_local OpenPool* innermost_pool = nullptr;

void* push_pool() {
  require(!is_forked_child, "a forked child used Objective-C");
  return innermost_pool = new OpenPool{innermost_pool, {}};
}

void pop_pool(void* token) {
  require(token == innermost_pool, "a pool was popped out of order, or on another thread");
  while (!innermost_pool->objects.empty()) {
    for (Id object : std::exchange(innermost_pool->objects, {})) release(object);
  }
  delete std::exchange(innermost_pool, innermost_pool->outer);
}

void require_pool(const std::string& action) {
  if (innermost_pool == nullptr) broken_rule(action + " with no autorelease pool, which leaks");
}

}  // namespace

Pool::Pool() : token(push_pool()) {}
Pool::~Pool() { pop_pool(token); }

Sel selector(const char* name) {
  const std::lock_guard lock(registry().mutex);
  return &*registry().selectors.emplace(name).first;
}

Class& class_named(const std::string& name) {
  const std::lock_guard lock(registry().mutex);
  const auto [place, is_new] = registry().classes.try_emplace(name);
  if (is_new) place->second.name = name;
  return place->second;
}

Class& publish_class(const std::string& name, Integer first_macos) {
  Class& metaclass = class_named("class " + name);
  auto& entry = registry().published[name];
  if (entry.first == nullptr) entry = {new Handle{&metaclass, 1, nullptr}, first_macos};
  return metaclass;
}

void require_alive(Id object, const char* role) {
  if (object == nullptr) broken_rule(std::string("nil was given for a ") + role);
  if (object->references <= 0)
    broken_rule("a " + object->isa->name + " was released and is still in use, as a " + role);
}

Id retain(Id object) {
  require_alive(object, "retained object");
  ++object->references;
  return object;
}

void release(Id object) {
  require_alive(object, "released object");
  if (--object->references != 0) return;
  object->body.reset();
  --object->isa->live;
}

Id autorelease(Id object) {
  require_pool("a " + object->isa->name + " was made");
  innermost_pool->objects.push_back(object);
  return object;
}

std::string census(bool only_brief) {
  const std::lock_guard lock(registry().mutex);
  std::string text;
  for (const auto& [name, type] : registry().classes) {
    if (type.live == 0 || (only_brief && (type.life != Life::Brief || is_forked_child))) continue;
    text += std::to_string(type.live) + " " + name + "; ";
  }
  return text;
}

extern "C" {

void* _NSConcreteStackBlock[32];

Id objc_getClass(const char* name) {
  define_classes();
  const auto found = registry().published.find(name);
  if (found == registry().published.end() || found->second.second > pose().macos_major)
    return nullptr;
  return found->second.first;
}

Class* object_getClass(Id object) {
  require_alive(object, "receiver");
  return object->isa;
}

Sel sel_registerName(const char* name) {
  define_classes();
  return selector(name);
}

void (*class_getMethodImplementation(Class* type, Sel name))() {
  require(!is_forked_child, "a forked child used Objective-C");
  if (innermost_pool == nullptr) require_pool(*name + " was sent");
  const auto found = type->methods.find(name);
  if (found == type->methods.end() || found->second.first_macos > pose().macos_major) {
    broken_rule("a " + type->name + " does not recognise " + *name);
  }
  return found->second.function;
}

Id objc_retain(Id object) { return object == nullptr ? nullptr : retain(object); }

void objc_release(Id object) {
  if (innermost_pool == nullptr) require_pool("an object was released");
  if (object != nullptr) release(object);
}

void* objc_autoreleasePoolPush() { return push_pool(); }
void objc_autoreleasePoolPop(void* token) { pop_pool(token); }

}  // extern "C"
}  // namespace stand_in

const char* stand_in_types(const char* selector) {
  const stand_in::Sel name = stand_in::sel_registerName(selector);
  const std::string* types = nullptr;
  for (const auto& [class_name, type] : stand_in::registry().classes) {
    const auto found = type.methods.find(name);
    if (found == type.methods.end()) continue;
    stand_in::require(types == nullptr || *types == found->second.types,
                      "a selector has two types");
    types = &found->second.types;
  }
  return types == nullptr ? nullptr : types->c_str();
}

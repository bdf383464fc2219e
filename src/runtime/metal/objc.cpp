#include "runtime/metal/objc.h"

#include <dlfcn.h>
#include <fmt/format.h>
#include <pthread.h>

#include <optional>

#include "ferrule/error.h"
#include "runtime/metal/selectors.h"

namespace ferrule::detail::metal {
namespace {

const Selector* newest_selector = nullptr;
std::atomic<bool> forked{false};

void* open_framework(const char* name) {
  const std::string path = fmt::format("/System/Library/Frameworks/{0}.framework/{0}", name);
  return dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL);
}

template <typename Pointer>
bool bind(void* library, Pointer& pointer, const char* name) {
  pointer = reinterpret_cast<Pointer>(dlsym(library, name));
  return pointer != nullptr;
}

std::optional<Objc> open_runtime() {
  void* runtime = dlopen("/usr/lib/libobjc.A.dylib", RTLD_LAZY | RTLD_LOCAL);
  if (runtime == nullptr || open_framework("Foundation") == nullptr) return std::nullopt;
  // Without it, a command-line program can be given no default device.
  open_framework("CoreGraphics");
  void* framework = open_framework("Metal");
  Objc api{};
  const bool complete = framework != nullptr && bind(runtime, api.get_class, "objc_getClass") &&
                        bind(runtime, api.class_of, "object_getClass") &&
                        bind(runtime, api.register_selector, "sel_registerName") &&
                        bind(runtime, api.implementation, "class_getMethodImplementation") &&
                        bind(runtime, api.retain, "objc_retain") &&
                        bind(runtime, api.release, "objc_release") &&
                        bind(runtime, api.push_pool, "objc_autoreleasePoolPush") &&
                        bind(runtime, api.pop_pool, "objc_autoreleasePoolPop") &&
                        bind(RTLD_DEFAULT, api.stack_block_class, "_NSConcreteStackBlock") &&
                        bind(framework, api.create_default_device, "MTLCreateSystemDefaultDevice");
  if (!complete) return std::nullopt;
  pthread_atfork(nullptr, nullptr, [] { forked = true; });
  return api;
}

}  // namespace

const Objc* find_objc() noexcept {
  static const std::optional<Objc> api = open_runtime();
  return api ? &*api : nullptr;
}

bool is_forked_child() noexcept { return forked.load(std::memory_order_relaxed); }

void require_usable() {
  if (is_forked_child()) {
    throw BackendError(
        "Metal cannot be used in a process that was forked after its parent had opened it. Use the "
        "CPU there, or start the process with spawn.");
  }
}

Object::~Object() {
  if (id_ == nullptr || is_forked_child()) return;
  const Pool pool;
  objc().release(id_);
}

Selector::Selector(const char* selector_name, const char* type_codes) noexcept
    : name(selector_name), types(type_codes), older(std::exchange(newest_selector, this)) {}

const Selector* Selector::newest() noexcept { return newest_selector; }

Sel Selector::registered() const {
  Sel selector = registered_.load(std::memory_order_acquire);
  if (selector == nullptr) {
    selector = objc().register_selector(name);
    registered_.store(selector, std::memory_order_release);
  }
  return selector;
}

Block::Block(void (*function)(const Block*, Id), void* captured)
    : isa(objc().stack_block_class), invoke(function), context(captured) {
  static constexpr UInteger reserved_and_size[] = {0, sizeof(Block)};
  descriptor = reserved_and_size;
}

Id require_class(const char* name) {
  if (Id found = objc().get_class(name)) return found;
  throw BackendError(fmt::format("this system's Metal has no class {}.", name));
}

Object new_object(const char* class_name) {
  return Object::adopt(selectors::make_new(require_class(class_name)));
}

Id to_ns_string(const std::string& text) {
  if (Id made = selectors::string_with_utf8(require_class("NSString"), text.c_str())) return made;
  throw InvalidArgument("Metal takes names, paths and source only in UTF-8.");
}

Id to_file_url(const std::string& path) {
  return selectors::file_url_with_path(require_class("NSURL"), to_ns_string(path));
}

std::string from_ns_string(Id text) {
  const char* bytes = text == nullptr ? nullptr : selectors::utf8_string(text);
  return bytes == nullptr ? "" : bytes;
}

std::string describe_error(Id error) {
  if (error == nullptr) return "Metal gave no reason";
  return from_ns_string(selectors::localized_description(error));
}

}  // namespace ferrule::detail::metal

// Calling Objective-C from plain C++, through a runtime that is opened with dlopen.
#pragma once

#include <atomic>
#include <cstddef>
#include <string>
#include <type_traits>
#include <utility>

namespace ferrule::detail::metal {

using Id = struct OpaqueObject*;
using Sel = struct OpaqueSelector*;
using Integer = long;
using UInteger = unsigned long;

struct Objc {
  Id (*get_class)(const char*);
  Id (*class_of)(Id);
  Sel (*register_selector)(const char*);
  void (*(*implementation)(Id, Sel))();
  Id (*retain)(Id);
  void (*release)(Id);
  void* (*push_pool)();
  void (*pop_pool)(void*);
  void* stack_block_class;
  Id (*create_default_device)();
};

/// Null where there is no Metal framework.
const Objc* find_objc() noexcept;
/// Only after `find_objc` has found it.
inline const Objc& objc() noexcept { return *find_objc(); }

/// Metal does not survive a fork, so a child must not call it, even to release an object.
bool is_forked_child() noexcept;
/// Throws BackendError in such a child.
void require_usable();

/// Holds one reference.
class Object {
 public:
  Object() = default;
  /// For the result of a `new...` call.
  static Object adopt(Id object) { return Object(object); }
  /// For a result that is autoreleased or borrowed.
  static Object retain(Id object) {
    return Object(object == nullptr ? nullptr : objc().retain(object));
  }
  Object(Object&& other) noexcept : id_(std::exchange(other.id_, nullptr)) {}
  Object& operator=(Object other) noexcept {
    std::swap(id_, other.id_);
    return *this;
  }
  ~Object();

  [[nodiscard]] Id get() const noexcept { return id_; }
  explicit operator bool() const noexcept { return id_ != nullptr; }

 private:
  explicit Object(Id object) : id_(object) {}

  Id id_ = nullptr;
};

/// Almost any call makes autoreleased objects, so every piece of work has one of these around it.
class Pool {
 public:
  Pool() : token_(objc().push_pool()) {}
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  ~Pool() { objc().pop_pool(token_); }

 private:
  void* token_;
};

/// The letter that Objective-C's type encodings begin with for T.
template <typename T>
constexpr char type_code() {
  if constexpr (std::is_void_v<T>) {
    return 'v';
  } else if constexpr (std::is_same_v<T, Id>) {
    return '@';
  } else if constexpr (std::is_pointer_v<T>) {
    return '^';
  } else if constexpr (std::is_class_v<T>) {
    return '{';
  } else if constexpr (std::is_same_v<T, bool>) {
    return 'B';
  } else if constexpr (std::is_same_v<T, double>) {
    return 'd';
  } else {
    static_assert(std::is_integral_v<T> && sizeof(T) == 8);
    return std::is_signed_v<T> ? 'q' : 'Q';
  }
}

/// A selector and its types. All of them form a list, so that their types can be checked.
class Selector {
 public:
  Selector(const char* selector_name, const char* type_codes) noexcept;
  static const Selector* newest() noexcept;

  const char* const name;
  const char* const types;  ///< The result's code, then each argument's.
  const Selector* const older;

 protected:
  [[nodiscard]] Sel registered() const;

 private:
  mutable std::atomic<Sel> registered_{nullptr};
};

template <typename Signature>
class Method;

/// It calls the method's implementation through its exact type. Unlike objc_msgSend that needs no
/// second entry point for struct results, and takes no nil receiver.
template <typename Result, typename... Arguments>
class Method<Result(Arguments...)> : public Selector {
 public:
  explicit Method(const char* selector_name) noexcept : Selector(selector_name, codes) {}

  Result operator()(Id receiver, Arguments... arguments) const {
    Sel selector = registered();
    const auto function = reinterpret_cast<Result (*)(Id, Sel, Arguments...)>(
        objc().implementation(objc().class_of(receiver), selector));
    return function(receiver, selector, arguments...);
  }
  Result operator()(const Object& receiver, Arguments... arguments) const {
    return (*this)(receiver.get(), arguments...);
  }

 private:
  static constexpr char codes[] = {type_code<Result>(), type_code<Arguments>()..., '\0'};
};

/// A block that takes one object and captures one pointer. Metal copies it before the call returns.
struct Block {
  Block(void (*function)(const Block*, Id), void* captured);

  void* isa;
  int flags = 0;
  int reserved = 0;
  void (*invoke)(const Block*, Id);
  const void* descriptor;
  void* context;
};

/// `[name new]`. Throws BackendError if there is no such class.
Object new_object(const char* class_name);
/// Throws BackendError if there is none.
Id require_class(const char* name);
/// Autoreleased. Throws InvalidArgument if it is not UTF-8.
Id to_ns_string(const std::string& text);
Id to_file_url(const std::string& path);
/// These two take nil.
std::string from_ns_string(Id text);
std::string describe_error(Id error);

}  // namespace ferrule::detail::metal

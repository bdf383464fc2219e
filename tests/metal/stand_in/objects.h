// A small Objective-C runtime whose classes are C++ structs.
//
// An `Id` carries the program's references, and is never freed, so that any use after the last
// release is caught. The stand-in's own parts hold each other by shared pointers.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <string>
#include <type_traits>
#include <utility>

#include "state.h"

namespace stand_in {

struct Handle;
using Id = Handle*;
using Sel = const std::string*;
using Integer = long;
using UInteger = unsigned long;

struct Body : std::enable_shared_from_this<Body> {
  virtual ~Body() = default;

  Id id = nullptr;
};

struct Method {
  void (*function)();
  std::string types;
  Integer first_macos;
};

/// Whether a program may still hold objects of a class when it exits.
enum class Life { Brief, Lasting };

struct Class {
  std::string name;
  Life life = Life::Lasting;
  std::map<Sel, Method> methods = {};
  std::atomic<long> live = 0;
};

struct Handle {
  Class* isa;
  std::atomic<long> references;
  std::shared_ptr<Body> body;
};

Sel selector(const char* name);
/// The class of that name, which is made if it is new.
Class& class_named(const std::string& name);
/// The same for its metaclass. `objc_getClass` finds it from that version of macOS on.
Class& publish_class(const std::string& name, Integer first_macos);

Id retain(Id object);
void release(Id object);
Id autorelease(Id object);
void require_alive(Id object, const char* role);
/// Every class's live objects, or only those of the Brief ones.
std::string census(bool only_brief);

struct Pool {
  Pool();
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  ~Pool();

  void* token;
};

/// With one reference. T has a `class_name`.
template <typename T, typename... Arguments>
Id make(Arguments&&... arguments) {
  static Class& type = class_named(T::class_name);
  ++type.live;
  Id made = new Handle{&type, 1, std::make_shared<T>(std::forward<Arguments>(arguments)...)};
  return made->body->id = made;
}

template <typename T>
T& as(Id object) {
  require_alive(object, T::class_name);
  auto* body = dynamic_cast<T*>(object->body.get());
  if (body == nullptr) broken_rule("a " + object->isa->name + " was given for a " + T::class_name);
  return *body;
}

template <typename T>
std::shared_ptr<T> share(T& body) {
  return std::static_pointer_cast<T>(body.shared_from_this());
}

template <typename T>
constexpr char code_of() {
  if (std::is_void_v<T>) return 'v';
  if (std::is_same_v<T, Id>) return '@';
  if (std::is_pointer_v<T>) return '^';
  if (std::is_class_v<T>) return '{';
  if (std::is_same_v<T, bool>) return 'B';
  if (std::is_same_v<T, double>) return 'd';
  return std::is_signed_v<T> ? 'q' : 'Q';
}

/// Gives a class its methods, each from a function that takes the receiver's body first.
template <typename T>
class Definition {
 public:
  explicit Definition(Life life) { class_named(T::class_name).life = life; }

  template <typename Function>
  Definition& method(const char* name, Function /*function*/, Integer first_macos = 0) {
    class_named(T::class_name).methods[selector(name)] =
        wrap<Function>(&Function::operator(), first_macos);
    return *this;
  }

  template <auto Member>
  Definition& method(const char* name, Integer first_macos = 0) {
    return forward_to<Member>(Member, name, first_macos);
  }

  template <auto Field>
  Definition& getter(const char* name) {
    return method(name, [](T& self) { return self.*Field; });
  }

  /// Its function has no receiver.
  template <typename Function>
  Definition& class_method(const char* name, Function /*function*/, Integer first_macos = 0) {
    publish_class(T::class_name, first_macos).methods[selector(name)] =
        wrap_free<Function>(&Function::operator());
    return *this;
  }

  Definition& with_new(Integer first_macos = 0) {
    return class_method(
        "new", [] { return make<T>(); }, first_macos);
  }

 private:
  template <auto Member, typename Result, typename... Arguments>
  Definition& forward_to(Result (T::*)(Arguments...), const char* name, Integer first_macos) {
    const auto call = [](T& self, Arguments... arguments) { return (self.*Member)(arguments...); };
    return method(name, call, first_macos);
  }

  template <typename Function, typename Result, typename... Arguments>
  static Method wrap(Result (Function::*)(T&, Arguments...) const, Integer first_macos) {
    const auto call = +[](Id self, Sel, Arguments... arguments) -> Result {
      return Function{}(as<T>(self), arguments...);
    };
    return {reinterpret_cast<void (*)()>(call),
            {code_of<Result>(), code_of<Arguments>()...},
            first_macos};
  }

  template <typename Function, typename Result, typename... Arguments>
  static Method wrap_free(Result (Function::*)(Arguments...) const) {
    const auto call =
        +[](Id, Sel, Arguments... arguments) -> Result { return Function{}(arguments...); };
    return {reinterpret_cast<void (*)()>(call), {code_of<Result>(), code_of<Arguments>()...}, 0};
  }
};

// Each file that has classes defines one of these.
void define_foundation();
void define_device();
void define_memory();
void define_libraries();
void define_commands();
void define_capture();

}  // namespace stand_in

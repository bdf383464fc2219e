#include "libraries.h"

#include <dlfcn.h>

#include <fstream>

#include "compiler.h"
#include "device.h"
#include "foundation.h"
#include "rewrite.h"

namespace stand_in {
namespace {

/// What a pipeline admits if its source sets no bound: fewer than the device, as may happen.
constexpr UInteger unbounded_threads = 832;

struct Options : Body {
  static constexpr auto class_name = "MTLCompileOptions";

  UInteger language_version = 0;
  bool has_safe_maths = false;
  bool has_precise_functions = false;
};

struct Library : Body {
  static constexpr auto class_name = "MTLLibrary";
  Library(Rewritten rewritten, void* loaded) : source(std::move(rewritten)), module(loaded) {}

  Rewritten source;
  void* module;
};

struct ConstantValues : Body {
  static constexpr auto class_name = "MTLFunctionConstantValues";

  void set(const void* value, UInteger type, UInteger index) {
    require(type == 29 || type == 53, "the stand-in has only int and bool constants");
    const auto* bytes = static_cast<const char*>(value);
    values[index] = {type == 29 ? "int" : "bool", std::string(bytes, type == 29 ? 4 : 1)};
  }

  std::map<UInteger, std::pair<std::string, std::string>> values;  ///< Types and bytes.
};

struct Function : Body {
  static constexpr auto class_name = "MTLFunction";
  explicit Function(Code kernel) : code(std::move(kernel)) {}

  Code code;
};

struct Reflection : Body {
  static constexpr auto class_name = "MTLComputePipelineReflection";
  explicit Reflection(std::vector<Binding> all) : bindings(std::move(all)) {}

  std::vector<Binding> bindings;
};

struct BindingObject : Body, Binding {
  static constexpr auto class_name = "MTLBufferBinding";
  explicit BindingObject(Binding binding) : Binding(binding) {}
};

UInteger newest_language() {
  return pose().macos_major >= 26 || pose().macos_major == 16 ? 0x40000
         : pose().macos_major == 15                           ? 0x30002
                                                              : 0x30001;
}

Id build_library(const std::string& source, UInteger language_version, Id* error) {
  count("libraries");
  if (should_fail("library")) return fail(error, 2, "the compiler's service was interrupted");
  Rewritten rewritten = rewrite(source);
  const Compiled compiled = compile(rewritten.text, language_version);
  if (compiled.module == nullptr) return fail(error, 3, compiled.messages);
  fail(error, 4, "a compile that succeeds may have warnings");
  return make<Library>(std::move(rewritten), compiled.module);
}

Id library_from_source(Id source, Id options, Id* error) {
  const Options& chosen = as<Options>(options);
  require(chosen.language_version != 0, "the language's version was left to the system");
  require(chosen.language_version <= newest_language(),
          "this macOS does not know that version of the language");
  require(chosen.has_safe_maths && chosen.has_precise_functions,
          "fast maths would lose NaN and infinity");
  return build_library(as<String>(source).text, chosen.language_version, error);
}

/// The stand-in's metallib is the line "MTLB" and then source.
Id library_from_url(Id url, Id* error) {
  std::ifstream file(as<Url>(url).path);
  if (!file) return fail(error, 6, "library not found");
  std::string text;
  if (!std::getline(file, text) || text != "MTLB") return fail(error, 1, "Invalid library file");
  std::getline(file, text, '\0');
  return build_library(text, newest_language(), error);
}

Id new_function(Library& library, Id name, Id constants, Id* error) {
  Code code;
  code.name = as<String>(name).text;
  const auto found = library.source.entry_points.find(code.name);
  if (found == library.source.entry_points.end())
    return fail(error, 5, "Function " + code.name + " was not found in the library");
  const EntryPoint& entry = found->second;
  code.entry = reinterpret_cast<void (*)(const Call*)>(dlsym(library.module, entry.symbol.c_str()));
  code.max_threads = entry.max_threads == 0 ? unbounded_threads : entry.max_threads;
  const auto* row =
      static_cast<const long*>(dlsym(library.module, (entry.symbol + "_bindings").c_str()));
  for (; *row >= 0; row += 4) {
    if (row[1] >= slot_count) return fail(error, 3, "a buffer's index is above 30");
    code.bindings.push_back({row[0], static_cast<UInteger>(row[1]), static_cast<UInteger>(row[2]),
                             static_cast<UInteger>(row[3])});
  }
  for (const UInteger index : entry.constants) {
    const auto& [type, bytes] = as<ConstantValues>(constants).values[index];
    const std::string number = std::to_string(index);
    if (type != library.source.constants[index])
      return fail(error, 3, "constant " + number + " has no value of its type");
    code.constants.emplace_back(dlsym(library.module, ("stand_in_constant_" + number).c_str()),
                                bytes);
  }
  return make<Function>(code);
}

Id new_pipeline(Id function, UInteger options, Id* reflection, Id* error) {
  const Code& code = as<Function>(function).code;
  if (should_fail("pipeline")) return fail(error, 2, "Compiler encountered an internal error");
  if ((options & 1) != 0 && reflection != nullptr)
    *reflection = autorelease(make<Reflection>(code.bindings));
  return make<Pipeline>(code);
}

UInteger of_buffer(const BindingObject& binding, UInteger value) {
  require(binding.type == 0, "a binding that is no buffer was asked for a buffer's facts");
  return value;
}

}  // namespace

void define_libraries() {
  Definition<Device>(Life::Lasting)
      .method("newLibraryWithSource:options:error:",
              [](Device&, Id source, Id options, Id* error) {
                return library_from_source(source, options, error);
              })
      .method("newLibraryWithURL:error:",
              [](Device&, Id url, Id* error) { return library_from_url(url, error); })
      .method("newComputePipelineStateWithFunction:options:reflection:error:",
              [](Device&, Id function, UInteger options, Id* reflection, Id* error) {
                return new_pipeline(function, options, reflection, error);
              });
  Definition<Options>(Life::Brief)
      .with_new()
      .method("setLanguageVersion:",
              [](Options& self, UInteger version) { self.language_version = version; })
      .method(
          "setFastMathEnabled:",
          [](Options& self, bool on) { self.has_safe_maths = self.has_precise_functions = !on; })
      .method(
          "setMathMode:", [](Options& self, Integer mode) { self.has_safe_maths = mode == 0; }, 15)
      .method(
          "setMathFloatingPointFunctions:",
          [](Options& self, Integer kind) { self.has_precise_functions = kind == 1; }, 15);
  Definition<ConstantValues>(Life::Brief)
      .with_new()
      .method<&ConstantValues::set>("setConstantValue:type:atIndex:");
  Definition<Library>(Life::Lasting)
      .method("newFunctionWithName:constantValues:error:",
              [](Library& self, Id name, Id constants, Id* error) {
                return new_function(self, name, constants, error);
              });
  class_named(Function::class_name).life = Life::Brief;
  Definition<Pipeline>(Life::Lasting)
      .method("maxTotalThreadsPerThreadgroup", [](Pipeline& self) { return self.code.max_threads; })
      .method("threadExecutionWidth", [](Pipeline&) { return UInteger{simd_width}; });
  Definition<Reflection>(Life::Brief).method("bindings", [](Reflection& self) {
    std::vector<Id> items;
    for (const Binding& binding : self.bindings) items.push_back(make<BindingObject>(binding));
    return new_array(items);
  });
  Definition<BindingObject>(Life::Brief)
      .getter<&Binding::type>("type")
      .getter<&Binding::index>("index")
      .method("bufferDataSize", [](BindingObject& self) { return of_buffer(self, self.size); })
      .method("bufferAlignment",
              [](BindingObject& self) { return of_buffer(self, self.alignment); });
}

}  // namespace stand_in

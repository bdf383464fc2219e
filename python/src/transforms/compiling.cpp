// compile, over trees and with state.
#include <algorithm>
#include <memory>

#include "ferrule/error.h"
#include "ferrule/transforms.h"
#include "transforms/trees.h"

namespace ferrule::python {
namespace {

/// An optimizer's state leads to the one that was assigned in its place.
nb::handle latest_of(nb::handle tree) {
  static const nb::handle name = PyUnicode_InternFromString("_successor");
  while (is_dict_subclass(tree) && !is_module(tree) && nb::hasattr(tree, name))
    tree = nb::getattr(tree, name);  // The earlier one keeps it alive.
  return tree;
}

/// What a trace depends on, apart from the shapes of its arrays.
class Key {
 public:
  /// A module among the arguments may hold any object, as state may.
  enum class Role : std::uint8_t { Arguments, InModule, State };

  Key() { add(default_device() == cpu ? -1 : int{default_device().index}); }

  void add_tree(nb::handle tree, Role role, int depth = 0) {
    check_tree_depth(depth);
    if (role == Role::State) tree = latest_of(tree);
    PyObject* object = tree.ptr();
    add(Py_TYPE(object));
    if (const Array* array = as_array(tree)) {
      add(array->dtype());
      arrays.push_back(*array);
    } else if (is_list_or_tuple(tree)) {
      add(PySequence_Fast_GET_SIZE(object));
      for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(object); ++i)
        add_tree(PySequence_Fast_GET_ITEM(object, i), role, depth + 1);
      if (role != Role::State && !PyList_CheckExact(object) && !PyTuple_CheckExact(object))
        add_attributes(tree);
    } else if (is_dict(tree)) {
      if (role == Role::Arguments && is_module(tree)) role = Role::InModule;
      add(PyDict_GET_SIZE(object));
      for (const auto [name, value] : nb::borrow<nb::dict>(tree)) {
        add_text(name);
        add_tree(value, role, depth + 1);
      }
      if (is_dict_subclass(tree)) add_attributes(tree);
      if (role == Role::State && is_dict_subclass(tree)) modules.push_back(object);
    } else if (role != Role::Arguments) {
      add_plain(tree);
    } else if (!add_constant(tree) && !tree.is(random_state())) {
      throw InvalidArgument(
          "compile: arguments must be trees of arrays and constants (numbers, strings, dtypes and "
          "None), but one has a " +
          type_name_of(tree) + ".");
    }
  }

  std::string bytes;
  Arrays arrays;
  std::vector<nb::object> identities;  ///< Whose addresses are in `bytes`, and must stay taken.
  std::vector<PyObject*> modules;      ///< Those in state.

 private:
  static nb::object random_state() {
    return nb::module_::import_("ferrule.core").attr("random").attr("state");
  }

  template <typename T>
  void add(T value) {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof(T));
  }  // NOLINT(bugprone-sizeof-expression)

  void add_text(nb::handle object) {
    const nb::str text =
        PyUnicode_Check(object.ptr()) ? nb::borrow<nb::str>(object) : nb::repr(object);
    Py_ssize_t size = 0;
    const char* data = PyUnicode_AsUTF8AndSize(text.ptr(), &size);
    if (data == nullptr) throw nb::python_error();
    add(size);
    bytes.append(data, size);
  }

  /// Whether it is one.
  bool add_constant(nb::handle value) {
    Dtype dtype{};
    int overflow = 0;
    if (PyFloat_Check(value.ptr())) {
      add(PyFloat_AS_DOUBLE(value.ptr()));
    } else if (PyLong_Check(value.ptr())) {
      add(PyLong_AsLongLongAndOverflow(value.ptr(), &overflow));
      if (overflow != 0) add_text(value);
    } else if (PyUnicode_Check(value.ptr()) || PyComplex_Check(value.ptr()) ||
               (!value.is_none() && read_dtype(value, dtype))) {
      add_text(value);
    } else {
      return value.is_none();
    }
    return true;
  }

  /// Constants and sets count by their values, and other objects by their identities.
  void add_plain(nb::handle value) {
    if (add_constant(value)) return;
    if (PyAnySet_Check(value.ptr())) {
      add(PySet_GET_SIZE(value.ptr()));
      if (PySet_GET_SIZE(value.ptr()) == 0) return;
      for (const nb::handle item : value) add_text(item);
      return;
    }
    // An object has one weak reference, which stands for it without keeping it alive.
    identities.push_back(PyType_SUPPORTS_WEAKREFS(Py_TYPE(value.ptr())) != 0 ? nb::weakref(value)
                                                                             : nb::borrow(value));
    add(identities.back().ptr());
  }

  void add_attributes(nb::handle branch) {
    const nb::object attributes = attributes_of(branch);
    if (!attributes.is_valid()) return;
    add(PyDict_GET_SIZE(attributes.ptr()));
    for (const auto [name, value] : nb::borrow<nb::dict>(attributes)) {
      if (is_dict(branch) && value.is(PyDict_GetItem(branch.ptr(), name.ptr()))) continue;
      add_text(name);
      add(Py_TYPE(value.ptr()));
      add_plain(value);
    }
  }
};

/// Calls `visit` for a callable, and for what it is bound to or names outside itself.
template <typename Visit>
void for_each_capture(nb::handle function, const Visit& visit) {
  visit(function);
  if (PyMethod_Check(function.ptr())) {
    visit(PyMethod_GET_SELF(function.ptr()));
    function = PyMethod_GET_FUNCTION(function.ptr());
  }
  if (!PyFunction_Check(function.ptr())) return;
  if (PyObject* cells = PyFunction_GET_CLOSURE(function.ptr())) {
    for (const nb::handle cell : nb::borrow<nb::tuple>(cells)) visit(PyCell_GET(cell.ptr()));
  }
  static const nb::handle names = PyUnicode_InternFromString("co_names");
  for (const nb::handle name :
       nb::borrow<nb::tuple>(nb::getattr(PyFunction_GET_CODE(function.ptr()), names)))
    visit(PyDict_GetItem(PyFunction_GET_GLOBALS(function.ptr()), name.ptr()));
}

/// Calls `visit(container, key, value)` for each array in the lists and dicts of a tree, in order.
template <typename Visit>
void for_each_place(nb::handle tree, const Visit& visit, int depth = 0) {
  check_tree_depth(depth);
  tree = latest_of(tree);
  if (is_list_or_tuple(tree)) {
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(tree.ptr()); ++i) {
      const nb::handle item = PySequence_Fast_GET_ITEM(tree.ptr(), i);
      as_array(item) != nullptr ? visit(tree, nb::int_(i), item)
                                : for_each_place(item, visit, depth + 1);
    }
  } else if (PyDict_Check(tree.ptr())) {
    for (const auto [key, value] : nb::borrow<nb::dict>(tree))
      as_array(value) != nullptr ? visit(tree, key, value)
                                 : for_each_place(value, visit, depth + 1);
  }
}

Arrays arrays_of_state(nb::handle tree) {
  Arrays arrays;
  for_each_place(tree,
                 [&](nb::handle, nb::handle, nb::handle a) { arrays.push_back(*as_array(a)); });
  return arrays;
}

/// A tuple cannot take another array, so there the one that it has gets the value.
void fill(nb::handle tree, Arrays::const_iterator& next) {
  for_each_place(tree, [&](nb::handle container, nb::handle key, nb::handle old) {
    if (PyTuple_Check(container.ptr())) {
      *as_array(old) = *next++;
    } else if (PyList_Check(container.ptr())) {
      container[key] = *next++;
    } else if (PyDict_SetItem(container.ptr(), key.ptr(), nb::cast(*next++).ptr()) != 0) {
      throw nb::python_error();
    }
  });
}

/// The contents of state trees, to be put back when a trace has filled them with what has no value.
class Snapshot {
 public:
  void add(nb::handle tree, int depth = 0) {
    check_tree_depth(depth);
    if (const Array* array = as_array(tree))
      return static_cast<void>(values_.emplace_back(nb::borrow(tree), *array));
    if (!is_branch(tree)) return;
    tree = latest_of(tree);
    const nb::object copy =
        from_slot(is_dict(tree) ? PyDict_Copy(tree.ptr()) : PySequence_List(tree.ptr()));
    if (!PyTuple_Check(tree.ptr())) containers_.emplace_back(nb::borrow(tree), copy);
    for (const nb::handle item : is_dict(tree) ? from_slot(PyDict_Values(copy.ptr())) : copy)
      add(item, depth + 1);
  }

  /// With `all`, entries that were added or are no arrays go back too.
  void restore(bool all) const {
    for (const auto& [handle, value] : values_) *as_array(handle) = value;
    for (const auto& [container, copy] : containers_) {
      if (PyList_Check(container.ptr())) {
        if (all || nb::len(container) == nb::len(copy)) restore_list(container, copy, all);
        continue;
      }
      if (all) PyDict_Clear(container.ptr());
      for (const auto [key, value] : nb::borrow<nb::dict>(copy)) {
        if (all || (as_array(value) != nullptr && PyDict_Contains(container.ptr(), key.ptr()) == 1))
          PyDict_SetItem(container.ptr(), key.ptr(), value.ptr());
      }
    }
  }

 private:
  static void restore_list(const nb::object& list, const nb::object& copy, bool all) {
    if (all) return static_cast<void>(PyList_SetSlice(list.ptr(), 0, PY_SSIZE_T_MAX, copy.ptr()));
    for (std::size_t i = 0; i < nb::len(copy); ++i) {
      if (as_array(copy[i]) != nullptr && as_array(list[i]) != nullptr) list[i] = copy[i];
    }
  }

  std::vector<std::pair<nb::object, Array>> values_;
  std::vector<std::pair<nb::object, nb::object>> containers_;
};

/// Everything that one call gives the function.
struct Call {
  /// `parts` are the function and its two trees of state, each in a tuple.
  Call(const nb::tuple& parts, nb::handle arguments) {
    key.add_tree(arguments, Key::Role::Arguments);
    key.add_tree(parts[1], Key::Role::State);
    const auto input_count = static_cast<std::ptrdiff_t>(key.arrays.size());
    if (!parts[2][0].is(parts[1][0])) key.add_tree(parts[2], Key::Role::State);
    const auto state_count = static_cast<std::ptrdiff_t>(key.arrays.size());
    for_each_capture(parts[0], [&](nb::handle object) {
      if (object.is_valid() && is_module(object) &&
          std::ranges::find(key.modules, object.ptr()) == key.modules.end())
        key.add_tree(object, Key::Role::State);
    });
    captured.assign(key.arrays.begin() + state_count, key.arrays.end());
    key.arrays.erase(key.arrays.begin() + input_count, key.arrays.end());
  }

  Key key;          ///< Its arrays are the trace's inputs.
  Arrays captured;  ///< Those of modules that the function names, and that are not in its state.
};

/// The GIL guards it.
class Compiled {
 public:
  explicit Compiled(bool shapeless) : shapeless_(shapeless) {}

  nb::object operator()(const nb::tuple& parts, const nb::args& args, const nb::kwargs& kwargs) {
    if (!is_compiling_on() || is_compiling()) return call_python(parts[0], *args, **kwargs);
    const nb::tuple arguments = nb::make_tuple(args, kwargs);
    const Call call(parts, arguments);
    auto entry = traces_.find(call.key.bytes, call.key.arrays);
    if (entry && !entry->extra.is_current(call.captured)) {
      const Traces stale = std::exchange(traces_, Traces());  // They would keep old weights alive.
      entry = nullptr;
    }
    if (!entry) entry = trace(parts, arguments, call);
    const Arrays results = entry->function(call.key.arrays);
    auto next = results.begin();
    nb::object result = with_arrays(entry->extra.form, next);
    if (arrays_of_state(parts[2]).size() != static_cast<std::size_t>(results.end() - next))
      throw InvalidArgument("compile: the form of the outputs changed during the call.");
    fill(parts[2], next);
    return result;
  }

 private:
  struct Extra {
    nb::object form;  ///< Of the result.
    std::vector<nb::object> identities;
    std::vector<std::pair<std::size_t, Array>> frozen;  ///< The captured arrays that it only reads.

    [[nodiscard]] bool is_current(const Arrays& captured) const {
      return std::ranges::all_of(frozen, [&](const auto& used) {
        return captured[used.first].node() == used.second.node();
      });
    }
  };
  using Traces = TraceCache<std::string, Extra>;

  std::shared_ptr<const Traces::Entry> trace(const nb::tuple& parts, const nb::tuple& arguments,
                                             const Call& call) {
    Snapshot snapshot;
    snapshot.add(parts[1]);
    snapshot.add(parts[2]);
    Extra extra{{}, call.key.identities, {}};
    const auto run = [&](const Arrays& inputs) {
      auto next = inputs.begin();
      const nb::object given = with_arrays(arguments, next);
      fill(parts[1], next);
      const nb::object result = call_python(parts[0], *given[0], **given[1]);
      extra.form = skeleton_of(result);
      Arrays outputs = arrays_in(result);
      std::ranges::copy(arrays_of_state(parts[2]), std::back_inserter(outputs));
      return outputs;
    };
    std::optional<TracedFunction> traced;
    try {
      traced.emplace(run, call.key.arrays);
    } catch (...) {
      snapshot.restore(true);
      throw;
    }
    snapshot.restore(false);
    const Call after(parts, arguments);
    // A graph cannot change the form or the plain values of the state again, as the function did.
    const bool repeats = after.key.bytes == call.key.bytes;
    const std::vector<bool> is_used = traced->captures(call.captured);
    for (std::size_t i = 0; repeats && i < is_used.size(); ++i) {
      if (is_used[i] && after.captured[i].node() == call.captured[i].node())
        extra.frozen.emplace_back(i, call.captured[i]);
    }
    auto entry = std::make_shared<const Traces::Entry>(
        Traces::Entry{call.key.bytes, *traced, shapeless_, std::move(extra)});
    if (repeats) traces_.add(entry);
    return entry;
  }

  bool shapeless_;
  Traces traces_;
};

Wrapper compiled(const nb::callable& function, nb::handle inputs, nb::handle outputs,
                 bool shapeless) {
  const auto call = [own = std::make_shared<Compiled>(shapeless)](
                        const nb::tuple& parts, const nb::args& args, const nb::kwargs& kwargs) {
    return (*own)(parts, args, kwargs);
  };
  return wrapping(function, call,
                  nb::make_tuple(function, nb::make_tuple(inputs), nb::make_tuple(outputs)));
}

}  // namespace

void bind_compiling(nb::module_& m) {
  m.def("compile", &compiled, "fun"_a, "inputs"_a = nb::none(), "outputs"_a = nb::none(),
        "shapeless"_a = false,
        "The same function, but it runs `fun` only once for each set of shapes, dtypes and "
        "constants, and from then on builds that graph again without Python.\n\n"
        "`inputs` and `outputs` are trees of state that it reads and writes; it runs again when "
        "their form or their plain values change, or a module that it names does. Other arrays "
        "that it "
        "captures keep their first values. "
        "With `shapeless`, an element-wise function that reads no size runs once for all sizes.");
  m.def(
      "disable_compile", [] { set_compiling(false); },
      "Makes compiled functions just call their function, as for debugging. Fusion stays on.");
  m.def(
      "enable_compile", [] { set_compiling(true); }, "Undoes `disable_compile`.");
}

}  // namespace ferrule::python

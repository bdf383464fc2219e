// compile, over trees and with state.
#include <deque>
#include <memory>
#include <unordered_map>

#include "ferrule/error.h"
#include "ferrule/transforms.h"
#include "transforms/trees.h"

namespace ferrule::python {
namespace {

constexpr std::size_t most_traces = 256;

/// What a trace depends on, apart from sizes.
class Key {
 public:
  explicit Key(nb::handle random_state) : random_state_(random_state) { add(default_device()); }

  /// Leaves that are not arrays must be constants in arguments, and do not count in state.
  void add_tree(nb::handle tree, bool are_arguments, int depth = 0) {
    check_tree_depth(depth);
    PyObject* object = tree.ptr();
    add(Py_TYPE(object));
    if (const Array* array = as_array(tree)) {
      add(array->dtype());
      add(array->ndim());
      arrays.push_back(*array);
    } else if (is_list_or_tuple(tree)) {
      add(PySequence_Fast_GET_SIZE(object));
      for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(object); ++i)
        add_tree(PySequence_Fast_GET_ITEM(object, i), are_arguments, depth + 1);
    } else if (PyDict_Check(object)) {
      add(PyDict_GET_SIZE(object));
      for (const auto [name, value] : nb::borrow<nb::dict>(tree)) {
        add_text(name);
        add_tree(value, are_arguments, depth + 1);
      }
    } else if (tree.is(random_state_)) {
      has_random_state = true;
    } else if (are_arguments) {
      add_constant(tree);
    }
  }

  [[nodiscard]] std::string with_sizes() const {
    std::string whole = bytes;
    for (const Array& array : arrays)
      whole.append(reinterpret_cast<const char*>(array.shape().data()),
                   array.ndim() * sizeof(std::int64_t));
    return whole + '.';
  }

  std::string bytes;
  Arrays arrays;
  bool has_random_state = false;

 private:
  template <typename T>
  void add(T value) {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof(T));
  }  // NOLINT(bugprone-sizeof-expression)
  void add(DeviceId device) { add(device == cpu ? -1 : int{device.index}); }

  void add_text(nb::handle object) {
    const nb::str text =
        PyUnicode_Check(object.ptr()) ? nb::borrow<nb::str>(object) : nb::repr(object);
    Py_ssize_t size = 0;
    const char* data = PyUnicode_AsUTF8AndSize(text.ptr(), &size);
    if (data == nullptr) throw nb::python_error();
    add(size);
    bytes.append(data, size);
  }

  void add_constant(nb::handle value) {
    Dtype dtype{};
    if (PyFloat_Check(value.ptr())) return add(PyFloat_AS_DOUBLE(value.ptr()));
    if (value.is_none() || PyLong_Check(value.ptr()) || PyUnicode_Check(value.ptr()) ||
        PyComplex_Check(value.ptr()) || read_dtype(value, dtype))
      return add_text(value);
    throw InvalidArgument(
        "compile: arguments must be trees of arrays and constants (numbers, strings, dtypes and "
        "None), but one has a " +
        type_name_of(value) + ".");
  }

  nb::handle random_state_;
};

/// Calls `visit(container, key, value)` for each array in the lists and dicts of a tree, in order.
template <typename Visit>
void for_each_place(nb::handle tree, const Visit& visit, int depth = 0) {
  check_tree_depth(depth);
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
    const bool is_dict = PyDict_Check(tree.ptr());
    if (!is_dict && !is_list_or_tuple(tree)) return;
    const nb::object copy =
        from_slot(is_dict ? PyDict_Copy(tree.ptr()) : PySequence_List(tree.ptr()));
    if (!PyTuple_Check(tree.ptr())) containers_.emplace_back(nb::borrow(tree), copy);
    for (const nb::handle item : is_dict ? from_slot(PyDict_Values(copy.ptr())) : copy)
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

struct Entry {
  TracedFunction function;
  nb::object form;
};

/// The GIL guards it.
class Cache {
 public:
  explicit Cache(bool shapeless)
      : shapeless_(shapeless),
        random_state_(nb::module_::import_("ferrule.core").attr("random").attr("state")) {}

  /// `parts` are the function and its two trees of state, each in a tuple.
  nb::object call(const nb::tuple& parts, const nb::args& args, const nb::kwargs& kwargs) {
    if (!is_compiling_on() || is_compiling()) return call_python(parts[0], *args, **kwargs);
    const nb::tuple tree = nb::make_tuple(args, kwargs);
    Key key(random_state_);
    key.add_tree(tree, true);
    key.add_tree(parts[1], false);
    Key written(random_state_);
    written.add_tree(parts[2], false);
    key.bytes += written.bytes;

    auto found = shapeless_ ? entries_.find(key.bytes) : entries_.end();
    if (found == entries_.end()) found = entries_.find(key.with_sizes());
    const Entry entry = found != entries_.end() ? found->second : trace(parts, tree, key, written);
    const Arrays results = entry.function(key.arrays);
    auto next = results.begin();
    nb::object result = with_arrays(entry.form, next);
    if (arrays_in(parts[2]).size() != static_cast<std::size_t>(results.end() - next))
      throw InvalidArgument("compile: the form of the outputs changed during the call.");
    fill(parts[2], next);
    return result;
  }

 private:
  Entry trace(const nb::tuple& parts, const nb::tuple& tree, const Key& key, const Key& written) {
    Snapshot snapshot;
    snapshot.add(parts);
    nb::object form;
    const auto run = [&](const Arrays& inputs) {
      auto next = inputs.begin();
      const nb::object given = with_arrays(tree, next);
      fill(parts[1], next);
      const nb::object result = call_python(parts[0], *given[0], **given[1]);
      form = skeleton_of(result);
      return arrays_in(nb::make_tuple(result, parts[2]));
    };
    std::optional<TracedFunction> traced;
    try {
      traced.emplace(run, key.arrays,
                     key.has_random_state || written.has_random_state ? RandomKeys::Fresh
                                                                      : RandomKeys::Frozen);
    } catch (...) {
      snapshot.restore(true);
      throw;
    }
    Key after(random_state_);
    after.add_tree(parts[2], false);
    snapshot.restore(false);
    Entry entry{*traced, form};
    // A trace that changed the form of the state cannot do so again.
    if (after.bytes == written.bytes)
      remember(shapeless_ && traced->takes_any_sizes() ? key.bytes : key.with_sizes(), entry);
    return entry;
  }

  void remember(const std::string& key, const Entry& entry) {
    if (!entries_.emplace(key, entry).second) return;
    order_.push_back(key);
    if (order_.size() <= most_traces) return;
    const auto oldest = entries_.extract(order_.front());
    order_.pop_front();
  }

  bool shapeless_;
  nb::object random_state_;
  std::unordered_map<std::string, Entry> entries_;
  std::deque<std::string> order_;
};

Wrapper compiled(const nb::callable& function, nb::handle inputs, nb::handle outputs,
                 bool shapeless) {
  const auto call = [cache = std::make_shared<Cache>(shapeless)](
                        const nb::tuple& parts, const nb::args& args, const nb::kwargs& kwargs) {
    return cache->call(parts, args, kwargs);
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
        "`inputs` and `outputs` are trees of state that it reads and writes; other arrays that it "
        "captures keep their first values. "
        "With `shapeless`, an element-wise function runs once for all sizes.");
  m.def(
      "disable_compile", [] { set_compiling(false); },
      "Makes compiled functions just call their function, as for debugging. Fusion stays on.");
  m.def(
      "enable_compile", [] { set_compiling(true); }, "Undoes `disable_compile`.");
}

}  // namespace ferrule::python

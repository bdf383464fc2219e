// `Module.update`, which a training step runs three times over all the parameters.
#include <string>
#include <vector>

#include "ferrule/error.h"
#include "runtime.h"
#include "transforms/trees.h"

namespace ferrule::python {
namespace {

bool is_mutable_branch(nb::handle object) { return is_dict(object) || PyList_Check(object.ptr()); }

/// Finds all the changes before it makes one, so that an error leaves the module as it was.
class Replacement {
 public:
  Replacement(nb::handle kind, std::string noun, bool is_strict)
      : kind_(kind), noun_(std::move(noun)), is_strict_(is_strict) {}

  void run(nb::handle module, nb::handle tree) && {
    if (is_mutable_branch(tree)) {
      collect(module, tree);
    } else if (is_strict_) {
      throw InvalidArgument("The " + noun_ + "s must be a dict, not a " + type_name_of(tree) + ".");
    }
    for (const auto& [branch, key, value] : changes_) branch[key] = value;
  }

 private:
  struct Change {
    nb::object branch;
    nb::object key;
    nb::object value;
  };

  void collect(nb::handle branch, nb::handle tree) {
    check_tree_depth(static_cast<int>(path_.size()));
    if (PyDict_Check(tree.ptr())) {
      for (const auto [key, value] : nb::borrow<nb::dict>(tree))
        place(branch, nb::borrow(key), nb::borrow(value));
    } else {
      for (Py_ssize_t i = 0; i < PyList_GET_SIZE(tree.ptr()); ++i)
        place(branch, nb::int_(i), nb::borrow(PyList_GET_ITEM(tree.ptr(), i)));
    }
  }

  /// None if there is no such item. A path cannot tell "0" from 0, so the key may become a string.
  static nb::object item_of(nb::handle branch, nb::object& key) {
    if (PyList_Check(branch.ptr())) {
      const bool exists = PyLong_Check(key.ptr()) && key < nb::int_(nb::len(branch));
      return exists ? nb::object(branch[key]) : nb::none();
    }
    if (!nb::borrow<nb::dict>(branch).contains(key)) key = nb::str(key);
    PyObject* const item = PyDict_GetItem(branch.ptr(), key.ptr());
    return item != nullptr ? nb::borrow(item) : nb::none();
  }

  void place(nb::handle branch, nb::object key, const nb::object& value) {
    const nb::object old = item_of(branch, key);
    const bool is_tree = !is_leaf(value) && is_mutable_branch(value);
    path_.push_back(key);
    if (is_leaf(value) && is_leaf(old)) {
      changes_.push_back({nb::borrow(branch), key, value});
    } else if (is_tree && is_mutable_branch(old)) {
      collect(old, value);
    } else if (!is_tree || nb::len(value) != 0) {
      refuse_if_strict(old, value);
    }
    path_.pop_back();
  }

  [[nodiscard]] bool is_leaf(nb::handle object) const {
    return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(kind_.ptr())) != 0;
  }

  void refuse_if_strict(nb::handle old, nb::handle value) const {
    if (!is_strict_) return;
    std::string path;
    for (const nb::handle key : path_) path += std::string(".") + nb::str(key).c_str();
    path.erase(0, 1);
    throw InvalidArgument(is_leaf(value) || old.is_none()
                              ? "The module has no " + noun_ + " named \"" + path + "\"."
                              : "\"" + path + "\" cannot be replaced by a " + type_name_of(value) +
                                    ".");
  }

  nb::handle kind_;
  std::string noun_;
  bool is_strict_;
  std::vector<nb::handle> path_;
  std::vector<Change> changes_;
};

}  // namespace

void bind_replacing(nb::module_& module) {
  module.def(
      "replace_leaves",
      [](const nb::dict& target, nb::handle tree, const nb::type_object& kind, const char* noun,
         bool strict) { Replacement(kind, noun, strict).run(target, tree); },
      "module"_a, "tree"_a.none(), "kind"_a, "noun"_a, "strict"_a,
      "Puts the leaves of `tree`, which are of `kind`, in the same places of `module`. Errors call "
      "them by `noun`.");
}

}  // namespace ferrule::python

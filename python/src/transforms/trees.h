// Python's trees: lists, tuples and dicts within one another, with anything else as their leaves.
#pragma once

#include <nanobind/typing.h>

#include <functional>
#include <string>
#include <utility>

#include "bindings.h"
#include "ferrule/function.h"

namespace ferrule::python {

/// Throws once a tree is deeper than any real one, which is when it contains itself.
void check_tree_depth(int depth);

inline bool is_dict(nb::handle tree) { return PyDict_Check(tree.ptr()); }
inline bool is_branch(nb::handle tree) { return is_dict(tree) || is_list_or_tuple(tree); }
inline bool is_dict_subclass(nb::handle tree) {
  return is_dict(tree) && !PyDict_CheckExact(tree.ptr());
}
/// Whether it is an `nn.Module`.
bool is_module(nb::handle tree);
/// The `__dict__` of an object of a subclass; invalid if it has none.
nb::object attributes_of(nb::handle branch);
/// Whether the object's type takes a method from `base`.
bool inherits(nb::handle object, nb::handle base, nb::handle method);

/// Transforms see what a container stores.
enum class Subclasses : std::uint8_t {
  Ignored,   ///< Branches are made again as plain lists, tuples and dicts.
  Kept,      ///< As shallow copies, with their classes and attributes. No constructor runs.
  Followed,  ///< For `tree_map`: by a subclass's `items`, its iterator and a sequence's
             ///< constructor.
};

/// The keys or places of a branch, and what is there. It is a copy, as a callback may change them.
SmallVector<std::pair<nb::object, nb::object>, 4> entries_of(
    nb::handle branch, Subclasses subclasses = Subclasses::Followed);

/// A plain dict or list, of what `make(key, child)` gives for the entries of `branch`.
template <typename Make>
nb::object remade(nb::handle branch, const Make& make,
                  Subclasses subclasses = Subclasses::Followed) {
  if (is_dict(branch)) {
    nb::dict made;
    for (const auto& [key, child] : entries_of(branch, subclasses)) made[key] = make(key, child);
    return made;
  }
  nb::list made;
  for (const auto& [key, child] : entries_of(branch, subclasses)) made.append(make(key, child));
  return made;
}

using Objects = SmallVector<nb::object, 4>;

/// Makes a tree in the form of the first of some trees.
struct TreeMap {
  /// A leaf, from what each tree has in its place.
  std::function<nb::object(const Objects& leaves, nb::handle path)> convert;
  Subclasses subclasses = Subclasses::Ignored;
  nb::handle is_leaf = nb::none();

  /// Dotted paths are made only if there is one to start from, which may be None.
  [[nodiscard]] nb::object apply(const Objects& trees, nb::handle path = {}, int depth = 0) const;
};

template <typename Convert>
nb::object map_leaves(nb::handle tree, const Convert& convert,
                      Subclasses subclasses = Subclasses::Kept) {
  return TreeMap{[&](const Objects& leaves, nb::handle /*path*/) -> nb::object {
                   return convert(leaves.front());
                 },
                 subclasses}
      .apply({nb::borrow(tree)});
}

/// Appends the arrays, in order. It runs no Python code.
void collect_arrays(nb::handle tree, Arrays& arrays, int depth = 0);
Arrays arrays_in(nb::handle tree);
/// The same for a tree that may have no other leaves but None, outside its modules. `what` begins
/// the message.
Arrays only_arrays_in(nb::handle tree, const std::string& what);

/// The tree with its arrays replaced, in order, by those from `next` on.
nb::object with_arrays(nb::handle tree, Arrays::const_iterator& next);
inline nb::object with_arrays(nb::handle tree, const Arrays& arrays) {
  auto next = arrays.begin();
  return with_arrays(tree, next);
}
/// A tree for `with_arrays` that keeps no value alive.
nb::object skeleton_of(nb::handle tree);

using Wrapper = nb::typed<nb::callable, nb::ellipsis, nb::any>;

/// Gives a wrapper the function's name and docstring.
inline void name_after(nb::handle wrapper, nb::handle function) {
  call_python(nb::module_::import_("functools").attr("update_wrapper"), wrapper, function,
              "updated"_a = nb::tuple());
}

/// A callable that passes its arguments to `call`, after `first` or else `function`, and has the
/// function's name and docstring.
template <typename Call>
Wrapper wrapping(nb::handle function, Call call, nb::handle first = {}) {
  const nb::module_ tools = nb::module_::import_("functools");
  // The garbage collector sees through a partial, which it would not through a C++ closure.
  const nb::object bound =
      tools.attr("partial")(nb::cpp_function(std::move(call)), first.is_valid() ? first : function);
  name_after(bound, function);
  return nb::borrow<nb::callable>(bound);
}

}  // namespace ferrule::python

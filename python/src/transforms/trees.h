// Python's trees: lists, tuples and dicts within one another, with anything else as their leaves.
#pragma once

#include <nanobind/typing.h>

#include <functional>
#include <string>

#include "bindings.h"
#include "ferrule/function.h"

namespace ferrule::python {

/// Throws once a tree is deeper than any real one, which is when it contains itself.
void check_tree_depth(int depth);

/// A tree of the same form, with plain dicts, whose leaves `convert` has made.
nb::object map_leaves(nb::handle tree, const std::function<nb::object(nb::handle)>& convert,
                      int depth = 0);

/// Appends the arrays, in order. It runs no Python code.
void collect_arrays(nb::handle tree, Arrays& arrays, int depth = 0);
Arrays arrays_in(nb::handle tree);
/// The same for a tree that may have no other leaves but None. `what` begins the message.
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

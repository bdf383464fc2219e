// The arguments that a differentiated function gets.
#pragma once

#include <vector>

#include "transforms/trees.h"

namespace ferrule::python {

/// A copy of a tree with other arrays in it. The caller's own containers never hold those, so a
/// second use of them, as another argument or by a closure, is a constant.
class LentTree {
 public:
  LentTree(nb::handle tree, const Arrays& arrays);

  [[nodiscard]] const nb::object& copy() const { return copy_; }
  /// Does to the caller's lists and dicts what was done to the copy's. Gives a tree in the form
  /// that the caller's had before.
  [[nodiscard]] nb::object write_back() const;

 private:
  struct Entry {
    nb::object key;
    nb::object value;
    std::optional<Array> array;  ///< In-place operators point the same object elsewhere.

    [[nodiscard]] bool is(nb::handle object) const;
  };
  struct Branch {
    nb::object original;
    nb::object copy;
    std::vector<Entry> entries;  ///< The copy's, at first.

    [[nodiscard]] bool has_changed() const;
    void write_list() const;
    void write_dict() const;
  };

  void note(nb::handle original, nb::handle copy);
  void note_branch(nb::handle original, nb::handle copy);

  nb::object original_;
  nb::object copy_;
  std::vector<Branch> branches_;
};

}  // namespace ferrule::python

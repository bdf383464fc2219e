#include "transforms/lent_tree.h"

#include <algorithm>

namespace ferrule::python {

LentTree::LentTree(nb::handle tree, const Arrays& arrays)
    : original_(nb::borrow(tree)), copy_(with_arrays(tree, arrays)) {
  note(original_, copy_);
}

void LentTree::note(nb::handle original, nb::handle copy) {
  if (!is_branch(copy)) return;
  if (!PyTuple_Check(copy.ptr())) note_branch(original, copy);
  if (is_dict_subclass(copy)) {
    const nb::object attributes = attributes_of(copy);
    if (attributes.is_valid() && !attributes.is(copy))
      note_branch(attributes_of(original), attributes);
  }
  const auto theirs = entries_of(original, Subclasses::Ignored);
  const auto ours = entries_of(copy, Subclasses::Ignored);
  for (std::size_t i = 0; i < ours.size(); ++i) note(theirs[i].second, ours[i].second);
}

void LentTree::note_branch(nb::handle original, nb::handle copy) {
  Branch branch{nb::borrow(original), nb::borrow(copy), {}};
  for (const auto& [key, value] : entries_of(copy, Subclasses::Ignored)) {
    const Array* array = as_array(value);
    branch.entries.push_back({key, value, array != nullptr ? std::optional(*array) : std::nullopt});
  }
  branches_.push_back(std::move(branch));
}

nb::object LentTree::write_back() const {
  if (std::ranges::none_of(branches_, &Branch::has_changed)) return original_;
  nb::object form = skeleton_of(original_);
  for (const Branch& branch : branches_) {
    if (branch.has_changed()) is_dict(branch.copy) ? branch.write_dict() : branch.write_list();
  }
  return form;
}

bool LentTree::Entry::is(nb::handle object) const {
  return object.is(value) && (!array || as_array(object)->node() == array->node());
}

bool LentTree::Branch::has_changed() const {
  const auto now = entries_of(copy, Subclasses::Ignored);
  return !std::ranges::equal(entries, now, [](const Entry& entry, const auto& present) {
    return entry.is(present.second) && entry.key.equal(present.first);
  });
}

void LentTree::Branch::write_list() const {
  const nb::list own(original);
  nb::list items;
  for (const auto& [place, value] : entries_of(copy, Subclasses::Ignored)) {
    const std::size_t i = items.size();
    const bool stays = i < std::min(entries.size(), own.size()) && entries[i].is(value);
    items.append(stays ? nb::object(own[i]) : value);
  }
  if (PyList_SetSlice(original.ptr(), 0, PY_SSIZE_T_MAX, items.ptr()) != 0)
    throw nb::python_error();
}

void LentTree::Branch::write_dict() const {
  nb::dict unchanged;
  for (const Entry& entry : entries) {
    PyObject* const present = PyDict_GetItem(copy.ptr(), entry.key.ptr());
    if (present == nullptr && nb::borrow<nb::dict>(original).contains(entry.key))
      nb::del(original[entry.key]);
    if (entry.is(present)) unchanged[entry.key] = nb::none();
  }
  for (const auto& [key, value] : entries_of(copy, Subclasses::Ignored)) {
    if (!unchanged.contains(key)) original[key] = value;
  }
}

}  // namespace ferrule::python

#include "transforms/loops.h"

#include "ferrule/error.h"
#include "ferrule/transforms.h"
#include "transforms/trees.h"

namespace ferrule::python {
namespace {

/// The same tree, with arrays for its numbers. `what` begins the message for any other leaf.
nb::object with_numbers_as_arrays(nb::handle tree, const std::string& what) {
  const nb::object converted = map_leaves(tree, [](nb::handle leaf) {
    const bool is_number =
        PyLong_Check(leaf.ptr()) || PyFloat_Check(leaf.ptr()) || PyComplex_Check(leaf.ptr());
    return is_number ? nb::cast(OperandArgument{leaf}.array()) : nb::borrow(leaf);
  });
  only_arrays_in(converted, what);
  return converted;
}

std::string description_of(nb::handle tree) {
  if (const Array* a = as_array(tree))
    return std::string(name_of(a->dtype())) + " of shape " + to_string(a->shape());
  if (tree.is_none()) return "None";
  if (is_dict(tree)) return std::string("a dict with the keys ") + nb::repr(nb::list(tree)).c_str();
  return "a " + type_name_of(tree) + " of " + std::to_string(nb::len(tree));
}

bool is_alike(nb::handle tree, nb::handle model) {
  const Array* a = as_array(tree);
  const Array* b = as_array(model);
  if (a != nullptr && b != nullptr) return a->dtype() == b->dtype() && a->shape() == b->shape();
  if (!is_branch(tree) || !is_branch(model)) return tree.is_none() && model.is_none();
  if (is_dict(tree) != is_dict(model) || nb::len(tree) != nb::len(model)) return false;
  if (!is_dict(model)) return true;
  for (const auto [key, child] : nb::borrow<nb::dict>(model)) {
    if (!nb::borrow<nb::dict>(tree).contains(key)) return false;
  }
  return true;
}

/// The words of a message about a tree that is not like its model.
struct Mismatch {
  const char* start;
  const char* between;
  const char* end;
};

/// Appends the arrays of `tree` in the order of those of `model`, whose form, shapes and dtypes it
/// must have. Lists and tuples count as the same, and so do dicts in any order.
void collect_like(nb::handle tree, nb::handle model, const Mismatch& words, Arrays& arrays,
                  const std::string& path = "") {
  if (!is_alike(tree, model)) {
    throw InvalidArgument(words.start + path + " is " + description_of(model) + words.between +
                          description_of(tree) + words.end);
  }
  if (const Array* a = as_array(tree)) return arrays.push_back(*a);
  if (!is_branch(model)) return;
  for (const auto& [key, child] : entries_of(model, Subclasses::Ignored))
    collect_like(tree[key], child, words, arrays, path + "[" + nb::repr(key).c_str() + "]");
}

nb::tuple scanned(const nb::callable& step, nb::handle init, nb::handle sequences,
                  std::optional<std::int64_t> length, bool reverse) {
  const nb::object carry = with_numbers_as_arrays(init, "scan: init");
  nb::object outputs;
  const auto call = [&](const Arrays& inputs) {
    auto next = inputs.begin();
    const nb::object before = with_arrays(carry, next);
    const nb::object result = call_python(step, before, with_arrays(sequences, next));
    if (!is_list_or_tuple(result) || nb::len(result) != 2)
      throw InvalidArgument(
          "scan: the step must return a pair: a carry in the form of init, and its outputs.");
    const nb::object converted = with_numbers_as_arrays(result, "scan: the step's result");
    Arrays arrays;
    collect_like(converted[0], carry, {"scan: carry", ", but the step gives it back as ", "."},
                 arrays);
    outputs = converted[1];
    collect_arrays(outputs, arrays);
    return arrays;
  };
  const Scanned found =
      scan(call, arrays_in(carry), only_arrays_in(sequences, "scan: xs"), length, reverse);
  return nb::make_tuple(with_arrays(carry, found.carry), with_arrays(outputs, found.outputs));
}

Array as_flag(nb::handle object, const std::string& what) {
  const nb::object converted = with_numbers_as_arrays(object, what);
  if (const Array* flag = as_array(converted)) return *flag;
  throw InvalidArgument(what + " must be one bool, not " + description_of(converted) + ".");
}

nb::object looped(const nb::callable& condition, const nb::callable& body, nb::handle init) {
  const nb::object state = with_numbers_as_arrays(init, "while_loop: the state");
  const auto test = [&](const Arrays& given) {
    return as_flag(call_python(condition, with_arrays(state, given)),
                   "while_loop: the condition's result");
  };
  const auto turn = [&](const Arrays& given) {
    Arrays next;
    collect_like(with_numbers_as_arrays(call_python(body, with_arrays(state, given)),
                                        "while_loop: the body's result"),
                 state, {"while_loop: state", ", but the body gives it back as ", "."}, next);
    return next;
  };
  return with_arrays(state, while_loop(test, turn, arrays_in(state)));
}

nb::object branched(nb::handle predicate, const nb::callable& if_true, const nb::callable& if_false,
                    const nb::args& operands) {
  nb::object form;
  const auto result_of = [&](const nb::callable& branch) {
    return with_numbers_as_arrays(call_python(branch, *with_arrays(operands, arrays_in(operands))),
                                  "cond: a branch's result");
  };
  const Arrays results = cond(
      as_flag(predicate, "cond: the predicate"),
      [&](const Arrays& /*none*/) { return arrays_in(form = result_of(if_true)); },
      [&](const Arrays& /*none*/) {
        Arrays arrays;
        collect_like(result_of(if_false), form,
                     {"cond: result", " if the predicate is true, but ", " if it is false."},
                     arrays);
        return arrays;
      });
  return with_arrays(form, results);
}

}  // namespace

void bind_loops(nb::module_& m) {
  m.def("scan", &scanned, "fun"_a, "init"_a.none(), "xs"_a = nb::none(), "length"_a = nb::none(),
        "reverse"_a = false,
        "Runs `carry, y = fun(carry, x)` along the first axis of `xs`, and gives the last carry "
        "and the stacked y. All may be trees.\n\n"
        "`fun` is called once, and its graph runs in every turn.");
  m.def("while_loop", &looped, "cond_fun"_a, "body_fun"_a, "init_val"_a.none(),
        "Runs `state = body_fun(state)` while `cond_fun(state)` is true, and gives the last state, "
        "which may be a tree.\n\n"
        "Each function is called once. It has a `jvp`, but no gradient: use `scan` for that.");
  m.def("cond", &branched, "pred"_a, "true_fun"_a, "false_fun"_a, "operands"_a,
        "`true_fun(*operands)` if `pred` is true, and otherwise `false_fun(*operands)`, without "
        "evaluating `pred`.\n\n"
        "Both are called once, and must give trees of one form, with the same shapes and dtypes.");
}

}  // namespace ferrule::python

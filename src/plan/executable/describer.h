// A node's sizes, layout and attributes, as words that can be compared.
#pragma once

#include <array>
#include <bit>
#include <cstring>

#include "base/sizes.h"
#include "graph/subgraph.h"

namespace ferrule::detail {

/// Gives a node's words to `put`. Their number follows from the key. Attributes are taken apart by
/// structured bindings, so that a new field cannot be forgotten.
template <typename Put>
struct Describer {
  void node(const Node& node, Kind kind) const {
    all(node.shape);
    if (kind == Kind::Input || is_view(kind)) {
      all(node.layout.strides);
      put(node.layout.offset * 2 + node.has_aligned_storage);
    }
    // The key has all of a Map's, and a Reshape has none.
    if (kind == Kind::Input || kind == Kind::Map || kind == Kind::Reshape || is_identity(kind))
      return;
    if (kind == Kind::Constant) return (*this)(node.as<ConstantAttributes>());
    visit_attributes(node, *this);
  }

  void all(const auto& values) const {
    for (const auto value : values) put(value);
  }
  void identity(const void* object) const { put(reinterpret_cast<std::intptr_t>(object)); }

  template <typename Plain>
  requires std::is_trivially_copyable_v<Plain>
  void operator()(Plain plain) const {
    if constexpr (!std::is_empty_v<Plain>) {
      // Without this, equal attributes may seem to differ, which only costs time.
#if __has_builtin(__builtin_clear_padding)
      __builtin_clear_padding(&plain);
#endif
      std::array<std::int64_t, ceil_div(sizeof(Plain), sizeof(std::int64_t))> words{};
      std::memcpy(words.data(), &plain, sizeof(Plain));
      all(words);
    }
  }
  void operator()(const GatherAttributes& places) const {
    all(places.indexed_axes);
    all(places.walked_axes);
    put(static_cast<int>(places.out_of_bounds));
    static_assert(sizeof(places) <= 2 * sizeof(Axes) + 8);
  }
  void operator()(const ScatterAttributes& scatter) const {
    (*this)(static_cast<const GatherAttributes&>(scatter));
    put(static_cast<int>(scatter.op));
  }
  void operator()(const TransposeAttributes& transpose) const {
    const auto& [order] = transpose;
    all(order);
  }
  void operator()(const SliceAttributes& slice) const {
    const auto& [axes] = slice;
    for (const auto& range : axes) (*this)(range);
  }
  void operator()(const AliasAttributes& alias) const {
    const auto& [strides, offset_bytes] = alias;
    all(strides);
    put(offset_bytes);
  }
  void operator()(const FormulaAttributes& attributes) const {
    const auto& [formula, number, graph] = attributes;
    identity(formula);
    put(std::bit_cast<std::int64_t>(number));
    identity(graph.get());
  }
  void operator()(const std::shared_ptr<const CompositeAttributes>& composite) const {
    const auto& [parameters, decomposition] = *composite;
    std::visit(*this, parameters);
    put(reinterpret_cast<std::intptr_t>(decomposition));
  }
  /// Its function has no identity, so it is called at each eval.
  void operator()(const std::shared_ptr<const CustomAttributes>& custom) const {
    put(custom->subgraph ? static_cast<std::int64_t>(custom->subgraph->identity) : 0);
    put(custom->may_fail);
  }
  // These are never on a tape, or are identities there.
  void operator()(const std::shared_ptr<const CallAttributes>& /*call*/) const {}
  void operator()(const CallResultAttributes& /*result*/) const {}

  const Put& put;
};

template <typename Put>
void describe(const Node& node, Kind kind, const Put& put) {
  Describer<Put>{put}.node(node, kind);
}

}  // namespace ferrule::detail

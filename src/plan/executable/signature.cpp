#include "plan/executable/signature.h"

#include "base/prefetch.h"

namespace ferrule::detail {

void append_signature(const Node& node, Kind kind, Words& words) {
  describe(node, kind, [&](std::int64_t word) { words.push_back(word); });
}

Signature::Signature(const Tape& tape) {
  starts_.reserve(tape.size());
  kinds_.reserve(tape.size());
  for (EntryId id = 0; id < tape.size(); ++id) {
    starts_.push_back(words_.size());
    kinds_.push_back(tape[id].kind);
    append_signature(tape.node(id), tape[id].kind, words_);
  }
  // How many words a Scatter has depends on an input's rank, which may not have been compared yet.
  words_.resize(words_.size() + max_rank);
}

bool Signature::compare(const SourceGraph& source, const std::vector<std::uint8_t>& is_fixed,
                        std::vector<EntryId>& changed) const {
  constexpr EntryId prefetch_distance = 12;
  changed.clear();
  for (EntryId id = 0; id < std::ssize(kinds_); ++id) {
    if (id + prefetch_distance < std::ssize(kinds_))
      prefetch_object(&source.node(id + prefetch_distance));
    if (!differs(id, source.node(id), kinds_[id])) continue;
    if (is_fixed[id] != 0) return false;
    changed.push_back(id);
  }
  return true;
}

void Signature::update(const SourceGraph& source, EntryId id) {
  std::int64_t* next = &words_[starts_[id]];
  describe(source.node(id), kinds_[id], [&](std::int64_t word) { *next++ = word; });
}

}  // namespace ferrule::detail

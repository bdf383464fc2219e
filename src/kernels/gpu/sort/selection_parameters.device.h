// What the host tells the kernels of selection.device.h. Both compile this file.
#pragma once

namespace ferrule::shader {

enum SelectionLimits : int {
  selection_threads = 256,  ///< And as many digits.
  selection_tile = 2048,
  most_sorted_by_warp = 64,
  most_sorted_by_group = selection_threads,
};

struct SelectionSizes {
  long rows;
  long length;
  long kth;
  /// The result has the places from `first` on, `count` of them.
  long first;
  long count;
  long span;  ///< How much of a row a part takes.
  int parts;
  int pass;
  int lanes;  ///< Of a warp, that share a short row.
  bool is_sorted;
};

/// What a part of a long row carries from pass to pass.
enum SelectionState : int { selection_state_bytes = 32 };

}  // namespace ferrule::shader

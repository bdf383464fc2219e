// What the host tells the kernels of a linear recurrence. Both compile this file.
#pragma once

namespace ferrule::shader {

/// The steps along an operand's first three axes. For a state they are its item, head and row.
struct RecurrenceStrides {
  long item;
  long position;
  long head;
};

struct RecurrenceLayout {
  // As RecurrenceRule, RecurrenceGate and RecurrenceOperand number them, and then the cotangents.
  enum : int { additive, delta, low_rank };
  enum : int { head_gate, channel_gate, selective_gate };
  enum : int { q, k, v, decay, rate, state, a, b, of_outputs, of_state, operands };
  /// What a gradient's first two kernels leave for its third, for each row at each position.
  enum : int { recalled, update, of_output, of_recalled, terms };
  /// A gradient keeps the state and its cotangent once in `interval` positions.
  enum : int { threads = 128, interval = 16 };

  RecurrenceStrides strides[operands];
  long gradient_offsets[of_outputs];
  long gradient_size;
  long batch;
  int length;
  int intervals;
  int parts;  ///< See Note [Parts of a recurrence].
  int part_length;
  int heads;
  int heads_of_key;
  int key_size;
  int value_size;
  int rows;
  int unit_rows;    ///< See `RecurrenceShape::units`.
  int unit_blocks;  ///< The threadgroups that share those rows.
  int item_blocks;
  bool has_outputs;
  bool has_state;
  /// The results are there already, and rows that ended finite stay as they are.
  bool only_repairs;
};

}  // namespace ferrule::shader

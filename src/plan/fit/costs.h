// How long work takes, roughly, so that fitting can choose its cheapest remedy.
//
// A cost is in bytes: those that the device's memory could move in that time.
#pragma once

#include "plan/tape.h"

namespace ferrule::detail {

/// Of a node's arithmetic, if that may outweigh its loads and stores. Otherwise 0.
double arithmetic_cost(const Tape& tape, EntryId id);
double launch_cost(DeviceId device);
/// Of moving one byte out of a device's memory, or into it.
double transfer_cost(DeviceId device);

}  // namespace ferrule::detail

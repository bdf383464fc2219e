// Choosing which arrays leave a memory that is full. See Note [Coldness].
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "ferrule/device_id.h"

namespace ferrule::detail {

class Storage;

/// For a storage that may have grown colder, as its history or its places have changed.
void reconsider(Storage& storage);
/// For a plan that begins.
void foresee_steps(std::uint64_t count);

/// How many evictions the calling thread has caused.
std::uint64_t evictions_by_thread();
/// Whether spilling has been asked for room, or a plan has foreseen that it will be.
bool has_been_short();
void foresee_shortage();

/// All that have a copy in a memory, and are large enough to be evicted.
std::vector<std::shared_ptr<Storage>> storages_in(DeviceId memory);
/// What spilling could move out of a memory now. Among very many arrays, while little is unmovable,
/// that part is counted only now and then.
std::size_t movable_bytes(DeviceId memory);
/// For a storage that can no longer move.
void note_pinned(std::size_t size_bytes);

}  // namespace ferrule::detail

// The bytes of one storage as the source of another.
#pragma once

#include <memory>

#include "storage/storage.h"

namespace ferrule::detail {

/// It reads them from wherever they are at the time.
std::shared_ptr<const Source> stored_source(std::shared_ptr<Storage> storage);

}  // namespace ferrule::detail

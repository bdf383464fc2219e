#include "kernels/gpu/pipeline_table.h"

#include <utility>

namespace ferrule::detail {

PipelineTable::~PipelineTable() {
  for (const Entry* entry = newest_; entry != nullptr;) delete std::exchange(entry, entry->older);
}

// Threads that miss together each add an entry, for the one pipeline that the device builds.
const Pipeline& PipelineTable::add(const Device& device, std::uint64_t key,
                                   const KernelDefinition& definition) const {
  const std::string name = unique_name(definition);
  Pipeline pipeline = device.pipeline_from_source(
      name, [&] { return kernel_source(device.info().backend, definition, name); });
  auto* entry = new Entry{key, std::move(pipeline), newest_.load()};
  while (!newest_.compare_exchange_weak(entry->older, entry)) {
  }
  return entry->pipeline;
}

}  // namespace ferrule::detail

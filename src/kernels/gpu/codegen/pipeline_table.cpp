#include "kernels/gpu/codegen/pipeline_table.h"

#include <utility>

#include "runtime/compile/kernel.h"

namespace ferrule::detail {

PipelineTable::~PipelineTable() {
  for (const Entry* entry = newest_; entry != nullptr;) delete std::exchange(entry, entry->older);
}

const Pipeline& PipelineTable::supply(const Encoder& encoder, std::uint64_t key,
                                      KernelDefinition definition) const {
  const Device& device = encoder.device();
  Backlog* const backlog = encoder.backlog();
  if (backlog == nullptr) return add(device, key, definition);
  const Backlog::Name name{this, key, definition.jobs};
  Pipeline stand_in =
      function_pipeline(definition.label, {device.id(), definition.max_threads}, nullptr);
  return backlog->add(
      name, std::move(stand_in),
      [this, &device, key, wanted = std::move(definition)] { add(device, key, wanted); });
}

// Threads that miss together each add an entry, for the one pipeline that the device builds.
const Pipeline& PipelineTable::add(const Device& device, std::uint64_t key,
                                   const KernelDefinition& definition) const {
  const std::string name = unique_name(definition);
  Pipeline pipeline = device.pipeline_from_source(
      name, [&] { return kernel_source(device.info().backend, definition, name); });
  auto* entry = new Entry{key, definition.jobs, std::move(pipeline), newest_.load()};
  while (!newest_.compare_exchange_weak(entry->older, entry)) {
  }
  return entry->pipeline;
}

}  // namespace ferrule::detail

#include "custom/host/host_pipeline.h"

#include <array>
#include <memory>

#include "base/thread_pool.h"
#include "custom/host/host_compiler.h"
#include "custom/host/threadgroup.h"
#include "runtime/compile/kernel.h"
#include "runtime/compile/pipeline_cache.h"

namespace ferrule::detail {
namespace {

void run_as_loops(Threadgroup::Body body, const msl::HostCall& whole) {
  const msl::Extent grid = whole.geometry.threads;
  parallel_ranges(std::int64_t{grid.x} * grid.y * grid.z, 1,
                  [&](std::int64_t begin, std::int64_t end) {
                    msl::HostCall call = whole;
                    call.begin = begin;
                    call.end = end;
                    body(call);
                  });
}

void run_as_threadgroups(Threadgroup::Body body, const msl::HostCall& whole) {
  parallel_ranges(
      volume(whole.geometry.threadgroups), 1, [&](std::int64_t begin, std::int64_t end) {
        thread_local const auto threadgroup = std::make_unique<Threadgroup>();
        msl::HostCall call = whole;
        call.scheduler = threadgroup.get();
        for (std::int64_t index = begin; index < end; ++index) {
          call.group = nth_group(call.geometry, index);
          threadgroup->run(volume(call.group.size), body, call, Threadgroup::Pace::Abreast);
        }
      });
}

}  // namespace

Pipeline host_pipeline(const std::string& entry_point,
                       const std::function<HostSource()>& make_source) {
  static auto& pipelines = *new PipelineCache;
  return pipelines.get(entry_point, entry_point, [&] {
    const HostSource source = make_source();
    const auto run = source.threads_meet ? run_as_threadgroups : run_as_loops;
    return function_pipeline(
        entry_point, {cpu},
        [run, geometry = source.geometry, code = compile_for_host(entry_point, source.text)](
            const Launch& launch, void*) {
          std::array<void*, max_arguments> arguments{};
          for (std::size_t i = 0; i < launch.args.size(); ++i)
            arguments[i] = launch.args[i].address;
          msl::HostCall call{};
          call.arguments = arguments.data();
          call.geometry =
              geometry ? *geometry : launch.value<msl::Geometry>(launch.args.size() - 1);
          run(reinterpret_cast<Threadgroup::Body>(code.get()), call);
        });
  });
}

}  // namespace ferrule::detail

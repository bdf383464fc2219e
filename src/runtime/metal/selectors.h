// Every method of Foundation and Metal that ferrule calls, with the values that they take.
// The result of a `new_*` or `make_new` is the caller's to release; any other object is borrowed.
#pragma once

#include <cstdint>

#include "runtime/metal/objc.h"

namespace ferrule::detail::metal {

struct Size {
  UInteger width;
  UInteger height;
  UInteger depth;
};

struct SystemVersion {
  Integer major;
  Integer minor;
  Integer patch;
};

inline constexpr UInteger storage_shared = 0;
inline constexpr UInteger storage_private = 0x20;
inline constexpr UInteger hazards_untracked = 0x100;
inline constexpr Integer family_apple5 = 1005;
inline constexpr Integer family_apple7 = 1007;
inline constexpr Integer family_metal3 = 5001;
inline constexpr UInteger dispatch_concurrent = 1;
inline constexpr UInteger barrier_buffers = 1;
inline constexpr UInteger status_completed = 4;
inline constexpr Integer capture_to_tools = 1;
inline constexpr Integer capture_to_document = 2;
inline constexpr Integer math_safe = 0;
inline constexpr Integer functions_precise = 1;
inline constexpr UInteger data_type_int = 29;
inline constexpr UInteger data_type_bool = 53;
inline constexpr UInteger option_binding_info = 1;
inline constexpr Integer binding_buffer = 0;

namespace selectors {

// Foundation.
inline const Method<Id()> make_new{"new"};
inline const Method<UInteger()> count{"count"};
inline const Method<Id(UInteger)> object_at{"objectAtIndex:"};
inline const Method<Id(const char*)> string_with_utf8{"stringWithUTF8String:"};
inline const Method<const char*()> utf8_string{"UTF8String"};
inline const Method<Id(Id)> file_url_with_path{"fileURLWithPath:"};
inline const Method<Integer()> code{"code"};
inline const Method<Id()> localized_description{"localizedDescription"};
inline const Method<Id()> process_info{"processInfo"};
inline const Method<SystemVersion()> system_version{"operatingSystemVersion"};

// The device.
inline const Method<Id()> name{"name"};
inline const Method<Id()> architecture{"architecture"};
inline const Method<std::uint64_t()> registry_id{"registryID"};
inline const Method<std::uint64_t()> recommended_working_set{"recommendedMaxWorkingSetSize"};
inline const Method<UInteger()> max_buffer_length{"maxBufferLength"};
inline const Method<UInteger()> current_allocated_size{"currentAllocatedSize"};
inline const Method<bool()> has_unified_memory{"hasUnifiedMemory"};
inline const Method<bool(Integer)> supports_family{"supportsFamily:"};
inline const Method<Size()> max_threads_per_threadgroup{"maxThreadsPerThreadgroup"};

// Buffers and residency sets.
inline const Method<Id(UInteger, UInteger)> new_buffer{"newBufferWithLength:options:"};
inline const Method<Id(void*, UInteger, UInteger, const Block*)> new_buffer_over{
    "newBufferWithBytesNoCopy:length:options:deallocator:"};
inline const Method<void*()> contents{"contents"};
inline const Method<UInteger()> length{"length"};
inline const Method<UInteger()> storage_mode{"storageMode"};
inline const Method<Id(Id, Id*)> new_residency_set{"newResidencySetWithDescriptor:error:"};
inline const Method<void(Id)> add_allocation{"addAllocation:"};
inline const Method<void(Id)> remove_allocation{"removeAllocation:"};
inline const Method<void()> request_residency{"requestResidency"};
inline const Method<void()> end_residency{"endResidency"};
inline const Method<void(Id)> add_residency_set{"addResidencySet:"};

// Libraries and pipelines.
inline const Method<void(UInteger)> set_language_version{"setLanguageVersion:"};
inline const Method<void(bool)> set_fast_math{"setFastMathEnabled:"};
inline const Method<void(Integer)> set_math_mode{"setMathMode:"};
inline const Method<void(Integer)> set_math_functions{"setMathFloatingPointFunctions:"};
inline const Method<Id(Id, Id, Id*)> new_library_from_source{"newLibraryWithSource:options:error:"};
inline const Method<Id(Id, Id*)> new_library_from_url{"newLibraryWithURL:error:"};
inline const Method<void(const void*, UInteger, UInteger)> set_constant{
    "setConstantValue:type:atIndex:"};
inline const Method<Id(Id, Id, Id*)> new_function{"newFunctionWithName:constantValues:error:"};
inline const Method<Id(Id, UInteger, Id*, Id*)> new_pipeline{
    "newComputePipelineStateWithFunction:options:reflection:error:"};
inline const Method<UInteger()> max_total_threads{"maxTotalThreadsPerThreadgroup"};
inline const Method<UInteger()> execution_width{"threadExecutionWidth"};
inline const Method<Id()> bindings{"bindings"};
inline const Method<Integer()> type{"type"};
inline const Method<UInteger()> index{"index"};
inline const Method<UInteger()> buffer_data_size{"bufferDataSize"};
inline const Method<UInteger()> buffer_alignment{"bufferAlignment"};

// Queues and command buffers.
inline const Method<Id()> new_command_queue{"newCommandQueue"};
inline const Method<Id()> new_fence{"newFence"};
inline const Method<void(Id)> set_label{"setLabel:"};
inline const Method<Id()> command_buffer{"commandBufferWithUnretainedReferences"};
inline const Method<Id(UInteger)> compute_encoder{"computeCommandEncoderWithDispatchType:"};
inline const Method<void(const Block*)> add_completed_handler{"addCompletedHandler:"};
inline const Method<void()> commit{"commit"};
inline const Method<UInteger()> status{"status"};
inline const Method<Id()> error{"error"};
inline const Method<double()> gpu_start_time{"GPUStartTime"};
inline const Method<double()> gpu_end_time{"GPUEndTime"};
inline const Method<void(Id, std::uint64_t)> encode_signal{"encodeSignalEvent:value:"};
inline const Method<void(Id, std::uint64_t)> encode_wait{"encodeWaitForEvent:value:"};
inline const Method<Id()> new_shared_event{"newSharedEvent"};
inline const Method<void(std::uint64_t)> set_signaled_value{"setSignaledValue:"};
inline const Method<bool(std::uint64_t, std::uint64_t)> wait_until_signaled{
    "waitUntilSignaledValue:timeoutMS:"};

// Encoders.
inline const Method<void(Id)> set_pipeline{"setComputePipelineState:"};
inline const Method<void(Id, UInteger, UInteger)> set_buffer{"setBuffer:offset:atIndex:"};
inline const Method<void(const void*, UInteger, UInteger)> set_bytes{"setBytes:length:atIndex:"};
inline const Method<void(Size, Size)> dispatch_threadgroups{
    "dispatchThreadgroups:threadsPerThreadgroup:"};
inline const Method<void(UInteger)> memory_barrier{"memoryBarrierWithScope:"};
inline const Method<void(Id)> update_fence{"updateFence:"};
inline const Method<void(Id)> wait_for_fence{"waitForFence:"};
inline const Method<void()> end_encoding{"endEncoding"};

// Capture.
inline const Method<Id()> shared_capture_manager{"sharedCaptureManager"};
inline const Method<bool(Integer)> supports_destination{"supportsDestination:"};
inline const Method<void(Id)> set_capture_object{"setCaptureObject:"};
inline const Method<void(Integer)> set_destination{"setDestination:"};
inline const Method<void(Id)> set_output_url{"setOutputURL:"};
inline const Method<bool(Id, Id*)> start_capture{"startCaptureWithDescriptor:error:"};
inline const Method<void()> stop_capture{"stopCapture"};

}  // namespace selectors
}  // namespace ferrule::detail::metal

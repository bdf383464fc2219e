// Recording command buffers, and the rules of it.
#include "commands.h"

#include <algorithm>
#include <cstring>
#include <optional>

#include "foundation.h"

extern "C" void* _NSConcreteStackBlock[32];

namespace stand_in {
namespace {

struct Encoder : Body {
  static constexpr auto class_name = "MTLComputeCommandEncoder";
  Encoder(CommandBuffer& owner, bool concurrent)
      : commands(share(owner)), is_concurrent(concurrent) {}
  ~Encoder() override { require(!pass, "an encoder was released before it was ended"); }

  Pass& open_pass() const {
    require(pass != nullptr, "an encoder was used after it was ended");
    return *pass;
  }

  void set_pipeline(Id state) {
    open_pass();
    pipeline = as<Pipeline>(state).id;
  }

  void bind(UInteger index, Argument argument) {
    open_pass();
    require(index < slot_count, "there are only 31 slots");
    slots[index] = std::move(argument);
  }

  void set_buffer(Id buffer, UInteger offset, UInteger index) {
    require(offset < as<Buffer>(buffer).length, "an offset is not inside its buffer");
    bind(index, {buffer, offset});
  }

  void set_bytes(const void* bytes, UInteger length, UInteger index) {
    require(bytes != nullptr && length != 0 && length <= 4096,
            "setBytes takes from 1 to 4096 bytes");
    bind(index, {nullptr, 0, std::string(static_cast<const char*>(bytes), length)});
  }

  [[nodiscard]] Argument argument_for(const Binding& binding, const std::string& kernel) const {
    const auto refuse = [&](const char* why) {
      broken_rule("argument " + std::to_string(binding.index) + " of " + kernel + why);
    };
    const std::optional<Argument>& bound = slots[binding.index];
    if (!bound || binding.type != 0) refuse(" has nothing bound");
    const std::size_t length = bound->buffer == nullptr
                                   ? bound->bytes.size()
                                   : as<Buffer>(bound->buffer).length - bound->offset;
    if (length < binding.size) refuse(" is shorter than its type");
    if (bound->offset % binding.alignment != 0) refuse(" is not aligned for its type");
    return *bound;
  }

  void dispatch(Size grid, Size group) {
    const Code& code = as<Pipeline>(pipeline).code;
    const UInteger threads = group.width * group.height * group.depth;
    require(grid.width * grid.height * grid.depth != 0, "an empty grid was dispatched");
    require(threads != 0 && threads <= code.max_threads,
            "a threadgroup is empty, or larger than its pipeline admits");
    Dispatch made{pipeline, {}, grid, group, std::exchange(has_barrier, false) || !is_concurrent};
    for (const Binding& binding : code.bindings)
      made.arguments.push_back(argument_for(binding, code.name));
    open_pass().dispatches.push_back(std::move(made));
    count("dispatches");
  }

  void barrier(UInteger scope) {
    open_pass();
    if ((scope & 1) != 0) has_barrier = true;
    count("barriers");
  }

  void wait_for_fence(Id fence) {
    const std::vector<Id>& updated = open_pass().updated_fences;
    require(std::count(updated.begin(), updated.end(), fence) == 0,
            "an encoder waits for a fence after updating it");
    require(pass->dispatches.empty(),
            "a fence was awaited after dispatches that it cannot hold back");
    pass->awaited_fences.push_back(as<Fence>(fence).id);
  }

  void update_fence(Id fence) { open_pass().updated_fences.push_back(as<Fence>(fence).id); }

  void end() {
    open_pass();
    commands->steps.emplace_back(std::exchange(pass, nullptr));
    std::exchange(commands, nullptr)->has_open_encoder = false;
  }

  std::shared_ptr<CommandBuffer> commands;
  const bool is_concurrent;
  std::shared_ptr<Pass> pass = std::make_shared<Pass>();
  Id pipeline = nullptr;
  std::optional<Argument> slots[slot_count];
  bool has_barrier = false;
};

CommandBuffer& between_encoders(CommandBuffer& commands) {
  require(commands.status == CommandBuffer::NotEnqueued,
          "a command buffer was used after its commit");
  require(!commands.has_open_encoder, "a command buffer still has an open encoder");
  return commands;
}

Id new_encoder(CommandBuffer& commands, UInteger type) {
  require(type <= 1, "a dispatch type is serial or concurrent");
  if (should_fail("encoder")) return nullptr;
  between_encoders(commands).has_open_encoder = true;
  return autorelease(make<Encoder>(commands, type == 1));
}

void add_handler(CommandBuffer& commands, const void* block) {
  struct Layout {
    const void* isa;
    int flags;
    int reserved;
    const void* invoke;
    const UInteger* descriptor;
  };
  const auto& layout = *static_cast<const Layout*>(block);
  require(commands.status == CommandBuffer::NotEnqueued, "a handler was added after the commit");
  require(layout.isa == _NSConcreteStackBlock && layout.flags == 0,
          "the stand-in takes only plain stack blocks");
  const UInteger size = layout.descriptor[1];
  require(size >= sizeof(Layout), "a block's descriptor gives too small a size");
  std::memcpy(commands.handlers.emplace_back(size / sizeof(void*) + 1).data(), block, size);
}

void add_event_step(CommandBuffer& commands, Id event, UInteger value, bool waits) {
  between_encoders(commands).steps.emplace_back(EventStep{as<Event>(event).id, value, waits});
}

Id error_of(CommandBuffer& commands) {
  if (commands.status != CommandBuffer::Failed) return nullptr;
  return new_error(commands.error_code, commands.error_code == 3
                                            ? "Caused GPU Address Fault Error"
                                            : "Ignored (for causing prior GPU errors)");
}

void define_queues() {
  Definition<Device>(Life::Lasting)
      .method("newCommandQueue",
              [](Device&) { return should_fail("queue") ? nullptr : make<Queue>(); })
      .method("newFence", [](Device&) { return make<Fence>(); })
      .method("newSharedEvent", [](Device&) { return make<Event>(); });
  Definition<Event>(Life::Lasting)
      .method<&Event::signal>("setSignaledValue:")
      .method<&Event::wait>("waitUntilSignaledValue:timeoutMS:");
  Definition<Queue>(Life::Lasting)
      .method("setLabel:", [](Queue&, Id label) { as<String>(label); })
      .method("commandBufferWithUnretainedReferences",
              [](Queue& self) { return autorelease(make<CommandBuffer>(self)); })
      .method(
          "addResidencySet:",
          [](Queue& self, Id set) {
            self.residency_sets.push_back(share(as<ResidencySet>(set)));
            require(self.residency_sets.size() <= 32, "a queue takes 32 residency sets");
          },
          15);
}

}  // namespace

CommandBuffer::CommandBuffer(Queue& owner) : queue(owner), capture(current_capture()) {
  queue.admit();
}

CommandBuffer::~CommandBuffer() {
  if (status == NotEnqueued) queue.forget();
}

void define_commands() {
  define_queues();
  Definition<CommandBuffer>(Life::Brief)
      .method("computeCommandEncoderWithDispatchType:",
              [](CommandBuffer& self, UInteger type) { return new_encoder(self, type); })
      .method("addCompletedHandler:",
              [](CommandBuffer& self, const void* block) { add_handler(self, block); })
      .method("encodeSignalEvent:value:",
              [](CommandBuffer& self, Id event, UInteger value) {
                add_event_step(self, event, value, false);
              })
      .method("encodeWaitForEvent:value:",
              [](CommandBuffer& self, Id event, UInteger value) {
                add_event_step(self, event, value, true);
              })
      .method("commit", [](CommandBuffer& self) { self.queue.commit(between_encoders(self)); })
      .method("status", [](CommandBuffer& self) { return self.status.load(); })
      .method("error", [](CommandBuffer& self) { return error_of(self); })
      .getter<&CommandBuffer::start_seconds>("GPUStartTime")
      .getter<&CommandBuffer::end_seconds>("GPUEndTime");
  Definition<Encoder>(Life::Brief)
      .method<&Encoder::set_pipeline>("setComputePipelineState:")
      .method<&Encoder::set_buffer>("setBuffer:offset:atIndex:")
      .method<&Encoder::set_bytes>("setBytes:length:atIndex:")
      .method<&Encoder::dispatch>("dispatchThreadgroups:threadsPerThreadgroup:")
      .method<&Encoder::barrier>("memoryBarrierWithScope:")
      .method<&Encoder::wait_for_fence>("waitForFence:")
      .method<&Encoder::update_fence>("updateFence:")
      .method<&Encoder::end>("endEncoding");
}

}  // namespace stand_in

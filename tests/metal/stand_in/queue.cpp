// Running command buffers.
#include <chrono>
#include <cstring>

#include "commands.h"
#include "controls.h"
#include "executor.h"

namespace stand_in {
namespace {

constexpr Integer page_fault = 3;
constexpr Integer access_revoked = 4;

std::atomic<std::uint64_t> passes_committed = 0;
std::atomic<long> running_command_buffers = 0;

double now_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void run_dispatch(const Dispatch& dispatch, Footprint& footprint) {
  struct alignas(16) Piece {
    std::byte bytes[16];
  };
  std::vector<std::vector<Piece>> copies;
  std::vector<Region> regions;
  for (const Argument& argument : dispatch.arguments) {
    if (argument.buffer != nullptr) {
      const Buffer& buffer = as<Buffer>(argument.buffer);
      regions.push_back(
          {buffer.bytes, buffer.bytes + buffer.length, buffer.bytes + argument.offset, false});
    } else {
      std::byte* copy = copies.emplace_back(argument.bytes.size() / sizeof(Piece) + 1)[0].bytes;
      std::memcpy(copy, argument.bytes.data(), argument.bytes.size());
      regions.push_back({copy, copy + argument.bytes.size(), copy, true});
    }
  }
  execute(as<Pipeline>(dispatch.pipeline).code, dispatch.grid, dispatch.group, regions, footprint);
}

void run_pass(Pass& pass) {
  auto since_barrier = std::make_unique<Footprint>();
  for (const Dispatch& dispatch : pass.dispatches) {
    if (dispatch.follows_barrier) since_barrier = std::make_unique<Footprint>();
    Footprint own;
    run_dispatch(dispatch, own);
    if (own.races_with(*since_barrier)) {
      broken_rule(as<Pipeline>(dispatch.pipeline).code.name +
                  " races with an earlier dispatch: a barrier is missing");
    }
    since_barrier->add(own);
    pass.footprint.add(own);
  }
  for (const auto& rival : std::exchange(pass.rivals, {})) {
    require(!pass.footprint.races_with(rival->footprint), "two encoders race: a fence is missing");
  }
}

void require_objects_alive(const Pass& pass) {
  for (const Dispatch& dispatch : pass.dispatches) {
    require_alive(dispatch.pipeline, "pipeline of unfinished work");
    for (const Argument& argument : dispatch.arguments) {
      if (argument.buffer != nullptr) require_alive(argument.buffer, "buffer of unfinished work");
    }
  }
  for (Id fence : pass.updated_fences) require_alive(fence, "fence of unfinished work");
}

/// One that fails runs no kernel and signals no event.
void run(CommandBuffer& commands) {
  commands.start_seconds = now_seconds();
  for (const auto& step : commands.steps) {
    if (const auto* pass = std::get_if<std::shared_ptr<Pass>>(&step)) {
      if (commands.error_code == 0) run_pass(**pass);
      require_objects_alive(**pass);
    } else if (const auto& [event, value, waits] = std::get<EventStep>(step); waits) {
      require(as<Event>(event).wait(value, 60'000), "an event was awaited for a minute");
    } else if (commands.error_code == 0) {
      as<Event>(event).signal(value);
    }
  }
  commands.end_seconds = now_seconds();
}

void call_handlers(CommandBuffer& commands) {
  for (std::vector<void*>& block : commands.handlers) {
    reinterpret_cast<void (*)(void*, Id)>(block[2])(block.data(), commands.id);
  }
}

/// A handler wakes the program just before its command buffer is let go.
bool wait_until_idle() {
  for (int tries = 0; tries < 2000 && running_command_buffers != 0; ++tries) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return running_command_buffers == 0;
}

[[gnu::destructor]] void report_leaks() {
  if (census(true).empty() || !wait_until_idle()) return;
  if (const std::string left = census(true); !left.empty()) broken_rule("leaked: " + left);
}

}  // namespace

void Event::signal(UInteger reached) {
  const std::lock_guard lock(mutex);
  value = std::max(value, reached);
  changed.notify_all();
}

bool Event::wait(UInteger wanted, UInteger milliseconds) {
  std::unique_lock lock(mutex);
  return changed.wait_for(lock, std::chrono::milliseconds(milliseconds),
                          [&] { return value >= wanted; });
}

Queue::Queue() : thread_([this] { serve(); }) { count("queues"); }

Queue::~Queue() {
  {
    const std::lock_guard lock(mutex_);
    require(unfinished_.empty(), "a queue was released with work unfinished");
    is_closing_ = true;
    changed_.notify_all();
  }
  thread_.join();
}

void Queue::admit() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return admitted_ < 64; });
  ++admitted_;
}

void Queue::forget() {
  const std::lock_guard lock(mutex_);
  --admitted_;
  changed_.notify_all();
}

void Queue::order(const std::shared_ptr<Pass>& pass) {
  pass->number = ++passes_committed;
  std::set<std::uint64_t> awaited;
  for (Id fence : pass->awaited_fences) {
    require(as<Fence>(fence).was_updated, "an encoder waits for a fence that nothing has updated");
    awaited.insert(as<Fence>(fence).passes.begin(), as<Fence>(fence).passes.end());
  }
  std::set<std::uint64_t> covered{pass->number};
  for (const auto& earlier : unfinished_) {
    if (awaited.contains(earlier->number)) {
      covered.insert(earlier->number);
    } else {
      pass->rivals.push_back(earlier);
    }
  }
  for (Id fence : pass->updated_fences) {
    as<Fence>(fence).was_updated = true;
    as<Fence>(fence).passes = covered;
  }
  unfinished_.push_back(pass);
}

void Queue::commit(CommandBuffer& commands) {
  count("command buffers");
  note_for_capture(commands);
  const std::lock_guard lock(mutex_);
  for (const auto& step : commands.steps) {
    if (const auto* pass = std::get_if<std::shared_ptr<Pass>>(&step)) order(*pass);
  }
  commands.status = CommandBuffer::Committed;
  if (should_fail("execution")) commands.error_code = page_fault;
  ++running_command_buffers;
  committed_.push_back(retain(commands.id));
  changed_.notify_all();
}

void Queue::serve() {
  bool has_faulted = false;
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return is_closing_ || !committed_.empty(); });
    if (committed_.empty()) return;
    auto& commands = as<CommandBuffer>(committed_.front());
    committed_.pop_front();
    lock.unlock();
    if (has_faulted) commands.error_code = access_revoked;
    has_faulted = commands.error_code != 0;
    run(commands);

    lock.lock();
    for (const auto& step : std::exchange(commands.steps, {})) {
      if (step.index() == 0) unfinished_.pop_front();
    }
    lock.unlock();
    commands.status = has_faulted ? CommandBuffer::Failed : CommandBuffer::Completed;
    forget();
    call_handlers(commands);
    release(commands.id);
    --running_command_buffers;
    lock.lock();
  }
}

}  // namespace stand_in

const char* stand_in_census() {
  static std::string text;
  stand_in::wait_until_idle();
  return (text = stand_in::census(false)).c_str();
}

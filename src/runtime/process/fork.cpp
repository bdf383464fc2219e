#include "runtime/process/fork.h"

#include <pthread.h>

#include <algorithm>
#include <mutex>
#include <vector>

namespace ferrule::detail {
namespace {

struct Guarded {
  std::mutex mutex;
  std::vector<Queue*> queues;
  std::vector<Account*> accounts;
};

Guarded& guarded() {
  static auto* const instance = new Guarded;  // Threads may outlive static destructors.
  return *instance;
}

/// Queues first: ending their work frees buffers.
void before_fork() {
  guarded().mutex.lock();
  for (Queue* queue : guarded().queues) queue->hold_for_fork();
  for (Account* account : guarded().accounts) account->mutex.lock();
}

void after_fork_in_parent() {
  for (Account* account : guarded().accounts) account->mutex.unlock();
  for (Queue* queue : guarded().queues) queue->resume_after_fork();
  guarded().mutex.unlock();
}

void after_fork_in_child() {
  for (Account* account : guarded().accounts) account->has_clearing_thread = false;
  for (Queue* queue : guarded().queues) queue->forget_threads();
  after_fork_in_parent();
}

}  // namespace

void keep_usable_after_fork(DeviceState& device) {
  [[maybe_unused]] static const int handlers =
      pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
  Guarded& all = guarded();
  const std::lock_guard lock(all.mutex);
  all.queues.push_back(device.queue.get());
  Account* const account = device.allocator.account().get();
  if (std::find(all.accounts.begin(), all.accounts.end(), account) == all.accounts.end())
    all.accounts.push_back(account);
}

}  // namespace ferrule::detail

// What MPI and NCCL each do for a group. They know addresses, not arrays.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "base/map_ops.h"
#include "ferrule/buffer.h"
#include "ferrule/dtype.h"

namespace ferrule::detail {

inline constexpr std::size_t most_host_bytes = 256;

enum class Pattern : std::uint8_t { AllReduce, AllGather, ReduceScatter, Send, Receive };

struct Transfer {
  std::string_view name;  ///< The user's op. Static text.
  Pattern pattern;
  /// UInt8 where nothing is reduced. Otherwise integers of 1, 4 or 8 bytes, or floats in a sum.
  Dtype dtype = Dtype::UInt8;
  /// Of elements. In a gather or a scatter, those of one member.
  std::int64_t count = 0;
  ReduceOp op = ReduceOp::Sum;
  int peer = 0;
  /// An AllReduce may work in place.
  const void* source = nullptr;
  void* destination = nullptr;
};

/// Never destroyed. Its functions are called by the kernels of its device's queue, or while that
/// queue is empty, so one at a time.
class Communicator {
 public:
  Communicator(int its_rank, int its_size, DeviceId its_device)
      : rank(its_rank), size(its_size), device(its_device) {}
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  virtual ~Communicator() = default;

  /// As a kernel does its work, and after all that was started.
  virtual void run(const Transfer& transfer) = 0;
  /// Beside the kernels that follow, until the next `run`. It keeps `memory` for that long.
  virtual void start(const Transfer& transfer, Buffer memory) = 0;
  /// As `run`, for up to `most_host_bytes` of the host, which also give the count. It waits, and
  /// returns what this member received.
  virtual std::string run_on_host(Transfer transfer, std::string_view source) = 0;
  virtual Communicator& split(int color, int key) = 0;

  /// Every member's `own`, which are of one length, in the order of the ranks.
  std::string gather_on_host(std::string_view name, std::string_view own) {
    return run_on_host({name, Pattern::AllGather}, own);
  }

  const int rank;
  const int size;
  const DeviceId device;
};

/// What a Group is inside. It has at least one of the two.
struct Membership {
  Communicator* mpi = nullptr;
  Communicator* nccl = nullptr;
  bool checks = false;  ///< Whether some member has FERRULE_DEBUG on.

  [[nodiscard]] Communicator& for_device(DeviceId device) const {
    return nccl != nullptr && (device != cpu || mpi == nullptr) ? *nccl : *mpi;
  }
};

}  // namespace ferrule::detail

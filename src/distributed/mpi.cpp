// Transfers through MPI, which are kernels of the CPU.
//
// Note [Farewells]
// MPI lets a process wait for ever for one that has ended. So no blocking call is made until a
// request has shown that the others have come too, and requests are polled. A process that ends
// before the others tells each how many transfers it made. One that waits for a later transfer
// then fails, and at its exit has the launcher end the job.
#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>
#include <future>
#include <map>
#include <thread>

#include "base/sizes.h"
#include "distributed/engines.h"
#include "distributed/mpi_api.h"
#include "distributed/mpi_combiners.h"
#include "runtime/process/shared_library.h"
#include "runtime/queue/queue.h"

namespace ferrule::detail {
namespace {

using Clock = std::chrono::steady_clock;
using Handle = MpiApi::Handle;

/// MPI counts in ints, and takes working memory in proportion that the limit cannot see. On 2 x86
/// cores, pieces of 256 KiB to 4 MiB take 0.6 of the time of one call; networks favour the larger.
constexpr std::int64_t piece_bytes = 4 * mebibyte;
/// Up to here polling carries the data too, which saves a round trip.
constexpr std::int64_t most_polled_bytes = 4 * kibibyte;
/// Then a wait sleeps, for 1/64 of its length so far, and leaves the core to those it waits for.
constexpr std::chrono::milliseconds spin_time{2};
constexpr std::chrono::milliseconds longest_sleep{1};
/// Processes that end within this time of each other need no farewells.
constexpr std::chrono::milliseconds time_to_farewell{250};

enum Tag : int { size_tag, data_tag, farewell_tag };

const MpiApi& mpi() { return Loaded<MpiApi>::get(); }

class MpiCommunicator;

struct Session {
  std::vector<MpiCommunicator*> communicators;  ///< The first has all the processes.
  std::map<std::pair<Dtype, ReduceOp>, Handle> ops;
  std::future<void> started;  ///< The last transfer that was started, which waits for the earlier.
  bool is_ours = false;       ///< Whether ferrule started MPI.
  std::atomic<bool> is_running{false};
  std::string failure;  ///< After one, the processes are out of step for good.
};

Session& session() {
  static auto* const instance = new Session;  // It is used at exit.
  return *instance;
}

[[noreturn]] void fail(std::string_view name, std::string_view cause) {
  session().failure = fmt::format("{}: {}.", name, cause);
  throw BackendError(session().failure);
}

void check(int result, std::string_view name) {
  if (result == 0) return;
  std::array<char, 1024> text{};  // Above either's MPI_MAX_ERROR_STRING.
  int length = 0;
  mpi().error_string(result, text.data(), &length);
  fail(name, fmt::format("MPI failed: {}", text.data()));
}

void finish_started() {
  if (session().started.valid()) session().started.get();
}

/// `between` is called now and then, once the wait is long.
template <typename Function>
void await(Handle request, std::string_view name, const Function& between) {
  const Clock::time_point start = Clock::now();
  for (;;) {
    int is_done = 0;
    MpiApi::Status status;
    check(mpi().test(&request, &is_done, &status), name);
    if (is_done != 0) return;
    const Clock::duration waited = Clock::now() - start;
    if (waited < spin_time) {
      std::this_thread::yield();
    } else {
      between(waited);
      std::this_thread::sleep_for(std::min<Clock::duration>(waited / 64, longest_sleep));
    }
  }
}

/// MPI has no 16-bit floats, and libraries have got its sums of bytes and its order of unsigned
/// integers wrong. So only the sums of wide types are its own.
Handle op_for(const Transfer& transfer) {
  if (transfer.op == ReduceOp::Sum && size_of(transfer.dtype) >= 4) return mpi().sum;
  Handle& op = session().ops[{transfer.dtype, transfer.op}];
  if (op != 0) return op;
  check(mpi().create_op(combiner_for(transfer.dtype, transfer.op), 1, &op), transfer.name);
  return op;
}

/// A transfer's memory, in pieces that MPI can take.
struct Pieces {
  explicit Pieces(const Transfer& transfer)
      : source(static_cast<const std::byte*>(transfer.source)),
        destination(static_cast<std::byte*>(transfer.destination)),
        type(mpi().type_of(transfer.dtype)),
        item_bytes(static_cast<std::int64_t>(size_of(transfer.dtype))),
        bytes(transfer.count * item_bytes) {}

  [[nodiscard]] bool is_polled() const { return bytes <= most_polled_bytes; }

  /// Calls `visit` with each one's offset in bytes and its count of elements.
  template <typename Visitor>
  void each(const Visitor& visit) const {
    for (std::int64_t offset = 0; offset < bytes; offset += piece_bytes)
      visit(offset, static_cast<int>(std::min(piece_bytes, bytes - offset) / item_bytes));
  }

  const std::byte* source;
  std::byte* destination;
  Handle type;
  std::int64_t item_bytes;
  std::int64_t bytes;
};

class MpiCommunicator final : public Communicator {
 public:
  static MpiCommunicator& adopt(Handle handle) {
    int its_rank = 0;
    int its_size = 0;
    check(mpi().set_error_handler(handle, mpi().errors_return), "distributed");
    check(mpi().rank(handle, &its_rank), "distributed");
    check(mpi().size(handle, &its_size), "distributed");
    return *session().communicators.emplace_back(new MpiCommunicator(handle, its_rank, its_size));
  }

  void run(const Transfer& transfer) override {
    finish_started();
    perform(transfer);
  }

  void start(const Transfer& transfer, Buffer memory) override {
    auto job = [this, transfer](std::future<void> earlier, Buffer held) {
      const Buffer until_done = std::move(held);
      if (earlier.valid()) earlier.get();
      perform(transfer);
    };
    session().started =
        std::async(std::launch::async, job, std::move(session().started), std::move(memory));
  }

  std::string run_on_host(Transfer transfer, std::string_view source) override {
    std::string received(source.size() * (transfer.pattern == Pattern::AllGather ? size : 1), '\0');
    transfer.count = static_cast<std::int64_t>(source.size());
    transfer.source = source.data();
    transfer.destination = received.data();
    run(transfer);
    return received;
  }

  Communicator& split(int color, int key) override {
    finish_started();
    require_usable("split");
    meet("split");
    Handle part = 0;
    check(mpi().split(handle_, color, key, &part), "split");
    return adopt(part);
  }

  /// Waits until every process is ending. See Note [Farewells].
  static void part() {
    const std::vector<MpiCommunicator*>& all = session().communicators;
    const auto hear_all = [&] {
      for (MpiCommunicator* communicator : all) communicator->hear_farewells();
    };
    // Not on a group's communicator, where it could be taken for a collective's barrier.
    Handle request = 0;
    check(mpi().begin_barrier(parting, &request), "exit");
    bool has_spoken = false;
    await(request, "exit", [&](Clock::duration waited) {
      if (waited > time_to_farewell && !std::exchange(has_spoken, true)) {
        for (MpiCommunicator* communicator : all) communicator->say_farewell();
      }
      hear_all();
    });
    hear_all();
  }

  static inline Handle parting = 0;

 private:
  struct Counts {
    std::int64_t sent = 0;
    std::int64_t received = 0;
  };
  struct Farewell {
    std::int64_t rank;
    std::int64_t collectives;
    Counts with_you;
  };

  MpiCommunicator(Handle handle, int its_rank, int its_size)
      : Communicator(its_rank, its_size, cpu), handle_(handle), counts_(its_size) {}

  static void require_usable(std::string_view name) {
    if (!session().is_running) throw BackendError(fmt::format("{}: MPI was finalized.", name));
    if (!session().failure.empty())
      throw BackendError(
          fmt::format("{}: an earlier transfer failed. {}", name, session().failure));
  }

  void perform(const Transfer& transfer) {
    require_usable(transfer.name);
    switch (transfer.pattern) {
      case Pattern::AllReduce: return all_reduce(transfer, Pieces(transfer));
      case Pattern::AllGather: return all_gather(transfer, Pieces(transfer));
      case Pattern::ReduceScatter: return reduce_scatter(transfer, Pieces(transfer));
      case Pattern::Send: return send(transfer, Pieces(transfer));
      case Pattern::Receive: return receive(transfer, Pieces(transfer));
    }
  }

  void all_reduce(const Transfer& transfer, const Pieces& pieces) {
    const Handle op = op_for(transfer);
    const auto source_at = [&](std::int64_t offset) -> const void* {
      return pieces.source == pieces.destination ? mpi().in_place : pieces.source + offset;
    };
    if (pieces.is_polled()) {
      return poll(transfer.name, mpi().begin_all_reduce, source_at(0), pieces.destination,
                  static_cast<int>(transfer.count), pieces.type, op);
    }
    meet(transfer.name);
    pieces.each([&](std::int64_t offset, int count) {
      check(mpi().all_reduce(source_at(offset), pieces.destination + offset, count, pieces.type, op,
                             handle_),
            transfer.name);
    });
  }

  /// The parts of a gather or a scatter lie side by side, so MPI can take them only whole.
  [[nodiscard]] bool fits_one_call(const Pieces& pieces) const {
    return pieces.bytes <= piece_bytes && pieces.bytes * size <= INT32_MAX;
  }

  void all_gather(const Transfer& transfer, const Pieces& pieces) {
    const auto whole = static_cast<int>(transfer.count);
    if (pieces.is_polled()) {
      return poll(transfer.name, mpi().begin_all_gather, pieces.source, whole, pieces.type,
                  pieces.destination, whole, pieces.type);
    }
    meet(transfer.name);
    if (fits_one_call(pieces)) {
      return check(mpi().all_gather(pieces.source, whole, pieces.type, pieces.destination, whole,
                                    pieces.type, handle_),
                   transfer.name);
    }
    std::memcpy(pieces.destination + rank * pieces.bytes, pieces.source, pieces.bytes);
    for (int root = 0; root < size; ++root) {
      pieces.each([&](std::int64_t offset, int count) {
        std::byte* part = pieces.destination + root * pieces.bytes + offset;
        check(mpi().broadcast(part, count, pieces.type, root, handle_), transfer.name);
      });
    }
  }

  void reduce_scatter(const Transfer& transfer, const Pieces& pieces) {
    const Handle op = op_for(transfer);
    const auto whole = static_cast<int>(transfer.count);
    if (pieces.is_polled()) {
      return poll(transfer.name, mpi().begin_reduce_scatter, pieces.source, pieces.destination,
                  whole, pieces.type, op);
    }
    meet(transfer.name);
    if (fits_one_call(pieces)) {
      return check(
          mpi().reduce_scatter(pieces.source, pieces.destination, whole, pieces.type, op, handle_),
          transfer.name);
    }
    for (int root = 0; root < size; ++root) {
      pieces.each([&](std::int64_t offset, int count) {
        check(mpi().reduce(pieces.source + root * pieces.bytes + offset,
                           pieces.destination + offset, count, pieces.type, op, root, handle_),
              transfer.name);
      });
    }
  }

  /// The size goes first. Before many bytes, that also shows that the peer has come.
  void send(const Transfer& transfer, const Pieces& pieces) {
    const int peer = transfer.peer;
    const std::int64_t number = ++counts_[peer].sent;
    const auto post = [&](auto* begin, const void* data, std::int64_t count, Tag tag) {
      Handle request = 0;
      check(begin(data, static_cast<int>(count), pieces.type, peer, tag, handle_, &request),
            transfer.name);
      await_unless_gone(request, transfer.name, [&](const Farewell& farewell) {
        return farewell.rank == peer && farewell.with_you.received < number;
      });
    };
    post(pieces.is_polled() ? mpi().begin_send : mpi().begin_synchronous_send, &pieces.bytes,
         sizeof(pieces.bytes), size_tag);
    if (pieces.is_polled()) return post(mpi().begin_send, pieces.source, pieces.bytes, data_tag);
    pieces.each([&](std::int64_t offset, int count) {
      check(mpi().send(pieces.source + offset, count, pieces.type, peer, data_tag, handle_),
            transfer.name);
    });
  }

  void receive(const Transfer& transfer, const Pieces& pieces) {
    const int peer = transfer.peer;
    const std::int64_t number = ++counts_[peer].received;
    std::int64_t bytes = 0;
    Handle request = 0;
    check(
        mpi().begin_receive(&bytes, sizeof(bytes), pieces.type, peer, size_tag, handle_, &request),
        transfer.name);
    await_unless_gone(request, transfer.name, [&](const Farewell& farewell) {
      return farewell.rank == peer && farewell.with_you.sent < number;
    });
    if (bytes != pieces.bytes) {
      fail(transfer.name, fmt::format("rank {} sends {} bytes, but rank {} expects {}", peer, bytes,
                                      rank, pieces.bytes));
    }
    pieces.each([&](std::int64_t offset, int count) {
      MpiApi::Status status;
      check(mpi().receive(pieces.destination + offset, count, pieces.type, peer, data_tag, handle_,
                          &status),
            transfer.name);
    });
  }

  void meet(std::string_view name) { poll(name, mpi().begin_barrier); }

  /// Once for each collective: it is all of a small one, and the start of any other.
  template <typename Function, typename... Arguments>
  void poll(std::string_view name, Function* begin, Arguments... arguments) {
    Handle request = 0;
    check(begin(arguments..., handle_, &request), name);
    ++collectives_;
    await_unless_gone(request, name, [&](const Farewell& farewell) {
      return farewell.collectives < collectives_;
    });
  }

  template <typename Predicate>
  void await_unless_gone(Handle request, std::string_view name, const Predicate& is_too_early) {
    await(request, name, [&](Clock::duration /*waited*/) {
      hear_farewells();
      const auto gone = std::find_if(farewells_.begin(), farewells_.end(), is_too_early);
      if (gone == farewells_.end()) return;
      fail(name, fmt::format("rank {} of {} has ended without taking part", gone->rank, size));
    });
  }

  void say_farewell() {
    for (int peer = 0; peer < size; ++peer) {
      if (peer == rank) continue;
      const Farewell farewell{rank, collectives_, counts_[peer]};
      check(mpi().send(&farewell, sizeof(farewell), mpi().type_of(Dtype::UInt8), peer, farewell_tag,
                       handle_),
            "exit");
    }
  }

  void hear_farewells() {
    for (;;) {
      int has_come = 0;
      MpiApi::Status status;
      check(mpi().probe(mpi().any_source, farewell_tag, handle_, &has_come, &status),
            "distributed");
      if (has_come == 0) return;
      check(mpi().receive(&farewells_.emplace_back(), sizeof(Farewell), mpi().type_of(Dtype::UInt8),
                          mpi().any_source, farewell_tag, handle_, &status),
            "distributed");
    }
  }

  const Handle handle_;
  std::int64_t collectives_ = 0;
  std::vector<Counts> counts_;  ///< For each peer.
  std::vector<Farewell> farewells_;
};

/// MPI_Finalize starts with this, whether ferrule calls it or the program does.
int before_finalize(Handle /*self*/, int /*key*/, void* /*value*/, void* /*extra*/) {
  try {
    Queue::settle_all();
    finish_started();
    if (!session().failure.empty()) end_job(session().failure);
    MpiCommunicator::part();
  } catch (const std::exception& error) {
    end_job(error.what());
  }
  session().is_running = false;
  return 0;
}

/// Ends the job unless it is destroyed in time. Not every launcher notices a process that fails
/// before it has started MPI, and the others would wait for it.
class Deadline {
 public:
  Deadline() {
    std::thread([met = met_.get_future(), patience = timeout()] {
      if (met.wait_for(patience) != std::future_status::timeout) return;
      end_job(
          fmt::format("not all processes called distributed.init within {} s. {} sets that time.",
                      patience.count(), timeout_variable));
    }).detach();
  }

 private:
  std::promise<void> met_;
};

void start_mpi() {
  constexpr std::string_view name = "distributed.init";
  int flag = 0;
  check(mpi().finalized(&flag), name);
  if (flag != 0) throw BackendError("distributed.init: the program has already finalized MPI.");
  check(mpi().initialized(&flag), name);
  int level = 0;
  if (flag == 0) {
    check(mpi().init_thread(nullptr, nullptr, MpiApi::thread_serialized, &level), name);
    session().is_ours = true;
  }
  check(mpi().query_thread(&level), name);
  if (level < MpiApi::thread_serialized) {
    throw BackendError(
        "distributed.init: ferrule calls MPI from several threads. Start MPI with "
        "MPI_THREAD_SERIALIZED or more, or leave that to ferrule.");
  }
}

}  // namespace

EngineStatus mpi_status() {
  if (const MpiApi* api = Loaded<MpiApi>::find())
    return {true, fmt::format("{}, {}", api->version, api->path)};
  return {false, fmt::format("{}. Install Open MPI or MPICH (apt install openmpi-bin, or brew "
                             "install open-mpi), or name its library in FERRULE_MPI_LIBRARY",
                             Loaded<MpiApi>::failure())};
}

Communicator& join_mpi(const Launcher& launcher) {
  constexpr std::string_view name = "distributed.init";
  const Deadline deadline;
  start_mpi();
  int size = 0;
  check(mpi().size(mpi().world, &size), name);
  if (size < launcher.size) {
    throw BackendError(fmt::format(
        "{}: {} is {}, but {} sees {} of those processes. Use that MPI's own mpirun, give srun "
        "--mpi=pmix or --mpi=pmi2, or name the launcher's library in FERRULE_MPI_LIBRARY.",
        name, launcher.size_variable, launcher.size, mpi().path, size));
  }
  Handle own = 0;  // So that the program's messages and ferrule's never meet.
  check(mpi().duplicate(mpi().world, &own), name);
  check(mpi().duplicate(mpi().world, &MpiCommunicator::parting), name);
  int key = 0;
  const auto never_copy =
      +[](Handle, int, void*, void*, void*, int* copies) { return *copies = 0; };
  check(mpi().create_key(reinterpret_cast<void*>(never_copy), before_finalize, &key, nullptr),
        name);
  check(mpi().set_attribute(mpi().self, key, nullptr), name);
  session().is_running = true;
  return MpiCommunicator::adopt(own);
}

void leave_mpi() {
  if (session().is_running && session().is_ours) mpi().finalize();
}

void abort_mpi(int status) {
  if (session().is_running) mpi().abort(mpi().world, status);
}

}  // namespace ferrule::detail

// Groups of processes, and lazy ops among them, on MPI and NCCL. See docs/distributed.md.
//
// Every member must evaluate the same collectives in the same order. For derivatives, a result that
// all members share counts once, not once for each member.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "ferrule/function.h"

namespace ferrule::detail {
struct Membership;
}

namespace ferrule::distributed {

/// Cheap to copy. What the engines keep for it lasts until the process ends.
class Group {
 public:
  /// This process alone, with no engine. Its collectives return their input.
  Group() = default;
  explicit Group(std::shared_ptr<const detail::Membership> membership)
      : membership_(std::move(membership)) {}

  [[nodiscard]] int rank() const noexcept;
  [[nodiscard]] int size() const noexcept;
  /// The engine for arrays of the default device: "nccl", "mpi" or "none".
  [[nodiscard]] std::string_view backend() const;

  /// The members that give the same `color`, in the order of their keys. A negative key stands for
  /// the rank. Every member must call it, and it waits for the work that they have queued.
  [[nodiscard]] Group split(int color, int key = -1) const;

  [[nodiscard]] const detail::Membership* membership() const noexcept { return membership_.get(); }

 private:
  std::shared_ptr<const detail::Membership> membership_;
};

/// Whether that engine could be used: "mpi", "nccl" or "any".
bool is_available(std::string_view backend = "any");
/// The version and the file of "mpi" or "nccl", or why it cannot be used.
std::string describe_backend(std::string_view backend);

/// All the processes that the launcher started, or with no launcher this one alone. It throws
/// BackendError if there are several and no engine can join them, and with `strict` whenever there
/// is no engine. Once a call has joined an engine, "any" gives that group.
Group init(bool strict = false, std::string_view backend = "any");

/// The GPU of this process's local rank, which is the default device unless another was chosen.
DeviceId local_gpu();

/// None is the group that `init()` gives.
using OptionalGroup = std::optional<Group>;

/// Element by element. The sum of bools is their "or"; a NaN wins a maximum and a minimum.
Array all_sum(const Array& x, const OptionalGroup& group = {}, StreamOrDevice where = {});
Array all_max(const Array& x, const OptionalGroup& group = {}, StreamOrDevice where = {});
Array all_min(const Array& x, const OptionalGroup& group = {}, StreamOrDevice where = {});
/// The members' arrays, joined along the first axis.
Array all_gather(const Array& x, const OptionalGroup& group = {}, StreamOrDevice where = {});
/// This member's part, along the first axis, of the sum.
Array sum_scatter(const Array& x, const OptionalGroup& group = {}, StreamOrDevice where = {});
/// `x`, which every member has alike, with a gradient that is summed over them.
Array sum_gradients(const Array& x, const OptionalGroup& group = {}, StreamOrDevice where = {});

/// `all_sum` of each array. They travel in buckets of about `bucket_bytes`, in the order given, and
/// each bucket does so while the arrays of later ones are computed.
Arrays all_sum_in_buckets(const Arrays& arrays, std::size_t bucket_bytes,
                          const OptionalGroup& group = {}, StreamOrDevice where = {});

/// Gives `x`, and sends it when that is evaluated, which may wait until it is received. Its
/// gradient is received from `destination`, which must differentiate its `recv_like`.
Array send(const Array& x, int destination, const OptionalGroup& group = {},
           StreamOrDevice where = {});
/// To a transform, what it gives is a constant.
Array recv(const Shape& shape, Dtype dtype, int source, const OptionalGroup& group = {},
           StreamOrDevice where = {});
/// With the shape and dtype of `x`. Where `x` depends on the inputs of a transform, so does this.
Array recv_like(const Array& x, int source, const OptionalGroup& group = {},
                StreamOrDevice where = {});

}  // namespace ferrule::distributed
